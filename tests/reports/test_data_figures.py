import numpy as np
import pytest

from tests.geometry.helpers import project_points
from tests.reports.helpers import (
    compose_test_figure,
    copy_artifacts,
    filter_panels,
    find_colours_in_image,
    get_gallery_indices,
    read_stored_array,
)
from tests.support import CLASSES
from v2gcli import InputError
from v2gcli.geometry.cameras import get_camera_rotations
from v2gcli.rendering.colours import BACKGROUND_COLOUR, get_part_colours
from v2gcli.reports.charts import BarChart, ScatterChart
from v2gcli.reports.data_figures import _project_to_2d
from v2gcli.reports.figure import Gallery
from v2gcli.reports.shape_images import (
    IMAGE_SIZE,
    ShapeViewer,
    get_opposite_camera,
    render_cloud_image,
    select_stratified_indices,
)
from v2gcli.store.shapes import TRAIN, ShapesReader


def get_foreground_mask(image):
    return (image != BACKGROUND_COLOUR).any(2)


@pytest.mark.parametrize("seed", range(5))
def test_stratified_selection_balances_the_classes(seed):
    generator = np.random.default_rng(seed)
    labels = generator.choice([-1, 0, 1, 2, 7], 200, p=[0.1, 0.7, 0.1, 0.02, 0.08])
    count = int(generator.integers(1, 60))
    selected = select_stratified_indices(labels, count)
    assert len(set(selected)) == count
    assert (np.diff(labels[selected]) >= 0).all()
    class_counts = {label: np.sum(labels[selected] == label) for label in set(labels)}
    assert all(
        selected_count >= min(max(class_counts.values()) - 1, np.sum(labels == label))
        for label, selected_count in class_counts.items()
    )


def test_shapes_cover_the_classes_in_their_parts_colours(tiny):
    figure_spec = compose_test_figure(tiny.shapes, count=3)
    (gallery,), (counts,) = filter_panels(figure_spec, Gallery), filter_panels(figure_spec, BarChart)
    assert [thumbnail.caption for thumbnail in gallery.thumbnails] == list(CLASSES)
    assert counts.series == {"train": [8, 8, 8], "test": [3, 3, 3]}
    legend_colours = dict(gallery.legend)
    mug = gallery.thumbnails[2].images[0]
    assert find_colours_in_image(
        mug, np.array([legend_colours["body"], legend_colours["handle"], legend_colours["seat"]])
    ) == {0, 1}


def test_primitives_are_meshes_coloured_by_type(tiny):
    (gallery,) = compose_test_figure(tiny.primitives, count=6).panels
    colours, types = get_part_colours(tiny.primitives.info.parts), read_stored_array(tiny.primitives, "parts")
    for thumbnail in gallery.thumbnails:
        assert (
            set() < find_colours_in_image(thumbnail.images[0], colours) <= set(types[thumbnail.sample_index].tolist())
        )


@pytest.mark.slow
def test_pruned_objects_are_shown_with_their_nearest_targets(tiny):
    retained, dropped = compose_test_figure(tiny.pruned, count=2).panels
    source, target = ShapeViewer(tiny.primitives), ShapeViewer(tiny.shapes)
    names = set(ShapesReader(tiny.pruned.path).table.names)
    assert [
        source.table.names[row] in names for row in get_gallery_indices(retained) + get_gallery_indices(dropped)
    ] == [
        True,
        True,
        False,
        False,
    ]
    ranking = read_stored_array(tiny.pruned, "ranking")
    assert (get_gallery_indices(retained)[0], get_gallery_indices(dropped)[0]) == (ranking[0], ranking[-1])
    source_features, target_features = (
        read_stored_array(tiny.pruned.get_parent(f"{role}_features"), "features") for role in ("whole", "target")
    )
    train = target.table.get_split_indices("train")
    for thumbnail in retained.thumbnails + dropped.thumbnails:
        nearest = train[
            np.linalg.norm(target_features[train] - source_features[thumbnail.sample_index], axis=1).argmin()
        ]
        assert np.array_equal(thumbnail.images[1], target.render_image(nearest, ignore_parts=True))


def test_random_pruning_has_no_targets_and_a_missing_parent_falls_back_to_the_subset(tiny, tmp_path):
    pruned = tiny.run_stage("prune", tiny.primitives, by="random", keep=5)
    assert [len(gallery.thumbnails[0].images) for gallery in compose_test_figure(pruned, count=1).panels] == [1, 1]
    without_parents = compose_test_figure(copy_artifacts(tmp_path, pruned))
    assert sorted(get_gallery_indices(without_parents.panels[0])) == [0, 1, 2, 3, 4]
    assert tiny.primitives.name in without_parents.warnings[0]


