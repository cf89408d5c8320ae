name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  checks:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.14.1"]  # the oldest and the newest that pyproject.toml allows
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet  # room for two builds of torch
      - run: .ci/run  # which ends with make test-peers
        env:
          TORCH: torch==${{ matrix.torch }}

  # sidegrad uses private names of torch, so it should hear of a change before the release does.
  nightly:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make .venv/.dev
      - run: >-
          .venv/bin/python -m pip install --pre --upgrade torch
          --index-url https://download.pytorch.org/whl/nightly/cpu
      - run: make test-all
