name: benchmarks

on:
  schedule:
    - cron: "0 7 * * *"
  workflow_dispatch:

jobs:
  benchmark:
    uses: ./.github/workflows/nightbench.yml
    secrets: inherit
    with:
      package: ${{ vars.NIGHTBENCH_PACKAGE }}
      machines: ubuntu-latest # or the label of your GPU runners
      # To keep a history, and fail on a regression:
      # results: s3://BUCKET/nightbench
      # check: true
