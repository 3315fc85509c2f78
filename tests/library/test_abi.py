import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = [each for each in os.environ.get("TENSORRT_INCLUDE_DIR", "").split(os.pathsep) if each]
NO_HEADERS = pytest.param(None, marks=pytest.mark.skip("needs TENSORRT_INCLUDE_DIR"))


@pytest.mark.parametrize("headers", FOLDERS or [NO_HEADERS])
def test_our_declarations_agree_with_nvidias_headers(headers, tmp_path):
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    source, program = ROOT / "tests/native/abi_test.cpp", tmp_path / "abi_test"
    includes = [f"-I{folder}" for folder in (ROOT / "plugins", headers, cuda)]
    flags = ["-std=c++17", "-w", "-fno-access-control"]
    subprocess.run(["c++", *flags, *includes, source, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0
