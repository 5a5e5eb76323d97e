name: Explore the newest releases
on:
  schedule:
    - cron: "47 1 * * *"
  workflow_dispatch:
permissions: {}
concurrency:
  group: explore
jobs:
  explore:
    name: ${{ matrix.engine }}
    if: vars.SPECPARITY_GPU_RUNNER != ''
    runs-on: ${{ vars.SPECPARITY_GPU_RUNNER }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      max-parallel: 1
      matrix:
        engine: [vllm, sglang]
    permissions:
      actions: read
      contents: read
    env:
      ENGINE: ${{ matrix.engine }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@ece7cb06caefa5fff74198d8649806c4678c61a1 # v6.3.0
        with:
          python-version: "3.12"
      - name: Install the newest release
        run: |
          python -m venv "$RUNNER_TEMP/engine"
          "$RUNNER_TEMP/engine/bin/pip" install --quiet "$ENGINE" .
          echo "$RUNNER_TEMP/engine/bin" >>"$GITHUB_PATH"
      - name: Fetch the findings of the last run that kept any
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          mkdir -p last
          for run in $(gh run list --workflow=explore.yml --branch="$GITHUB_REF_NAME" --status=completed --json=databaseId --jq='.[].databaseId'); do
            if gh run download "$run" --name="findings-$ENGINE" --dir=last; then break; fi
          done
      - name: Explore
        shell: bash
        run: |
          specparity models tiny
          mkdir -p found
          specparity explore --config="tiny/$ENGINE.toml" --minutes=40 --seed="$GITHUB_RUN_NUMBER" --keep-going \
            --known=last --out=found | tee found/explore.log
      - if: always() && hashFiles('found/explore.log') != ''
        run: sed 's/^/    /' found/explore.log >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: findings-${{ matrix.engine }}
          path: found
