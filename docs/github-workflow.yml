# Copy to .github/workflows/, then fill in the repository's URL and your own files.
name: Equilibrium audit

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  audit:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install silva-audit
        run: pip install "silva-audit @ git+https://example.com/OWNER/silva-audit.git@COMMIT"
      - name: Audit
        run: silva-audit model.pt --data held-out.pt --format html,json,junit --timeout 1200
      - name: Keep the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: audit
          path: reports/
