"""The table and the chart, from the JSON files that the measurement writes."""

import json
from pathlib import Path
from typing import Any

from benchmarks.whole_models.catalogue import TITLES


def load(results: Path) -> dict[str, dict[str, Any]]:
    paths = (results / f"{model}.json" for model in TITLES)
    return {path.stem: json.loads(path.read_text()) for path in paths if path.exists()}


def table(results: Path) -> str:
    lines = [
        "| Model | Plugins | Latency (ms) | Speed-up | Context memory (MiB) | Engine (MiB) "
        "| Error against ONNX Runtime |",
        "| --- " * 7 + "|",
    ]
    for model, document in load(results).items():
        baseline = document["variants"].get("none")
        for variant, record in document["variants"].items():
            cells = [
                TITLES[model],
                variant,
                f"{record['milliseconds']:.3f}",
                f"{baseline['milliseconds'] / record['milliseconds']:.2f}x" if baseline else "",
                f"{record['device_memory'] / 2**20:.1f}",
                f"{record['engine_bytes'] / 2**20:.1f}",
                f"{record['error_against']['onnxruntime']:.1e}"
                + ("" if record["agrees"] else " (disagrees)"),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _label(document: dict[str, Any]) -> str:
    level = document["variants"]["auto"].get("optimization_level")
    return TITLES[document["model"]] + ("" if level is None else f"\noptimisation level {level}")


def chart(results: Path, output: Path) -> None:
    # Imported here because the machine that measures need not have Matplotlib.
    import matplotlib
    from matplotlib.figure import Figure

    documents = [d for d in load(results).values() if {"none", "auto"} <= set(d["variants"])]
    if not documents:
        raise FileNotFoundError(f"{results} holds no model measured both with and without plugins")
    figure = Figure(figsize=(10, 1.1 + 0.6 * len(documents)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    quantities = [
        ("Latency (ms)", "milliseconds", 1, ".2f"),
        ("Context memory (MiB)", "device_memory", 2**20, ".0f"),
    ]
    series = [("none", "TensorRT alone", "#a3a9b2", -0.19), ("auto", "trtgraft", "#1f6feb", 0.19)]
    for axes, (title, key, unit, digits) in zip(panels, quantities, strict=True):
        for variant, label, colour, shift in series:
            values = [d["variants"][variant][key] / unit for d in documents]
            texts = [format(value, digits) for value in values]
            if (variant, key) == ("auto", "milliseconds"):
                gains = [d["variants"]["none"][key] / d["variants"]["auto"][key] for d in documents]
                texts = [f"{text}  ({gain:.2f}x)" for text, gain in zip(texts, gains, strict=True)]
            rows = [row + shift for row in range(len(documents))]
            axes.bar_label(
                axes.barh(rows, values, 0.36, color=colour, label=label), texts, padding=3
            )
        axes.set_title(title, loc="left", fontsize=11)
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(documents)), [_label(d) for d in documents])
    panels[0].invert_yaxis()
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.suptitle(f"fp16, batch 1, {documents[0]['gpu']}, {documents[0]['tensorrt']}")
    output.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "models"}):
        figure.savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)
