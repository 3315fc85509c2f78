"""The mean of each channel over an image's pixels."""
