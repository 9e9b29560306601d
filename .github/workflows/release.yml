# A tag becomes a GitHub release, and static package indexes on GitHub Pages.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  images:
    uses: ./.github/workflows/images.yml
    with:
      targets: release

  wheels:
    needs: images
    runs-on: ${{ matrix.runner }}
    strategy:
      matrix:
        include: ${{ fromJSON(needs.images.outputs.jobs).wheels }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          pattern: images-*
          path: images
      # Ninja does not find MSVC by itself.
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - run: pipx run cibuildwheel==4.4.0
        env:
          ARCHKILN_WHEEL: ${{ matrix.wheel }}
          PIP_FIND_LINKS: ${{ vars.ARCHKILN_WHEELS }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.wheel }}-${{ matrix.platform }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  publish:
    needs: [test, wheels]
    runs-on: ubuntu-24.04
    concurrency: pages
    permissions:
      contents: write
      id-token: write
      pages: write
    environment: github-pages
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/archkiln
        with:
          wheels: ${{ vars.ARCHKILN_WHEELS }}
      - uses: actions/download-artifact@v5
        with:
          pattern: wheel-*
          path: dist
          merge-multiple: true
      - name: Publish the files
        run: |
          pip install build
          python -m build --sdist --no-isolation
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
      - name: Index the wheels of every release
        shell: bash
        run: |
          gh api --paginate "repos/$GITHUB_REPOSITORY/releases" \
            --jq '.[] | select(.draft | not) | select(any(.assets[]; .name | endswith(".whl"))) | .tag_name' |
            while read -r tag; do gh release download "$tag" --pattern '*.whl' --dir "released/$tag"; done
          archkiln index released --out site --base-url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download"
      - uses: actions/upload-pages-artifact@v4
        with:
          path: site
      - uses: actions/deploy-pages@v4
