"""Measures ``trtgraft serve`` on loopback, with NVIDIA's tritonclient and binary tensors.

    python -m benchmarks.serving [build] [throughput] [latency] [soak] [--work DIR]

Every answer is checked. The exit status is 1 if one is wrong or lost, or a target is missed.
"""

import argparse
import contextlib
import json
import multiprocessing
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tritonclient.http as triton
from numpy.typing import NDArray
from onnx import helper, numpy_helper

import trtgraft
from trtgraft.serving.server import keep_freed_memory

Array = NDArray[np.float32]
Figures = dict[str, Any]

MAX_BATCH = 8
CONTEXTS = 2
SMALL_SIDES = (8, 16, 24)
GROWTH_ALLOWED_MIB = 2.0


def segmenter(side: int, depth: int, channels: int) -> onnx.ModelProto:
    """An image to a mask of the same size: a stem, ``depth`` convolutions and an upsample."""
    random = np.random.default_rng(0)
    stride = max(side // 128, 2)

    def weight(*shape: int) -> Array:
        scale = np.sqrt(2 / np.prod(shape[1:]))
        return np.asarray(random.standard_normal(shape) * scale, np.float32)

    constants = {
        "stem": weight(channels, 3, stride, stride),
        "block": weight(channels, channels, 3, 3),
        "head": weight(1, channels, 1, 1),
        "scales": np.array([1, 1, stride, stride], np.float32),
    }
    nodes = [helper.make_node("Conv", ["x", "stem"], ["f0"], strides=[stride] * 2)]
    for index in range(depth):
        nodes.append(helper.make_node("Conv", [f"f{index}", "block"], [f"c{index}"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{index}"], [f"f{index + 1}"]))
    nodes.append(helper.make_node("Conv", [f"f{depth}", "head"], ["mask"]))
    nodes.append(helper.make_node("Resize", ["mask", "", "scales"], ["y"], mode="linear"))
    return _model(nodes, constants, ["n", 3, side, side], ["n", 1, side, side])


def doubler() -> onnx.ModelProto:
    """Small, and exact in float32, so that a client can check any answer with NumPy."""
    nodes = [
        helper.make_node("Resize", ["x", "", "scales"], ["large"], mode="nearest"),
        helper.make_node("Add", ["large", "one"], ["y"]),
    ]
    constants = {"scales": np.array([1, 1, 2, 2], np.float32), "one": np.ones(1, np.float32)}
    return _model(nodes, constants, ["n", 3, "h", 8], ["n", 3, "2h", 16])


def _model(
    nodes: list[onnx.NodeProto], constants: dict[str, Array], x: list[Any], y: list[Any]
) -> onnx.ModelProto:
    graph = helper.make_graph(
        nodes,
        "benchmark",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, y)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def prepare(path: Path, model: onnx.ModelProto, least: Any, most: Any, device: str) -> Path:
    path = path.with_suffix(".engine" if device == "cuda" else ".onnx")
    if device == "cpu":
        onnx.save(model, path)
    elif not path.exists():
        shapes: dict[str, Any] = {
            "min_shapes": {"x": least},
            "opt_shapes": {"x": least},
            "max_shapes": {"x": most},
        }
        trtgraft.build(model, path, plugins="all", optimization_level=1, check="off", **shapes)
    return path


@dataclass
class Tally:
    seconds: list[float] = field(default_factory=list)
    wrong: int = 0
    lost: int = 0
    finished_at: float = 0.0

    def ask(self, client: Any, model: str, x: Array, is_right: Callable[[Array], bool]) -> None:
        started = time.perf_counter()
        try:
            tensor = triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)
            y = client.infer(model, [tensor]).as_numpy("y")
        except (triton.InferenceServerException, OSError):
            self.lost += 1
        else:
            self.seconds.append(time.perf_counter() - started)
            self.wrong += not is_right(y)
        self.finished_at = time.monotonic()


def _agrees(y: Array, expected: Array) -> bool:
    if y.shape != expected.shape:
        return False
    return bool(np.abs(y - expected).max() <= 2e-3 * np.abs(expected).max())


def steady_client(
    address: str, model: str, x: Array, expected: Array, start: float, seconds: float
) -> Tally:
    is_right = partial(_agrees, expected=expected)
    tally = Tally()
    with triton.InferenceServerClient(address) as client:
        # The load is already steady when counting starts.
        while time.monotonic() < start:
            Tally().ask(client, model, x, is_right)
        while time.monotonic() < start + seconds:
            tally.ask(client, model, x, is_right)
    return tally


def small_client(address: str, seed: int, count: int, mixed: bool) -> Tally:
    random, tally = np.random.default_rng(seed), Tally()
    with triton.InferenceServerClient(address) as client:
        for _ in range(count):
            rows, side = (random.integers(1, 3), random.choice(SMALL_SIDES)) if mixed else (1, 8)
            x = random.random((rows, 3, side, 8), np.float32)
            tally.ask(client, "small", x, partial(np.array_equal, x.repeat(2, 2).repeat(2, 3) + 1))
    return tally


def summarise(tallies: list[Tally]) -> Figures:
    seconds = [value for tally in tallies for value in tally.seconds]
    return {
        "answers": len(seconds),
        "wrong": sum(tally.wrong for tally in tallies),
        "lost": sum(tally.lost for tally in tallies),
        **_percentiles(seconds),
    }


def _percentiles(seconds: list[float], prefix: str = "") -> Figures:
    return {f"{prefix}p{q}_ms": 1e3 * np.percentile(seconds or [np.nan], q) for q in (50, 99)}


@contextlib.contextmanager
def serving(paths: list[Path], device: str) -> Iterator[str]:
    command = [sys.executable, "-m", "trtgraft", "serve", *map(str, paths), "--port", "0"]
    command += ["--device", device, "--contexts", str(CONTEXTS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            address = process.stdout.readline().strip().removeprefix("http://")
            while address and process.poll() is None and not _is_ready(address):
                time.sleep(0.05)
            if not address or process.poll() is not None:
                raise SystemExit("the server did not start")
            yield address
        finally:
            process.terminate()


def _is_ready(address: str) -> bool:
    with contextlib.suppress(OSError), triton.InferenceServerClient(address) as client:
        return bool(client.is_server_ready())
    return False


def metric(address: str, series: str) -> float:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics") as response:
        (value,) = re.findall(rf"^{re.escape(series)} (\S+)$", response.read().decode(), re.M)
    return float(value)


def timed_runs(session: trtgraft.Session, x: Array, seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (started := time.perf_counter()) < end:
        session.run({"x": x})
        times.append(time.perf_counter() - started)
    return times


def in_process_rate(sessions: list[trtgraft.Session], x: Array, seconds: float) -> float:
    for session in sessions * 3:
        session.run({"x": x})
    with ThreadPoolExecutor(len(sessions)) as threads:
        started = time.perf_counter()
        runs = sum(map(len, threads.map(lambda s: timed_runs(s, x, seconds), sessions)))
        return runs * len(x) / (time.perf_counter() - started)


def throughput(path: Path, address: str, pool: Pool, flags: argparse.Namespace) -> Figures:
    random = np.random.default_rng(1)
    images = random.standard_normal((flags.clients, 1, 3, flags.side, flags.side), np.float32)
    with trtgraft.Session(path, flags.device) as first, contextlib.ExitStack() as forks:
        sessions = [first, *(forks.enter_context(first.fork()) for _ in range(CONTEXTS - 1))]
        expected = [first.run({"x": image})["y"] for image in images]
        if any(_agrees(other, expected[0]) for other in expected[1:]):
            raise SystemExit("two images give the same mask, so a mix-up would go unseen")
        alone = first.time({"x": images[0]}, 0.1) if flags.device == "cuda" else [np.nan]
        # The server may batch and overlap, so the baseline is the best of doing the same.
        rates = {
            f"batch {rows} on {count}": in_process_rate(
                sessions[:count], images[0].repeat(rows, 0), flags.seconds / 6
            )
            for rows in (1, MAX_BATCH)
            for count in (1, CONTEXTS)
        }
    start = time.monotonic() + 0.7
    jobs = zip(images, expected, strict=True)
    tallies = pool.starmap(
        steady_client, [(address, path.stem, x, y, start, flags.seconds) for x, y in jobs], 1
    )
    figures = summarise(tallies)
    # A client's first counted request begins after `start`, so this errs against the server.
    rate = figures["answers"] / (max(tally.finished_at for tally in tallies) - start)
    series = f'trtgraft_batch_requests_%s{{model="{path.stem}"}}'
    run_seconds = metric(address, f'trtgraft_batch_seconds_sum{{model="{path.stem}"}}')
    share = rate / max(rates.values())
    return {
        "model_ms": np.median(alone),
        "request_mib": images[0].nbytes / 2**20,
        "response_mib": expected[0].nbytes / 2**20,
        **{f"in_process_per_s ({name})": value for name, value in rates.items()},
        "served_per_s": rate,
        "share_of_best_in_process": share,
        "mean_batch": metric(address, series % "sum") / metric(address, series % "count"),
        "mean_busy_contexts": rate * run_seconds / metric(address, series % "sum"),
        **figures,
        "met": share >= 0.8 and not np.median(alone) < 2,
    }


def latency(path: Path, address: str, pool: Pool, flags: argparse.Namespace) -> Figures:
    with trtgraft.Session(path, flags.device) as session:
        x = np.ones((1, 3, 8, 8), np.float32)
        # A slow first run could otherwise be the whole baseline, and flatter the server.
        session.run({"x": x})
        times = timed_runs(session, x, flags.seconds / 8)
    direct = _percentiles(times[len(times) // 10 :], "in_process_")
    pool.apply(small_client, (address, 0, 100, False))
    figures = summarise([pool.apply(small_client, (address, 1, flags.requests // 20, False))])
    return {**direct, **figures, "added_ms": figures["p50_ms"] - direct["in_process_p50_ms"]}


def soak(address: str, pool: Pool, flags: argparse.Namespace) -> Figures:
    def load(first_seed: int, total: int) -> list[Tally]:
        count = -(-total // flags.clients)
        jobs = [(address, first_seed + index, count, True) for index in range(flags.clients)]
        return pool.starmap(small_client, jobs, 1)

    def memory() -> tuple[float, float]:
        device = _device_memory_in_use() if flags.device == "cuda" else 0
        return metric(address, "process_resident_memory_bytes") / 2**20, device / 2**20

    # Each new batch shape is set up once. Growth is what remains after that.
    warm_up = summarise(load(0, flags.requests // 5))
    before, started = memory(), time.monotonic()
    figures = summarise(load(flags.clients, flags.requests))
    seconds, after = time.monotonic() - started, memory()
    host, device = np.subtract(after, before)
    return {
        **figures,
        "wrong": figures["wrong"] + warm_up["wrong"],
        "lost": figures["lost"] + warm_up["lost"],
        "served_per_s": figures["answers"] / seconds,
        "host_mib": after[0],
        "host_growth_mib": host,
        "device_growth_mib": device,
        "met": host <= GROWTH_ALLOWED_MIB and device <= 0,
    }


def _device_memory_in_use() -> int:
    """Of the whole GPU, as a container cannot always ask by process. Nothing else may run on it."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) << 20


def parse_flags() -> argparse.Namespace:
    phases = ["throughput", "latency", "soak"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phases", nargs="*", help=f"any of {phases}, or only build")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--work", type=Path, help="keeps the engines for the next run")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=3.0, help="of load, for the throughput")
    parser.add_argument("--requests", type=int, default=20_000, help="in the soak")
    parser.add_argument("--side", type=int, default=512, help="of the large model's image")
    parser.add_argument("--depth", type=int, default=48, help="of the large model")
    parser.add_argument("--channels", type=int, default=256, help="of the large model")
    parser.add_argument("--json", type=Path, help="also writes the figures here")
    flags = parser.parse_args()
    flags.phases = flags.phases or phases
    if unknown := set(flags.phases) - {*phases, "build"}:
        parser.error(f"unknown phase: {', '.join(unknown)}")
    return flags


def measure(flags: argparse.Namespace, work: Path, pool: Pool) -> Iterator[tuple[str, Figures]]:
    wanted, paths = set(flags.phases), {}
    if wanted & {"build", "throughput"}:
        image = (3, flags.side, flags.side)
        paths["large"] = prepare(
            work / f"large-{flags.side}-{flags.depth}-{flags.channels}",
            segmenter(flags.side, flags.depth, flags.channels),
            (1, *image),
            (MAX_BATCH, *image),
            flags.device,
        )
    if wanted & {"build", "latency", "soak"}:
        largest = (MAX_BATCH, 3, max(SMALL_SIDES), 8)
        paths["small"] = prepare(work / "small", doubler(), (1, 3, 8, 8), largest, flags.device)
    if wanted == {"build"}:
        return
    with serving(list(paths.values()), flags.device) as address:
        if "latency" in wanted:
            yield "latency", latency(paths["small"], address, pool, flags)
        # Before the large requests, whose freed memory would hide a leak.
        if "soak" in wanted:
            yield "soak", soak(address, pool, flags)
        if "throughput" in wanted:
            yield "throughput", throughput(paths["large"], address, pool, flags)


def main() -> None:
    flags = parse_flags()
    results = {}
    # The baseline and the clients get the same allocator settings as the server.
    keep_freed_memory()
    # The clients fork before this process touches CUDA, and leave Ctrl-C to it.
    clients = multiprocessing.get_context("fork")
    with (
        clients.Pool(flags.clients, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool,
        tempfile.TemporaryDirectory() as scratch,
    ):
        work = flags.work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        for phase, figures in measure(flags, work, pool):
            faults = figures["wrong"] + figures["lost"]
            figures["met"] = bool(figures.get("met", True)) and not faults
            results[phase] = figures
            print(phase)
            for name, value in figures.items():
                print(f"  {name:38}{round(value, 3) if isinstance(value, float) else value}")
            sys.stdout.flush()
    if flags.json:
        flags.json.write_text(json.dumps(results, indent=2))
    sys.exit(0 if all(figures["met"] for figures in results.values()) else 1)


if __name__ == "__main__":
    main()
