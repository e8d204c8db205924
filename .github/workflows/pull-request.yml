# A pull request runs its own copy of this file, so no condition in it can guard a machine.
name: Pull request

on: pull_request

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  hosted:
    uses: ./.github/workflows/hosted.yml

  publish:
    needs: hosted
    if: ${{ !cancelled() }}
    uses: ./.github/workflows/publish.yml
