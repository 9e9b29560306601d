name: test
description: Run the README's test command
runs:
  using: composite
  steps:
    # Debian has the LLVM that ci/setup installs, and the runner's Ubuntu does not.
    - shell: bash
      run: >-
        docker run --rm --env CI --volume "$PWD:/project" --workdir /project
        --volume "$(command -v micromamba):/usr/local/bin/micromamba" python:3.11-bookworm ci/test
