"""``trtgraft patch``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trtgraft.cli.console import plain, print_json, print_table, say, say_aside, table
from trtgraft.cli.options import (
    Json,
    Model,
    takes,
)
from trtgraft.destination import check_destination
from trtgraft.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Collection

    from onnx_patch import Entry, Report


@takes("Rewriting", "Pictures", "Shapes")
def patch(
    model: Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.onnx", help="The patched model.")
    ],
    options: dict[str, Any],
    json: Json = False,
) -> None:
    """Graft plugin nodes into a model, and say what was replaced and why."""
    import onnx_patch
    from onnx_patch.report import describe_obstacles
    from trtgraft.building.options import BuildOptions
    from trtgraft.building.preparation import prepare

    check_destination(output, model)
    if options.get("plugins") == "none":
        raise InputError("patch grafts plugins. For a file with none, use `trtgraft lower`")
    if "frame" not in options and options.keys() & {"mean", "std", "bgr"}:
        raise InputError("in patch, --mean, --std and --bgr apply only with --frame")
    result = prepare(onnx_patch.load(model), BuildOptions(**options), None)
    onnx_patch.save(result.model, output)
    warn_of_idle_keeps(result.report.unmatched)
    if json:
        print_json(result.report.to_dict())
    else:
        print_report(result.report)
        say(f"Wrote {output}")
    if obstacles := result.report.obstacles:
        say_aside(
            f"warning: these still stand in the way:\n{describe_obstacles(obstacles)}", "yellow"
        )


def print_report(report: "Report") -> None:
    """One row for all the nodes that met the same fate for the same reason."""
    if not report.entries and not report.mends:
        say("No node is a candidate for a plugin or a workaround.")
        return
    groups: dict[tuple[str, str, str, str], list[Entry]] = {}
    for entry in (*report.mends, *report.entries):
        fate = entry.plugin or ("rewritten" if entry.replaced else "kept")
        groups.setdefault((entry.op_type, entry.rule, fate, entry.reason), []).append(entry)
    rows = table("Node", "Operator", "Rule", "Now", "Why")
    for (op_type, rule, fate, reason), (first, *more) in groups.items():
        nodes = f"{first.node} and {len(more)} more" if more else first.node
        style = "green" if first.replaced else "dim"
        rows.add_row(plain(nodes), plain(op_type), rule, plain(fate, style), plain(reason))
    print_table(rows)
    replaced = sum(entry.replaced for entry in report.entries)
    if report.mends:
        say(f"Rewrote {len({entry.node for entry in report.mends})} of the model's nodes.")
    if report.entries:
        say(f"Replaced {replaced} of {len(report.entries)} candidate nodes.")


def warn_of_idle_keeps(unmatched: "Collection[str]") -> None:
    """A misspelt name would otherwise look like a node that makes no difference."""
    for name in unmatched:
        say_aside(f"warning: --keep {name} matches no node and no rule", "yellow")
