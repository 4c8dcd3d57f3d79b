PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.installed
CUDA_PYTHON ?= $(BIN)/python
PROGRAMS ?= 50000

.PHONY: demo test test-cuda fuzz test-matrix check-install lint typecheck bench bench-compare

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m "not slow"
	TREETRACE_CHECK_MEMO=1 $(BIN)/python -m pytest -q -n 2 tests/test_scenarios.py tests/test_training.py \
		-k "not watch and (tensors or models or differences or training)"

# It needs a CUDA build of torch: make test-cuda CUDA_PYTHON=/path/to/python
test-cuda:
	$(CUDA_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device.")'
	$(CUDA_PYTHON) -m pytest -q -m cuda

# The long form of the searches for differences. TARGETS is any of eager, aot_eager and export; all by default.
fuzz: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m slow
	TREETRACE_SAMPLES=4 $(BIN)/python -m pytest -q -n 2 tests/test_kernels.py
	$(BIN)/python tests/programs.py 0 5000
	$(BIN)/python tests/gradient_programs.py 0 5000
	$(BIN)/python tests/fuzzing.py 0 $(PROGRAMS) $(TARGETS)

# For example: make test-matrix VERSIONS="3.13 3.14" PYTEST_ARGS=tests/test_api.py
test-matrix:
	scripts/matrix.sh $(VERSIONS) -- $(PYTEST_ARGS)

check-install: $(READY)
	PYTHON=$(BIN)/python scripts/check_install.sh $(KINDS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter need the installed shape, so the five folders are linked into one package.
typecheck: $(READY)
	rm -rf build/typecheck && mkdir -p build/typecheck/treetrace
	ln -s $(abspath $(wildcard api/*.py) core plugins pytree variables) build/typecheck/treetrace
	cd build/typecheck && $(BIN)/mypy --config-file $(abspath pyproject.toml) --cache-dir $(abspath .mypy_cache) -p treetrace
	cd build/typecheck && $(BIN)/lint-imports --config $(abspath pyproject.toml) --no-cache

bench: $(READY)
	$(BIN)/python -m bench.run

bench-compare: $(READY)
	$(BIN)/python -m bench.run --compare

# torch 2.13 has no build for Python 3.15, which gets the newest torch as a dependency.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'torch==2.13.0; python_version < "3.15"'
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@
