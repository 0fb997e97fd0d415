# A tag publishes. A run that is started by hand is a dry run, even on a tag.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  # Apart, so that a dry run cannot take a waiting release's place.
  group: release-${{ github.event_name }}

env:
  INDEX: ${{ vars.RELEASE_INDEX || 'pypi' }}
  # For both `preflight` and `publish`. PyPI takes attestations only with trusted publishing.
  OPTIONS: >-
    --repository=${{ vars.RELEASE_INDEX || 'pypi' }}
    ${{ secrets.PYPI_TOKEN == '' && '--attest' || '' }}
    ${{ github.event_name != 'push' && '--dry-run' || '' }}
    ${{ vars.PUBLISH_OPTIONS }}

jobs:
  preflight:
    name: Check the tag, changelog and settings
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      wheels: ${{ steps.preflight.outputs.wheels }}
      drop-extras: ${{ steps.preflight.outputs.drop-extras }}
      machines: ${{ steps.preflight.outputs.machines }}
    steps:
      - &full-checkout
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: 0
      - id: preflight
        run: xargs ci/nox -s preflight -- --hardware-runners="$HARDWARE" <<< "$OPTIONS"
        env:
          HARDWARE: ${{ vars.HARDWARE_RUNNERS }}

  gates:
    name: Gates
    needs: preflight
    # actionlint does not know the newer `$/` form.
    uses: ./.github/workflows/gates.yml # zizmor: ignore[self-repository]
    with:
      wheels: ${{ needs.preflight.outputs.wheels }}
      drop-extras: ${{ needs.preflight.outputs.drop-extras }}

  # Without a status function, a job is skipped when any job before it was, as `hardware` can be.
  dry-run:
    name: List what would be published
    needs: gates
    if: ${{ !cancelled() && needs.gates.result == 'success' && github.event_name != 'push' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - &checkout
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - &download-gated
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: gated
          path: dist/
      - run: xargs ci/nox -s publish -- <<< "$OPTIONS"
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: dry-run
          path: dist/
          if-no-files-found: error
          overwrite: true

  publish:
    name: Publish
    needs: gates
    if: ${{ !cancelled() && needs.gates.result == 'success' && github.event_name == 'push' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    environment: release
    permissions:
      contents: read
      id-token: write # Trusted publishing, and signing the attestations.
    steps:
      - *full-checkout
      - *download-gated
      - run: xargs ci/nox -s publish -- <<< "$OPTIONS"
        env:
          # Empty, unless several projects must be made at once.
          TWINE_PASSWORD: ${{ secrets.PYPI_TOKEN }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: published
          path: dist/
          if-no-files-found: error
          overwrite: true

  verify:
    name: Install from the index on ${{ matrix.machine }}
    needs: [preflight, publish]
    if: ${{ !cancelled() && needs.publish.result == 'success' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.preflight.outputs.machines) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - *checkout
      - &download-published
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: published
          path: dist/
      - run: ci/nox -s verify -- --repository="$INDEX"

  announce:
    name: Make the GitHub release
    needs: verify
    if: ${{ !cancelled() && needs.verify.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write # The release and its files.
    steps:
      - *checkout
      - *download-published
      - run: ci/nox -s announce
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
