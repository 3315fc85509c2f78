"""NonZero with results of a fixed size."""
