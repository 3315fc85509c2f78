"""Quantisation to int8: which layers, where their Q/DQ pairs go, and in which float type."""
