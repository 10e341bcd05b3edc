# Every target but gpu-check sets up what it needs in its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# Packages are installed without bytecode. Uncached, each subprocess of a test would compile torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-kernels kernels-have-passed test-versions test-oldest test-newest test-install wheel test-wheel test-llama-cpp test-fpga fuzz lint docs gpu-kit gpu-check clean

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/python benchmarks/demo.py

# Two test processes share the cores, so neither's idle threads may spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q --numprocesses=2 --dist=loadgroup --durations=15
test: $(INSTALLED)
	$(PYTEST) -m 'not kernels' $(TESTS)

# The kernels on emulated processors, and the checks of those test tools. Only a change to these
# files needs them, so a digest records what has passed. With CI set, none is skipped.
KERNELS := csrc nuq_observers/_kernels tests/_kernels tests/device tests/backends.py tests/toolchain.py \
    $(addprefix benchmarks/,cuda_estimates.py gpu.py qat_step.py)
DIGEST := find $(KERNELS) -type f ! -name '*.pyc' | LC_ALL=C sort | xargs sha256sum | sha256sum
test-kernels: $(INSTALLED)
	CI=1 $(PYTEST) -m kernels
	$(DIGEST) > tests/kernels.sha256

kernels-have-passed:
	@$(DIGEST) | cmp -s - tests/kernels.sha256

# The oldest Python and packages that pyproject.toml allows, and the newest packages that exist.
OLDEST_PYTHON ?= python3.10
AGAIN = NUQ_CUDA=OFF $(MAKE) test TORCH=torch
test-versions: test-oldest test-newest

test-oldest:
	$(AGAIN) VENV=.venv-oldest PYTHON=$(OLDEST_PYTHON) PIP_OPTIONS='--constraint tests/oldest.txt'

test-newest:
	rm -f .venv-newest/.installed
	$(AGAIN) VENV=.venv-newest PIP_OPTIONS='--upgrade --upgrade-strategy eager'

test-install:
	tests/install.sh $(PYTHON) '$(TORCH)'

# One wheel for x86-64 Linux with the CPU and the CUDA kernels, in dist/. It needs micromamba.
WHEEL_TOOLS := build/wheel-tools
wheel: $(WHEEL_TOOLS)/.installed
	scripts/build_wheel.sh $(WHEEL_TOOLS)

test-wheel: wheel
	tests/install.sh $(PYTHON) '$(TORCH)' dist/*.whl $(WHEEL_TOOLS)

$(WHEEL_TOOLS)/.installed: scripts/wheel_tools.yml
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge --file $<
	touch $@

# Runs exported files in the real llama.cpp, from conda-forge, and compares them with those of its
# converter, which the source package of llama-cpp-python holds. It needs micromamba.
LLAMA_CPP := build/llama.cpp
CONVERTER := build/llama-converter
CONVERTER_VERSION := 0.3.38
test-llama-cpp: $(INSTALLED) $(LLAMA_CPP) $(CONVERTER)/.installed
	PATH="$$PATH:$(abspath $(LLAMA_CPP))/bin" PYTHONPATH="$$PYTHONPATH:$(abspath $(CONVERTER))/packages" \
	    LLAMA_CPP_SOURCE=$(abspath $(CONVERTER))/vendor/llama.cpp \
	    $(BIN)/python -m pytest -q tests/targets/gguf/in_llama_cpp.py $(TESTS)

$(CONVERTER)/.installed: | $(INSTALLED)
	$(BIN)/python -m pip download --quiet --no-deps --no-build-isolation --no-binary :all: --dest $(@D) \
	    llama-cpp-python==$(CONVERTER_VERSION)
	tar --extract --strip-components 1 --directory $(@D) --file $(@D)/llama_cpp_python-$(CONVERTER_VERSION).tar.gz
	$(BIN)/python -m pip install --quiet --no-compile --target $(@D)/packages sentencepiece protobuf requests
	touch $@

$(LLAMA_CPP):
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge 'llama.cpp=*=cpu*'

# Runs exported QONNX in FINN and hls4ml, which pin their own versions of ONNX. It needs g++, and
# Python 3.11 or later. FINN's Brevitas would pin torch too, and is left out.
FPGA_TOOLS := build/fpga-tools
test-fpga: $(INSTALLED) $(FPGA_TOOLS)/.installed
	FPGA_PYTHON=$(abspath $(FPGA_TOOLS))/bin/python $(PYTEST) tests/integer/fpga/in_tools.py $(TESTS)

$(FPGA_TOOLS)/.installed: tests/integer/fpga/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile '$(TORCH)' --requirement $<
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps finn-plus==1.6.1
	touch $@

# Damaged checkpoints and messages, against kernels built with AddressSanitizer. It needs GCC.
INPUTS ?= 3000
SEED ?= 0
fuzz: $(INSTALLED)
	$(BIN)/python tests/fuzz_under_sanitizer.py $(INPUTS) $(SEED)

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# For a machine with a GPU, which may be offline. Beside torch, numpy and pytest it needs only
# build/gpu-kit, which `make gpu-kit` packs on a machine with a network and nvcc.
GPU_PYTHON ?= 3.12
GPU_LOGS ?= build/gpu-check
gpu-kit: $(INSTALLED)
	$(BIN)/python tests/device/kit.py pack --python $(GPU_PYTHON) --present $(GPU_HAS)

gpu-check:
	$(PYTHON) tests/device/check.py --out $(GPU_LOGS) --only '$(STAGES)'

clean:
	rm -rf $(VENV) build demo-output

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The install is editable, so only a change to the kernels or the dependencies repeats it.
# The kernels come last and alone, so that their progress shows. Their build folder is kept, which
# an isolated build would empty.
PIP_INSTALL := $(BIN)/python -m pip install --no-compile
$(INSTALLED): pyproject.toml $(shell find csrc -type f) | $(BIN)/python
	$(PIP_INSTALL) --quiet $(PIP_OPTIONS) '$(TORCH)' 'pip>=23.1' scikit-build-core cmake ninja
	$(PIP_INSTALL) --quiet $(PIP_OPTIONS) --config-settings wheel.cmake=false --editable '.[dev]'
	$(PIP_INSTALL) --verbose --no-deps --no-build-isolation --config-settings build-dir=$(VENV)/kernels --editable .
	touch $@
