"""Figures of data artifacts: shapes, rendered views with their visible points (MV-V2GD, Fig. 2), and embeddings."""

import numpy as np

from v2gcli.datasets.statistics import count_samples_by_class
from v2gcli.geometry.cameras import get_camera_rotations
from v2gcli.reports.charts import MAX_CHART_CLASSES, BarChart, ScatterChart
from v2gcli.reports.figure import FigureSpec, Gallery, Thumbnail
from v2gcli.reports.shape_images import (
    ShapeViewer,
    colourise_labels,
    convert_view_to_rgb,
    get_opposite_camera,
    render_cloud_image,
    select_stratified_indices,
)
from v2gcli.store.arrays import open_array, read_rows
from v2gcli.store.artifact import Artifact
from v2gcli.store.shapes import NO_LABEL, TRAIN


def add_shape_panels(figure_spec: FigureSpec) -> None:
    viewer = ShapeViewer(figure_spec.artifact)
    if figure_spec.artifact.stage == "prune":
        with figure_spec.skip_on_input_error("the kept and dropped objects"):
            _add_ranking(figure_spec)
    if not figure_spec.panels:
        padded_class_count = 8 * -(-len(viewer.classes) // 8)
        indices = viewer.select_samples("all", figure_spec.gallery_size or min(max(padded_class_count, 24), 64))
        thumbnails = [viewer.make_thumbnail(index, [viewer.render_image(index)]) for index in indices]
        figure_spec.panels.append(
            Gallery(f"{len(indices)} of {len(viewer.table):,} shapes", thumbnails, viewer.build_legend(indices))
        )
    if viewer.classes:
        figure_spec.panels.append(_build_class_count_chart(viewer))


def _build_class_count_chart(viewer: ShapeViewer) -> BarChart:
    counts = count_samples_by_class(viewer.table, viewer.classes)
    largest = set(sorted(counts, key=lambda name: -sum(counts[name].values()))[:MAX_CHART_CLASSES])
    names = [name for name in counts if name in largest]
    splits = [split for split, count in viewer.table.count_by_split().items() if count]
    title = "Shapes by class" + (f": the {len(names)} largest of {len(counts):,}" if len(names) < len(counts) else "")
    return BarChart(title, names, {split: [counts[name][split] for name in names] for split in splits}, is_stacked=True)


def _add_ranking(figure_spec: FigureSpec) -> None:
    """Add the first and last objects of a pruning order, with their nearest targets (Primitive3D, Fig. 6)."""
    pruned, parent, target = figure_spec.artifact, ShapeViewer(figure_spec.get_verified_parent("whole")), None
    if "target" in pruned.parents:
        with figure_spec.skip_on_input_error("the nearest targets"):
            target = ShapeViewer(figure_spec.get_verified_parent("target"))
    ranking = open_array(pruned.path, "ranking")[:]

    def make_thumbnail(rank: int) -> Thumbnail:
        index = int(ranking[rank])
        if target is None:
            return parent.make_thumbnail(index, [parent.render_image(index)])
        nearest = int(open_array(pruned.path, "nearest")[rank])
        images = [parent.render_image(index), target.render_image(nearest, ignore_parts=True)]
        return Thumbnail(
            index,
            images,
            f"{parent.get_file_name(index)}, rank {rank + 1:,}",
            f"nearest: {target.get_file_name(nearest)}",
        )

    retained_ranks, dropped_ranks = np.split(np.arange(len(ranking)), [pruned.settings["keep"]])
    title_suffix = ", each beside its nearest target" if target else ""
    for name, ranks, order in (("Kept", retained_ranks, "best first"), ("Dropped", dropped_ranks[::-1], "worst first")):
        if thumbnails := [make_thumbnail(rank) for rank in ranks[: figure_spec.gallery_size or 8].tolist()]:
            title = f"{name}, {'at random' if pruned.settings['by'] == 'random' else order}{title_suffix}"
            figure_spec.panels.append(
                Gallery(title, thumbnails, parent.build_legend([thumbnail.sample_index for thumbnail in thumbnails]))
            )


def read_stored_view(views: Artifact, sample_index: int, view: int = 1, array: str = "pictures") -> np.ndarray:
    """Read one view. The default is the second, since the first usually sees only one side of an aligned box."""
    return open_array(views.path, array)[sample_index, view]


def add_view_panels(figure_spec: FigureSpec) -> None:
    with figure_spec.skip_on_input_error("the visible points"):
        _add_visible_points(figure_spec)
    if figure_spec.artifact.kind == "views":
        views = open_array(figure_spec.artifact.path, "pictures")[0]
        thumbnails = [
            Thumbnail(0, [convert_view_to_rgb(view)], f"view {number}") for number, view in enumerate(views, 1)
        ]
        figure_spec.panels.append(
            Gallery("Every view of the first shape", thumbnails, column_count=12 if len(views) == 12 else 8)
        )


def _add_visible_points(figure_spec: FigureSpec) -> None:
    viewer, view_count = ShapeViewer(figure_spec.get_verified_parent("shapes")), figure_spec.artifact.settings["views"]
    views, masks = (_find_matching_input(figure_spec, kind, viewer.artifact) for kind in ("views", "visibility"))
    has_labels = views is not None and viewer.colours is not None
    indices, thumbnails = viewer.select_samples("all", figure_spec.gallery_size or (8 if has_labels else 12)), []
    for number, index in enumerate(indices):
        view = (1 + number) % view_count
        camera, points = get_camera_rotations(view_count)[view], viewer.read_sample_array("points", index)
        images = [
            convert_view_to_rgb(read_stored_view(views, index, view)) if views else viewer.render_image(index, camera)
        ]
        if views and viewer.colours is not None:
            images.append(colourise_labels(read_stored_view(views, index, view, "parts"), viewer.colours))
        visible_mask = (
            open_array(masks.path, "visible")[index, view]
            if masks
            else _compute_view_visibility(points, view_count, view)
        )
        images += [
            render_cloud_image(points, camera=side_camera, point_mask=visible_mask)
            for side_camera in (camera, get_opposite_camera(camera))
        ]
        thumbnails.append(
            viewer.make_thumbnail(index, images, f"view {view + 1}: {visible_mask.mean():.0%} of the points")
        )
    title = f"A view, {'its part labels, ' * has_labels}the points that it sees, and those from the opposite side"
    figure_spec.panels.append(Gallery(title, thumbnails, viewer.build_legend(indices)))


def _find_matching_input(figure_spec: FigureSpec, kind: str, shapes: Artifact) -> Artifact | None:
    """Return the input of this `kind` that has the same shapes and cameras as the shown artifact, if any."""
    artifact = figure_spec.run.find_optional_input(
        kind, shapes, lambda other: other.settings["views"] == figure_spec.artifact.settings["views"]
    )
    if artifact is not None:
        figure_spec.run.store.verify_artifact(artifact)
    return artifact


def _compute_view_visibility(points: np.ndarray, camera_count: int, view: int) -> np.ndarray:
    from v2gcli.geometry.visibility import compute_visibility_masks

    return compute_visibility_masks(points, camera_count)[view]


MAX_PROJECTED_SHAPES = 1200
_MIN_TSNE_SAMPLES = 50
_PCA_COMPONENT_COUNT = 32


def add_embedding_panels(figure_spec: FigureSpec) -> None:
    add_projection(figure_spec, figure_spec.artifact)


def add_projection(figure_spec: FigureSpec, embedding_artifact: Artifact) -> None:
    """Add a scatter plot of a stratified sample of the artifact's embeddings, by PCA or t-SNE."""
    count = embedding_artifact.summary["shapes"]
    labels, is_held_out, classes, title_suffix = np.full(count, NO_LABEL), np.zeros(count, bool), [], ""
    indices = select_stratified_indices(labels, MAX_PROJECTED_SHAPES)
    with figure_spec.skip_on_input_error("the classes"):
        viewer = ShapeViewer(figure_spec.get_verified_parent("shapes", embedding_artifact))
        labels, is_held_out, classes = viewer.table.labels, viewer.table.splits != TRAIN, viewer.classes
        held_out_indices = (
            []
            if viewer.get_display_split() == "train"
            else viewer.select_samples(viewer.get_display_split(), MAX_PROJECTED_SHAPES // 2)
        )
        indices = np.array(
            held_out_indices + viewer.select_samples("train", MAX_PROJECTED_SHAPES - len(held_out_indices))
        )
        title_suffix = f"; {viewer.get_display_split()} shapes are outlined" if held_out_indices else ""
    indices = np.sort(indices)
    vectors = read_rows(
        embedding_artifact.path, "shape" if embedding_artifact.kind == "descriptors" else "features", indices
    )
    if embedding_artifact.kind == "activations":
        vectors = vectors.max(axis=1).astype(np.float32)  # over the views
    method, coordinates = _project_to_2d(vectors)
    title = f"The {embedding_artifact.kind} of {len(indices):,} of {count:,} shapes, by {method}{title_suffix}"
    figure_spec.panels.append(ScatterChart(title, indices, coordinates, labels[indices], is_held_out[indices], classes))


def compute_principal_components(vectors: np.ndarray, count: int) -> np.ndarray:
    """Project (N, D) vectors onto their first `count` principal axes, padded with zeros to (N, count)."""
    left, singular_values, _ = np.linalg.svd(vectors - vectors.mean(0, dtype=np.float64), full_matrices=False)
    return np.pad((left * singular_values)[:, :count], [(0, 0), (0, max(count - len(singular_values), 0))])


def _project_to_2d(vectors: np.ndarray) -> tuple[str, np.ndarray]:
    reduced = compute_principal_components(vectors, _PCA_COMPONENT_COUNT)
    if len(np.unique(vectors, axis=0)) < _MIN_TSNE_SAMPLES:
        return "PCA", reduced[:, :2]
    from sklearn.manifold import TSNE

    return "t-SNE", TSNE(perplexity=min(30, len(vectors) / 5), max_iter=500, random_state=0).fit_transform(reduced)
