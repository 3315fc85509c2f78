"""JPEG and PNG files in a request, for the inputs that take frames."""

import io

import numpy as np

from trtgraft.errors import InputError
from trtgraft.inputs.files import read_picture
from trtgraft.inputs.fitting import frame_of
from trtgraft.runtime import TensorSpec
from trtgraft.serving.refusal import RequestError, quoted
from trtgraft.serving.tensors import Array

_STARTS = (b"\xff\xd8\xff", b"\x89PNG")
_LENGTH_BYTES = 4


def is_picture(body: memoryview) -> bool:
    return bytes(body[:4]).startswith(_STARTS)


def files_in_tensor(spec: TensorSpec, shape: object, data: memoryview) -> list[memoryview]:
    """The elements of a BYTES tensor, each of which follows its length."""
    most = spec.max_shape[0] if spec.max_shape else 1
    files: list[memoryview] = []
    while len(data) and len(files) <= most:
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        if end > len(data):
            raise RequestError(f"input {spec.name!r} ends in the middle of a BYTES element")
        files.append(data[_LENGTH_BYTES:end])
        data = data[end:]
    if not 0 < len(files) <= most or shape not in ([len(files)], [len(files), 1]):
        raise RequestError(
            f"input {spec.name!r} takes 1 to {most} pictures as BYTES, in the shape [N] or [N, 1]; "
            f"it has the shape {quoted(shape)}"
        )
    return files


def decode_frames(spec: TensorSpec, files: list[memoryview]) -> Array:
    label = f"input {spec.name!r}"
    frames = [
        frame_of(
            read_picture(io.BytesIO(file), label, ("JPEG", "PNG"), spec.check_frame_size), spec
        )
        for file in files
    ]
    if len({frame.shape for frame in frames}) > 1:
        raise InputError(f"The pictures of {label} differ in size, so they cannot share a batch.")
    batch = frames[0][None] if len(frames) == 1 else np.stack(frames)
    spec.check(batch.dtype, batch.shape)
    return batch
