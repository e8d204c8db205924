# Every job, on hosted and self-hosted runners, for code that a maintainer has pushed.
# Never give this workflow a trigger that a fork can fire. ci/README.md has the settings
# that keep other workflows off the self-hosted runners.
name: Main

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}

jobs:
  hosted:
    uses: ./.github/workflows/hosted.yml

  plan:
    # The runner group serves no other branch, so their jobs would wait in vain.
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
    steps:
      - uses: actions/checkout@v5
      - id: plan
        run: |
          jobs=$(ci/matrix.py github self-hosted)
          echo "jobs=$jobs" >> "$GITHUB_OUTPUT"
        env:
          CUDA_RUNNER: ${{ vars.CUDA_RUNNER }}
          CUDA_SHARED_RUNNER: ${{ vars.CUDA_SHARED_RUNNER }}
          XPU_RUNNER: ${{ vars.XPU_RUNNER }}

  # A runner group admits only the jobs defined in the file that it names, so these steps
  # cannot move to a reusable workflow that pull requests call too.
  self-hosted:
    name: ${{ matrix.name }}
    needs: plan
    # An empty matrix is an error.
    if: needs.plan.outputs.jobs != '[]'
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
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
    needs: [hosted, self-hosted]
    if: ${{ !cancelled() }}
    uses: ./.github/workflows/publish.yml
