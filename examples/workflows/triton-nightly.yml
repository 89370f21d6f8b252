name: triton-nightly

on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  benchmark:
    uses: ./.github/workflows/nightbench.yml
    secrets: inherit
    with:
      package: ${{ vars.NIGHTBENCH_PACKAGE }}
      machines: '[{"name": "A100", "runs-on": ["self-hosted", "A100"]}]'
      envs: triton
      suites: torchbench-dynamo
      flags: |
        --clock=1280
        --tune=require
