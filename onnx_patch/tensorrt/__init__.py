"""What each TensorRT version refuses or misreads, and the workaround."""
