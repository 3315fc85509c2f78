"""Compares an engine, or the CPU path, with ONNX Runtime on the unpatched model."""
