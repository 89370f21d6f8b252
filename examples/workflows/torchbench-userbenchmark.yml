name: torchbench-userbenchmark

on:
  workflow_dispatch:
    inputs:
      userbenchmark:
        type: string
        required: true
      userbenchmark-run-args:
        type: string
        required: true
  workflow_call:
    inputs:
      userbenchmark:
        type: string
        required: true
      userbenchmark-run-args:
        type: string
        required: true
    secrets:
      HUGGING_FACE_HUB_TOKEN:
        required: false
      AWS_ACCESS_KEY_ID:
        required: false
      AWS_SECRET_ACCESS_KEY:
        required: false

permissions:
  contents: read

jobs:
  benchmark:
    uses: ./.github/workflows/nightbench.yml
    secrets: inherit
    with:
      package: ${{ vars.NIGHTBENCH_PACKAGE }}
      machines: a100-runner
      timeout-minutes: 1440
      environment: docker-s3-upload
      envs: torchbench-conda
      suites: torchbench
      set: |
        userbenchmark=${{ inputs.userbenchmark }}
        args=${{ inputs.userbenchmark-run-args }}
        checkout.repo=.
        checkout.ref=HEAD
      flags: --app-clocks=1215,1410
      upload: s3://${{ vars.NIGHTBENCH_BUCKET }}/torchbench-csv#format=torchbench-csv&match=${{ inputs.userbenchmark }}*.csv
