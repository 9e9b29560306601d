# Compile and verify each target once for each line. The jobs come from arch_matrix.toml.
name: images

on:
  workflow_call:
    inputs:
      targets:
        type: string
        required: true
    outputs:
      jobs:
        value: ${{ jobs.plan.outputs.jobs }}

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/archkiln
        with:
          wheels: ${{ vars.ARCHKILN_WHEELS }}
      - id: plan
        shell: bash
        env:
          TARGETS: ${{ inputs.targets }}
        run: |
          jobs=$(archkiln plan --json --targets "$TARGETS" | jq --compact-output .jobs)
          echo "jobs=$jobs" >> "$GITHUB_OUTPUT"

  compile-verify:
    needs: plan
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs).images }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/archkiln
        with:
          wheels: ${{ vars.ARCHKILN_WHEELS }}
      - uses: mamba-org/setup-micromamba@v2
      - env:
          LINE: ${{ matrix.line }}
          TARGET: ${{ matrix.target }}
        run: archkiln images --line "$LINE" --targets "$TARGET" --out images
      - uses: actions/upload-artifact@v4
        with:
          name: images-${{ matrix.line }}-${{ matrix.target }}
          path: images
          if-no-files-found: error
