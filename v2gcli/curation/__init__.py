"""Dataset curation without training: `suggest`, `audit` and `similar`."""
