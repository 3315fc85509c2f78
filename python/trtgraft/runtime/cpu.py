"""The CPU back end of a Session."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_patch import PatchResult
from onnx_patch.graph.profile import tied_axes
from onnx_patch.graph.protos import fed_inputs
from trtgraft import cuda
from trtgraft.building.job import job_of_model
from trtgraft.building.metadata import recorded_options
from trtgraft.building.options import BuildOptions
from trtgraft.errors import InputError
from trtgraft.runtime.interpreter import Program
from trtgraft.runtime.specs import host_array, input_specs, spec_of, with_masks_cut


class CpuRunner:
    """Holds no state between runs, so one serves every fork."""

    def __init__(self, prepared: PatchResult, options: BuildOptions) -> None:
        if options.precision == "bf16":
            raise InputError("ONNX Runtime has no bf16 arithmetic on the CPU. Use fp32 or fp16.")
        patched = prepared.model
        self.inputs = input_specs(patched, prepared.profile)
        self.job = job_of_model(patched)
        self.built_with: dict[str, Any] | None = recorded_options(options)
        self.outputs, self._masks = with_masks_cut(map(spec_of, patched.graph.output), self.job)
        self._program = Program(patched.graph, patched)
        self._tied_axes = [
            (value.name, index, axis.dim_param)
            for value in fed_inputs(patched.graph)
            for index, axis in enumerate(value.type.tensor_type.shape.dim)
            if axis.dim_param in tied_axes(value)
        ]

    def run(self, values: Sequence[Any], stream: Any) -> dict[str, Any]:
        if stream is not None:
            raise InputError("A session on the CPU takes no stream.")
        feeds = {}
        for spec, value in zip(self.inputs, values, strict=True):
            if cuda.is_device_array(value):
                raise InputError(f"Input {spec.name!r} is on the GPU, and the session on the CPU.")
            feeds[spec.name] = array = host_array(value, spec)
            spec.check(array.dtype, array.shape)
        self._check_tied_axes(feeds)
        results = list(self._program.run(feeds))
        if self._masks:
            counts, masks = (results[index] for index in self._masks)
            is_found = np.arange(counts.max(initial=0)) < counts.reshape(-1, 1)
            results[self._masks[1]] = masks[:, : is_found.shape[1]] * is_found[..., None, None]
        # A result may be a feed or a weight passed through, which the caller must not share.
        return {
            spec.name: np.array(result, order="C")
            for spec, result in zip(self.outputs, results, strict=True)
        }

    def _check_tied_axes(self, feeds: dict[str, Any]) -> None:
        seen: dict[str, tuple[str, int]] = {}
        for name, index, axis in self._tied_axes:
            extent = feeds[name].shape[index]
            first, expected = seen.setdefault(axis, (name, extent))
            if extent != expected:
                raise InputError(
                    f"The model's axis {axis!r} is {expected} in input {first!r} but {extent} in "
                    f"input {name!r}. If they may differ, give them different ranges."
                )

    def start(self, values: Sequence[Any]) -> Callable[[], dict[str, Any]]:
        results = self.run(values, None)
        return lambda: results

    def fork(self) -> CpuRunner:
        return self

    def close(self) -> None:
        """Nothing needs releasing in order."""
