"""Drop-in PyTorch functions and modules on trtgraft's kernels."""
