"""A narrow 3x3 convolution of several maps, with no Concat."""
