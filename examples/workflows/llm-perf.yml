name: llm-perf

on:
  schedule:
    - cron: "43 3 * * 0"
  workflow_dispatch:
  pull_request:
    types: [opened, synchronize, reopened, labeled]

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

permissions:
  contents: read

jobs:
  benchmark:
    if: >-
      github.event_name != 'pull_request' ||
      contains(github.event.pull_request.labels.*.name, 'leaderboard') ||
      contains(github.event.pull_request.labels.*.name, 'cuda') ||
      contains(github.event.pull_request.labels.*.name, 'pytorch') ||
      contains(github.event.pull_request.labels.*.name, 'cuda_pytorch')
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: 1xA10, group: aws-g5-4xlarge-plus, dtype: bfloat16 }
          - { name: 1xT4, group: aws-g4dn-2xlarge, dtype: float16 } # a T4 has no bfloat16
    uses: ./.github/workflows/nightbench.yml
    secrets: inherit
    with:
      package: ${{ vars.NIGHTBENCH_PACKAGE }}
      machines: '[{"name": "${{ matrix.name }}", "runs-on": {"group": "${{ matrix.group }}"}}]'
      envs: llm-perf-image
      suites: llm-perf
      set: |
        subset=torchao
        dtype=${{ matrix.dtype }}
      shards: 4
      top-models: "50"
      results: s3://${{ vars.NIGHTBENCH_BUCKET }}/history
      flags: --skip-finished
      upload: hf://datasets/${{ vars.NIGHTBENCH_HUB_OWNER }}/llm-perf-pytorch-cuda-torchao-{machine}#format=llm-perf
