BIN := .venv/bin

.PHONY: demo test test-all test-previous lint bench

demo: .venv/installed
	$(BIN)/admission demo

test: .venv/installed
	$(BIN)/pytest -m "not slow"

test-all: .venv/installed
	$(BIN)/pytest

test-previous:
	test -d .venv-previous || uv venv --python ">=3.11,<3.15" .venv-previous
	uv pip install --python .venv-previous/bin/python --compile-bytecode vllm==0.35.0 -e ".[dev]"
	.venv-previous/bin/pytest -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	uv pip install --python $(BIN)/python --compile-bytecode -e ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

# Without compiled bytecode, each engine takes much longer to start.
.venv/installed: pyproject.toml
	test -d .venv || uv venv --python ">=3.11,<3.15" .venv
	uv pip install --python $(BIN)/python --compile-bytecode -e ".[dev]"
	touch $@
