# Lists the cells of a matrix, runs each on its machine, joins their results, and triages the history on each.
# It has the permissions that its caller gives it, since asking for more would fail at the start.
name: nightbench

on:
  workflow_call:
    inputs:
      package:
        description: What to give pip to install nightbench, such as a git URL or the path of a wheel.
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
        description: Where the history is kept, as git:BRANCH or an s3:// URL.
        type: string
        default: ""
      check:
        description: Judge the new runs against that history, and fail on a regression.
        type: boolean
        default: false
      triage:
        description: Confirm, bisect and explain what the history shows, and keep the report as an artifact.
        type: boolean
        default: false
      triage-flags:
        description: Flags of `triage`, one per line, such as --budget=2h. Each kind of machine has that budget.
        type: string
        default: ""
      notify:
        description: "`github`, for an issue per incident. It needs `issues: write`."
        type: string
        default: ""
      pages:
        description: "Also publish that report on GitHub Pages. It needs `pages: write` and `id-token: write`."
        type: boolean
        default: false
      aws-role:
        description: "The ARN of an IAM role to assume through OIDC, in the place of keys. It needs aws-region and `id-token: write`."
        type: string
        default: ""
      aws-region:
        type: string
        default: ""
      s3-endpoint:
        description: The URL of an S3 server other than Amazon's.
        type: string
        default: ""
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
      NIGHTBENCH_NOTIFY:
        description: Further targets for `triage`, as URLs that Apprise takes, with spaces between.
        required: false

defaults:
  run:
    shell: bash

env:
  PACKAGE: ${{ inputs.package }}
  # The keys of AWS's action last an hour, so nightbench gets and renews its own.
  NIGHTBENCH_AWS_ROLE: ${{ inputs.aws-role }}

