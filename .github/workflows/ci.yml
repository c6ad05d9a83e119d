name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  # Every test, against every peer. Nothing may be skipped.
  peers:
    runs-on: ubuntu-24.04
    # tests/run installs Debian's packages, and Ubuntu lacks some of them.
    container: rust:1.95-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - run: apt-get update && apt-get install -y python3-venv
      - run: rustup component add clippy rustfmt
      # For llama.cpp and PyTorch.
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: .ci/run

  # The tests that need no peer. Recorded digests hold the bytes to those of llama.cpp on x86-64.
  systems:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-26, windows-2025, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy --no-self-update
          rustup default 1.95
      - run: cargo clippy --all-targets --locked -- -D warnings
      - run: cargo build --locked
      - name: Write a checkpoint folder and a GGUF file, on the GPU too if there is one
        run: python .github/smoke.py target/debug/requant
      # CI=true would make it fatal that the peers are missing, and on some runners a GPU.
      - name: Test
        if: ${{ !cancelled() }}
        run: |
          CI=false cargo test --locked --no-fail-fast 2>&1 | tee target/tests.log
          sed -n 's/.*skipped: /- Skipped: /p' target/tests.log | sort -u >>"$GITHUB_STEP_SUMMARY"
