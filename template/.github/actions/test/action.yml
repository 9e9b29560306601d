name: test
description: Build the release wheels, install one and run the tests
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        archkiln release default
        pip install torch numpy pytest dist/release/*.whl
        # The emulator reads machine code with the LLVM that the release fetched, if it fetched one.
        PATH="$PATH$(printf ':%s' ~/.cache/archkiln/toolchains/*/bin)" pytest
