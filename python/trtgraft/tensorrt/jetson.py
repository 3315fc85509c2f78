"""On a Jetson, TensorRT and the driver come from JetPack, and pip's do not install."""

from pathlib import Path

_RELEASE_FILE = Path("/etc/nv_tegra_release")

USE_JETPACK = (
    "use JetPack's TensorRT: sudo apt install nvidia-jetpack, then install trtgraft in an "
    "environment made by /usr/bin/python3 -m venv --system-site-packages"
)


def is_jetson() -> bool:
    return _RELEASE_FILE.exists()
