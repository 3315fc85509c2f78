"""From an ONNX model to a TensorRT engine, with no check."""
