name: Release files
# Builds the wheels and the sdist, tries them, and keeps them with the run. A person publishes them.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: launch/wheel
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error
  try:
    needs: build
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.10", pytorch: "torch==2.4.1"}
          - {python: "3.11", pytorch: torch}
          - {python: "3.14", pytorch: torch}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist/
      - run: pip install --no-index --only-binary shardwright --find-links dist shardwright
      - run: pip install numpy "${{ matrix.pytorch }}"
      - run: shardwright doctor .
      - run: |
          export PYTHONPATH=tests/interop
          torchrun --standalone --nproc-per-node 2 tests/python/resuming_ranks.py "$RUNNER_TEMP" save
          torchrun --standalone --nproc-per-node 3 tests/python/resuming_ranks.py "$RUNNER_TEMP" resume
