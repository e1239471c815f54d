# Each target sets up what it needs in .venv. With VENV= (empty) it uses $(PYTHON) as it is, and installs nothing.
PYTHON ?= python3
VENV ?= .venv
PLATFORM ?= cpu
ARGS ?=
TRITON_VERSION := 3.7.1
TORCHTITAN_VERSION := 0.3.0

ifeq ($(VENV),)
RUN := $(PYTHON)
export PYTHONPATH := $(CURDIR):$(CURDIR)/platforms$(if $(PYTHONPATH),:$(PYTHONPATH))
else
RUN := $(VENV)/bin/python
RUNTIME := $(VENV)/.runtime
DEV := $(VENV)/.dev
BENCH := $(VENV)/.bench
export PATH := $(abspath $(VENV))/bin:$(PATH)
endif
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# Tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(RUN) -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench gpu test-torch-npu test-triton test-clients test-slow test-second-device test-cluster lint-workflows
.NOTPARALLEL:

# Train a small model on 2 ranks. On a host with one GPU they share it.
demo: $(RUNTIME)
	HYPER_PARALLEL_SHARE_GPUS=1 $(RUN) -m hyper_parallel train configs/tiny.yaml --nproc 2 $(ARGS)

# PLATFORM is cpu, sim, cuda or ascend. The last two are simulated where there is no such hardware.
test: $(DEV)
	$(RUN) -m pytest --platform=$(PLATFORM) $(ARGS)

test-slow: $(DEV)
	$(RUN) -m pytest --slow $(ARGS)

lint: $(DEV)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	lint-imports

bench: $(BENCH)
	$(RUN) -m benchmarks $(ARGS)

# All GPU tests and benchmarks. Each part runs whatever came of the others, and the limits add up to 590 s.
gpu: $(DEV)
	@export HYPER_PARALLEL_PLATFORM=cuda HYPER_PARALLEL_SHARE_GPUS=1; status=0; set -x; \
	timeout 50 $(RUN) -m hyper_parallel check --nproc 2 || status=1; \
	timeout 300 $(RUN) -m pytest --need-hardware || status=1; \
	timeout 240 $(RUN) -m benchmarks || status=1; \
	exit $$status

# torch-npu and Triton change how torch starts, so each gets an environment of its own.
test-torch-npu: .venv-torch-npu/.ready
	TORCH_DEVICE_BACKEND_AUTOLOAD=0 .venv-torch-npu/bin/python -m pytest tests/backends/torch_npu_wheel.py $(ARGS)

test-triton: .venv-triton/.ready
	.venv-triton/bin/python -m pytest tests/optim/test_triton*.py $(ARGS)

# Jobs of several torchrun agents, whose workers and hosts fail.
test-cluster: $(DEV)
	$(RUN) -m pytest tests/cluster/failing_jobs.py $(ARGS)

# Needs a C++ compiler.
test-second-device: build/second_device/libsecond_device.so
	PYTHONPATH="$(CURDIR)/$(<D):$${PYTHONPATH:-$(CURDIR)}" $(RUN) -m pytest --platform=second tests/second_device/on_the_device.py $(ARGS)

build/second_device/libsecond_device.so: tests/second_device/device.cpp $(DEV)
	$(RUN) -m tests.second_device.build $(@D)

# Other people's libraries, as released.
test-clients: .venv-clients/.ready
	.venv-clients/bin/python -m pytest tests/clients $(ARGS)

lint-workflows:
	@command -v actionlint >/dev/null || test -x .venv-actionlint/bin/actionlint || \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-actionlint" --channel conda-forge actionlint
	PATH="$$PATH:$(CURDIR)/.venv-actionlint/bin" actionlint .github/workflows/*.yml

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(INSTALL) --editable '.[dev,hf,tensorboard,wandb]'
	touch $(VENV)/.runtime $@

$(VENV)/.bench: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(INSTALL) --editable '.[bench]'
	touch $@

.venv-torch-npu/.ready: PACKAGE = $(subst torch,torch-npu,$(shell grep '^torch==' constraints.txt))
.venv-triton/.ready: PACKAGE = triton==$(TRITON_VERSION)
.venv-clients/.ready: PACKAGE = torchtitan==$(TORCHTITAN_VERSION) triton==$(TRITON_VERSION)
.venv-clients/.ready: tests/clients/requirements.txt

# It sees the main environment's packages, so torch is not downloaded again.
.venv-%/.ready: $(DEV) Makefile
	$(RUN) -m venv --clear --without-pip $(@D)
	$(RUN) -c 'import sysconfig; print(f"import site; site.addsitedir({sysconfig.get_paths()['\''purelib'\'']!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(@D)/bin/python -m pip install --quiet --no-deps $(PACKAGE)
	$(foreach file,$(filter %.txt,$^),$(@D)/bin/python -m pip install --quiet --no-warn-conflicts -c constraints.txt -r $(file))
	touch $@
