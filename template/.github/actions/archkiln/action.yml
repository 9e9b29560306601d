name: archkiln
description: Put the archkiln command on the path, with what it needs to build and verify
inputs:
  wheels:
    description: A page or folder with archkiln's wheels
    required: true
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.12"
    - shell: bash
      env:
        WHEELS: ${{ inputs.wheels }}
      run: |
        : "${WHEELS:?set the repository variable ARCHKILN_WHEELS to a page that links the archkiln wheels}"
        pip download --no-deps --no-index --find-links "$WHEELS" --dest "$RUNNER_TEMP/archkiln" 'archkiln~=0.0.0'
        wheel=("$RUNNER_TEMP"/archkiln/*.whl)
        pip install "${wheel[0]}[build]"
