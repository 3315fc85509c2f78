"""What may fix each kind of fault, the smallest change first."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from onnx_patch.graph.ir import RESHAPES, Node
from onnx_patch.ops.barrier.rules import obstacle
from trtgraft.building.failures import UNCOMPILED
from trtgraft.building.options import BuildOptions
from trtgraft.errors import BuildError
from trtgraft.searching.candidate import Change
from trtgraft.searching.culprit import Site, describe
from trtgraft.searching.dataflow import Dataflow

_MOVES = (*RESHAPES, "Concat", "Expand", "Gather", "Slice", "Split", "Transpose")
_MOST_BARRIERS = 64
# A region that TensorRT cannot compile is cut into so many more parts at each try.
_CUTS = (1, 4, 16, _MOST_BARRIERS)


def for_site(flow: Dataflow, site: Site, options: BuildOptions) -> Iterator[Change]:
    where = describe(site.suspects)
    fused = _for_fused_region(flow, site, f"TensorRT miscompiles a fused region in {where}")
    only_moves = all(node.is_op(*_MOVES) for node in site.suspects)
    if only_moves or not site.is_exact:
        yield from fused
    if entries := flow.entries(site.suspects):
        reason = (
            f"{entries[0].plugin or entries[0].rule} is wrong in place of '{entries[0].node}'. "
            "That is trtgraft's fault: please report it"
        )
        yield Change(reason, "keep", tuple(entry.node for entry in entries))
        # TensorRT may lack the node, or get it wrong too.
        yield Change(reason, "plugins", "none")
    if options.precision != "fp32" and not only_moves:
        # Named by the user's node, a plugin that is slow in fp32 can give way to standard nodes.
        own = {node: flow.entries([node]) if node.is_plugin else [] for node in site.suspects}
        names = tuple(found[0].node if found else node.name for node, found in own.items())
        yield Change(f"{options.precision} is too coarse for {where}", "fp32", names)
    yield from fused


def _for_fused_region(flow: Dataflow, site: Site, reason: str) -> Iterator[Change]:
    """Fusion goes wrong most often where arithmetic meets a change of layout."""
    suspects = site.suspects
    computing = [node for node in suspects if not node.is_op(*_MOVES)]
    moving = [node for node in suspects if node.is_op(*_MOVES)]
    computed = set(flow.writes(node for node in flow.nodes if not node.is_op(*_MOVES)))
    last_moves = flow.upstream({check.output for check in site.wrong} - computed, stops=computed)
    everything = {*flow.writes(suspects), *_read_by(flow, suspects)}
    for names in (
        {twin for name in computed & _read_by(flow, last_moves) for twin in flow.twins(name)},
        set(flow.writes(moving)) & _read_by(flow, computing),
        computed & _read_by(flow, moving),
        site.fixed_by,
        everything,
    ):
        yield from _barriers(flow, names, _MOST_BARRIERS, reason)


def is_fixable(error: Exception | None) -> bool:
    return bool(_uncompiled(error))


def _uncompiled(error: Exception | None) -> list[str]:
    return UNCOMPILED.findall(error.details) if isinstance(error, BuildError) else []


def for_failed_build(flow: Dataflow, error: Exception | None) -> Iterator[Change]:
    """TensorRT names the region by its first and last layer, which are named after nodes."""
    words = set(re.split(r"\.\.\.|[\s\[\]{}(),]+", " ".join(_uncompiled(error))))
    named = [
        index
        for index, node in enumerate(flow.nodes)
        if not words.isdisjoint(
            [node.name, *(t.name for t in node.inputs + node.outputs if t.name)]
        )
    ]
    region = flow.nodes[named[0] : named[-1] + 1] if named else flow.nodes
    if len(named) == 1:
        # It starts at a constant. Nothing is fused across a plugin or a convolution.
        apart = flow.writes(n for n in flow.nodes if n.is_plugin or n.is_op("Conv"))
        region = flow.upstream(flow.writes(region), stops=set(apart))
    reason = f"TensorRT finds no implementation for a fused region in {describe(region)}"
    for count in _CUTS:
        yield from _barriers(flow, flow.writes(region[:-1]), count, reason)


def last_resorts(options: BuildOptions, on_gpu: bool) -> Iterator[Change]:
    if on_gpu and options.optimization_level != 0:
        yield Change("no smaller fix was found, and level 0 fuses less", "optimization_level", 0)
    if options.precision != "fp32":
        yield Change(f"no fix was found in {options.precision}", "fp32", ("*",))


def _read_by(flow: Dataflow, nodes: Sequence[Node]) -> set[str]:
    return {name for node in nodes for name in flow.reads(node)}


def _barriers(flow: Dataflow, names: Collection[str], most: int, reason: str) -> Iterator[Change]:
    possible = {name for name in names if not obstacle(flow.graph, flow.tensors[name])}
    if possible:
        yield Change(reason, "barriers", tuple(flow.spread(possible, most)))
