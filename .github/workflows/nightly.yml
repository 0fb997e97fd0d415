# The sessions that are too slow for every change.
name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: nightly

jobs:
  slow:
    name: ${{ matrix.session }} ${{ matrix.arguments }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - session: sanitize
          - session: oldest
          - session: avx512
          - session: aarch64
          # These need 10 GiB of memory.
          - session: tests
            arguments: tests/ops --huge
          - session: cuda
            arguments: cu12
          - session: bench
          - session: vllm
          - session: release
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - if: matrix.session == 'aarch64'
        run: sudo apt-get update -qq && sudo apt-get install -qq qemu-user
      - run: |
          read -ra arguments <<< "$ARGUMENTS"
          ci/nox -s "$SESSION" -- "${arguments[@]}"
        env:
          SESSION: ${{ matrix.session }}
          ARGUMENTS: ${{ matrix.arguments }}
