"""The workarounds alone, with no plugin and no other pass."""

from onnx_patch.passes import workarounds
from onnx_patch.target import Target


def work_around(graph, release):
    """Returns what `release` still refuses or misreads."""
    target = Target(release=release)
    workarounds.after_matching(graph, target)
    workarounds.for_the_parser(graph, target)
    return workarounds.obstacles(graph, target)
