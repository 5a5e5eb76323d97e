name: Nightly GPU matrix
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
permissions: {}
concurrency:
  group: nightly
jobs:
  gpu:
    name: Every dtype and backend
    if: vars.SPECPARITY_GPU_RUNNER != ''
    runs-on: ${{ vars.SPECPARITY_GPU_RUNNER }}
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a26af69be951a213d495a4c3e4e4022e16d87065 # v5.6.0
        with:
          python-version: "3.12"
      - run: ./run gpu --full --report=reports/gpu
      - if: always() && hashFiles('reports/gpu/report.md') != ''
        run: cat reports/gpu/report.md >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: report
          path: reports/gpu
