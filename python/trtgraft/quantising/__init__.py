"""Calibrates a model for int8, and finds the layers that must stay in floats."""
