"""Mesh rendering with OpenGL, through the optional pyrender, from the same cameras and with no display."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import numpy as np

from v2gcli.errors import InputError, import_extra
from v2gcli.geometry.cameras import CAMERA_DISTANCE, FIELD_OF_VIEW, get_camera_rotations
from v2gcli.rendering.rasteriser import LIGHT_DIRECTION, NEAR_PLANE, compute_face_normals
from v2gcli.rendering.renderer import RenderedViews, encode_pixel_labels

# An OpenGL context belongs to the thread that made it, and callers' threads are short-lived.
_GL_THREAD = ThreadPoolExecutor(1, "opengl")


def render_mesh_pyrender(
    vertices: np.ndarray, faces: np.ndarray, *, views: int, size: int, face_parts: np.ndarray | None = None
) -> RenderedViews:
    """As `render_mesh` in grey, with pyrender's own lighting."""
    return _GL_THREAD.submit(_render_on_gl_thread, vertices, faces, views, size, face_parts).result()


def _render_on_gl_thread(
    vertices: np.ndarray, faces: np.ndarray, views: int, size: int, face_parts: np.ndarray | None
) -> RenderedViews:
    pyrender, renderer = _create_offscreen_renderer()
    renderer.viewport_width = renderer.viewport_height = size
    scene = pyrender.Scene(bg_color=(0.0, 0.0, 0.0, 0.0), ambient_light=(0.05, 0.05, 0.05))
    camera = scene.add(
        pyrender.PerspectiveCamera(FIELD_OF_VIEW, znear=NEAR_PLANE, zfar=4 * CAMERA_DISTANCE, aspectRatio=1.0)
    )
    scene.add(pyrender.DirectionalLight(intensity=3.0), pose=_compute_light_pose(), parent_node=camera)
    labels = encode_pixel_labels(face_parts, len(faces))
    node_labels = {
        scene.add(_make_two_sided_mesh(pyrender, vertices, faces[labels == label])): (label,) * 3
        for label in np.unique(labels)
    }

    colour, parts = np.empty((views, size, size, 1), np.uint8), np.empty((views, size, size), np.uint8)
    for view, axes in enumerate(get_camera_rotations(views)):
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = axes.T, CAMERA_DISTANCE * axes[2]
        scene.set_pose(camera, pose)
        colour[view] = renderer.render(scene)[0][..., :1]
        if face_parts is not None:
            parts[view] = renderer.render(scene, pyrender.RenderFlags.SEG, node_labels)[0][..., 0]
    return RenderedViews(colour, None if face_parts is None else parts)


@functools.cache
def _create_offscreen_renderer() -> tuple[ModuleType, Any]:
    """One context serves the whole process: making it and compiling its shaders costs more than a shape does."""
    # PyOpenGL reads this once, on import. Unset, it would open a window.
    platform = os.environ.setdefault("PYOPENGL_PLATFORM", "egl")
    try:
        pyrender = import_extra("pyrender", "pyrender", "--renderer pyrender")
        return pyrender, pyrender.OffscreenRenderer(1, 1)
    except InputError:
        raise
    except Exception as error:  # A missing library or driver surfaces as almost any type.
        raise InputError(
            f"pyrender cannot start OpenGL with PYOPENGL_PLATFORM={platform} ({type(error).__name__}: {error}). "
            "EGL needs a driver (on Debian: apt install libegl1 libgl1-mesa-dri); OSMesa needs libosmesa6 and a newer "
            "PyOpenGL than pyrender pins. Or leave out --renderer: the default needs no OpenGL."
        ) from error


def _compute_light_pose() -> np.ndarray:
    """A directional light shines along its own -Z."""
    direction = np.array(LIGHT_DIRECTION) / np.linalg.norm(LIGHT_DIRECTION)
    right = np.cross((0, 1, 0), direction)
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    pose[:3, :3] = np.column_stack([right, np.cross(direction, right), direction])
    return pose


def _make_two_sided_mesh(pyrender: ModuleType, vertices: np.ndarray, faces: np.ndarray) -> Any:
    """Each face in both windings, since pyrender leaves the back of a double-sided one unlit."""
    two_sided_faces = np.concatenate([faces, faces[:, ::-1]]).astype(np.int32)
    normals = compute_face_normals(np.array(vertices, np.float64, order="C"), two_sided_faces)
    material = pyrender.MetallicRoughnessMaterial(
        baseColorFactor=(0.8, 0.8, 0.8, 1.0), metallicFactor=0.0, roughnessFactor=1.0
    )
    primitive = pyrender.Primitive(
        vertices[two_sided_faces.ravel()], normals=np.repeat(normals, 3, axis=0), material=material
    )
    return pyrender.Mesh([primitive])
