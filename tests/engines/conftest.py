import pytest

from trtgraft import cuda
from trtgraft.tensorrt import find_tensorrt, installed_kinds


@pytest.fixture(scope="package", autouse=True)
def warm_builder():
    """TensorRT loads its kernel library again whenever no builder is alive."""
    if (
        not cuda.is_available()
        or "tensorrt" not in installed_kinds()
        or find_tensorrt().can_build()
    ):
        yield None
        return
    with cuda.current_context():
        yield find_tensorrt().module.Builder(find_tensorrt().log.logger)
