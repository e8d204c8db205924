# Sets the reports of the calling run side by side.
name: Publish

on: workflow_call

jobs:
  matrix:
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
