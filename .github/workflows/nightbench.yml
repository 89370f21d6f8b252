# Lists the cells of a matrix, runs each on its machine, and joins their results.
name: nightbench

on:
  workflow_call:
    inputs:
      package:
        description: What to give pip to install nightbench, such as a git URL.
        type: string
        required: true
      envs:
        description: Env specs, one per line. The default is all in envspecs/.
        type: string
        default: ""
      suites:
        description: Suites, one per line. The default is each spec's own.
        type: string
        default: ""
      set:
        description: KEY=VALUE for the suites, one per line.
        type: string
        default: ""
      machines:
        description: 'Runner labels, or JSON such as [{"name": "1xT4", "runs-on": {"group": "t4"}}].'
        type: string
        default: ""
      shards:
        type: number
        default: 1
      top-models:
        description: For llm-perf, this many of the Hub's most downloaded models.
        type: string
        default: ""
      flags:
        description: Further flags of `bench`, one per line, such as --clock=1275.
        type: string
        default: ""
      upload:
        description: Destinations, one per line. {machine} stands for the machine's name.
        type: string
        default: ""
      results:
        description: An s3:// URL that keeps the history.
        type: string
        default: ""
      check:
        description: Judge the new runs against that history, and fail on a regression.
        type: boolean
        default: false
      environment:
        description: The GitHub environment that holds the secrets.
        type: string
        default: ""
      timeout-minutes:
        type: number
        default: 360
    secrets:
      HF_TOKEN:
        required: false
      HUGGING_FACE_HUB_TOKEN:
        required: false
      AWS_ACCESS_KEY_ID:
        required: false
      AWS_SECRET_ACCESS_KEY:
        required: false

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  PACKAGE: ${{ inputs.package }}
  BENCHMARK_TOP_N: ${{ inputs.top-models }}

jobs:
  cells:
    # Neither in a fork, nor for a pull request from one: its code would run on our machines.
    if: ${{ !github.event.repository.fork && !github.event.pull_request.head.repo.fork }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    outputs:
      matrix: ${{ steps.list.outputs.matrix }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install nightbench
        run: |
          python -m venv "$RUNNER_TEMP/host"
          "$RUNNER_TEMP/host/bin/pip" install --quiet "${PACKAGE:?the package input is empty}"
          echo "$RUNNER_TEMP/host/bin" >> "$GITHUB_PATH"
      - id: list
        name: List the cells
        env:
          ENVS: ${{ inputs.envs }}
          SUITES: ${{ inputs.suites }}
          SET: ${{ inputs.set }}
          SHARDS: ${{ inputs.shards }}
          NIGHTBENCH_MACHINES: ${{ inputs.machines }}
        run: |
          flags=("--shards=$SHARDS")
          add() { while IFS= read -r line; do [[ -z $line ]] || flags+=("$1$line"); done <<< "$2"; }
          add --env= "$ENVS"
          add --suite= "$SUITES"
          add --set= "$SET"
          matrix=$(nightbench matrix --json "${flags[@]}")
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  bench:
    name: ${{ matrix.name }}
    needs: cells
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.cells.outputs.matrix) }}
    runs-on: ${{ matrix.runs-on }}
    timeout-minutes: ${{ inputs.timeout-minutes }}
    environment: ${{ inputs.environment }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # setup-python has builds for Ubuntu alone, and a GPU runner may have any Linux.
      - uses: astral-sh/setup-uv@v6
        with:
          enable-cache: false
      - name: Install nightbench
        run: |
          uv venv --no-project --seed --python 3.11 "$RUNNER_TEMP/host"
          "$RUNNER_TEMP/host/bin/pip" install --quiet "${PACKAGE:?the package input is empty}"
          echo "$RUNNER_TEMP/host/bin" >> "$GITHUB_PATH"
      - id: bench
        name: Benchmark
        env:
          CELL_ENV: ${{ matrix.env }}
          SUITE: ${{ matrix.suite }}
          MACHINE: ${{ matrix.machine }}
          SHARD: ${{ matrix.shard }}
          SET: ${{ join(matrix.set, fromJSON('"\n"')) }}
          FLAGS: ${{ inputs.flags }}
          UPLOAD: ${{ inputs.upload }}
          RESULTS: ${{ inputs.results }}
          HF_TOKEN: ${{ secrets.HF_TOKEN || secrets.HUGGING_FACE_HUB_TOKEN }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        # `exec`, because a cancel signals this shell alone.
        run: |
          flags=("--env=$CELL_ENV" "--suite=$SUITE" "--results=${RESULTS:-$RUNNER_TEMP/runs}")
          add() { while IFS= read -r line; do [[ -z $line ]] || flags+=("$1$line"); done <<< "$2"; }
          add --machine= "$MACHINE"
          add --shard= "$SHARD"
          add --set= "$SET"
          add --upload= "${UPLOAD//'{machine}'/$MACHINE}"
          add "" "$FLAGS"
          exec nightbench bench "${flags[@]}"
      - name: Clean up
        if: always()
        run: nightbench cleanup
      - uses: actions/upload-artifact@v4
        if: ${{ always() && steps.bench.outputs.runs }}
        with:
          name: nightbench-${{ matrix.name }}
          path: ${{ steps.bench.outputs.runs }}
          overwrite: true
      - name: Publish what a cancelled cell had finished
        if: ${{ always() && steps.bench.outcome == 'cancelled' && steps.bench.outputs.runs && (inputs.upload || inputs.results) }}
        env:
          RUNS: ${{ steps.bench.outputs.runs }}
          MACHINE: ${{ matrix.machine }}
          UPLOAD: ${{ inputs.upload }}
          RESULTS: ${{ inputs.results }}
          HF_TOKEN: ${{ secrets.HF_TOKEN || secrets.HUGGING_FACE_HUB_TOKEN }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: |
          flags=()
          add() { while IFS= read -r line; do [[ -z $line ]] || flags+=("$1$line"); done <<< "$2"; }
          add --to= "${UPLOAD//'{machine}'/$MACHINE}"
          add --to= "$RESULTS"
          while IFS= read -r run; do nightbench upload "--run=$run" "${flags[@]}"; done <<< "$RUNS"

  merge:
    needs: [cells, bench]
    if: ${{ !cancelled() && needs.cells.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    environment: ${{ inputs.environment }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install nightbench
        run: |
          python -m venv "$RUNNER_TEMP/host"
          "$RUNNER_TEMP/host/bin/pip" install --quiet "${PACKAGE:?the package input is empty}"
          echo "$RUNNER_TEMP/host/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@v4
        with:
          pattern: nightbench-*
          path: ${{ runner.temp }}/cells
      - name: Join the cells
        env:
          MATRIX: ${{ needs.cells.outputs.matrix }}
        run: nightbench merge --path "$RUNNER_TEMP/cells" --matrix "$MATRIX" --results "$RUNNER_TEMP/runs"
      - name: Judge them against the history
        if: ${{ !cancelled() && inputs.check }}
        env:
          RESULTS: ${{ inputs.results }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: nightbench check --results "${RESULTS:?check needs the results input}" --where "branch=${GITHUB_HEAD_REF:-$GITHUB_REF_NAME}"
