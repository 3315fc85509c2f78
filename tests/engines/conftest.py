import pytest

from trtgraft import cuda
from trtgraft.hosts import find_host, installed_hosts


@pytest.fixture(scope="package", autouse=True)
def warm_builder():
    """TensorRT loads its kernel library again whenever no builder is alive."""
    if not cuda.is_available() or "tensorrt" not in installed_hosts() or find_host().can_build():
        yield None
        return
    with cuda.current_context():
        yield find_host().module.Builder(find_host().log.logger)
