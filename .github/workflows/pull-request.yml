name: Pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gates:
    name: Gates
    # actionlint does not know the newer `$/` form.
    uses: ./.github/workflows/gates.yml # zizmor: ignore[self-repository]
    with:
      cached: true
