import pytest

pytest.register_assert_rewrite(f"{__package__}.calls")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
