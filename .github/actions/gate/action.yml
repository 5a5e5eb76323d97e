name: specparity gate
description: Decides whether a comment starts a run, or replies to it. Use it only in jobs that run no pull request's code.
inputs:
  step:
    description: decide, or reply.
    required: true
  triggers:
    description: The words that start a run. Empty means /rerun-test, /rerun-group and /rerun-failed-ci.
    default: ""
  allow:
    description: Logins that may start a run without write permission.
    default: ""
  workflow:
    description: The workflow whose failed cases can be rerun.
    default: pull-request.yml
  decision:
    description: For reply, the output of decide.
    default: ""
  report:
    description: For reply, the report's folder.
    default: report
outputs:
  decision:
    description: JSON with action (run, refuse or ignore), reason, commit, base, selectors and previous_run.
    value: ${{ steps.gate.outputs.decision }}
runs:
  using: composite
  steps:
    - name: Install
      shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/gate"
        "$RUNNER_TEMP/gate/bin/pip" install --quiet --no-deps "$GITHUB_ACTION_PATH/../../.."
    - id: gate
      shell: bash
      env:
        GITHUB_TOKEN: ${{ github.token }}
        STEP: ${{ inputs.step }}
        TRIGGERS: ${{ inputs.triggers }}
        ALLOW: ${{ inputs.allow }}
        WORKFLOW: ${{ inputs.workflow }}
        DECISION: ${{ inputs.decision }}
        REPORT: ${{ inputs.report }}
      run: >-
        "$RUNNER_TEMP/gate/bin/specparity" gate "$STEP" "--triggers=$TRIGGERS" "--allow=$ALLOW"
        "--workflow=$WORKFLOW" "--decision=$DECISION" "--report=$REPORT"
