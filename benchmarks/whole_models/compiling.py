"""Times a model of the catalogue under torch.compile, in fp16, channels-last, with CUDA graphs."""

import statistics

import torch

from benchmarks.whole_models import networks, weights
from benchmarks.whole_models.catalogue import MODELS
from benchmarks.whole_models.records import Entry

_WARM_UP_RUNS = 4
_ROUNDS = 7
_RUNS_PER_ROUND = 10


@torch.no_grad()
def measure(entry: Entry, small: bool) -> None:
    torch.manual_seed(0)
    network = getattr(networks, entry.model)(small).cuda()
    inputs = [torch.randn(shape).cuda() for shape in MODELS[entry.model].inputs(small).values()]
    weights.wake(network.model)
    weights.steady(network.model)
    weights.calibrate(network, inputs)
    network.half().to(memory_format=torch.channels_last)
    inputs = [x.half().contiguous(memory_format=torch.channels_last) for x in inputs]
    entry.start(shape=inputs[0].shape, level=None)
    torch.compiler.reset()
    compiled = torch.compile(network, mode="reduce-overhead")

    def milliseconds(runs: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        for _ in range(runs):
            compiled(*inputs)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / runs

    milliseconds(_WARM_UP_RUNS)
    rounds = [milliseconds(_RUNS_PER_ROUND) for _ in range(_ROUNDS)]
    entry.add(milliseconds=statistics.median(rounds))
