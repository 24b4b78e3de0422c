import pytest

pytest.register_assert_rewrite(f"{__package__}.checks")

from .places import GPUS, PLACES  # noqa: E402


@pytest.fixture(params=PLACES)
def run(request):
    """`run("moe", x=..., ...)` takes NumPy arrays and returns a tuple of them, wherever it computes."""
    return request.param


@pytest.fixture(params=GPUS)
def gpu(request):
    return request.param
