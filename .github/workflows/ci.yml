name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # PyPI's torch for Linux brings gigabytes of CUDA libraries that most jobs do not need.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", environment: oldest }
          - { python: "3.11", environment: py }
          - { python: "3.13", environment: newest }
          - { python: "3.11", environment: machines }
          - { python: "3.11", environment: browser }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip install tox && tox -e ${{ matrix.environment }}

  virtual-gpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      PIP_EXTRA_INDEX_URL: "" # These need the CUDA build.
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", environment: virtual-gpu-oldest }
          - { python: "3.11", environment: virtual-gpu }
          - { python: "3.11", environment: sweeps }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip install tox && tox -e ${{ matrix.environment }}

  # This workflow, and the recipes in docs/ci.md.
  workflows:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
      - run: pip install torch==2.13.0 . pyyaml
      - run: |
          PATH="$(go env GOPATH)/bin:$PATH"
          actionlint -version
          pytest tests/test_ci_recipe.py -k actionlint

  # The README's first command, from a wheel, with the reports that docs/ci.md recommends.
  examples:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    env:
      BASE: >-
        ${{ github.base_ref && format('origin/{0}...HEAD', github.base_ref) ||
        !github.event.created && !github.event.forced && github.event.before || 'HEAD' }}
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install torch==2.13.0 .
      - run: >-
          pytest examples --torchmem-strict --torchmem-against="$BASE"
          --torchmem-report=reports/torchmem.md
          --torchmem-report=reports/torchmem.html
      - name: Show the report
        if: ${{ !cancelled() && hashFiles('reports/torchmem.md') != '' }}
        run: cat reports/torchmem.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: torchmem
          path: reports/
