"""Data set sources: layout detection, label tables, archives, downloads, splits and deduplication."""
