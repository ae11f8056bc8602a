"""Tiny generated copies of the public data sets that the Make targets read, each laid out as it is published.

python -m tests.datasets.public_sets DIRECTORY    # prints the variables for make
"""

import json
import sys
from pathlib import Path

import numpy as np

from tests.datasets.builders import encode_hdf5, format_table, write_dataset
from tests.support import load_demo_samples
from v2gcli.datasets.layouts.shapenet import SHAPENET_PART_CATEGORIES, SHAPENET_PART_RANGES

CLASS_NAMES = ("chair", "lamp", "mug")
SYNSETS = ("03001627", "03636649", "03797390")
SPLIT_INDICES = {"train": range(14), "test": range(14, 17)}  # of the demo shapes; SCALE=smoke takes 32 to train on


def make_demo_mesh(class_name, shape_index, up="y"):
    shape = load_demo_samples(class_name)[0][shape_index].shape
    return shape.vertices[:, [1, 2, 0]] if up == "y" else shape.vertices, shape.faces


def sample_demo_cloud(class_name, shape_index, points=2048):
    vertices, faces = make_demo_mesh(class_name, shape_index)
    rng = np.random.default_rng(shape_index)
    corners = vertices[faces[rng.integers(len(faces), size=points)]]
    return np.einsum("pc,pca->pa", rng.dirichlet([1, 1, 1], points), corners).astype(np.float32)


def make_split_arrays(split, labels):
    """The clouds of a split, and a label for each."""
    pairs = [
        (sample_demo_cloud(class_name, n), label)
        for class_name, label in zip(CLASS_NAMES, labels, strict=True)
        for n in SPLIT_INDICES[split]
    ]
    return map(np.array, zip(*pairs, strict=True))


def make_modelnet40_files():
    files = {"__MACOSX/ModelNet40/._chair": "", "ModelNet40/.DS_Store": ""}
    for class_name in CLASS_NAMES:
        for split, numbers in SPLIT_INDICES.items():
            for number in numbers:
                vertices, faces = make_demo_mesh(class_name, number, up="z")
                header = "OFF" + "\n" * (number % 2) + f"{len(vertices)} {len(faces)} 0\n"  # some are glued
                rows = format_table(vertices) + "".join("3 {} {} {}\n".format(*face) for face in faces)
                files[f"ModelNet40/{class_name}/{split}/{class_name}_{number + 1:04}.off"] = header + rows
    return files


def make_shapenet_core_files():
    files = {"taxonomy.json": "[]", f"{SYNSETS[0]}/meshless/models/model_normalized.json": "{}"}
    for class_name, synset in zip(CLASS_NAMES, SYNSETS, strict=True):
        for number in range(17):
            vertices, faces = make_demo_mesh(class_name, number)
            model = f"{synset}/{class_name}{number}/models/model_normalized"
            rows = ["mtllib model_normalized.mtl", *(f"v {x} {y} {z}" for x, y, z in vertices), "vn 0 1 0", "usemtl a"]
            files[f"{model}.obj"] = "\n".join(rows + ["f {}//1 {}//1 {}//1".format(*face) for face in faces + 1])
            files |= {f"{model}.mtl": "newmtl a\n", f"{model}.json": "{}", f"{model}.solid.binvox": "#binvox 1\n"}
    return files


def make_shapenet_part_files():
    files = {
        "synsetoffset2category.txt": "".join(
            f"{name.title()}\t{synset}\n" for synset, name, _ in SHAPENET_PART_CATEGORIES
        )
    }
    for split, numbers in {"train": range(12), "val": range(12, 14), "test": SPLIT_INDICES["test"]}.items():
        names = []
        for class_name, synset in zip(CLASS_NAMES, SYNSETS, strict=True):
            for number in numbers:
                points, label_range = sample_demo_cloud(class_name, number, 300), SHAPENET_PART_RANGES[class_name]
                parts = label_range.start + points[:, 1].argsort().argsort() * len(label_range) // len(points)
                files[f"{synset}/{class_name}{number}.txt"] = format_table(
                    np.column_stack([points, np.ones_like(points), parts])
                )
                names.append(f"shape_data/{synset}/{class_name}{number}")
        files[f"train_test_split/shuffled_{split}_file_list.json"] = json.dumps(names)
    return files


def make_scanobjectnn_files():
    """Only Primitive3D's variant has these classes; the others are of bags and bins."""
    files = {}
    for split, prefix in {"train": "training", "test": "test"}.items():
        data, labels = make_split_arrays(split, [4, 9, 14])
        selected_file = encode_hdf5(data=data, label=labels.astype(np.int32), mask=-np.ones(data.shape[:2], np.float32))
        other_file = encode_hdf5(data=data[:2], label=[0, 1], mask=np.ones((2, 2048)))
        for directory in ("main_split", "main_split_nobg", "split1"):
            for ending in ("", "_augmentedrot_scale75"):
                is_selected = (directory, ending) == ("main_split", "")
                files[f"{directory}/{prefix}_objectdataset{ending}.h5"] = selected_file if is_selected else other_file
    return files


def make_scannet10_files():
    files = {}
    for split in SPLIT_INDICES:
        data, labels = make_split_arrays(split, [4, 5, 9])
        files[f"{split}_0.h5"] = encode_hdf5(data=np.dstack([data, np.ones_like(data)]), label=labels)
        files[f"{split}_files.txt"] = f"PointDA_data/scannet/{split}_0.h5\n"
    return files


def write_public_datasets(directory):
    """Each Make variable's source."""
    directory.mkdir(parents=True, exist_ok=True)
    return {
        "MODELNET40": write_dataset(directory / "ModelNet40.zip", make_modelnet40_files()),
        "SHAPENET": write_dataset(directory / "ShapeNetCore.v2", make_shapenet_core_files()),
        "SHAPENETPART": write_dataset(
            directory / "shapenetcore_partanno_segmentation_benchmark_v0_normal", make_shapenet_part_files()
        ),
        "SCANOBJECTNN": write_dataset(directory / "h5_files", make_scanobjectnn_files()),
        "SCANNET10": write_dataset(directory / "PointDA_data/scannet", make_scannet10_files()),
    }


if __name__ == "__main__":
    print(*(f"{name}={path}" for name, path in write_public_datasets(Path(sys.argv[1]).absolute()).items()))
