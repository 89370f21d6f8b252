name: triton-nightly

on:
  workflow_dispatch:

jobs:
  benchmark:
    if: github.repository_owner == vars.NIGHTBENCH_OWNER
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