jobs:
  cells:
    # A pull request from another repository gets no secrets, and may not write. This does not protect self-hosted
    # runners, as a pull request can edit this file. Only the settings of the repository and its runners do.
    if: ${{ !github.event.pull_request || github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    outputs:
      matrix: ${{ steps.list.outputs.matrix }}
      others: ${{ steps.others.outputs.others }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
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
          BENCHMARK_TOP_N: ${{ inputs.top-models }}
          HF_TOKEN: ${{ secrets.HF_TOKEN || secrets.HUGGING_FACE_HUB_TOKEN }}
          NIGHTBENCH_MACHINES: ${{ inputs.machines }}
        run: |
          flags=("--shards=$SHARDS")
          add() { while IFS= read -r line; do [[ -z $line ]] || flags+=("$1$line"); done <<< "$2"; }
          add --env= "$ENVS"
          add --suite= "$SUITES"
          add --set= "$SET"
          matrix=$(nightbench matrix --json "${flags[@]}")
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"
      - id: others
        name: List the other kinds of machine
        env:
          MATRIX: ${{ steps.list.outputs.matrix }}
        run: |
          python3 - >> "$GITHUB_OUTPUT" <<'END'
          import json, os
          kinds = {}
          for cell in json.loads(os.environ["MATRIX"])["include"]:
              kinds.setdefault(json.dumps(cell["runs-on"], sort_keys=True), {key: cell[key] for key in ("machine", "runs-on")})
          print("others=" + json.dumps(list(kinds.values())[1:]))
          END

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
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # setup-python has builds for Ubuntu alone, and a GPU runner may have any Linux.
      - &uv
        uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false
      - &install
        name: Install nightbench
        run: |
          uv venv --no-project --seed --python 3.11 "$RUNNER_TEMP/host"
          "$RUNNER_TEMP/host/bin/pip" install --quiet "${PACKAGE:?the package input is empty}"
          echo "$RUNNER_TEMP/host/bin" >> "$GITHUB_PATH"
      - &s3-server
        name: Choose the S3 server
        if: ${{ inputs.aws-region || inputs.s3-endpoint }}
        env:
          REGION: ${{ inputs.aws-region }}
          ENDPOINT: ${{ inputs.s3-endpoint }}
        run: |
          [[ -z $REGION ]] || echo "AWS_DEFAULT_REGION=$REGION" >> "$GITHUB_ENV"
          [[ -z $ENDPOINT ]] || echo "AWS_ENDPOINT_URL_S3=$ENDPOINT" >> "$GITHUB_ENV"
      - &aws-role
        uses: aws-actions/configure-aws-credentials@v6
        if: ${{ inputs.aws-role }}
        with:
          role-to-assume: ${{ inputs.aws-role }}
          aws-region: ${{ inputs.aws-region }}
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
          GITHUB_TOKEN: ${{ github.token }}
          AWS_ACCESS_KEY_ID: ${{ env.AWS_ACCESS_KEY_ID || secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ env.AWS_SECRET_ACCESS_KEY || secrets.AWS_SECRET_ACCESS_KEY }}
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
      - uses: actions/upload-artifact@v6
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
          GITHUB_TOKEN: ${{ github.token }}
          AWS_ACCESS_KEY_ID: ${{ env.AWS_ACCESS_KEY_ID || secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ env.AWS_SECRET_ACCESS_KEY || secrets.AWS_SECRET_ACCESS_KEY }}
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
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install nightbench
        run: |
          python -m venv "$RUNNER_TEMP/host"
          "$RUNNER_TEMP/host/bin/pip" install --quiet "${PACKAGE:?the package input is empty}"
          echo "$RUNNER_TEMP/host/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@v7
        with:
          pattern: nightbench-*
          path: ${{ runner.temp }}/cells
      - name: Join the cells
        env:
          MATRIX: ${{ needs.cells.outputs.matrix }}
        run: nightbench merge --path "$RUNNER_TEMP/cells" --matrix "$MATRIX" --results "$RUNNER_TEMP/runs"
      - *s3-server
      - *aws-role
      - name: Judge them against the history
        if: ${{ !cancelled() && inputs.check }}
        env:
          RESULTS: ${{ inputs.results }}
          GITHUB_TOKEN: ${{ github.token }}
          AWS_ACCESS_KEY_ID: ${{ env.AWS_ACCESS_KEY_ID || secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ env.AWS_SECRET_ACCESS_KEY || secrets.AWS_SECRET_ACCESS_KEY }}
        run: nightbench check --results "${RESULTS:?check needs the results input}" --where "branch=${GITHUB_HEAD_REF:-$GITHUB_REF_NAME}"

  # Triage measures again, which takes the hardware of the runs. These jobs leave their findings in the history and
  # tell nobody, so that no suspicion is announced before its own machine could dismiss it.
  triage-others:
    name: triage on ${{ matrix.machine || 'other machines' }}
    needs: [cells, bench]
    if: ${{ !cancelled() && inputs.triage && needs.cells.result == 'success' && needs.cells.outputs.others != '[]' }}
    strategy:
      fail-fast: false
      max-parallel: 1 # of the jobs that wait for a concurrency group, GitHub cancels all but the newest
      matrix:
        include: ${{ fromJSON(needs.cells.outputs.others) }}
    runs-on: ${{ matrix.runs-on }}
    timeout-minutes: ${{ inputs.timeout-minutes }}
    environment: ${{ inputs.environment }}
    # Two at once would do the same work, and send each message twice.
    concurrency: nightbench-triage-${{ inputs.results }}
    steps:
      - &whole-clone
        uses: actions/checkout@v5
        with:
          fetch-depth: 0 # to bisect commits
          persist-credentials: false
      - *uv
      - *install
      - *s3-server
      - *aws-role
      - name: Triage and tell nobody
        env:
          NIGHTBENCH_RESULTS: ${{ inputs.results }}
          FLAGS: ${{ inputs.triage-flags }}
          NIGHTBENCH_NOTIFY: " " # an empty one would leave the targets of pyproject.toml
          HF_TOKEN: ${{ secrets.HF_TOKEN || secrets.HUGGING_FACE_HUB_TOKEN }}
          GITHUB_TOKEN: ${{ github.token }}
          AWS_ACCESS_KEY_ID: ${{ env.AWS_ACCESS_KEY_ID || secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ env.AWS_SECRET_ACCESS_KEY || secrets.AWS_SECRET_ACCESS_KEY }}
        run: |
          : "${NIGHTBENCH_RESULTS:?triage needs the results input}"
          flags=()
          while IFS= read -r line; do
            case $line in
              --notify | --fail-on) read -r _ ;;
              --notify=* | --fail-on=* | "") ;;
              *) flags+=("$line") ;;
            esac
          done <<< "$FLAGS"
          exec nightbench triage "${flags[@]}" --fail-on=none
      - name: Clean up
        if: always()
        run: nightbench cleanup

  # On the first kind of machine, however the others have ended. It alone notifies, and makes the report.
  triage:
    needs: [cells, bench, triage-others]
    if: ${{ !cancelled() && inputs.triage && needs.cells.result == 'success' }}
    runs-on: ${{ fromJSON(needs.cells.outputs.matrix).include[0].runs-on }}
    timeout-minutes: ${{ inputs.timeout-minutes }}
    environment: ${{ inputs.environment }}
    concurrency: nightbench-triage-${{ inputs.results }}
    steps:
      - *whole-clone
      - *uv
      - *install
      - *s3-server
      - *aws-role
      - name: Triage
        env:
          NIGHTBENCH_RESULTS: ${{ inputs.results }}
          FLAGS: ${{ inputs.triage-flags }}
          NIGHTBENCH_NOTIFY: ${{ inputs.notify }} ${{ secrets.NIGHTBENCH_NOTIFY }}
          HF_TOKEN: ${{ secrets.HF_TOKEN || secrets.HUGGING_FACE_HUB_TOKEN }}
          GITHUB_TOKEN: ${{ github.token }}
          AWS_ACCESS_KEY_ID: ${{ env.AWS_ACCESS_KEY_ID || secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ env.AWS_SECRET_ACCESS_KEY || secrets.AWS_SECRET_ACCESS_KEY }}
        run: |
          : "${NIGHTBENCH_RESULTS:?triage needs the results input}"
          flags=()
          while IFS= read -r line; do [[ -z $line ]] || flags+=("$line"); done <<< "$FLAGS"
          exec nightbench triage "${flags[@]}" report --out "$RUNNER_TEMP/report/index.html"
      - name: Clean up
        if: always()
        run: nightbench cleanup
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: report
          path: ${{ runner.temp }}/report
          overwrite: true
      - uses: actions/upload-pages-artifact@v5
        if: ${{ !cancelled() && inputs.pages }}
        with:
          path: ${{ runner.temp }}/report

  pages:
    needs: triage
    if: ${{ !cancelled() && inputs.pages && needs.triage.result != 'skipped' && needs.triage.result != 'cancelled' }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
