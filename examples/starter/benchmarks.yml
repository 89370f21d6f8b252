name: benchmarks

on:
  schedule:
    - cron: "23 7 * * *" # UTC. On the hour, GitHub is likeliest to delay or drop a run
  workflow_dispatch:
  push:
    branches: ["**"] # and no tags, to which GitHub does not apply `paths`
    paths: [.github/workflows/benchmarks*.yml] # so that the first push tries it
  pull_request:

jobs:
  benchmark:
    if: ${{ github.event_name != 'pull_request' }}
    permissions:
      contents: write # for the branch that keeps the history
      issues: write
    uses: ./.github/workflows/nightbench.yml
    secrets: inherit
    with:
      package: ${{ vars.NIGHTBENCH_PACKAGE }}
      machines: ubuntu-latest # or the label of your GPU runners
      results: git:nightbench-results
      triage: true
      notify: github
      # An incident has its issue. A job that failed every night would only repeat it.
      triage-flags: |
        --budget=1h
        --fail-on=none

  compare:
    # A pull request from another repository may not comment. This does not protect self-hosted runners,
    # as a pull request can edit this file. Only the settings of the repository and its runners do.
    if: ${{ github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
      pull-requests: write
    concurrency:
      group: nightbench-compare-${{ github.ref }}
      cancel-in-progress: true
    env:
      PACKAGE: ${{ vars.NIGHTBENCH_PACKAGE }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false
      - name: Install nightbench
        run: |
          uv venv --no-project --seed --python 3.11 "$RUNNER_TEMP/host"
          "$RUNNER_TEMP/host/bin/pip" install --quiet "$PACKAGE"
          echo "$RUNNER_TEMP/host/bin" >> "$GITHUB_PATH"
      # GitHub checks out the pull request merged into its target, so HEAD^1 is the target.
      - name: Compare
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: exec nightbench compare --base git:HEAD^1 --head git:HEAD --min-change 5% --budget 10m --notify github
