# Tries torch's nightly build, so that a change that breaks the plugin is known before its release.
name: Nightly

on:
  schedule:
    - cron: "17 14 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
    steps:
      - uses: actions/checkout@v5
      - id: plan
        run: |
          jobs=$(ci/matrix.py github scheduled)
          echo "jobs=$jobs" >> "$GITHUB_OUTPUT"

  nightly:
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
          PIP_EXTRA_INDEX_URL: ${{ vars.NIGHTLY_INDEX_URL || 'https://download.pytorch.org/whl/nightly/cpu' }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.name }}
          path: reports/${{ matrix.name }}.json
          if-no-files-found: error
          overwrite: true

  publish:
    needs: nightly
    if: ${{ !cancelled() }}
    uses: ./.github/workflows/publish.yml
