"""What the outlier filter saves on corrupted scans, and what it costs on clean data.

    python -m tests.benchmarks.bench_outliers MODEL DATA [--split test] [--scans]

MODEL is a classifier of DATA's classes. Each shape of the split is classified with the filter and without. With
--scans, each mesh is also made into a scan of 50,000 random points, and corrupted in several ways. For data with no
split of its own, the shapes are those that the model's own import put in that split.
"""

import argparse
from pathlib import Path

import numpy as np

import v2gcli
from tests.geometry.helpers import sample_ball_points, sample_surface_cloud
from v2gcli.datasets.layout_detection import index_source
from v2gcli.store.shapes import ShapesReader

SCAN_POINTS = 50_000
SENSOR = np.array([3.0, -2.0, 1.0])  # zeros lie this far from the object, in radii


def sample_unit_vector(rng):
    direction = rng.normal(size=(1, 3))
    return direction / np.linalg.norm(direction)


def insert_zero_points(scan, rng):
    return np.where(rng.random((len(scan), 1)) < 0.3, 0, scan)


CORRUPTIONS = {
    "clean": lambda scan, rng: scan,
    "one outlier at 3 radii": lambda scan, rng: np.concatenate([scan, 3 * sample_unit_vector(rng)]),
    "0.1% outliers within 2 radii": lambda scan, rng: np.concatenate(
        [scan, sample_ball_points(len(scan) // 1000, 2, rng)]
    ),
    "1% outliers within 2 radii": lambda scan, rng: np.concatenate(
        [scan, sample_ball_points(len(scan) // 100, 2, rng)]
    ),
    "30% zeros, outside the shape": lambda scan, rng: insert_zero_points(scan - SENSOR, rng),
    "30% zeros, at its centre": insert_zero_points,
    "200 points in a cluster at 3 radii": lambda scan, rng: np.concatenate(
        [scan, 3 * sample_unit_vector(rng) + sample_ball_points(200, 0.1, rng)]
    ),
}


def select_shape_refs(dataset_index, model, split):
    if any(shape_ref.split for shape_ref in dataset_index.shape_refs):
        return [shape_ref for shape_ref in dataset_index.shape_refs if shape_ref.split == split]
    table = ShapesReader(model.artifact.get_parent("shapes").path).table
    names = {table.names[row] for row in table.get_split_indices(split)}
    return [shape_ref for shape_ref in dataset_index.shape_refs if shape_ref.name in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--scans", action="store_true")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="Take every Nth shape.")
    options = parser.parse_args()
    model, dataset_index, rng = (
        v2gcli.load_model(options.model),
        index_source(options.data, None),
        np.random.default_rng(0),
    )
    shape_refs, results = select_shape_refs(dataset_index, model, options.split)[:: options.every], {}
    for shape_ref in shape_refs:
        variants = {"as it is": shape_ref.read().shape}
        if options.scans:
            scan = sample_surface_cloud(variants["as it is"], SCAN_POINTS, rng)
            variants |= {name: corrupt(scan, rng) for name, corrupt in CORRUPTIONS.items()}
        filtered = model.predict(variants.values(), up=dataset_index.up, keep_strays=False)
        for (name, shape), prediction in zip(variants.items(), filtered, strict=True):
            unfiltered = (
                model.predict(shape, up=dataset_index.up, keep_strays=True) if prediction.dropped_points else prediction
            )
            outcome = (
                prediction.label == shape_ref.label,
                unfiltered.label == shape_ref.label,
                prediction.dropped_points > 0,
            )
            results.setdefault(name, []).append(outcome)
    print(f"{f'{len(shape_refs):,} {options.split} shapes, in percent':<36}filtered   unfiltered  lost points")
    for name, outcomes in results.items():
        print("{:<36}{:8.2f}{:13.2f}{:13.2f}".format(name, *100 * np.mean(outcomes, axis=0)))


if __name__ == "__main__":
    main()
