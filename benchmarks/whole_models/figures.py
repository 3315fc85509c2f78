"""The table and the chart, from the records of one or more runs."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.whole_models.catalogue import MODELS
from benchmarks.whole_models.records import BASELINE, FLOOR, PEER, Record

# Each model's records, by variant.
Results = dict[str, dict[str, Record]]

_MIB = 2**20
_CONDITIONS = ("gpu", "tensorrt", "level")
_LONGEST_CAUSE = 200
_COLUMNS = (
    "Model",
    "Input",
    "Level",
    "TensorRT alone",
    "trtgraft",
    "Speed-up",
    "Floor",
    "torch.compile",
    "Memory, MiB",
    "Layers",
    "Error",
    "`compare`",
)


def load(folders: Sequence[Path]) -> Results:
    """A later folder's record replaces an earlier one's, unless its run was cut off."""
    results: Results = {model: {} for model in MODELS}
    for folder in folders:
        for path in sorted(path for path in folder.iterdir() if path.suffix == ".json"):
            record = json.loads(path.read_text())
            variants = results[record["model"]]
            if record.keys() & {"milliseconds", "failure"} or record["variant"] not in variants:
                variants[record["variant"]] = record
    return {model: variants for model, variants in results.items() if variants}


def table(results: Results) -> str:
    """Markdown: a row for each variant with plugins, then what the rows have no room for."""
    rows = [_COLUMNS, ("---", "---", *["---:"] * (len(_COLUMNS) - 3), "---")]
    for model, variants in results.items():
        grafted = [variant for variant in variants if variant not in (BASELINE, FLOOR, PEER)]
        rows += [_row(model, variants, variant) for variant in grafted or ["auto"]]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *_notes(results)])


def speed_up(alone: Record, grafted: Record) -> float | None:
    if all("milliseconds" in record for record in (alone, grafted)) and all(
        alone[key] == grafted[key] for key in _CONDITIONS
    ):
        return float(alone["milliseconds"] / grafted["milliseconds"])
    return None


def _row(model: str, variants: dict[str, Record], variant: str) -> tuple[str, ...]:
    alone, grafted, floor = (variants.get(name, {}) for name in (BASELINE, variant, FLOOR))

    def pair(show: Callable[[Record], str]) -> str:
        cells = [show(record) if "milliseconds" in record else "-" for record in (alone, grafted)]
        return " / ".join(cells)

    ratio = ""
    if gain := speed_up(alone, grafted):
        ratio = f"{gain:.2f}x" + ("" if alone["timed_at"] == grafted["timed_at"] else " (apart)")
    levels = [record["level"] for record in (alone, grafted) if record]
    return (
        MODELS[model].title + ("" if variant == "auto" else f", `{variant}`"),
        "x".join(map(str, next(iter(variants.values()))["shape"])),
        " / ".join("default" if level is None else str(level) for level in dict.fromkeys(levels)),
        _latency(alone),
        _latency(grafted),
        ratio,
        _latency(floor),
        _latency(variants.get(PEER, {})),
        pair(lambda record: f"{record['device_memory'] / _MIB:.0f}"),
        pair(lambda record: str(len(record["layers"]))),
        pair(lambda record: f"{record['error']:.2%}"),
        f"{_verdict(alone)} / {_verdict(grafted)}",
    )


def _latency(record: Record) -> str:
    if "milliseconds" in record:
        return f"{record['milliseconds']:.3f}"
    if "failure" in record:
        return "**no engine**"
    if "build_seconds" in record:
        return "not timed"
    return "not built in time" if record else ""


def _verdict(record: Record) -> str:
    if not record.get("comparison"):
        return "no verdict" if record.get("compare_failure") else "-"
    outcome: str = record["comparison"]["outcome"]
    if outcome == "failed":
        return "**failed**"
    return f"{outcome}, repaired" if record.get("repairs") else outcome


def _notes(results: Results) -> list[str]:
    records = [record for variants in results.values() for record in variants.values()]
    machines = {f"{each['gpu']} with {each['tensorrt']}" for each in records if "gpu" in each}
    notes = [f"- Timed on {machine}." for machine in sorted(machines)]
    for record in records:
        if cause := record.get("failure") or record.get("compare_failure"):
            line = " ".join(cause.split())[:_LONGEST_CAUSE]
            notes.append(f"- {MODELS[record['model']].title}, `{record['variant']}`: {line}")
    return notes


def chart(results: Results, output: Path) -> None:
    """Each model's speed-up. An engine that fails its comparison has none to show."""
    # Imported here because the machine that measures need not have Matplotlib.
    import matplotlib
    from matplotlib.figure import Figure

    gains = {
        MODELS[model].title: gain
        for model, variants in results.items()
        if (gain := speed_up(variants.get(BASELINE, {}), variants.get("auto", {})))
        and _verdict(variants["auto"]) != "**failed**"
    }
    if not gains:
        raise SystemExit("No model was timed both with and without plugins.")
    figure = Figure(figsize=(8, 0.8 + 0.3 * len(gains)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(
        axes.barh(list(gains), list(gains.values()), color="#1f6feb"), fmt="%.2fx", padding=3
    )
    axes.axvline(1, color="#a3a9b2")
    axes.set_title("Speed-up over TensorRT alone, in fp16", loc="left", fontsize=11)
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.set_xticks([1], ["1x"])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    output.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "models"}):
        figure.savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)
