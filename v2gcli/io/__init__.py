"""Readers and writers of mesh and point-cloud files."""
