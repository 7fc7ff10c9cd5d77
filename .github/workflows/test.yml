# No standard runner has an NVIDIA card or a physical GPU of its own. What each has instead is noted below.
name: test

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

defaults:
  run:
    shell: bash

jobs:
  # The linters and the whole quick suite, with every package that it compares with.
  # Shaders run on Mesa's lavapipe, and Triton's kernels in its interpreter.
  everything:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 90
    env:
      PIP_NO_CACHE_DIR: "1" # PyTorch's CUDA build is several GB, and the disk is small
    steps:
      - uses: actions/checkout@v5
      - run: .ci/run

  # What a user does on each system, and then the tests that need no heavy package.
  system:
    strategy:
      fail-fast: false
      matrix:
        os:
          - ubuntu-24.04 # lavapipe, a software adapter for Vulkan; GCC
          - ubuntu-24.04-arm # the same on Arm
          - macos-15 # Metal on a virtual machine's GPU, which has fewer features than a Mac's; Apple's clang on Arm
          - windows-2025 # WARP, a software adapter for Direct3D 12; ziglang
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install lavapipe
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers
      - name: Install
        id: install
        run: pip install ".[test,zig]"
      - name: Run the demo
        working-directory: ${{ runner.temp }}
        run: meganeura devices && meganeura demo
      - name: Check each device
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        working-directory: ${{ runner.temp }}
        run: meganeura devices --check
      - name: Kill a run and resume it
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: pytest -m slow tests/platforms/test_resume.py
      - name: Test
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: pytest -n auto

  # The oldest Python, with every dependency and every extra for users at its lower bound.
  # The tests that compare with transformers are skipped, since it needs newer packages.
  lowest:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install lavapipe
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers
      - name: Install
        run: |
          pip install uv
          uv pip install --system --torch-backend cpu --resolution lowest-direct "mpich>=5" \
            -e ".[cuda,docs,gguf,hub,images,mpi,nnef,onnx,plot,tensorboard,test,torch,zig]"
      - name: Test
        run: pytest -n auto
