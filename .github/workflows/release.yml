name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

concurrency:
  group: release

jobs:
  gates:
    name: Gates
    permissions:
      contents: read
    # actionlint does not know the newer `$/` form.
    uses: ./.github/workflows/gates.yml # zizmor: ignore[self-repository]

  publish:
    name: Publish
    needs: gates
    # Without a status function, a job is skipped when any job before it was, as `hardware` can be.
    if: ${{ !cancelled() && needs.gates.result == 'success' }}
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: read
      id-token: write # Trusted publishing, and signing the attestations.
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: gated
          path: dist/
      - run: |
          read -ra options <<< "$OPTIONS"
          ci/nox -s publish -- --repository="$INDEX" --attest "${options[@]}"
        env:
          INDEX: ${{ vars.RELEASE_INDEX || 'pypi' }}
          # Such as `cpu` for the core alone, or `--allow-no-hardware`.
          OPTIONS: ${{ vars.PUBLISH_OPTIONS }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: published
          path: dist/
          if-no-files-found: error
          overwrite: true

  announce:
    name: Make the GitHub release
    needs: publish
    if: ${{ !cancelled() && needs.publish.result == 'success' }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write # The release and its files.
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: published
      - run: |
          mapfile -t files < <(cut --delimiter=' ' --fields=3 SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file=NOTES.md \
            "${files[@]}" SHA256SUMS manifest.json sbom.cdx.json report.html
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
