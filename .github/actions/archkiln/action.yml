name: archkiln
description: Put the archkiln command on the path, with what it needs to build and verify
inputs:
  wheels:
    description: Unused here, since the command runs from this checkout
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.12"
    - shell: bash
      run: |
        pip install 'pip>=25.1'
        pip install --group build
        echo "$PWD/ci/bin" >> "$GITHUB_PATH"
