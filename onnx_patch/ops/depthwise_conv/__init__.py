"""Depthwise convolution, with what follows it."""
