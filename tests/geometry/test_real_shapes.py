import io
import zipfile

import h5py
import numpy as np
import pytest
import trimesh

from tests.geometry.helpers import compute_iou, make_normalised_shape
from tests.geometry.test_normalisation import compute_evenness
from tests.geometry.test_visibility import compute_reference_masks
from v2gcli.geometry.visibility import compute_visibility_masks
from v2gcli.rendering.renderer import render_mesh, render_points


@pytest.mark.slow
def test_modelnet_meshes(real_data):
    with zipfile.ZipFile(real_data / "ModelNet10-subset.zip") as archive:
        files = [archive.read(name) for name in sorted(archive.namelist())[5::90] if name.endswith(".off")]
    assert len(files) > 10
    for content in files:
        mesh = trimesh.load_mesh(io.BytesIO(content), file_type="off", process=False)
        shape = make_normalised_shape(mesh.vertices, mesh.faces)
        assert compute_evenness(shape.points) > 0.75
        assert (compute_visibility_masks(shape.points, 6) == compute_reference_masks(shape.points, 6)).mean() > 0.999
        from_mesh = render_mesh(shape.vertices, shape.faces, views=6, size=112).colour
        from_points = render_points(shape.points, views=6, size=112, splat="surface").colour
        assert compute_iou(from_mesh > 0, from_points > 0) > 0.8


def test_the_flattest_modelnet_clouds(real_data):
    with h5py.File(real_data / "modelnet40_hdf5" / "ply_data_train0.h5") as file:
        clouds = file["data"][:].astype(np.float32)
    for cloud in clouds[np.argsort(np.ptp(clouds, axis=1).min(axis=1))[:8]]:
        points = make_normalised_shape(cloud, up="y").points
        assert compute_visibility_masks(points, 12).any(axis=1).all()
        for splat in ("ball", "surface"):
            assert render_points(points, views=12, size=64, splat=splat).colour.any(axis=(1, 2, 3)).all()
