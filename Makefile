PYTHON ?= python3
BIN = .venv/bin
BENCHMARKS ?= graphs maps texts edges habits screening decoding scaling identifying training variable_heads features conditions

.PHONY: study test lint reference benchmark benchmark-gpu

study: .venv/installed
	$(BIN)/carrylens study --preset quick

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/installed-dev
	WRITE_REFERENCE=1 $(BIN)/pytest tests/test_reference.py

benchmark: .venv-peers/installed
	for name in $(BENCHMARKS); do .venv-peers/bin/python benchmarks/$$name.py || exit; done

benchmark-gpu: .venv/installed
	$(BIN)/python benchmarks/gpu.py $(GPU_FLAGS)

.venv-peers/installed: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
