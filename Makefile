MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PORT ?= 8000
PYTHON ?= python3

BIN := $(CURDIR)/.venv/bin
# pip would byte-compile on one core. The tests compile the little of the dev packages that they use.
unexport PYTHONDONTWRITEBYTECODE
PIP := PATH="$(BIN):$$PATH" "$(BIN)/python" -m pip install --quiet --no-compile --constraint requirements.lock
EDITABLE := $(PIP) --no-build-isolation --editable
NATIVE := $(shell find engine -name '*.cpp' -o -name '*.h')
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')

.PHONY: serve install test pytest lint format lock

serve: .venv/runtime
	exec "$(BIN)/stoker" serve --model "$(MODEL)" --port "$(PORT)" $(FLAGS)

install: .venv/runtime .venv/dev

test: install
	$(MAKE) --jobs 2 --output-sync --no-print-directory lint pytest

pytest: install
	"$(BIN)/pytest" -q --numprocesses 2 --dist loadfile

lint: install build/source/stoker
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/clang-format" --dry-run --Werror $(NATIVE)
	"$(BIN)/mypy"
	PYTHONPATH=build/source "$(BIN)/lint-imports" --no-cache

format: install
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format
	"$(BIN)/clang-format" -i $(NATIVE)

# Records the versions in .venv. Torch pins its own CUDA libraries and Triton.
lock:
	"$(BIN)/python" -m pip freeze --exclude-editable --exclude triton | sed 's/+.*//' \
		| grep -v -P '^(cuda-|nvidia-(?!ml-py))' > requirements.lock

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/runtime: .venv/pyvenv.cfg pyproject.toml requirements.lock CMakeLists.txt $(NATIVE)
	@echo "Installing into .venv and compiling the kernels; the first time takes a few minutes."
	$(PIP) cmake nanobind ninja scikit-build-core
	$(EDITABLE) ".$(if $(HAS_GPU),[cuda])"
	"$(BIN)/python" -m compileall -qq -j 0 .venv/lib cli engine frontend ipc workers || true # torch has files for newer Pythons
	touch $@

# The cuda back end's tests run FlashInfer's Python half on the CPU, which needs none of the
# gigabytes that it declares.
.venv/dev: .venv/runtime
	$(EDITABLE) ".[dev]"
ifeq ($(shell uname -s),Linux)
	$(PIP) --no-deps flashinfer-python apache-tvm-ffi nvidia-ml-py
	"$(BIN)/python" -c "import triton" 2>/dev/null || $(PIP) --no-deps triton==3.8.0
endif
	touch $@

# mypy and import-linter need a real folder named after the package.
build/source/stoker:
	mkdir -p build/source
	ln -s ../.. $@
