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
      - uses: actions/setup-python@ece7cb06caefa5fff74198d8649806c4678c61a1 # v6.3.0
        with:
          python-version: "3.12"
      - run: ./run gpu --full --report=reports/gpu
      - if: always() && hashFiles('reports/gpu/report.md') != ''
        run: cat reports/gpu/report.md >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: report
          path: reports/gpu
