name: specparity
description: Installs specparity into the Python on PATH, runs it, and keeps its report.
inputs:
  selectors:
    description: Selectors, or a whole comment. Empty runs the default selection.
    default: ""
  args:
    description: Flags of `specparity run`, one a line, such as --config=servers.toml.
    default: ""
  report:
    description: The report's folder, and the name of its artifact.
    default: specparity-report
runs:
  using: composite
  steps:
    - name: Install
      shell: bash
      run: python -m pip install --quiet "$GITHUB_ACTION_PATH/../../.."
    - name: Run
      shell: bash
      env:
        SELECTORS: ${{ inputs.selectors }}
        ARGS: ${{ inputs.args }}
        REPORT: ${{ inputs.report }}
      run: |
        mapfile -t args < <(grep . <<<"$ARGS")
        specparity run "--report=$REPORT" "${args[@]}" -- ${SELECTORS:+"$SELECTORS"}
    - name: Summarize
      if: always()
      shell: bash
      env:
        REPORT: ${{ inputs.report }}
      run: if [ -f "$REPORT/report.md" ]; then cat "$REPORT/report.md" >>"$GITHUB_STEP_SUMMARY"; fi
    - if: always()
      uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
      with:
        name: ${{ inputs.report }}
        path: ${{ inputs.report }}
