"""The steps of `python -m benchmarks.models`."""
