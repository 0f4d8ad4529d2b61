BIN := .venv/bin

# The tests on the CPU testbed, then those of the GPU's own code, on the phantom.
define run_tests
	$(1)/pytest --ignore tests/gpu $(2)
	$(1)/python -m tests.phantom pytest -rfEs tests/gpu $(2)
endef

.PHONY: demo test test-all test-previous lint bench upgrade

demo: .venv/installed
	$(BIN)/admission demo

test: .venv/installed
	$(call run_tests,$(BIN),-m "not slow")

test-all: .venv/installed
	$(call run_tests,$(BIN))

test-previous:
	test -d .venv-previous || uv venv --python ">=3.11,<3.15" .venv-previous
	uv pip install --python .venv-previous/bin/python --compile-bytecode vllm==0.35.0 -e ".[dev]"
	$(call run_tests,.venv-previous/bin,-m "not slow")

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	uv pip install --python $(BIN)/python --compile-bytecode -e ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

upgrade: .venv/installed
	$(BIN)/python tools/upgrade.py $(VLLM)

# Without compiled bytecode, each engine takes much longer to start.
.venv/installed: pyproject.toml
	test -d .venv || uv venv --python ">=3.11,<3.15" .venv
	uv pip install --python $(BIN)/python --compile-bytecode -e ".[dev]"
	touch $@
