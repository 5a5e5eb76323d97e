# A workflow for vLLM's or SGLang's own repository. Set ENGINE, the runner's label, OWNER and COMMIT.
name: Speculative decoding
on:
  pull_request:
  workflow_dispatch:
permissions: {}
concurrency:
  group: specparity-${{ github.ref }}
  cancel-in-progress: true
env:
  ENGINE: sglang
jobs:
  specparity:
    name: specparity${{ matrix.variant }}
    runs-on: [self-hosted, linux]
    timeout-minutes: 30
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        variant: ["", "-float32"]
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      # Install the engine here, as your other jobs do.
      - name: Write the tiny models and the configurations
        run: |
          pip install "git+https://github.com/OWNER/specparity@COMMIT"
          specparity models tiny
      - uses: OWNER/specparity/.github/actions/run@COMMIT
        with:
          args: --config=tiny/${{ env.ENGINE }}${{ matrix.variant }}.toml
          report: specparity${{ matrix.variant }}
