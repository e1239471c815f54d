name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  hosted:
    # These runners have no accelerator, so the cuda and ascend legs are simulated.
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target:
          - lint
          - test PLATFORM=cpu
          - test PLATFORM=sim
          - test PLATFORM=cuda
          - test PLATFORM=ascend
          - test-slow
          - test-families
          - test-cluster
          - test-second-device
          - test-gpu-steps
          - test-torch-npu
          - test-triton
          - test-clients
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}

  hosts:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The first command fails where the leg would be skipped.
      - run: sudo python3 benchmarks/hosts.py && sudo env "PATH=$PATH" make test-hosts

  workflows:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make lint-workflows

  torch-versions:
    name: torch ${{ matrix.torch }}, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "2.11.0", python: "3.10" }
          - { torch: "2.14.1", python: "3.11" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: echo "torch==${{ matrix.torch }}" > constraints.txt
      - run: make test PLATFORM=cpu
      - run: make test-slow test-families
      - run: make test PLATFORM=sim

  # The two jobs below run only once the repository variable says that such a runner exists,
  # and never for a pull request, whose code may be anyone's.
  gpu:
    if: vars.HAS_GPU_RUNNER == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: make gpu

  npu:
    if: vars.HAS_NPU_RUNNER == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, npu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Check and test, with the runner's torch and torch-npu
        run: |
          # shellcheck source=/dev/null
          source /usr/local/Ascend/ascend-toolkit/set_env.sh
          python3 -m venv --system-site-packages .venv-npu
          .venv-npu/bin/pip install --quiet --editable '.[dev,hf,tensorboard]'
          .venv-npu/bin/hyper-parallel check --platform ascend --nproc 2
          make test PLATFORM=ascend VENV= PYTHON=.venv-npu/bin/python ARGS=--need-hardware
