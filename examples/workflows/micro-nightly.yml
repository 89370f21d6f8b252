name: micro-nightly

on:
  schedule:
    - cron: "17 3 * * *"
  push:
    tags: ["ciflow/benchmark/*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  benchmark:
    uses: ./.github/workflows/nightbench.yml
    secrets: inherit
    with:
      package: ${{ vars.NIGHTBENCH_PACKAGE }}
      machines: linux.aws.h100
      envs: torchao-nightly
      suites: micro # or the path of your torchao YAML config
      upload: s3://${{ vars.NIGHTBENCH_BUCKET }}#format=v3&name=micro-benchmark%20api
