PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.installed
CUDA_PYTHON ?= $(PYTHON)
MODE ?= default
JOBS ?= embed classify policy
PROGRAMS ?= 50000

.PHONY: demo test test-cuda bench-cuda linked fuzz test-matrix check-install lint typecheck bench bench-compare

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m "not slow"
	TREETRACE_CHECK_MEMO=1 $(BIN)/python -m pytest -q -n 2 tests/interpreter/test_scenarios.py tests/autograd/test_training.py \
		-k "not watch and (tensors or models or differences or training)"

# These two need a CUDA build of torch, but no installing and no network: make test-cuda CUDA_PYTHON=python3
CUDA_RUN = PYTHONPATH=$(abspath build/linked)$${PYTHONPATH:+:$$PYTHONPATH} $(CUDA_PYTHON)

test-cuda: linked
	$(CUDA_RUN) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device.")'
	$(CUDA_RUN) -m pytest -q -n 4 -m cuda tests/devices/test_cuda.py tests/exports/test_export.py tests/devices/test_triton.py

bench-cuda: linked
	$(CUDA_RUN) -m bench.jobs --device cuda --mode $(MODE) -k $(JOBS)

# The five folders as one package, in the shape that an install gives them.
linked:
	rm -rf build/linked && mkdir -p build/linked/treetrace
	ln -s $(abspath $(filter-out %/__pycache__,$(wildcard api/*)) core plugins pytree variables) build/linked/treetrace

# The long form of the searches for differences. TARGETS is any of eager, aot_eager and export; all by default.
fuzz: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m slow
	TREETRACE_SAMPLES=4 $(BIN)/python -m pytest -q -n 2 tests/tensors/test_kernels.py
	$(BIN)/python tests/programs.py 0 5000
	$(BIN)/python tests/gradient_programs.py 0 5000
	$(BIN)/python tests/fuzzing.py 0 $(PROGRAMS) $(TARGETS)

# For example: make test-matrix VERSIONS="3.13 3.14" PYTEST_ARGS=tests/interface/test_api.py
test-matrix:
	scripts/matrix.sh $(VERSIONS) -- $(PYTEST_ARGS)

check-install: $(READY)
	PYTHON=$(BIN)/python scripts/check_install.sh $(KINDS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

typecheck: $(READY) linked
	cd build/linked && $(BIN)/mypy --config-file $(abspath pyproject.toml) --cache-dir $(abspath .mypy_cache) -p treetrace
	cd build/linked && $(BIN)/lint-imports --config $(abspath pyproject.toml) --no-cache

bench: $(READY)
	$(BIN)/python -m bench.run

bench-compare: $(READY)
	$(BIN)/python -m bench.run --compare

# torch 2.13 has no build for Python 3.15, which gets the newest torch as a dependency.
# pip writes the bytecode of a package that it installs, but not of an editable one.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'torch==2.13.0; python_version < "3.15"'
	$(BIN)/python -m pip install -q -e ".[dev]"
	$(BIN)/python -m compileall -q api core plugins pytree variables
	touch $@
