# Each target sets up what it needs in .venv. With VENV= (empty) it uses $(PYTHON) as it is, and installs nothing.
SHELL := bash
PYTHON ?= python3
VENV ?= .venv
PLATFORM ?= cpu
ARGS ?=
DEVICE ?= cuda
GPUS ?= 1
PATIENCE ?= 1
RESULTS ?= runs/gpu
WHEELS ?= build/wheels
# The GPU machine's version of Python, if it is not this one's.
GPU_PYTHON ?=
GPU_PACKAGES := numpy chardet filelock huggingface_hub matplotlib pydantic PyYAML rich safetensors transformers jinja2 \
	psutil pytest pytest-timeout hypothesis
GPU_PACKAGES_ON_TORCH := accelerate peft muon-fsdp2
FOR_GPU_MACHINE = --quiet --only-binary=:all: --dest $(WHEELS) $(if $(GPU_PYTHON),--python-version $(GPU_PYTHON))
TRITON_VERSION := 3.7.1
TORCHTITAN_VERSION := 0.3.0

ifeq ($(VENV),)
RUN := $(PYTHON)
OFFLINE := $(if $(wildcard $(WHEELS)),.venv-offline/.ready)
export PYTHONPATH := $(CURDIR):$(CURDIR)/platforms$(if $(PYTHONPATH),:$(PYTHONPATH))
else
RUN := $(VENV)/bin/python
RUNTIME := $(VENV)/.runtime
DEV := $(VENV)/.dev
BENCH := $(VENV)/.bench
export PATH := $(abspath $(VENV))/bin:$(PATH)
endif
GPU_RUN := $(if $(OFFLINE),.venv-offline/bin/python,$(RUN))
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# Tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(RUN) -m pip install --quiet --constraint constraints.txt

.PHONY: set-up demo test lint bench gpu wheels test-gpu-steps test-torch-npu test-triton test-clients test-slow test-families test-second-device test-cluster test-hosts lint-workflows
.NOTPARALLEL:

set-up: $(DEV)

# Train a small model on 2 ranks. On a host with one GPU they share it.
demo: $(RUNTIME)
	HYPER_PARALLEL_SHARE_GPUS=1 $(RUN) -m hyper_parallel train configs/tiny.yaml --nproc 2 $(ARGS)

# PLATFORM is cpu, sim, cuda or ascend. The last two are simulated where there is no such hardware.
test: $(DEV)
	$(RUN) -m pytest --platform=$(PLATFORM) $(ARGS)

test-slow: $(DEV)
	$(RUN) -m pytest --slow -m "not every_family" $(ARGS)

test-families: $(DEV)
	$(RUN) -m pytest --slow -m every_family $(ARGS)

lint: $(DEV)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	lint-imports

bench: $(BENCH)
	$(RUN) -m benchmarks $(ARGS)

# The benchmarks, `check` and the tests, on GPUS GPUs. Each step runs whatever came of the others, and the limits add
# up to 590 s times PATIENCE. With one rank NCCL itself is called; two ranks on one GPU use gloo. The logs and rows go to RESULTS.
gpu: $(DEV) $(BENCH) $(OFFLINE)
	@export HYPER_PARALLEL_PLATFORM=$(DEVICE) HYPER_PARALLEL_SHARE_GPUS=1 PYTHONUNBUFFERED=1 \
		BENCH_RANKS=$(GPUS) BENCH_ROWS="$(RESULTS)/rows.jsonl"; \
	mkdir -p "$(RESULTS)"; set -o pipefail; failed=; \
	step() { \
		echo "== $$1"; \
		timeout --signal=INT --kill-after=5 $$(($$2 * $(PATIENCE))) $(GPU_RUN) -m "$${@:3}" 2>&1 | tee "$(RESULTS)/$$1.log" || failed+=" $$1"; \
	}; \
	step benchmarks 230 benchmarks.device; \
	if $(GPU_RUN) -c "import numpy" 2>/dev/null; then \
		step check-1 40 hyper_parallel check --nproc 1 --report "$(RESULTS)/check-1.json"; \
		step check-2 50 hyper_parallel check --nproc 2 --report "$(RESULTS)/check-2.json"; \
	else echo "SKIPPED: check needs the package numpy."; fi; \
	step tests 250 pytest --need-hardware --installed-only -rfEs $(ARGS); \
	test -z "$$failed" || { echo "FAILED, or cut off:$$failed"; exit 1; }

# For a GPU machine with no network: `make gpu VENV=` installs what it lacks from here, beside its own packages.
wheels:
	$(PYTHON) -m pip download $(FOR_GPU_MACHINE) $(GPU_PACKAGES)
	$(PYTHON) -m pip download $(FOR_GPU_MACHINE) --no-deps $(GPU_PACKAGES_ON_TORCH)

# `make gpu` on the second device type with torch and pytest alone, and then the rest of it with the wheels.
test-gpu-steps: SECOND = PYTHONPATH="$(CURDIR)/build/second_device" PIP_NO_INDEX=1 TORCH_CPP_LOG_LEVEL=ERROR \
	PYTHONWARNINGS="ignore:Failed to initialize NumPy" $(MAKE) --no-print-directory gpu PATIENCE=4 \
	VENV= PYTHON=build/bare/bin/python DEVICE=second RESULTS=build/rehearsal
test-gpu-steps: build/second_device/libsecond_device.so
	$(RUN) -m tests.second_device.bare_environment build/bare
	rm -rf build/rehearsal build/rehearsal-wheels
	$(SECOND) WHEELS=
	$(MAKE) wheels PYTHON=$(RUN) WHEELS=build/rehearsal-wheels
	$(SECOND) WHEELS=build/rehearsal-wheels ARGS=tests/train/test_packed_attention.py
	grep -q "All .* checks passed" build/rehearsal/check-2.log && ! grep -i skipped build/rehearsal/*.log

# torch-npu and Triton change how torch starts, so each gets an environment of its own.
test-torch-npu: .venv-torch-npu/.ready
	TORCH_DEVICE_BACKEND_AUTOLOAD=0 .venv-torch-npu/bin/python -m pytest tests/backends/torch_npu_wheel.py $(ARGS)

test-triton: .venv-triton/.ready
	.venv-triton/bin/python -m pytest tests/optim/test_triton*.py $(ARGS)

# Jobs of several torchrun agents, whose workers and hosts fail.
test-cluster: $(DEV)
	$(RUN) -m pytest tests/cluster/failing_jobs.py $(ARGS)

# Jobs on hosts in network namespaces. That needs root and iproute2; without them it says that it was skipped.
test-hosts: $(DEV)
	$(RUN) -m pytest tests/cluster/real_hosts.py -rfEs $(ARGS)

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
.venv-offline/.ready: SOURCE = --no-index --find-links $(WHEELS)
.venv-offline/.ready: PACKAGE = $(GPU_PACKAGES) $(GPU_PACKAGES_ON_TORCH)
.venv-offline/.ready: always
.PHONY: always

# It sees the main environment's packages, so torch is not downloaded again.
.venv-%/.ready: $(DEV) Makefile
	$(RUN) -m venv --clear --without-pip $(@D)
	$(RUN) -c 'import sysconfig; print(f"import site; site.addsitedir({sysconfig.get_paths()['\''purelib'\'']!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(@D)/bin/python -m pip install --quiet $(or $(SOURCE),--no-deps) $(PACKAGE)
	$(foreach file,$(filter %.txt,$^),$(@D)/bin/python -m pip install --quiet --no-warn-conflicts -c constraints.txt -r $(file))
	touch $@
