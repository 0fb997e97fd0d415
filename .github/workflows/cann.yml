# Each CANN wheel, built by bisheng and run on CANN's instruction simulator. It needs no NPU.
# These are the two halves of `ci/nox -s cann`, so that a runner holds one of Huawei's images.
name: CANN

on:
  workflow_call:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  plan:
    name: Read the matrix
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      cann: ${{ steps.jobs.outputs.cann }}
    steps:
      - &checkout
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - id: jobs
        run: python3 -m ci.variant_tables jobs >> "$GITHUB_OUTPUT"

  build:
    name: Build ${{ matrix.variant }} ${{ matrix.machine }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.cann) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - *checkout
      - uses: ./.github/actions/prepare # zizmor: ignore[self-repository]
      - run: ci/nox -s wheels -- "$VARIANT" cpu
        env:
          VARIANT: ${{ matrix.variant }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: to-simulate-${{ matrix.variant }}-${{ matrix.machine }}
          path: dist/
          if-no-files-found: error
          overwrite: true

  simulate:
    name: Simulate ${{ matrix.variant }} ${{ matrix.machine }}
    needs: [plan, build]
    # One wheel's failed build fails only its own job here, at the download.
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.cann) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    steps:
      - *checkout
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: to-simulate-${{ matrix.variant }}-${{ matrix.machine }}
          path: dist/
      - uses: ./.github/actions/prepare # zizmor: ignore[self-repository]
      - run: ci/nox -s gate -- "$VARIANT" --simulator
        env:
          VARIANT: ${{ matrix.variant }}
          # torch only computes the references, and its CUDA build would crowd the disk.
          UV_TORCH_BACKEND: cpu
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: simulated-${{ matrix.variant }}-${{ matrix.machine }}
          path: dist/reports/
          if-no-files-found: ignore
          overwrite: true
