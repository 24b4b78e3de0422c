import pytest

from tilegate.frontend import eager

pytest.register_assert_rewrite(f"{__package__}.calls")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def operators_run(monkeypatch):
    seen, repeat = set(), eager.repeat
    monkeypatch.setattr(eager, "repeat", lambda name, *rest: seen.add(name) or repeat(name, *rest))
    return seen
