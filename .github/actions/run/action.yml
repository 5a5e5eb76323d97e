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
    description: The report's folder. Its artifact has the same name, with a hyphen for each slash.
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
    - name: Name the artifact
      id: artifact
      if: always()
      shell: bash
      env:
        REPORT: ${{ inputs.report }}
        JOBS: ${{ strategy.job-total }}
        INDEX: ${{ strategy.job-index }}
      # upload-artifact refuses these characters in a name, and a name that the workflow's run has already.
      run: |
        name=$(printf %s "${REPORT%/}" | tr '/\\":<>|*?\r\n' '[-*]')
        if [ "$name" = specparity-report ] && [ "${JOBS:-1}" -gt 1 ]; then name+="-$GITHUB_JOB-$INDEX"; fi
        echo "name=$name" >>"$GITHUB_OUTPUT"
    - if: always()
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: ${{ steps.artifact.outputs.name }}
        path: ${{ inputs.report }}
