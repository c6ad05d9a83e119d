name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      # The runner has conda, from which tests/run takes llama.cpp and PyTorch.
      - run: tests/run
      - name: Check the other systems
        run: |
          for target in aarch64-apple-darwin x86_64-pc-windows-msvc; do
            rustup target add "$target"
            cargo check --locked --target "$target"
          done
