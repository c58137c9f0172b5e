name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions: {}

jobs:
  test:
    permissions:
      contents: read
    uses: ./.github/workflows/ci.yml

  scan:
    permissions:
      contents: read
    uses: ./.github/workflows/scan.yml

  # Only this job runs the project's code, and it can neither sign nor publish.
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m venv .venv && scripts/dist
      - name: See that the tag is the version, and has its changelog and its stored state
        run: |
          version=${GITHUB_REF_NAME#v}
          ls "dist/tailrace-$version.tar.gz" "tests/stored/releases/$version.tar.gz"
          awk -v heading="## $version" '/^## / { inside = $0 == heading; next } inside' \
            CHANGELOG.md > dist/notes.md
          test -s dist/notes.md
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  attest:
    needs: [test, scan, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      attestations: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
      - uses: actions/attest-build-provenance@v4
        with:
          subject-path: tailrace-*
      - run: cp tailrace-*.cdx.json sbom.json
      - uses: actions/attest-sbom@v4
        with:
          subject-path: "*.whl"
          sbom-path: sbom.json

  publish:
    needs: attest
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    environment: pypi
    permissions:
      id-token: write # Trusted publishing: there is no token to keep.
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
      - run: mkdir dist && mv ./*.whl ./*.tar.gz dist/
      - uses: pypa/gh-action-pypi-publish@release/v1

  announce:
    needs: publish
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file notes.md tailrace-*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