def test_a_point_is_drawn_where_its_camera_sees_it():
    points, camera = np.array([[0.3, 0.4, 0.2], [0, 0, -0.5]]), get_camera_rotations(12)[2]
    assert np.allclose(get_opposite_camera(camera), get_camera_rotations(12)[8])
    rows, columns = get_foreground_mask(
        render_cloud_image(points, camera=camera, point_mask=np.array([True, False]))
    ).nonzero()
    assert np.allclose([columns.mean(), rows.mean()], project_points(points, 12, IMAGE_SIZE)[2, 0, :2], atol=3)


@pytest.mark.slow
def test_views_are_shown_with_their_labels_and_visible_points(tiny):
    gallery, all_views = compose_test_figure(tiny.visibility, tiny.views, count=4).panels
    images, parts = read_stored_array(tiny.views, "pictures"), read_stored_array(tiny.views, "parts")
    points = read_stored_array(tiny.shapes, "points")
    masks = read_stored_array(tiny.visibility, "visible")
    cameras = get_camera_rotations(4)
    for thumbnail, view in zip(gallery.thumbnails, [1, 2, 3, 0], strict=True):
        row, (image, labels, front, back) = thumbnail.sample_index, thumbnail.images
        assert f"view {view + 1}:" in thumbnail.caption
        assert (image == images[row, view]).all()
        assert np.array_equal(get_foreground_mask(labels), parts[row, view] > 0)
        for cloud_image, camera in ((front, cameras[view]), (back, cameras[(view + 2) % 4])):
            assert (
                np.abs(
                    cloud_image - render_cloud_image(points[row], camera=camera, point_mask=masks[row, view]) * 1.0
                ).mean()
                < 0.01
            )
    assert len(all_views.thumbnails) == 4


@pytest.mark.slow
def test_missing_inputs_are_computed_without_building_artifacts(tiny, tmp_path):
    complete = compose_test_figure(tiny.views, tiny.visibility, count=2).panels[0]
    views = compose_test_figure(copy_artifacts(tmp_path / "a", tiny.shapes, tiny.views), count=2).panels[0]
    masks = compose_test_figure(copy_artifacts(tmp_path / "b", tiny.shapes, tiny.visibility), count=2).panels[0]
    for expected, from_views, from_masks in zip(complete.thumbnails, views.thumbnails, masks.thumbnails, strict=True):
        assert np.array_equal(expected.images[2:], from_views.images[2:])
        assert np.array_equal(expected.images[2:], from_masks.images[1:])
        computed = get_foreground_mask(from_masks.images[0])[3::6, 3::6]
        stored = get_foreground_mask(expected.images[1])
        assert (computed & stored).sum() > 0.5 * (computed | stored).sum()
    assert [len(list((tmp_path / store).iterdir())) for store in "ab"] == [2, 2]


def test_a_missing_chunk_is_reported(tiny, tmp_path):
    views = copy_artifacts(tmp_path, tiny.shapes, tiny.views)
    (tmp_path / tiny.shapes.name / "arrays.zarr/points/c.0.0.0").unlink()
    figure_spec = compose_test_figure(views)
    assert "is damaged" in figure_spec.warnings[0]
    assert [panel.title for panel in figure_spec.panels] == ["Every view of the first shape"]
    (views.path / "arrays.zarr/pictures/c.0.0.0.0.0").unlink()
    with pytest.raises(InputError, match="is damaged"):
        compose_test_figure(views)


@pytest.mark.parametrize("array", ["shape", "features"])
@pytest.mark.slow
def test_a_projection_keeps_each_shapes_class_and_its_distances(tiny, array):
    artifact = tiny.descriptors if array == "shape" else tiny.svm_report.get_parent("features")
    (scatter,) = filter_panels(compose_test_figure(artifact), ScatterChart)
    table, vectors = ShapesReader(tiny.shapes.path).table, read_stored_array(artifact, array).astype(float)
    assert np.array_equal(scatter.labels, table.labels)
    assert np.array_equal(scatter.is_held_out, table.splits != TRAIN)
    expected, projected = (
        np.linalg.norm(values[:, None] - values, axis=2).ravel() for values in (vectors, scatter.coordinates)
    )
    assert np.corrcoef(expected, projected)[0, 1] > 0.8


@pytest.mark.slow
def test_projection_preserves_neighbours_and_accepts_identical_vectors():
    labels = np.arange(90) % 9
    method, coordinates = _project_to_2d(10 * np.eye(40)[labels] + np.random.default_rng(0).normal(0, 0.3, (90, 40)))
    nearest = np.linalg.norm(coordinates[:, None] - coordinates, axis=2).argsort(1)[:, 1]
    assert method == "t-SNE"
    assert np.array_equal(labels[nearest], labels)
    for count in (1, 80):
        assert np.array_equal(_project_to_2d(np.ones((count, 8), np.float16))[1], np.zeros((count, 2)))
