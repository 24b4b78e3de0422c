PYTHON ?= python3

.PHONY: demo test test-slow test-vllm

demo: .venv/installed
	.venv/bin/tilegate demo

# Tests run side by side, so torch's own threads would only spin in each other's way.
test: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports
	OMP_NUM_THREADS=1 .venv-test/bin/pytest -n auto --maxprocesses 8 --dist worksteal

test-slow: .venv-test/installed
	OMP_NUM_THREADS=1 .venv-test/bin/pytest -n auto --maxprocesses 8 --dist worksteal --slow -m slow

test-vllm: .venv-vllm/with-vllm
	OMP_NUM_THREADS=1 .venv-vllm/bin/pytest tests/compat/vllm tests/compat/test_fla_backend.py

.venv-vllm/with-vllm: .venv-vllm/installed
	$(@D)/bin/pip install --quiet --no-deps vllm==0.35.0
	touch $@

# The demo has an environment of its own, because it needs no torch.
.venv/installed: PACKAGE = .
.venv-test/installed: PACKAGE = .[test]
.venv-vllm/installed: PACKAGE = .[test-vllm]
.venv/installed .venv-test/installed .venv-vllm/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '$(PACKAGE)'
	touch $@
