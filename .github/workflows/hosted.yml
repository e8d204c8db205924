# What runs on GitHub's runners, for pull requests and for main alike.
name: Hosted

on: workflow_call

env:
  # PyPI's torch is the 5.5 GB CUDA build, and `check` installs torch three times on a 14 GB disk.
  # pip ranks this index's 2.13.0+cpu above PyPI's 2.13.0.
  PIP_EXTRA_INDEX_URL: ${{ vars.CPU_INDEX_URL || 'https://download.pytorch.org/whl/cpu' }}

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: ci/check --all

  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
    steps:
      - uses: actions/checkout@v5
      - id: plan
        run: |
          jobs=$(ci/matrix.py github hosted)
          echo "jobs=$jobs" >> "$GITHUB_OUTPUT"

  suites:
    name: ${{ matrix.name }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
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
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.name }}
          path: reports/${{ matrix.name }}.json
          if-no-files-found: error
          overwrite: true
