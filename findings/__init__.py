"""One script for each bug of another project in docs/findings.md. None imports specparity."""
