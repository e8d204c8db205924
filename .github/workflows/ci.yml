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
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: ci/check --all
        env:
          PIP_EXTRA_INDEX_URL: ${{ vars.CPU_INDEX_URL }}

  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      matrix: ${{ steps.jobs.outputs.matrix }}
    steps:
      - uses: actions/checkout@v5
      - id: jobs
        run: |
          matrix=$(ci/matrix.py github)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"
        env:
          # Pull requests from forks get no jobs on the project's own machines.
          CUDA_RUNNER: ${{ !github.event.pull_request.head.repo.fork && vars.CUDA_RUNNER }}
          XPU_RUNNER: ${{ !github.event.pull_request.head.repo.fork && vars.XPU_RUNNER }}

  suites:
    name: ${{ matrix.name }}
    needs: plan
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: ci/matrix.py run "$JOB"
        env:
          JOB: ${{ matrix.name }}
          PIP_EXTRA_INDEX_URL: ${{ vars[format('{0}_INDEX_URL', matrix.device)] }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.name }}
          path: reports/${{ matrix.name }}.json
          if-no-files-found: error
          overwrite: true

  publish:
    needs: suites
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v5
        with:
          pattern: report-*
          path: reports
          merge-multiple: true
      # Reading reports needs neither torch nor pytest.
      - run: pip install --no-deps . packaging
      - run: distparallel matrix reports/*.json --html matrix.html >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: matrix
          path: matrix.html
          overwrite: true
