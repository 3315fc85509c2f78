"""scikit-build-core, with nvcc from PyPI when the machine has none.

TRTGRAFT_PYPI_NVCC=1 takes PyPI's in any case.
"""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_TOOLKIT = ["cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*"]


def _needs_toolkit() -> bool:
    if os.environ.get("TRTGRAFT_PYPI_NVCC") == "1":
        return True
    # The places that FindNvcc.cmake searches.
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    in_a_home = any(home and Path(home, "bin/nvcc").exists() for home in homes)
    return not (os.environ.get("CUDACXX") or shutil.which("nvcc") or in_a_home)


def _use_toolkit() -> None:
    if not _needs_toolkit():
        return
    for folder in sys.path:
        toolkit = Path(folder, "nvidia/cu13")
        if (toolkit / "bin/nvcc").exists():
            os.environ["CUDACXX"] = str(toolkit / "bin/nvcc")
            # This nvcc looks for its libraries in lib64, and the packages put them in lib.
            paths = (str(toolkit / "lib"), os.environ.get("LIBRARY_PATH"))
            os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
            return
    raise RuntimeError(f"There is no nvcc. Install it with: pip install '{_TOOLKIT[0]}'")


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _TOOLKIT * _needs_toolkit()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _TOOLKIT * _needs_toolkit()


def build_wheel(*arguments: Any, **options: Any) -> str:
    _use_toolkit()
    return build.build_wheel(*arguments, **options)


def build_editable(*arguments: Any, **options: Any) -> str:
    _use_toolkit()
    return build.build_editable(*arguments, **options)
