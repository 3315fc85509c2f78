"""A comparison as one self-contained HTML page.

The page is built as a tree and serialised once, so that a name from the model can only be text.
"""

import base64
from collections.abc import Mapping, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from onnx_patch import Entry
from trtgraft.building.profile import format_shapes
from trtgraft.comparing.checks import Check, Outcome
from trtgraft.comparing.heat import heat_png, legend_png
from trtgraft.comparing.results import Case, Comparison, Culprit, Layer, format_share

LayerTimes = Sequence[tuple[str, float]]

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_ROWS_SHOWN = 20
_LONGEST_LAYER_NAME = 140


def render_page(
    title: str,
    comparison: Comparison,
    layers: Mapping[str, LayerTimes | str],
    repairs: Sequence[tuple[str, str]] = (),
    harms: Sequence[Layer] = (),
) -> bytes:
    """``layers`` maps each engine's name to its times, or to the reason that it has none.

    Each of ``repairs`` is a reason and the flags that repeat the repair.
    """
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _tag("title", f"trtgraft compare: {title}"),
        _tag("style", resources.files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    body = _tag(
        "body",
        _tag("h1", title),
        _tag(
            "p",
            _outcome(comparison.outcome),
            f" {comparison.verdict}.",
            class_=f"verdict {comparison.outcome.value}",
        ),
        *(_tag("p", note, class_="note") for note in comparison.notes),
        *(_culprit(comparison.culprit) if comparison.culprit else ()),
        *(_repairs(repairs) if repairs else ()),
        *(_harms(harms) if harms else ()),
        _tag("h2", "Errors"),
        *(
            [_legend()]
            if any(c.heat is not None for each in comparison.cases for c in each.checks)
            else ()
        ),
        *(part for case in comparison.cases for part in _case(case)),
        _tag("h2", "What was replaced, and why"),
        *_rewrites(comparison.entries),
        *([_tag("h2", "Time per layer"), _layers(layers)] if layers else ()),
    )
    markup = tostring(_tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!DOCTYPE html>\n{markup}\n".encode(errors="replace")


def _culprit(culprit: Culprit) -> list[Element]:
    parts = [_tag("h2", "Where it first goes wrong"), _tag("p", culprit.explanation)]
    if culprit.check is not None:
        parts.append(_tag("div", _figure(culprit.check), class_="outputs"))
    return parts


def _repairs(repairs: Sequence[tuple[str, str]]) -> list[Element]:
    rows = [_row(reason, _tag("code", flags)) for reason, flags in repairs]
    table = _table(("What was found", "Flags that repeat the repair"), rows)
    return [_tag("h2", "Repairs"), _tag("div", *table, class_="wide")]


def _harms(layers: Sequence[Layer]) -> list[Element]:
    most = max(layer.harm or 0 for layer in layers) or 1.0
    rows = [
        _tag(
            "tr",
            _tag("td", _tag("code", layer.name)),
            _tag("td", layer.op_type),
            _tag("td", _tag("b", "int8") if layer.is_int8 else "fp16"),
            _tag("td", f"{layer.share:.1%}"),
            _tag("td", f"{layer.harm or 0:.2%}", style=f"--share: {(layer.harm or 0) / most:.1%}"),
        )
        for layer in sorted(layers, key=lambda layer: -(layer.harm or 0))
    ]
    return [
        _tag("h2", "Each layer's harm in int8"),
        _tag("p", "The outputs' relative error with that layer alone in int8.", class_="note"),
        _tag(
            "div",
            _tag("div", *_table(("Layer", "Operator", "Now", "Work", "Harm"), rows)),
            class_="layers",
        ),
    ]


def _legend() -> Element:
    ticks = ("0.01%", "0.1%", "1%", "10%", "100%", "10x")
    return _tag(
        "div",
        _tag(
            "p",
            "Each cell is the worst of its elements, as a share of the tolerance.",
            class_="note",
        ),
        _tag(
            "div",
            _image(legend_png(), "Blue up to the tolerance, orange and red beyond it"),
            _tag("div", *(_tag("small", tick) for tick in ticks)),
            class_="legend",
        ),
    )


def _case(case: Case) -> list[Element]:
    return [
        _tag("h3", f"{case.name} ", _tag("small", format_shapes(case.shapes))),
        _tag("div", *map(_figure, case.checks), class_="outputs"),
    ]


def _figure(check: Check) -> Element:
    lines = [f"Tolerance used: {format_share(check.used)}", check.summary]
    if check.worst and check.used:
        lines.append(f"Worst: {check.worst}")
    caption = _tag(
        "figcaption",
        _outcome(check.outcome),
        " ",
        _tag("code", f"{check.output} {list(check.shape)}"),
        *(_tag("div", _tag("small", line)) for line in lines),
    )
    if check.heat is None:
        return _tag("figure", caption)
    return _tag("figure", _image(heat_png(check.heat), f"Errors of {check.output}"), caption)


def _rewrites(entries: Sequence[Entry]) -> list[Element]:
    if not entries:
        return [_tag("p", "No node was a candidate for a plugin.", class_="note")]
    rows = [
        _row(
            _tag("code", entry.node),
            entry.op_type,
            _tag("b", entry.plugin or "replaced") if entry.replaced else "kept",
            entry.reason,
        )
        for entry in sorted(entries, key=lambda entry: not entry.replaced)
    ]
    count = f"{sum(entry.replaced for entry in entries)} of {len(entries)} candidates replaced."
    return [
        _tag("p", count, class_="note"),
        _tag("div", *_table(("Node", "Operator", "Now", "Why"), rows), class_="wide"),
    ]


def _layers(layers: Mapping[str, LayerTimes | str]) -> Element:
    measured = [times for times in layers.values() if not isinstance(times, str)]
    longest = max((ms for times in measured for _, ms in times), default=0.0) or 1.0
    columns = []
    for engine, times in layers.items():
        if isinstance(times, str):
            columns.append(_tag("div", _tag("h3", engine), _tag("p", times, class_="note")))
            continue
        total = f"{sum(ms for _, ms in times):.3f} ms in {len(times)} layers, each timed apart"
        rows = [
            _tag(
                "tr",
                _tag("td", _tag("code", _shorten(name), title=name)),
                _tag("td", f"{ms:.4f}", style=f"--share: {ms / longest:.1%}"),
            )
            for name, ms in sorted(times, key=lambda layer: -layer[1])
        ]
        heading = _tag("h3", f"{engine} ", _tag("small", total))
        columns.append(_tag("div", heading, *_table(("Layer", "ms"), rows)))
    return _tag("div", *columns, class_="layers")


def _shorten(name: str) -> str:
    """A fused layer is named after all of its nodes."""
    return name if len(name) <= _LONGEST_LAYER_NAME else f"{name[:_LONGEST_LAYER_NAME]}…"


def _table(headings: Sequence[str], rows: Sequence[Element]) -> list[Element]:
    """The first rows, and the rest folded away."""
    header = _tag("tr", *(_tag("th", heading) for heading in headings))
    parts = [_tag("table", header, *rows[:_ROWS_SHOWN])]
    if rest := rows[_ROWS_SHOWN:]:
        parts.append(_tag("details", _tag("summary", f"{len(rest)} more"), _tag("table", *rest)))
    return parts


def _row(*cells: Element | str) -> Element:
    return _tag("tr", *(_tag("td", cell) for cell in cells))


def _outcome(outcome: Outcome) -> Element:
    return _tag("b", outcome.value.capitalize(), class_=outcome.value)


def _image(png: bytes, description: str) -> Element:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return _tag("img", src=source, alt=description)


def _tag(kind: str, /, *children: Element | str, **attributes: str) -> Element:
    element = Element(
        kind, {name.rstrip("_").replace("_", "-"): value for name, value in attributes.items()}
    )
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element
