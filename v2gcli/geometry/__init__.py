"""Coordinate frames, cameras, sampling, normalisation, outlier and ground removal, visibility and primitives."""
