"""A generated aerial scene: a ground, with a raised roof on every other square."""

import laspy
import numpy as np

GROUND, ROOF = 2, 6
ORIGIN = np.array([500_000.0, 4_000_000.0, 0.0])


def make_scene(point_count=6000, width=60.0, seed=0):
    """Return (point_count, 3) points in metres, and their labels."""
    rng = np.random.default_rng(seed)
    positions = rng.uniform(0, [width, 0.8 * width], (point_count, 2))
    is_roof = (positions // 4 % 2 == 0).all(axis=1)
    heights = 4.0 * is_roof + rng.normal(0, 0.02, point_count)
    return (np.column_stack([positions, heights]) + ORIGIN).round(3), np.where(is_roof, ROOF, GROUND)


def write_las(path, points, classification):
    header = laspy.LasHeader(point_format=6, version="1.4")
    header.scales, header.offsets = np.full(3, 0.001), ORIGIN
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = points.T
    cloud.classification, cloud.intensity = classification, np.arange(len(points)) % 1000
    path.parent.mkdir(parents=True, exist_ok=True)
    cloud.write(path)
    return path


def write_text_cloud(path, points, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = " ".join(["x y z", *columns])
    np.savetxt(path, np.column_stack([points, *columns.values()]), "%.3f", header=header, comments="")
    return path
