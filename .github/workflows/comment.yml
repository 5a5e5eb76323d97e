# Three jobs, so that the pull request's code never shares one with a token that can write.
name: Comment
on:
  # The trigger is the point of this workflow; the split into jobs is what makes it safe.
  issue_comment: # zizmor: ignore[dangerous-triggers]
    types: [created]
permissions: {}
jobs:
  decide:
    name: Check the commenter and pin the commit
    if: github.event.issue.pull_request && contains(github.event.comment.body, '/')
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
      pull-requests: read # the head commit
      actions: read # the run whose failed cases are asked for
    outputs:
      decision: ${{ steps.gate.outputs.decision }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - id: gate
        uses: ./.github/actions/gate # zizmor: ignore[self-repository] actionlint does not know `$/`
        with:
          step: decide
          triggers: ${{ vars.SPECPARITY_TRIGGERS }}
          allow: ${{ vars.SPECPARITY_ALLOW }}

  run:
    name: Run the selected cases
    needs: decide
    if: fromJSON(needs.decide.outputs.decision || '{}').action == 'run'
    runs-on: ${{ vars.SPECPARITY_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    permissions:
      contents: read
      actions: read # the earlier report
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          ref: ${{ fromJSON(needs.decide.outputs.decision).commit }}
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@ece7cb06caefa5fff74198d8649806c4678c61a1 # v6.3.0
        with:
          python-version: "3.11"
      - if: fromJSON(needs.decide.outputs.decision).previous_run != ''
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: report
          path: reports/previous
          run-id: ${{ fromJSON(needs.decide.outputs.decision).previous_run }}
          github-token: ${{ github.token }}
      - env:
          # Failed cases are rerun as they ran, and pull-request.yml runs them on the CPU.
          SESSION: ${{ fromJSON(needs.decide.outputs.decision).previous_run && 'cpu' || vars.SPECPARITY_SESSION || 'cpu' }}
          SELECTORS: ${{ fromJSON(needs.decide.outputs.decision).selectors }}
          BASE: ${{ fromJSON(needs.decide.outputs.decision).base }}
          PREVIOUS: ${{ fromJSON(needs.decide.outputs.decision).previous_run }}
        run: ./run "$SESSION" --report=reports/rerun "--since=$BASE" ${PREVIOUS:+--previous=reports/previous} "$SELECTORS"
      - if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: report
          path: reports/rerun

  reply:
    name: Reply with one summary
    needs: [decide, run]
    if: always() && needs.decide.result == 'success' && fromJSON(needs.decide.outputs.decision).action != 'ignore'
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
      pull-requests: write # the reply
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      # Outside the checkout: the pull request's code chose these files.
      - continue-on-error: true
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: report
          path: ${{ runner.temp }}/report
      - uses: ./.github/actions/gate # zizmor: ignore[self-repository] actionlint does not know `$/`
        with:
          step: reply
          decision: ${{ needs.decide.outputs.decision }}
          report: ${{ runner.temp }}/report
