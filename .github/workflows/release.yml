name: Release
on:
  push:
    tags: ["v*"]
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
      - uses: actions/setup-python@a26af69be951a213d495a4c3e4e4022e16d87065 # v5.6.0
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
        run: ./run release --report=reports/release ${PREVIOUS:+--previous=reports/previous}
      - if: always()
        uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: release
          path: |
            dist
            reports/release

  draft:
    name: Draft the release
    needs: validate
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: write # the draft
    steps:
      - uses: actions/download-artifact@d3f86a106a0bac45b974a628896c90dbdf5c8093 # v4.3.0
        with:
          name: release
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: >-
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file reports/release/report.md
          dist/*.whl reports/release/report.json reports/release/report.html reports/release/faults.json
