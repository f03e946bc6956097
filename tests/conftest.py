import pytest

from tests.support import environment  # noqa: F401  (sets variables that must precede any import of torch)


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def forget_warnings():
    from dist_tiedsave.core.log import warn_once

    warn_once.cache_clear()
