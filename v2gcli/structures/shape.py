"""Geometry as NumPy arrays: a point cloud with its attributes, a stored mesh, and the Shape that a reader returns."""

from dataclasses import dataclass, field, replace

import numpy as np

# The per-point attributes, each with its channel count. All are float32 of shape (points, channels), and have the
# same range in every file format:
#   intensity: asinh(value) / asinh(65535), in [-1, 1]. Files do not declare a sensor's full scale, so one fixed
#       monotonic map keeps the values of different files comparable. Standardise it before it enters a network.
#   colour: red, green and blue in [0, 1].
#   normal: a unit vector on the axes of the points, or zero where the file has none.
ATTRIBUTE_CHANNELS = {"intensity": 1, "colour": 3, "normal": 3}
# The label of a point that has none.
UNLABELLED = -1
# The name of the stored part that holds such points. It is not learnt, scored or predicted.
UNLABELLED_PART = f"#{UNLABELLED}"


@dataclass(frozen=True)
class PointCloud:
    """Coordinates, and the values that belong to each point.

    Attributes:
        points: (n, 3).
        attributes: (n, channels) float32 arrays, by their names in ATTRIBUTE_CHANNELS.
        labels: (n,) int64, or None.
    """

    points: np.ndarray
    attributes: dict[str, np.ndarray] = field(default_factory=dict)
    labels: np.ndarray | None = None

    def select_points(self, selection: np.ndarray) -> "PointCloud":
        """Return the points at `selection`, which is a mask or indices, with their attributes and labels."""
        return PointCloud(
            self.points[selection],
            {name: values[selection] for name, values in self.attributes.items()},
            None if self.labels is None else self.labels[selection],
        )


@dataclass(frozen=True)
class Mesh:
    """A triangle mesh in the canonical frame. The field names are the tensor names of a stored mesh.

    Attributes:
        vertices: (v, 3).
        faces: (f, 3) vertex indices; f is 0 for a point cloud.
        parts: (f,) part labels, or None.
    """

    vertices: np.ndarray
    faces: np.ndarray
    parts: np.ndarray | None = None


@dataclass(frozen=True)
class Shape:
    """A file's geometry in its own coordinates.

    Attributes:
        vertices: (n, 3) float64.
        faces: (m, 3) int32 triangles; m is 0 for a cloud.
        polygons: (m,) the file's polygon that each triangle came from; None if every polygon is a triangle.
        up: the up axis, where the format prescribes one.
        measured: (rows in the file,) bool, False at a cloud's invalid rows, which `vertices` omits; None if all
            rows are valid.
        attributes: (n, channels) float32 arrays, by their names in ATTRIBUTE_CHANNELS.
        point_labels: (n,) int64, the file's own label of each vertex; None if it has none.
        face_labels: (m,) int64, the file's own label of each triangle; None if it has none.
        unit_scale: the factor that converts `vertices` to the standard unit, which is the millimetre for a model and
            the metre for a georeferenced scan. It is 1 if the file declares no unit.
    """

    vertices: np.ndarray
    faces: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.int32))
    polygons: np.ndarray | None = None
    up: str | None = None
    measured: np.ndarray | None = None
    attributes: dict[str, np.ndarray] = field(default_factory=dict)
    point_labels: np.ndarray | None = None
    face_labels: np.ndarray | None = None
    unit_scale: float = 1.0

    @property
    def is_mesh(self) -> bool:
        return len(self.faces) > 0

    @property
    def placeholders(self) -> int:
        """The number of invalid rows in the file: missing returns, withheld or noise points, and transparent splats."""
        return 0 if self.measured is None else len(self.measured) - len(self.vertices)

    def convert_to_standard_unit(self) -> "Shape":
        """Return the shape with `unit_scale` applied to its vertices."""
        if self.unit_scale == 1:
            return self
        return replace(self, vertices=self.vertices * self.unit_scale, unit_scale=1.0)
