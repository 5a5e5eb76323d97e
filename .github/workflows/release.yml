name: Release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
    inputs:
      accept-outputs:
        description: Selectors of the cases whose outputs changed on purpose. Choose the release's tag above.
        required: true
permissions: {}
concurrency:
  group: release
jobs:
  validate:
    name: Validate the wheel
    runs-on: ubuntu-latest
    timeout-minutes: 300
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@ece7cb06caefa5fff74198d8649806c4678c61a1 # v6.3.0
        with:
          python-version: "3.11"
      - name: Fetch the previous release's report, if there is a release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          releases=$(gh release list --exclude-drafts --exclude-pre-releases --limit 1)
          if [ -n "$releases" ]; then
            gh release download --pattern report.json --dir reports/previous
          fi
      - env:
          PREVIOUS: ${{ hashFiles('reports/previous/report.json') }}
          ACCEPTED: ${{ inputs.accept-outputs }}
        run: >-
          ./run release --report=reports/release ${PREVIOUS:+--previous=reports/previous}
          ${ACCEPTED:+"--accept-outputs=$ACCEPTED"}
      - if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: release
          path: |
            dist
            reports/release

  draft:
    name: Draft the release
    needs: validate
    if: github.ref_type == 'tag'
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: write # the draft
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: release
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: >-
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file reports/release/report.md
          dist/*.whl reports/release/report.json reports/release/report.html reports/release/faults.json
