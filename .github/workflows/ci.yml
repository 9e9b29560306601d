name: ci

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  images:
    # A release compiles every target itself.
    if: github.ref_type != 'tag'
    uses: ./.github/workflows/images.yml
    with:
      targets: all

  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/archkiln
        with:
          wheels: ${{ vars.ARCHKILN_WHEELS }}
      - uses: mamba-org/setup-micromamba@v2
      - uses: ./.github/actions/test
