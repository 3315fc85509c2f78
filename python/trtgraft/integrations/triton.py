"""Writes a model repository for NVIDIA's Triton Inference Server."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx_patch import atomic_write
from trtgraft._library import autoload_library_path, library_path
from trtgraft.errors import InputError
from trtgraft.runtime import TensorSpec
from trtgraft.runtime.engine import Engine, Port
from trtgraft.serving.metadata import VERSION, model_config

_ENUM_FIELDS = ("data_type", "format", "kind")


def engine_signature(
    plan: bytes, allow_host_code: bool
) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """The inputs and outputs as Triton sees them: a Session widens what TensorRT narrowed."""

    def stored(port: Port) -> TensorSpec:
        if port.on_host:
            raise InputError(
                f"{port.spec.name!r} is a shape tensor, and Triton's configuration for those "
                "must be written by hand"
            )
        return replace(port.spec, dtype=port.stored)

    engine = Engine(plan, "the engine", allow_host_code)
    return [stored(port) for port in engine.inputs], [stored(port) for port in engine.outputs]


def triton_config(
    name: str,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    *,
    max_batch: int,
    instances: int,
) -> str:
    """The text of ``config.pbtxt``."""
    if name in ("", ".", "..") or "/" in name:
        raise InputError(f"{name!r} cannot name a model's folder")
    config = model_config(name, inputs, outputs, "cuda", max_batch=max_batch, contexts=instances)
    for tensor in (*config["input"], *config["output"]):
        if 0 in tensor["dims"] or not (tensor["dims"] or max_batch):
            raise InputError(f"Triton takes no scalar or empty tensor, as {tensor['name']!r} is")
        if not tensor["dims"]:
            # Triton's way to say that a tensor has only the batch axis.
            tensor.update(dims=[1], reshape={"shape": []})
    return "".join(f"{line}\n" for line in _text_format(config))


def write_repository(folder: Path, name: str, plan: bytes, config: str) -> None:
    """Adds one model. Triton reads every subfolder as a model, so the libraries lie at the top."""
    files = {
        folder / path.name: path.read_bytes() for path in (library_path(), autoload_library_path())
    }
    files[folder / name / VERSION / "model.plan"] = plan
    files[folder / name / "config.pbtxt"] = config.encode()
    (folder / name / VERSION).mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        with atomic_write(path) as file:
            file.write(content)


def start_command(folder: Path, *, embedded_plugins: bool = False) -> str:
    folder = folder.resolve()
    setting = f"plugins={folder / autoload_library_path().name}"
    if embedded_plugins:
        # This is Triton's only switch for engines that carry code, and they bring their plugins.
        setting = "version-compatible=true"
    return shlex.join(
        [
            "tritonserver",
            f"--model-repository={folder}",
            # Left to complete the configuration, Triton may turn batching on.
            "--disable-auto-complete-config",
            f"--backend-config=tensorrt,{setting}",
        ]
    )


def _text_format(message: dict[str, Any]) -> Iterator[str]:
    for field, value in message.items():
        items = value if isinstance(value, list) else [value]
        if items and isinstance(items[0], dict):
            for item in items:
                yield f"{field} {{"
                yield from (f"  {line}" for line in _text_format(item))
                yield "}"
        else:
            text = value if field in _ENUM_FIELDS else json.dumps(value, ensure_ascii=False)
            yield f"{field}: {text}"
