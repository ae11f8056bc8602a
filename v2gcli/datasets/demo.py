"""The built-in data set: procedural, part-labelled furniture and vessels, in classes that overlap.

Each mesh is a union of lofted surfaces. Furniture is in metres and faces -Y; vessels are surfaces of revolution, about
one unit high.
"""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from v2gcli.datasets.index import ContentKey, DatasetIndex, Sample, ShapeRef
from v2gcli.structures.shape import Shape

# Increment on any change to the shapes: it replaces their content digest in cache keys.
DEMO_VERSION = 1

ROUND_SIDES, SQUARE_SIDES = 20, 4


class MeshBuilder:
    """Accumulates part-labelled submeshes, and samples their parameters from `rng`."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._submeshes: list[tuple[str, np.ndarray, np.ndarray]] = []

    def sample_uniform(self, low: float, high: float) -> float:
        return float(self._rng.uniform(low, high))

    def sample_bernoulli(self, probability: float) -> bool:
        return bool(self._rng.random() < probability)

    def sample_choice[Option](self, *options: Option) -> Option:
        return options[self._rng.integers(len(options))]

    def add_box(self, part: str, centre: ArrayLike, size: ArrayLike, y_shear: float = 0.0) -> None:
        """Add a box whose top face is offset from its bottom face by `y_shear` along Y."""
        corners = np.array([[[x, y, z] for x, y in ((1, 1), (-1, 1), (-1, -1), (1, -1))] for z in (-1, 1)])
        rings = corners * np.asarray(size) / 2 + corners[..., 2:] * np.array([0, y_shear / 2, 0]) + np.asarray(centre)
        self._loft_rings(part, rings, capped=True)

    def add_revolved_surface(
        self,
        part: str,
        profile: ArrayLike,
        sides: int = ROUND_SIDES,
        centre: Sequence[float] = (0, 0, 0),
        x_scale: float = 1.0,
    ) -> None:
        """Revolve `profile`, (K, 2) radii and heights, about Z, then scale it by `x_scale` along X."""
        radius, height = np.asarray(profile, float).T[..., None]
        cos, sin = _compute_unit_circle(sides)
        rings = np.stack([radius * cos * x_scale, radius * sin, height * np.ones(sides)], axis=-1)
        self._loft_rings(part, rings + centre, capped=False)

    def add_tube(self, part: str, path: ArrayLike, radius: ArrayLike, sides: int = 8) -> None:
        """Sweep a polygon along `path`, (K, 3) coplanar points. `radius` is a scalar or (K,)."""
        points = np.asarray(path, float)
        tangents = np.gradient(points, axis=0)
        tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
        plane_normal = np.cross(tangents[0], tangents[len(points) // 2])
        if np.linalg.norm(plane_normal) < 1e-6:
            plane_normal = np.cross(tangents[0], np.eye(3)[np.abs(tangents[0]).argmin()])
        plane_normal /= np.linalg.norm(plane_normal)
        cos, sin = _compute_unit_circle(sides)
        radial_directions = cos[:, None] * plane_normal + sin[:, None] * np.cross(tangents, plane_normal)[:, None]
        self._loft_rings(part, points[:, None] + radial_directions * np.reshape(radius, (-1, 1, 1)), capped=True)

    def build_mesh(self, part_indices: dict[str, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return (V, 3) vertices, (F, 3) faces and (F,) part indices."""
        parts, vertices, faces = zip(*self._submeshes, strict=True)
        starts = np.cumsum([0, *map(len, vertices[:-1])])
        return (
            np.concatenate(vertices),
            np.concatenate([submesh_faces + start for submesh_faces, start in zip(faces, starts, strict=True)]).astype(
                np.int32
            ),
            np.repeat([part_indices[part] for part in parts], list(map(len, faces))),
        )

    def _loft_rings(self, part: str, rings: np.ndarray, capped: bool) -> None:
        index = np.arange(rings.size // 3).reshape(rings.shape[:2])
        next_index = np.roll(index, -1, axis=1)
        strips = [(index[:-1], next_index[:-1], next_index[1:]), (index[:-1], next_index[1:], index[1:])]
        if capped:
            strips += [(index[0, 0], index[0, 2:], index[0, 1:-1]), (index[-1, 0], index[-1, 1:-1], index[-1, 2:])]
        faces = np.concatenate([np.stack(np.broadcast_arrays(*strip), axis=-1).reshape(-1, 3) for strip in strips])
        self._submeshes.append((part, rings.reshape(-1, 3), faces))


def _compute_unit_circle(sides: int) -> tuple[np.ndarray, np.ndarray]:
    angles = (np.arange(sides) + 0.5) * (2 * np.pi / sides)
    return np.cos(angles), np.sin(angles)


class _Slab(NamedTuple):
    """A seat or a table top, whose underside is at `height`."""

    width: float
    depth: float
    height: float
    thickness: float
    is_round: bool


def build_chair(builder: MeshBuilder) -> None:
    width, height = builder.sample_uniform(0.38, 0.75), builder.sample_uniform(0.33, 0.55)
    seat = _Slab(
        width,
        builder.sample_uniform(0.38, 0.55),
        height,
        builder.sample_uniform(0.025, 0.12),
        builder.sample_bernoulli(0.2),
    )
    _add_slab(builder, "seat", seat)
    builder.sample_choice(_add_legs, _add_legs, _add_legs, _add_pedestal, _add_trestles)(builder, seat)
    _add_backrest(builder, seat, builder.sample_uniform(0.22, 0.65))
    if not seat.is_round and builder.sample_bernoulli(0.45):
        _add_armrests(builder, seat)


def build_bench(builder: MeshBuilder) -> None:
    seat = _Slab(
        builder.sample_uniform(0.7, 1.8),
        builder.sample_uniform(0.3, 0.55),
        builder.sample_uniform(0.33, 0.5),
        builder.sample_uniform(0.03, 0.1),
        False,
    )
    if builder.sample_bernoulli(0.4):
        planks = builder.sample_choice(3, 4)
        for y in (np.arange(planks) - (planks - 1) / 2) * seat.depth / planks:
            builder.add_box("seat", (0, y, seat.height + 0.015), (seat.width, 0.7 * seat.depth / planks, 0.03))
    else:
        _add_slab(builder, "seat", seat)
    builder.sample_choice(_add_legs, _add_legs, _add_side_panels, _add_trestles)(builder, seat)
    if builder.sample_bernoulli(0.6):
        _add_backrest(builder, seat, builder.sample_uniform(0.25, 0.5))
        if builder.sample_bernoulli(0.5):
            _add_armrests(builder, seat)


def build_stool(builder: MeshBuilder) -> None:
    width = builder.sample_uniform(0.3, 0.48)
    seat = _Slab(
        width,
        width * builder.sample_uniform(0.8, 1),
        builder.sample_uniform(0.35, 0.8),
        builder.sample_uniform(0.03, 0.1),
        builder.sample_bernoulli(0.6),
    )
    _add_slab(builder, "seat", seat)
    builder.sample_choice(_add_legs, _add_legs, _add_legs, _add_pedestal, _add_trestles)(builder, seat)
    if builder.sample_bernoulli(0.3):
        _add_backrest(builder, seat, builder.sample_uniform(0.12, 0.28))


def build_table(builder: MeshBuilder) -> None:
    depth, is_round = builder.sample_uniform(0.45, 1.0), builder.sample_bernoulli(0.35)
    width = depth * builder.sample_uniform(1, 1.3 if is_round else 2.2)
    top = _Slab(width, depth, builder.sample_uniform(0.4, 0.78), builder.sample_uniform(0.02, 0.06), is_round)
    _add_slab(builder, "top", top)
    support = (
        builder.sample_choice(_add_legs, _add_pedestal)
        if is_round
        else builder.sample_choice(_add_legs, _add_legs, _add_side_panels, _add_trestles)
    )
    support(builder, top)
    if support in (_add_legs, _add_side_panels) and not is_round and builder.sample_bernoulli(0.45):
        builder.add_box(
            "shelf", (0, 0, top.height * builder.sample_uniform(0.25, 0.7)), (0.9 * width, 0.88 * depth, 0.02)
        )


def _add_slab(builder: MeshBuilder, part: str, slab: _Slab) -> None:
    low, high, radius = slab.height, slab.height + slab.thickness, slab.depth / 2
    if slab.is_round:
        builder.add_revolved_surface(
            part, [(0, low), (radius, low), (radius, high), (0, high)], x_scale=slab.width / slab.depth
        )
    else:
        builder.add_box(part, (0, 0, (low + high) / 2), (slab.width, slab.depth, slab.thickness))


def _add_legs(builder: MeshBuilder, slab: _Slab) -> None:
    """Add three or four legs, vertical or splayed, with optional stretchers."""
    if slab.is_round:
        angles = np.linspace(0, 2 * np.pi, builder.sample_choice(3, 4), endpoint=False) + np.pi / 4
        corners = 0.38 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    else:
        corners = 0.44 * np.array([(1, 1), (-1, 1), (-1, -1), (1, -1)])
    tops = np.column_stack([corners * (slab.width, slab.depth), np.full(len(corners), slab.height)])
    feet = (
        tops * (1, 1, 0)
        + np.pad(corners, ((0, 0), (0, 1))) * builder.sample_choice(0, builder.sample_uniform(0.1, 0.4)) * slab.height
    )
    radius, taper, sides = (
        builder.sample_uniform(0.014, 0.038),
        builder.sample_uniform(0.55, 1),
        builder.sample_choice(SQUARE_SIDES, 10),
    )
    for foot, top in zip(feet, tops, strict=True):
        builder.add_tube("leg", [foot, top], [radius * taper, radius], sides)
    if builder.sample_bernoulli(0.45):
        joints = feet + (tops - feet) * builder.sample_uniform(0.2, 0.5)
        for ends in zip(joints, np.roll(joints, 1, axis=0), strict=True):
            builder.add_tube("leg", ends, 0.6 * radius, sides)


def _add_pedestal(builder: MeshBuilder, slab: _Slab) -> None:
    """Add one column, on a disc or on radial feet."""
    radius, base_radius = builder.sample_uniform(0.02, 0.06), slab.depth * builder.sample_uniform(0.35, 0.6)
    builder.add_tube("leg", [(0, 0, 0.03), (0, 0, slab.height)], radius, ROUND_SIDES)
    if builder.sample_bernoulli(0.5):
        builder.add_revolved_surface(
            "leg", [(0, 0), (base_radius, 0), (base_radius, 0.015), (radius, builder.sample_uniform(0.03, 0.12))]
        )
    else:
        for angle in np.linspace(0, 2 * np.pi, builder.sample_choice(3, 4, 5), endpoint=False):
            builder.add_tube(
                "leg", [(0, 0, 0.08), (base_radius * np.cos(angle), base_radius * np.sin(angle), 0)], 0.018
            )


def _add_side_panels(builder: MeshBuilder, slab: _Slab) -> None:
    x, thickness = slab.width * builder.sample_uniform(0.38, 0.47), builder.sample_uniform(0.02, 0.07)
    for side in (-x, x):
        builder.add_box("leg", (side, 0, slab.height / 2), (thickness, 0.92 * slab.depth, slab.height))


def _add_trestles(builder: MeshBuilder, slab: _Slab) -> None:
    """Add crossed legs at each end, joined by a bar."""
    x, y = np.array([slab.width, slab.depth]) * (0.32 if slab.is_round else 0.43)
    radius = builder.sample_uniform(0.014, 0.03)
    for side in (-x, x):
        for foot in (-y, y):
            builder.add_tube("leg", [(side, foot, 0), (side, -foot, slab.height)], radius, SQUARE_SIDES)
    builder.add_tube("leg", [(-x, 0, slab.height / 2), (x, 0, slab.height / 2)], 0.7 * radius)


def _add_backrest(builder: MeshBuilder, seat: _Slab, back_height: float) -> None:
    """Add a solid panel, or posts with rails or spindles."""
    x, y = (0.3 * seat.width, 0.36 * seat.depth) if seat.is_round else (0.46 * seat.width, 0.46 * seat.depth)
    y_shear, style = back_height * builder.sample_uniform(0, 0.3), builder.sample_choice("panel", "rails", "spindles")
    back_height += seat.thickness
    if style == "panel":
        builder.add_box(
            "back",
            (0, y + y_shear / 2, seat.height + back_height / 2),
            (2 * x, builder.sample_uniform(0.02, 0.08), back_height),
            y_shear,
        )
        return
    for post in np.linspace(-x, x, 2 if style == "rails" else 3 + int(2 * x / builder.sample_uniform(0.1, 0.2))):
        builder.add_tube("back", [(post, y, seat.height), (post, y + y_shear, seat.height + back_height)], 0.015)
    rail_height = back_height * builder.sample_uniform(0.12, 0.22)
    for height_fraction in (0.95, 0.68, 0.41)[: builder.sample_choice(1, 2, 3) if style == "rails" else 1]:
        builder.add_box(
            "back",
            (0, y + y_shear * height_fraction, seat.height + back_height * height_fraction),
            (2 * x, 0.025, rail_height),
            y_shear * rail_height / back_height,
        )


def _add_armrests(builder: MeshBuilder, seat: _Slab) -> None:
    rise, thickness, is_solid = (
        seat.thickness + builder.sample_uniform(0.14, 0.22),
        builder.sample_uniform(0.03, 0.08),
        builder.sample_bernoulli(0.35),
    )
    for x in (-0.48 * seat.width, 0.48 * seat.width):
        if is_solid:
            builder.add_box("arm", (x, 0, seat.height + rise / 2), (thickness, seat.depth, rise))
        else:
            builder.add_box("arm", (x, 0.02, seat.height + rise), (thickness, seat.depth, 0.025))
            builder.add_tube(
                "arm", [(x, -0.4 * seat.depth, seat.height), (x, -0.4 * seat.depth, seat.height + rise)], 0.015
            )


def build_mug(builder: MeshBuilder) -> None:
    rim = builder.sample_uniform(0.28, 0.62)
    bottom = rim * builder.sample_uniform(0.55, 1.15)
    wall = _interpolate_profile([bottom, (bottom + rim) / 2 * builder.sample_uniform(0.92, 1.25), rim], [0, 0.5, 1])
    inside = wall[:0:-1] - (builder.sample_uniform(0.025, 0.06), 0)
    builder.add_revolved_surface(
        "body",
        [(0, 0), *wall, *inside, (0, inside[-1, 1])],
        builder.sample_choice(ROUND_SIDES, ROUND_SIDES, ROUND_SIDES, 8),
    )
    _add_handle(builder, wall, builder.sample_uniform(0.15, 0.4), builder.sample_uniform(0.72, 0.9), sides=(1,))


def build_jug(builder: MeshBuilder) -> None:
    belly, shoulder = builder.sample_uniform(0.25, 0.5), builder.sample_uniform(0.6, 0.8)
    throat = belly * builder.sample_uniform(0.45, 0.95)
    rim = throat * builder.sample_uniform(0.95, 1.3)
    wall = _add_body_and_neck(
        builder,
        [belly * builder.sample_uniform(0.6, 1), belly, throat, rim],
        shoulder,
        builder.sample_choice(ROUND_SIDES, ROUND_SIDES, 8),
    )
    _add_handle(builder, wall, builder.sample_uniform(0.2, 0.5), builder.sample_uniform(0.78, 0.95), sides=(1,))
    if builder.sample_bernoulli(0.4):
        root = np.interp(0.3, wall[:, 1], wall[:, 0])
        path = [(-0.9 * root, 0, 0.3), (-root - 0.14, 0, 0.48), (-root - builder.sample_uniform(0.18, 0.35), 0, 0.88)]
        builder.add_tube("spout", path, [0.075, 0.05, 0.03])
    else:
        builder.add_tube(
            "spout", [(-0.9 * rim, 0, 0.85), (-rim - builder.sample_uniform(0.03, 0.1), 0, 1)], [0.02, 0.06], 6
        )


def build_vase(builder: MeshBuilder) -> None:
    belly, shoulder = builder.sample_uniform(0.16, 0.48), builder.sample_uniform(0.55, 0.85)
    bottom, throat = belly * builder.sample_uniform(0.3, 0.9), belly * builder.sample_uniform(0.25, 0.85)
    wall = _add_body_and_neck(
        builder,
        [bottom, belly, throat, throat * builder.sample_uniform(0.9, 2)],
        shoulder,
        builder.sample_choice(ROUND_SIDES, ROUND_SIDES, 6, 4),
    )
    if builder.sample_bernoulli(0.55):
        foot_height, base_radius = builder.sample_uniform(0.06, 0.25), bottom + builder.sample_uniform(0.03, 0.14)
        builder.add_revolved_surface(
            "foot",
            [(0, -foot_height), (base_radius, -foot_height), (0.6 * bottom, -foot_height / 2), (0.7 * bottom, 0)],
        )
    if builder.sample_bernoulli(0.45):
        _add_handle(
            builder,
            wall,
            builder.sample_uniform(0.35, 0.55),
            builder.sample_uniform(0.78, 0.95),
            builder.sample_choice((1, -1), (1, -1), (1,)),
        )


def build_lamp(builder: MeshBuilder) -> None:
    base_radius, base_height = builder.sample_uniform(0.12, 0.3), builder.sample_uniform(0.02, 0.07)
    builder.add_revolved_surface(
        "base",
        [(0, 0), (base_radius, 0), (base_radius, base_height / 2), (0, base_height)],
        builder.sample_choice(ROUND_SIDES, ROUND_SIDES, 4),
    )
    style, shade_offset, top = builder.sample_choice("pole", "urn", "arm", "arc"), 0.0, builder.sample_uniform(0.6, 1.2)
    if style == "pole":
        builder.add_tube("stem", [(0, 0, 0), (0, 0, top)], builder.sample_uniform(0.012, 0.04))
    elif style == "urn":
        radii = [0.06, builder.sample_uniform(0.1, 0.28), 0.04, 0.02]
        builder.add_revolved_surface(
            "stem",
            _interpolate_profile(radii, [base_height / 2, top * builder.sample_uniform(0.2, 0.4), 0.7 * top, top]),
        )
    elif style == "arm":
        shade_offset = builder.sample_uniform(0.2, 0.45)
        builder.add_tube(
            "stem",
            [(0, 0, 0), (-builder.sample_uniform(0.05, 0.25), 0, 0.65 * top), (shade_offset, 0, top + 0.05)],
            0.018,
        )
    else:
        shade_offset, angles = builder.sample_uniform(0.3, 0.55), np.linspace(0, np.pi, 9)
        arc = np.stack(
            [shade_offset / 2 * (1 - np.cos(angles)), 0 * angles, top + shade_offset / 2 * np.sin(angles)], axis=1
        )
        builder.add_tube("stem", [(0, 0, 0), *arc], 0.016)

    max_radius, shade_height = (
        builder.sample_uniform(0.13, 0.24 if shade_offset else 0.42),
        builder.sample_uniform(0.15, 0.32),
    )
    min_radius = max_radius * builder.sample_uniform(0.2, 1)
    radii = [max_radius, (max_radius + min_radius) / 2 * builder.sample_uniform(0.9, 1.3), min_radius]
    if not shade_offset and builder.sample_bernoulli(0.25):
        shade = [(0, 0), *_interpolate_profile(radii[::-1], [0, shade_height / 2, shade_height])]
    else:
        shade = [*_interpolate_profile(radii, [-shade_height, -shade_height / 2, 0]), (0, 0)]
    builder.add_revolved_surface(
        "shade", shade, builder.sample_choice(ROUND_SIDES, ROUND_SIDES, 6, 4), centre=(shade_offset, 0, top)
    )


def _interpolate_profile(radii: list[float], heights: list[float]) -> np.ndarray:
    """Return (4K - 3, 2) radii and heights on a smooth curve through K control points."""
    steps = np.linspace(0, len(radii) - 1, 4 * len(radii) - 3)
    eased = steps - 0.6 * np.sin(2 * np.pi * steps) / (2 * np.pi)
    knots = np.arange(len(radii))
    return np.stack([np.interp(eased, knots, radii), np.interp(steps, knots, heights)], axis=1)


def _add_body_and_neck(builder: MeshBuilder, radii: list[float], shoulder_height: float, sides: int) -> np.ndarray:
    """Add a body and a neck, given the bottom, belly, throat and rim `radii`. Returns their inscribed profile."""
    wall = _interpolate_profile(radii, [0, shoulder_height * builder.sample_uniform(0.3, 0.7), shoulder_height, 1])
    builder.add_revolved_surface("body", [(0, 0), *wall[wall[:, 1] <= shoulder_height]], sides)
    builder.add_revolved_surface("neck", wall[wall[:, 1] >= shoulder_height], sides)
    # Handles attach at the polygon's inradius.
    return wall * (np.cos(np.pi / sides), 1)


def _add_handle(builder: MeshBuilder, profile: np.ndarray, low: float, high: float, sides: tuple[int, ...]) -> None:
    """Add a handle between the heights `low` and `high`, on each of `sides` (+1 for +X, -1 for -X)."""
    angles, squareness = np.linspace(0, np.pi, 11), builder.sample_uniform(0.4, 1)
    heights = low + (high - low) * (1 - np.cos(angles)) / 2
    bulge = (high - low) * builder.sample_uniform(0.3, 0.65) * np.abs(np.sin(angles)) ** squareness
    reach, radius = (
        np.interp(heights, profile[:, 1], profile[:, 0]) - 0.015 + bulge,
        builder.sample_uniform(0.02, 0.045),
    )
    for side in sides:
        builder.add_tube("handle", np.stack([side * reach, 0 * heights, heights], axis=1), radius)


_TRAIN_SHAPES_PER_CLASS, _TEST_SHAPES_PER_CLASS = 30, 10
_DEMO_BUILDERS = {
    "bench": (build_bench, ("seat", "leg", "back", "arm")),
    "chair": (build_chair, ("seat", "leg", "back", "arm")),
    "jug": (build_jug, ("body", "neck", "handle", "spout")),
    "lamp": (build_lamp, ("base", "stem", "shade")),
    "mug": (build_mug, ("body", "handle")),
    "stool": (build_stool, ("seat", "leg", "back")),
    "table": (build_table, ("top", "leg", "shelf")),
    "vase": (build_vase, ("foot", "body", "neck", "handle")),
}
_DEMO_CLASSES = list(_DEMO_BUILDERS)
_DEMO_PARTS = [(label, part) for label, (_, parts) in _DEMO_BUILDERS.items() for part in parts]


def build_demo_index() -> DatasetIndex:
    """Index the demo set. Each shape is generated on reading, seeded by its class and index."""
    shape_refs = []
    for label in _DEMO_CLASSES:
        for shape_index in range(_TRAIN_SHAPES_PER_CLASS + _TEST_SHAPES_PER_CLASS):
            split = "train" if shape_index < _TRAIN_SHAPES_PER_CLASS else "test"
            name, content = f"{label}/{split}/{label}_{shape_index:04d}", f"demo {DEMO_VERSION} {label} {shape_index}"
            shape_refs.append(
                ShapeRef(
                    name, label, split, partial(_generate_demo_sample, label, shape_index), ContentKey((), content)
                )
            )
    return DatasetIndex("demo", shape_refs, list(_DEMO_CLASSES), list(_DEMO_PARTS), up="z")


def _generate_demo_sample(label: str, shape_index: int) -> Sample:
    builder = MeshBuilder(np.random.default_rng([_DEMO_CLASSES.index(label), shape_index]))
    build_shape, _ = _DEMO_BUILDERS[label]
    build_shape(builder)
    vertices, faces, parts = builder.build_mesh(
        {part: index for index, (part_class, part) in enumerate(_DEMO_PARTS) if part_class == label}
    )
    # Rounding makes the digest independent of the platform's sine implementation.
    vertices = vertices.round(6) + 0.0
    digest = hashlib.sha256(vertices.tobytes() + faces.tobytes()).hexdigest()
    return Sample(Shape(vertices, faces), digest, parts)
