"""Random augmentations of a `PointBatch`, on its device. Per-point entries stay aligned with the points."""
