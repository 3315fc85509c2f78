"""Runs a comparison, and looks for the culprit when it fails."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

import onnx_patch
from trtgraft.building import BuildOptions, Progress, resolve_profile
from trtgraft.building.graphs import all_nodes, is_plugin
from trtgraft.building.preparation import graft
from trtgraft.comparing.culprit import explain, locate, looker
from trtgraft.comparing.reference import Expectation, Reference, Runs
from trtgraft.comparing.results import Case, Comparison, Culprit
from trtgraft.comparing.tolerances import Tolerance, choose_tolerance
from trtgraft.comparing.variants import Variants
from trtgraft.errors import InputError, MissingError
from trtgraft.hosts import find_host
from trtgraft.inputs import Feeds, Inputs, resolve_inputs, shapes_of
from trtgraft.runtime import Session

_ONLY_ITSELF = (
    "No plugin ran, so this only compared ONNX Runtime with itself. It checks trtgraft's "
    "rewriting of the graph, and says nothing of TensorRT."
)


def expect(model: onnx.ModelProto, inputs: Inputs) -> dict[str, Expectation]:
    """The reference's answer to each set. It needs no session, and judges any number of them."""
    reference = Reference(model_as_meant(model, inputs.options))
    return {name: reference.expect(feeds) for name, feeds in inputs.sets.items()}


def judge(
    expectations: Mapping[str, Expectation],
    session: Runs,
    tolerance: Tolerance,
    *,
    subject: str = "The engine",
    entries: Sequence[onnx_patch.Entry] = (),
    notes: Sequence[str] = (),
) -> Comparison:
    """A comparison with no search for a culprit. The reference's notes are added to `notes`."""
    cases = tuple(
        Case(name, shapes_of(expectation.feeds), expectation.check(session, tolerance))
        for name, expectation in expectations.items()
    )
    notes = [*notes, *(note for each in expectations.values() for note in each.notes)]
    return Comparison(subject, tolerance, tuple(entries), cases, None, tuple(dict.fromkeys(notes)))


def compare(
    model: onnx.ModelProto,
    session: Session,
    options: BuildOptions,
    *,
    progress: Progress,
    feeds: Feeds | None = None,
    tolerance: Tolerance | None = None,
) -> Comparison:
    """Holds `session`, which was made from `model` with `options`, against ONNX Runtime."""
    inputs = resolve_inputs(model if options.has_shapes else session.inputs, options, feeds)
    return examine(model, session, inputs, progress, tolerance)


def examine(
    model: onnx.ModelProto,
    session: Session,
    inputs: Inputs,
    progress: Progress,
    tolerance: Tolerance | None,
) -> Comparison:
    """Judges the session, and if it fails looks for the node that diverges."""
    options, on_gpu = inputs.options, session.device == "cuda"
    tolerance = tolerance or choose_tolerance(model, options.precision, on_gpu and options.tf32)
    host = find_host() if on_gpu else None
    report = session.report or graft(model, options, host).report
    holds_plugins = options.nms or any(map(is_plugin, all_nodes(model.graph)))
    had_plugins = options.plugins != "none" and holds_plugins
    alone = not (on_gpu or had_plugins or any(entry.replaced for entry in report.entries))
    progress("Running ONNX Runtime", None)
    expectations = expect(model, inputs)
    progress("Judging the outputs", None)
    comparison = judge(
        expectations,
        session,
        tolerance,
        subject="The engine" if on_gpu else "The CPU path",
        entries=report.entries,
        notes=(*inputs.notes, *([_ONLY_ITSELF] if alone else [])),
    )
    if not comparison.failed:
        return comparison

    progress("Looking for the node that diverges", None)
    case, variants = comparison.smallest_failure, Variants(model, host, progress)
    look = looker(
        variants, model_as_meant(model, options), options, inputs.sets[case.name], tolerance
    )
    try:
        flow = variants.dataflow(options)
        culprit = explain(
            flow, locate(flow, [check for check in case.checks if check.failed], look)
        )
    except (InputError, MissingError) as error:
        culprit = Culprit(f"The search for the node that diverges failed: {error}")
    return replace(comparison, culprit=culprit)


def model_as_meant(model: onnx.ModelProto, options: BuildOptions) -> onnx.ModelProto:
    """The unpatched model, unless the options change its meaning on purpose."""
    if options.nms is not None:
        profile = resolve_profile(model, options) if options.has_shapes else None
        model = onnx_patch.append_nms(model, options.nms, profile=profile)
    if not options.legacy_half_pixel:
        return model
    return onnx_patch.patch(model, "required", keep=options.keep, legacy_half_pixel=True).model
