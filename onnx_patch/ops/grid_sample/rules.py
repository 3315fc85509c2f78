"""GridSample, GridSample3D, mmdeploy's and mmcv's grid_sampler, and TensorFlow's resampler."""

from __future__ import annotations

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import READ, Fault, Workaround, input_rank
from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import BFLOAT16, FLOAT16, FLOAT64, Node, Tensor
from onnx_patch.ops.grid_sample.spec import MODES, PADDING_MODES
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Input, Plugin, as_positions
from onnx_patch.plugin.nodes import plugin_outputs
from onnx_patch.plugin.spellings import Spelling
from onnx_patch.releases import AFTER_8_6, ONLY_8_6, Releases

_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_NUMBERED = {"interpolation_mode": MODES, "padding_mode": PADDING_MODES}
# Of the result. `benchmarks.thresholds` has the plugin lose at 2^18, tie at 2^19 and win at 2^21.
_LEAST_ELEMENTS = 1 << 20


def _from_grid_sample(graph: Graph, node: Node) -> Plugin | None:
    if node.op == "GridSample" and node.domain not in ("", "com.microsoft"):
        return None
    spelled = str(node.attrs.get("mode", "linear"))
    mode = checks.choice({"mode": _OLD_MODES.get(spelled, spelled)}, "mode", MODES)
    return _sampler(graph, node, mode, checks.choice(node.attrs, "padding_mode", PADDING_MODES))


def _from_grid_sampler(graph: Graph, node: Node) -> Plugin:
    names = []
    for name, options in _NUMBERED.items():
        index = checks.integer(node.attrs, name, 0)
        if index >= len(options):
            raise ModelError(f"{name} is {index}, not 0, 1 or 2")
        names.append(options[index])
    return _sampler(graph, node, *names)


def _from_grid_sample_3d(graph: Graph, node: Node) -> Plugin | None:
    """Some files rename a GridSample, and others number the modes as PyTorch does."""
    is_numbered = any(isinstance(node.attrs.get(name), int) for name in _NUMBERED)
    return (_from_grid_sampler if is_numbered else _from_grid_sample)(graph, node)


def _from_resampler(graph: Graph, node: Node) -> Plugin:
    data, warp = checks.required_inputs(node, ["data", "warp"])
    return Plugin("GraftResampler", (data, _positions(graph, data, warp)))


def _from_resampler_grad(graph: Graph, node: Node) -> Plugin:
    data, warp, grad = checks.required_inputs(node, ["data", "warp", "grad"])
    return Plugin("GraftResamplerGrad", (data, _positions(graph, data, warp), grad))


def _sampler(graph: Graph, node: Node, mode: str, padding_mode: str) -> Plugin:
    x, grid = checks.required_inputs(node, ["input", "grid"])
    if x.shape is not None and len(x.shape) not in (4, 5):
        raise Refusal(f"its input is {len(x.shape)}-D, and the plugin takes 4-D and 5-D")
    if x.shape is not None:
        graph.assume_rank(grid, len(x.shape))
    attributes = {
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": int(bool(checks.integer(node.attrs, "align_corners", 0))),
    }
    return Plugin("GraftGridSample", (x, _positions(graph, x, grid)), attributes)


def _positions(graph: Graph, data: Tensor, grid: Tensor) -> Input:
    return grid if data.dtype in {FLOAT64} else as_positions(graph, grid)


def _resampler_outputs(node: Node, plugin: Plugin) -> list[Output]:
    """The warp's gradient has the type that the node's own warp has."""
    first, *others = plugin_outputs(plugin)
    return [first, *((node.inputs[1].dtype, shape) for _, shape in others)]


def _worth(graph: Graph, plugin: Plugin) -> str:
    ((dtype, shape),) = plugin_outputs(plugin)
    if dtype in (FLOAT16, BFLOAT16):
        return "the plugin takes float32 positions beside 16-bit data"
    elements = None if shape is None else graph.usual(product(shape))
    if elements is not None and elements < _LEAST_ELEMENTS:
        raise Refusal(f"its {elements} samples are too few for a plugin to win")
    return "the plugin samples faster"


def _old_mode(graph: Graph, node: Node) -> None:
    node.attrs["mode"] = {new: old for old, new in _OLD_MODES.items()}[node.attrs["mode"]]


def _pads_bicubic(graph: Graph, node: Node) -> bool:
    is_cubic = node.attrs.get("mode") in ("cubic", "bicubic")
    return is_cubic and node.attrs.get("padding_mode", "zeros") != "zeros"


_FAULTS = (
    Fault(
        ["GridSample"],
        Releases(last=(11, 2)),
        "a GridSample of 5-D data",
        meets=lambda graph, node: input_rank(node) == 5,
        evidence="in the operator list of 10.15; RTX builds it",
    ),
    Fault(
        ["GridSample"],
        Releases(),
        "opset 20's modes `linear` and `cubic` as `nearest`",
        meets=lambda graph, node: node.attrs.get("mode") in ("linear", "cubic"),
        silent=True,
        workaround=Workaround("the mode's older name", _old_mode, is_standard=False),
        evidence=f"{READ}; seen on 8.6; reported on 10.13 and 11.1",
    ),
    Fault(
        ["GridSample"],
        ONLY_8_6,
        "bicubic samples with padding other than zeros",
        meets=_pads_bicubic,
        silent=True,
        evidence="seen on 8.6",
    ),
    Fault(
        ["GridSample"],
        AFTER_8_6,
        "bicubic samples with padding other than zeros",
        meets=_pads_bicubic,
        is_doubt=True,
        evidence="as on 8.6; not run",
    ),
)


SPELLINGS = (
    Spelling(
        "grid_sample",
        {
            "GridSample": _from_grid_sample,
            "GridSample3D": _from_grid_sample_3d,
            "grid_sampler": _from_grid_sampler,
        },
        worth=_worth,
        faults=_FAULTS,
    ),
    Spelling(
        "resampler",
        {"Addons>Resampler": _from_resampler, "Addons>ResamplerGrad": _from_resampler_grad},
        outputs=_resampler_outputs,
    ),
)
