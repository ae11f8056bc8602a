"""Surface splatting: blending surfels into an image of a continuous surface.

Each pixel is a weighted mean of the discs over it. Weights fall towards a disc's rim, and exponentially with depth,
so the nearest surface hides the others in one pass and in any order.
"""

import math

import numpy as np

from v2gcli.geometry.cameras import CAMERA_DISTANCE
from v2gcli.geometry.jit import jit_inline, jit_kernel
from v2gcli.geometry.kernel_math import Vector, cross, load_vector, normalise_vector, rotate_vector, scale_vector
from v2gcli.rendering.rasteriser import NEAR_PLANE, orient_normal_to_camera, shade_surface, transform_to_camera
from v2gcli.rendering.surfels import Surfels

# In units of the spacing: how far the surface goes on past its last points, and the depth that halves a weight.
_SURFEL_MARGIN = 0.05
_HALVING_DEPTH = 0.18
# Sums are kept in square tiles, one entry of all a tile's pixels after another, so that a tile is a few vector steps.
_TILE_SIZE = 4
_TILE_PIXELS = _TILE_SIZE * _TILE_SIZE
_RED, _GREEN, _BLUE, _WEIGHT, _COVERAGE, _MAX_WEIGHT, _LABEL, _TILE_BUFFER_SIZE = range(
    0, 8 * _TILE_PIXELS, _TILE_PIXELS
)
f32 = np.float32
LineCoefficients = tuple[np.float32, np.float32, np.float32]


def allocate_accumulation_buffer(size: int) -> np.ndarray:
    """Allocate the `accumulator` of `splat_surfels` for an image that is `size` pixels wide."""
    tiles = math.ceil(size / _TILE_SIZE)
    return np.zeros((tiles, tiles, _TILE_BUFFER_SIZE), np.float32)


@jit_inline
def _project_offset_to_screen(offset: Vector, position: Vector, scale: float) -> tuple[float, float]:
    """Project a small camera-space `offset` at `position` to column and row offsets."""
    along = offset[2] / position[2]
    return scale * (offset[0] - position[0] * along), -scale * (offset[1] - position[1] * along)


@jit_inline
def _convert_to_float32(a: Vector) -> LineCoefficients:
    return f32(a[0]), f32(a[1]), f32(a[2])


@jit_inline
def _evaluate_line(line: LineCoefficients, dx: np.float32, dy: np.float32) -> np.float32:
    """A linear function of the offset from a disc's centre, in pixels."""
    return line[0] * dx + line[1] * dy + line[2]


@jit_inline
def _approximate_exp2(exponent: np.float32) -> np.float32:
    """To within 6%, by writing the exponent straight into a float's bits."""
    return np.int32((min(max(exponent, f32(-105)), f32(110)) + f32(127)) * f32(2**23)).view(np.float32)


@jit_inline
def _project_clip_line(
    clip_lines: np.ndarray,
    line_index: int,
    camera_rotation: np.ndarray,
    normal: Vector,
    position: Vector,
    scale: float,
    margin: float,
) -> LineCoefficients:
    """Project a clip line to a linear function that gives the unclipped fraction of a pixel."""
    outward = rotate_vector(camera_rotation, load_vector(clip_lines, line_index))
    along_x, along_y = _project_offset_to_screen(cross(normal, outward), position, scale)
    out_x, out_y = _project_offset_to_screen(outward, position, scale)
    inverse_length = 1 / math.sqrt(along_x**2 + along_y**2 + 1e-30)
    inward_x, inward_y = along_y * inverse_length, -along_x * inverse_length
    return _convert_to_float32(
        (inward_x, inward_y, clip_lines[line_index, 3] * abs(inward_x * out_x + inward_y * out_y) + margin + 0.5)
    )


