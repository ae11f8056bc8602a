"""Longitude and latitude: detection, and projection to local metres."""

import numpy as np

from v2gcli.errors import InputError

# A degree is about 111 km, so a scan in degrees with heights in metres is a thin vertical line.
_MIN_HEIGHT_TO_WIDTH_RATIO = 1000


def is_in_degree_range(points: np.ndarray) -> bool:
    """Whether every finite row of (n, 3) `points` can be a longitude, a latitude and a height."""
    return not (np.abs(points[:, :2]) > [360, 90]).any()


def has_geographic_extents(points: np.ndarray) -> bool:
    """Whether (n, 3) `points` have the range and the aspect ratio of degrees, in either order, with a height."""
    lower, upper = np.fmin.reduce(points), np.fmax.reduce(points)
    bounds, width = np.stack([lower, upper]), (upper - lower)[:2].max()
    return bool(
        0 < _MIN_HEIGHT_TO_WIDTH_RATIO * width < upper[2] - lower[2]
        and np.abs(lower[:2]).min() > width
        and (is_in_degree_range(bounds) or is_in_degree_range(bounds[:, [1, 0, 2]]))
    )


def project_to_local_metres(points: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Project (n, 3) longitude, latitude and height to metres east and north of `origin`, with the height unchanged.

    The projection is a transverse Mercator through `origin`, whose scale error is below 1e-5 within 25 km of it.
    """
    if not is_in_degree_range(points) or not is_in_degree_range(origin[None]):
        raise InputError("its longitude or latitude is outside the range of degrees; check which column is which")
    import pyproj

    projection = pyproj.Proj(proj="tmerc", lon_0=float(origin[0]), lat_0=float(origin[1]), ellps="WGS84")
    return np.column_stack([*projection(points[:, 0], points[:, 1]), points[:, 2]])
