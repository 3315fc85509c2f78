"""The operators, on NumPy arrays (CPU) and on CuPy, PyCUDA or PyTorch arrays (GPU)."""

from trtgraft.ops._correlation import correlation

__all__ = ["correlation"]
