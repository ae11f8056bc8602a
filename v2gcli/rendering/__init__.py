"""Rasterisation of meshes and point clouds, and density projections."""
