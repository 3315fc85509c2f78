"""The command line: one module per command.

Commands import what they need inside their function, so that ``--help`` loads
neither ONNX nor TensorRT.
"""

from trtgraft.cli.app import main

__all__ = ["main"]
