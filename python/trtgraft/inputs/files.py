"""Reads arrays and pictures. Nothing is unpickled, since that would run code from the file."""

import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from trtgraft.errors import InputError

Sample = NDArray[Any] | Image.Image


# Pillow also claims videos, HDF5 and PostScript, which in a folder of pictures are strays.
_FOLDER_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "MPO", "PNG", "PPM", "TIFF", "WEBP")
# Pillow would clip these to a byte, or keep only the top one.
_DEEP = re.compile(r";16[BLN]")


def names_picture(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in _FOLDER_FORMATS


def files_in(folder: Path, *, arrays: bool = True) -> list[Path]:
    """The pictures in a folder, and its arrays too if so told, by name."""
    others = (".npz", ".npy") if arrays else ()
    visible = (path for path in folder.iterdir() if path.name[0] != ".")
    named = (path for path in visible if names_picture(path) or path.suffix.lower() in others)
    if not (files := [path for path in named if not path.is_dir()]):
        kinds = ".npz file, .npy file or picture" if arrays else "picture"
        raise InputError(f"The folder {folder} holds no {kinds}.")
    return sorted(files)


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz" or zipfile.is_zipfile(path)


def read_archive(path: Path) -> dict[str, NDArray[Any]]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                with archive.open(member) as stream:
                    label = f"{path}: cannot read '{member}'"
                    arrays[member.removesuffix(".npy")] = _read_array(stream, label)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a whole .npz file; write one with numpy.savez(file, name=array)"
        ) from error
    return arrays


def read_sample(path: Path) -> Sample:
    """An .npy file's array, or any other file's picture, upright."""
    with path.open("rb") as stream:
        if path.suffix.lower() == ".npy":
            return _read_array(stream, f"Cannot read {path}")
        return read_picture(stream, str(path), arrays=True)


def read_picture(
    stream: IO[bytes],
    label: str,
    formats: Sequence[str] | None = None,
    admit: Callable[[int, int], None] = lambda width, height: None,
    *,
    arrays: bool = False,
) -> Image.Image:
    """The picture, upright. `admit` may refuse its size before any pixel is decoded.

    With `arrays` the caller takes those too, which an error then suggests.
    """
    try:
        picture = Image.open(stream, formats=None if formats is None else list(formats))
        admit(*picture.size)
        if picture.mode[0] in "IF" or any(map(_is_deep, picture.tile)):
            advice = " Give it as an .npy file." if arrays else ""
            raise InputError(f"{label} has more than 8 bits to a channel.{advice}")
        return ImageOps.exif_transpose(picture)
    except UnidentifiedImageError:
        others = "an .npz file, an .npy file or " if arrays else ""
        kinds = f"{' or '.join(formats)} " if formats else ""
        raise InputError(f"{label} is not {others}a {kinds}picture.") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each decoder has its own errors for a damaged file.
        raise InputError(f"Cannot read the picture {label}: {error}") from error


def _is_deep(tile: Any) -> bool:
    decoder, _, _, settings = tile
    # A PPM's settings end in its largest level.
    if decoder.startswith("ppm") and isinstance(settings[-1], int):
        return bool(settings[-1] > 255)
    return bool(_DEEP.search(str(settings)))


def _read_array(stream: IO[bytes], label: str) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError as error:
        cause = (
            "it holds pickled objects, which are never read" if "pickle" in str(error) else error
        )
        raise InputError(f"{label} as an array: {cause}") from error
    # NumPy saves bfloat16 as two raw bytes.
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array