@jit_kernel
def splat_surfels(
    accumulator: np.ndarray,
    size: int,
    points: np.ndarray,
    surfels: Surfels,
    labels: np.ndarray | None,
    camera_rotation: np.ndarray,
    focal: float,
    shading: int,
) -> None:
    """Add every surfel to the `accumulator` of an image that is `size` pixels wide."""
    # Weights across the unit sphere must fit in float32.
    halvings = min(1 / (_HALVING_DEPTH * surfels.spacing), 100.0)
    for point in range(len(points)):
        position = transform_to_camera(camera_rotation, points, point)
        depth, radius = -position[2], surfels.radii[point]
        label = f32(0) if labels is None else f32(labels[point])
        if depth < NEAR_PLANE:
            continue
        scale = focal / depth
        x, y = (size - 1) / 2 + position[0] * scale, (size - 1) / 2 - position[1] * scale
        normal = orient_normal_to_camera(rotate_vector(camera_rotation, load_vector(surfels.normals, point)), position)
        red, green, blue = _convert_to_float32(shade_surface(shading, normal, depth, camera_rotation))
        # With a quarter of a pixel at least, the pixel under the point itself is never clipped.
        margin, clip_lines = max(_SURFEL_MARGIN * surfels.spacing * scale, 0.25), surfels.clip_lines[point]
        line_a = _project_clip_line(clip_lines, 0, camera_rotation, normal, position, scale, margin)
        line_b = _project_clip_line(clip_lines, 1, camera_rotation, normal, position, scale, margin)
        line_c = _project_clip_line(clip_lines, 2, camera_rotation, normal, position, scale, margin)
        line_d = _project_clip_line(clip_lines, 3, camera_rotation, normal, position, scale, margin)

        # The disc's ellipse, widened so that it still covers pixels when seen edge-on.
        horizontal = normalise_vector((normal[1] + 1e-9, -normal[0], 0.0))
        inclined = cross(normal, horizontal)
        ux, uy = _project_offset_to_screen(scale_vector(horizontal, radius), position, scale)
        vx, vy = _project_offset_to_screen(scale_vector(inclined, radius), position, scale)
        blur = (margin + 0.5) ** 2
        xx, xy, yy = ux * ux + vx * vx + blur, ux * uy + vx * vy, uy * uy + vy * vy + blur
        inverse = 1 / (xx * yy - xy * xy)
        conic = _convert_to_float32(scale_vector((yy, -2 * xy, xx), inverse))
        depth_gradient = inclined[2] * radius * inverse
        exponent = _convert_to_float32(
            scale_vector(
                (depth_gradient * (yy * vx - xy * vy), depth_gradient * (xx * vy - xy * vx), CAMERA_DISTANCE - depth),
                halvings,
            )
        )

        for row in range(*_compute_tile_range(y, math.sqrt(yy), size)):
            for column in range(*_compute_tile_range(x, math.sqrt(xx), size)):
                tile = accumulator[np.uint64(row), np.uint64(column)]
                left, top = f32(column * _TILE_SIZE - x), f32(row * _TILE_SIZE - y)
                for lane in range(_TILE_PIXELS):
                    dx, dy = left + f32(np.int32(lane % _TILE_SIZE)), top + f32(np.int32(lane // _TILE_SIZE))
                    inside = f32(1) - (conic[0] * dx * dx + conic[1] * dx * dy + conic[2] * dy * dy)
                    unclipped = min(
                        _evaluate_line(line_a, dx, dy),
                        _evaluate_line(line_b, dx, dy),
                        _evaluate_line(line_c, dx, dy),
                        _evaluate_line(line_d, dx, dy),
                    )
                    coverage = max(min(f32(4) * inside, unclipped, f32(1)), f32(0))
                    weight = (
                        coverage
                        * (inside * inside * inside * inside + f32(1e-3))
                        * _approximate_exp2(_evaluate_line(exponent, dx, dy))
                    )
                    tile[_RED + lane] += weight * red
                    tile[_GREEN + lane] += weight * green
                    tile[_BLUE + lane] += weight * blue
                    tile[_WEIGHT + lane] += weight
                    tile[_COVERAGE + lane] = max(tile[_COVERAGE + lane], coverage)
                    if labels is not None:
                        max_weight, stored_label = tile[_MAX_WEIGHT + lane], tile[_LABEL + lane]
                        tile[_LABEL + lane] = stored_label + f32(weight > max_weight) * (label - stored_label)
                        tile[_MAX_WEIGHT + lane] = max(max_weight, weight)


@jit_inline
def _compute_tile_range(centre: float, radius: float, size: int) -> tuple[int, int]:
    first, last = max(math.ceil(centre - radius), 0), min(math.floor(centre + radius), size - 1)
    return first // _TILE_SIZE, last // _TILE_SIZE + 1


@jit_kernel
def resolve_surfels(accumulator: np.ndarray, colour: np.ndarray, parts: np.ndarray) -> None:
    """Resolve `accumulator` into a black (size, size, channels) image and clear it. The top weight sets the part."""
    size, values = len(colour), np.empty(3 * _TILE_PIXELS, np.uint8)
    for row in range(len(accumulator)):
        for column in range(len(accumulator)):
            tile, coverage_bits = accumulator[row, column], np.int32(0)
            for lane in range(_TILE_PIXELS):
                coverage_bits |= f32(tile[_COVERAGE + lane]).view(np.int32)
            if not coverage_bits:
                continue
            for lane in range(_TILE_PIXELS):
                gain = f32(255) * tile[_COVERAGE + lane]
                weight = max(tile[_WEIGHT + lane], f32(1e-45))
                for channel in (_RED, _GREEN, _BLUE):
                    values[channel + lane] = np.int32(min(np.ceil(tile[channel + lane] / weight * gain), f32(255)))
            for tile_y in range(min(_TILE_SIZE, size - row * _TILE_SIZE)):
                for tile_x in range(min(_TILE_SIZE, size - column * _TILE_SIZE)):
                    y, x = np.uint64(row * _TILE_SIZE + tile_y), np.uint64(column * _TILE_SIZE + tile_x)
                    lane = tile_y * _TILE_SIZE + tile_x
                    colour[y, x, 0], parts[y, x] = values[_RED + lane], np.int32(tile[_LABEL + lane])
                    if colour.shape[2] == 3:
                        colour[y, x, 1], colour[y, x, 2] = values[_GREEN + lane], values[_BLUE + lane]
            for entry in range(_TILE_BUFFER_SIZE):
                tile[entry] = 0
