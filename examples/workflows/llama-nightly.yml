name: llama-nightly

on:
  schedule:
    - cron: "37 7 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  benchmark:
    uses: ./.github/workflows/nightbench.yml
    secrets: inherit
    with:
      package: ${{ vars.NIGHTBENCH_PACKAGE }}
      machines: linux.aws.a100
      envs: torchao-nightly
      suites: llama
      set: model=meta-llama/Llama-2-7b-chat-hf
      upload: s3://${{ vars.NIGHTBENCH_BUCKET }}#format=v3
