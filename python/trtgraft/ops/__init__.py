"""The operators, on NumPy arrays (CPU) and on CuPy, PyCUDA or PyTorch arrays (GPU)."""
