# Everything is installed into .venv and built in build/dev. Needs Python 3.10+ and GCC 16;
# GPU kernels are built if nvcc is on the PATH.

PYTHON ?= python3
# For `make test-frameworks`: Megatron-Core needs 3.12 or later.
FRAMEWORK_PYTHON ?= python3.12
# For `make run`, such as ARGS="qwen3-30b --json".
ARGS ?=
# CMake options, such as OPTIONS="MOEFUSE_WERROR=ON".
OPTIONS ?=

BIN := $(CURDIR)/.venv/bin
BUILD := build/dev
INSTALL := $(BIN)/pip install --quiet
NATIVE = $(shell find include src tests examples -regex '.*\.\(h\|c\|[hc]pp\|cuh?\)')
export PATH := $(BIN):$(PATH)

.PHONY: run test test-frameworks sanitize lint format clean library library-and-tests

run: library
	$(BIN)/moefuse bench $(ARGS)

test: library-and-tests .venv/test.installed
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure
	$(BIN)/pytest

test-frameworks: library-and-tests
	PYTHON=$(FRAMEWORK_PYTHON) tests/frameworks.sh

sanitize: library .venv/test.installed
	PYTHON=$(BIN)/python tests/sanitize.sh

lint: library-and-tests .venv/lint.installed
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	.ci/clang-tidy $(BUILD)

format: .venv/lint.installed
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf .venv build

library-and-tests: TESTS := ON
library-and-tests: .venv/cutlass
library library-and-tests: .venv/build.installed
	@echo "Building moefuse. The first build installs PyTorch too, and takes a few minutes."
	$(INSTALL) --no-build-isolation --editable . -Cbuild-dir=$(BUILD) \
	  $(addprefix -Ccmake.define.,MOEFUSE_TESTS=$(or $(TESTS),OFF) $(OPTIONS))

.venv/%.installed: pyproject.toml | .venv/bin/pip
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --group $*
	touch $@

# Only for its headers, against which a test checks the layout of scales.
.venv/cutlass: | .venv/bin/pip
	$(INSTALL) --no-deps --target $@ "nvidia-cutlass==4.2.*"

.venv/bin/pip:
	$(PYTHON) -m venv .venv
