# The sessions that are too slow for every change, and the newest torch, transformers and vLLM.
name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly

jobs:
  slow:
    name: ${{ matrix.session }} ${{ matrix.arguments }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - session: tests
            arguments: --nightly
          - session: cuda
            arguments: cu12 --nightly
          - session: cuda
            arguments: cu13 --nightly
          - session: ascend
            arguments: --nightly
          - session: compatibility
            arguments: --nightly
          - session: regression_drill
          - session: lint
          - session: newest
          - session: vllm_newest
          - session: workflows
          - session: sanitize
          - session: oldest
          - session: avx512
          - session: aarch64
            packages: qemu-user
          # These need 10 GiB of memory.
          - session: tests
            arguments: tests/ops --huge
          - session: bench
          - session: bench
            arguments: model --tokens 2048
          - session: vllm
          - session: release
          - session: aarch64_wheel
            packages: qemu-user
          - session: cann_rehearsal
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          # The compatibility session builds the previous release from its commit.
          fetch-depth: 0
      - uses: ./.github/actions/prepare # zizmor: ignore[self-repository]
        with:
          cache: nightly-${{ matrix.session }}-${{ matrix.arguments }}
      - if: matrix.packages
        run: sudo apt-get update -qq && xargs sudo apt-get install -qq <<< "$PACKAGES"
        env:
          PACKAGES: ${{ matrix.packages }}
      # Ubuntu otherwise lets only root make a network namespace.
      - if: matrix.session == 'workflows'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # In a step of its own, so that nothing installed from it sees the token.
      - if: matrix.session == 'vllm_newest'
        run: >-
          gh release download --repo vllm-project/vllm --pattern '*+cpu-*x86_64.whl'
          --dir build/vllm-wheel --clobber
        env:
          GH_TOKEN: ${{ github.token }}
      - run: xargs ci/nox -s "$SESSION" -- <<< "$ARGUMENTS"
        env:
          SESSION: ${{ matrix.session }}
          ARGUMENTS: ${{ matrix.arguments }}
          # For the sessions that choose their own tests.
          PYTEST_ADDOPTS: --nightly

  cann:
    name: CANN
    # actionlint does not know the newer `$/` form.
    uses: ./.github/workflows/cann.yml # zizmor: ignore[self-repository]
