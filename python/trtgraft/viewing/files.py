"""Writes ``.npz`` files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


def write_arrays(path: Path, arrays: "Mapping[str, NDArray[Any]]") -> None:
    """As ``numpy.savez``, but atomic, and an array may have any name, such as "file"."""
    import numpy as np

    from onnx_patch import atomic_write

    with atomic_write(path) as target, zipfile.ZipFile(target, "w") as archive:
        for name, array in arrays.items():
            # The format has no bfloat16, and keeps objects only by pickle.
            portable = {"V": np.float32, "O": np.str_}.get(array.dtype.kind, array.dtype)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, np.asarray(array, portable), allow_pickle=False)
