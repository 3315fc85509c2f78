"""Runnable examples: `python -m samples.segmentation`, and so on."""
