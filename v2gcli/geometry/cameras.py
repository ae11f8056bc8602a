"""The camera rigs of rendered images and visibility masks.

Cameras look at the origin with Z up. Camera space has x to the right, y up and z towards the viewer.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from v2gcli.errors import InputError

# The paper's distance of 1 lies on the unit sphere; with these values the sphere just fits the image.
CAMERA_DISTANCE = 2.5
FIELD_OF_VIEW = math.radians(48)


class CameraRig(NamedTuple):
    """Rings of cameras: evenly spaced azimuths, anticlockwise from +X, at each elevation (in degrees)."""

    azimuths: int
    elevations: tuple[int, ...]


CAMERA_RIGS = {12: CameraRig(12, (30,)), 16: CameraRig(8, (30, -30)), 6: CameraRig(6, (30,)), 4: CameraRig(4, (30,))}


@cache
def get_camera_rotations(views: int) -> np.ndarray:
    """Return (views, 3, 3) rotations from world to camera space: the rows point right, up and towards the viewer.

    The array is cached, so callers must not modify it.
    """
    if views not in CAMERA_RIGS:
        raise InputError(f"There is no rig of {views} views. Choose one of {', '.join(map(str, CAMERA_RIGS))}.")
    rig = CAMERA_RIGS[views]
    azimuth = np.tile(np.arange(rig.azimuths) * (2 * np.pi / rig.azimuths), len(rig.elevations))
    elevation = np.repeat(np.radians(rig.elevations), rig.azimuths)
    cos_a, sin_a, cos_e, sin_e = np.cos(azimuth), np.sin(azimuth), np.cos(elevation), np.sin(elevation)
    rows = [
        [-sin_a, cos_a, np.zeros(views)],
        [-sin_e * cos_a, -sin_e * sin_a, cos_e],
        [cos_e * cos_a, cos_e * sin_a, sin_e],
    ]
    return np.ascontiguousarray(np.transpose(rows, (2, 0, 1)))


def get_camera_positions(views: int) -> np.ndarray:
    """Return the cameras' (views, 3) positions in the canonical frame."""
    return CAMERA_DISTANCE * get_camera_rotations(views)[:, 2]


def compute_focal_length(size: int) -> float:
    """Return the focal length in pixels of an image that is `size` pixels wide."""
    return size / 2 / math.tan(FIELD_OF_VIEW / 2)
