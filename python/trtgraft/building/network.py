"""From a prepared model to TensorRT's network and its optimisation profile."""

from __future__ import annotations

import time
from typing import Any

from onnx_patch import PatchResult
from onnx_patch.graph.profile import Profile
from onnx_patch.graph.protos import serialised
from trtgraft.building.failures import parse_failure, refuse_misread
from trtgraft.errors import InputError
from trtgraft.tensorrt import TensorRT


def parse(tensorrt: TensorRT, builder: Any, prepared: PatchResult) -> Any:
    """The parser has the last word on what the table says it refuses: it may be a newer one."""
    refuse_misread(tensorrt, prepared)
    trt = tensorrt.module
    flags = 0
    if tensorrt.release.is_8_6:
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    elif tensorrt.release.is_strongly_typed and hasattr(
        trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"
    ):
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(flags)
    parser = trt.OnnxParser(network, tensorrt.log.logger)
    started, thrown = time.monotonic(), ""
    with serialised(prepared.model) as source:
        try:
            if (parser.parse if isinstance(source, bytes) else parser.parse_from_file)(source):
                return network
        except (RuntimeError, ValueError, IndexError) as error:
            # 8.6's parser lets C++ exceptions through.
            thrown = str(error)
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    raise parse_failure(tensorrt, prepared, started, errors, thrown)


def add_profile(builder: Any, network: Any, config: Any, profile: Profile, values: Profile) -> None:
    inputs = list(map(network.get_input, range(network.num_inputs)))
    outputs = list(map(network.get_output, range(network.num_outputs)))
    deciding = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    # Outputs count too: 8.6 cannot describe an engine with a data-dependent one and no profile.
    if not deciding and not any(-1 in tuple(tensor.shape) for tensor in inputs + outputs):
        return
    if missing := [name for name in deciding if name not in values]:
        raise InputError(
            f"The values of input {' and '.join(map(repr, missing))} decide a shape inside the "
            "model. If it is a list of integers, give their range in place of a shape "
            f"(--max-shapes {missing[0]}:512x512). Otherwise make it a constant."
        )
    ranges = builder.create_optimization_profile()
    for name in (tensor.name for tensor in inputs):
        if name in deciding:
            ranges.set_shape_input(name, *map(list, values[name]))
        else:
            ranges.set_shape(name, *profile[name])
    config.add_optimization_profile(ranges)
