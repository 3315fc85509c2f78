"""Fusions of a plugin with its neighbours."""

from onnx_patch.rule import Rule

RULES: tuple[Rule, ...] = ()
