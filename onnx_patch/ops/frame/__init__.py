"""A frame of bytes, fitted to a network's input."""
