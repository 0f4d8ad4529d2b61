BIN := .venv/bin

# Mirrors of the Hub often have this set to years, which overflows in httpcore2.
export HF_HUB_ETAG_TIMEOUT := 600
# Without compiled bytecode, each engine takes much longer to start.
unexport PYTHONDONTWRITEBYTECODE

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
	test -d .venv-previous || uv venv --python 3.12 .venv-previous
	uv pip install --python .venv-previous/bin/python vllm==0.35.0 -e ".[dev]"
	$(call run_tests,.venv-previous/bin,-m "not slow")

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	uv pip install --python $(BIN)/python -e ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

upgrade: .venv/installed
	$(BIN)/python tools/upgrade.py $(VLLM)

.venv/installed: pyproject.toml
	test -d .venv || uv venv .venv
	uv pip install --python $(BIN)/python -e ".[dev]"
	touch $@
