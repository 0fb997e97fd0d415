# Every check, and the wheels of ci/variants.toml built and gated, for a pull request or a release.
name: Gates

on:
  workflow_call:
    inputs:
      wheels:
        description: The wheels to build, such as `cpu-x86_64 cpu-aarch64`, if not all.
        type: string
        default: ""
      drop-extras:
        description: The plugins for which the core gets no extra, such as `cann90,cann91`.
        type: string
        default: ""
      cached:
        description: Whether to use caches. A release does not, because other runs write them.
        type: boolean
        default: false

permissions:
  contents: read

env:
  # What a wheel is timed against: a pull request's merge base, or else the previous release.
  BASELINE: >-
    ${{ github.event_name == 'pull_request'
    && format('--against={0}', github.event.pull_request.base.sha)
    || format('--repository={0}', vars.RELEASE_INDEX || 'pypi') }}

jobs:
  checks:
    name: ${{ matrix.command }}
    strategy:
      fail-fast: false
      matrix:
        command:
          - .ci/run
          - ci/nox -s sanitize -- --short
          - ci/nox -s compatibility -- --nightly -k plugin
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - &full-checkout
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: ./.github/actions/prepare # zizmor: ignore[self-repository]
        with:
          cache: ${{ inputs.cached && matrix.command || '' }}
      - run: xargs env <<< "$COMMAND"
        env:
          COMMAND: ${{ matrix.command }}
          # Anything but a pull request gets every check.
          CI_BASE: ${{ github.event.pull_request.base.sha || 'none' }}

  plan:
    name: Read the matrix
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      build: ${{ steps.jobs.outputs.build }}
      hosted: ${{ steps.jobs.outputs.hosted }}
      hardware: ${{ steps.jobs.outputs.hardware }}
    steps:
      - &checkout
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - id: jobs
        run: >-
          python3 -m ci.variant_tables jobs --only="$WHEELS" --hardware="$HARDWARE" --cann="$CANN"
          >> "$GITHUB_OUTPUT"
        env:
          WHEELS: ${{ inputs.wheels }}
          CANN: ${{ vars.CANN_BUILDS_WORK }}
          # A fork's wheels are all gated on GitHub's runners.
          HARDWARE: >-
            ${{ (github.event_name != 'pull_request'
            || github.event.pull_request.head.repo.full_name == github.repository)
            && vars.HARDWARE_RUNNERS || '' }}

  build:
    name: Build ${{ matrix.variant }} ${{ matrix.machine }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.build) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - *checkout
      - uses: ./.github/actions/prepare # zizmor: ignore[self-repository]
      - run: ci/nox -s wheels -- --twice "$VARIANT" --drop-extras="$DROPPED"
        env:
          DROPPED: ${{ inputs.drop-extras }}
          VARIANT: ${{ matrix.variant }}
      # Every job makes the same sdist, and publishing checks that. One copy travels on.
      - if: matrix.variant != 'cpu' || matrix.machine != 'x86_64'
        run: rm dist/*.tar.gz
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: wheel-${{ matrix.variant }}-${{ matrix.machine }}
          path: dist/
          if-no-files-found: error
          overwrite: true

  hosted:
    name: Gate ${{ matrix.variant }} ${{ matrix.machine }}
    needs: [plan, build]
    # One variant's failed build must not hide how the others do.
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.hosted) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - *full-checkout
      - &download-wheels
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: wheel-*-${{ matrix.machine }}
          path: dist/
          merge-multiple: true
      - uses: ./.github/actions/prepare # zizmor: ignore[self-repository]
        with:
          cache: ${{ inputs.cached && matrix.variant || '' }}
      - run: ci/nox -s gate -- "$VARIANT" "$BASELINE"
        env:
          VARIANT: ${{ matrix.variant }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: reports-${{ matrix.variant }}-${{ matrix.machine }}
          path: |
            dist/reports/*.json
            !dist/reports/*.audit.json
          if-no-files-found: ignore
          overwrite: true

  hardware:
    name: Gate ${{ matrix.variant }} ${{ matrix.machine }} on its hardware
    needs: [plan, build]
    if: >-
      !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.hardware != '[]'
      && (github.event_name != 'pull_request'
      || github.event.pull_request.head.repo.full_name == github.repository)
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.hardware) }}
    runs-on: [self-hosted, "${{ matrix.variant }}-${{ matrix.machine }}"]
    timeout-minutes: 90
    steps:
      - *full-checkout
      - *download-wheels
      - run: ci/nox -s gate -- "$VARIANT" --hardware "$BASELINE"
        env:
          VARIANT: ${{ matrix.variant }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: reports-${{ matrix.variant }}-${{ matrix.machine }}
          path: |
            dist/reports/*.json
            !dist/reports/*.audit.json
          if-no-files-found: error
          overwrite: true

  rehearse:
    name: Publish to the embedded index
    needs: [build, hosted, hardware]
    # Without runners, the hardware job is skipped.
    if: >-
      !cancelled() && needs.build.result == 'success' && needs.hosted.result == 'success'
      && (needs.hardware.result == 'success' || needs.hardware.result == 'skipped')
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - *checkout
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: wheel-*
          path: dist/
          merge-multiple: true
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: reports-*
          path: dist/reports/
          merge-multiple: true
      - run: ci/nox -s history
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
      - run: ci/nox -s publish
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: gated
          path: dist/
          if-no-files-found: error
          overwrite: true

  # The one check for a branch's rules to require. They would take a skipped job for a passed one.
  passed:
    name: All passed
    needs: [checks, rehearse]
    if: ${{ always() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - if: needs.checks.result != 'success' || needs.rehearse.result != 'success'
        run: exit 1
