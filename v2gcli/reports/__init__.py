"""Figures and single-file HTML pages."""
