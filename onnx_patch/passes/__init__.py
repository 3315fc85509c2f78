"""The passes that `onnx_patch.pipeline` runs, and what they share."""
