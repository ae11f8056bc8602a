"""Small data sets, written to disk."""

import io
import tarfile
import zipfile

import h5py
import numpy as np

from v2gcli.datasets.layout_detection import index_source


def make_off_text(height=1):
    """A tetrahedron; `height` makes each file distinct."""
    return f"OFF\n4 4 0\n0 0 0\n1 0 0\n0 1 0\n0 0 {height}\n3 0 2 1\n3 0 1 3\n3 1 2 3\n3 0 3 2\n"


def make_random_clouds(cloud_count, points=8, channels=3, seed=0):
    return np.random.default_rng(seed).normal(size=(cloud_count, points, channels)).astype(np.float32)


def format_table(table, separator=" "):
    return "".join(separator.join(f"{value:.6f}" for value in row) + "\n" for row in table)


def encode_hdf5(attrs=None, chunk_rows=4, **arrays):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.attrs.update(attrs or {})
        for key, values in arrays.items():
            values = np.asarray(values)
            chunks = (min(chunk_rows, len(values)), *values.shape[1:])
            file.create_dataset(key, data=values, chunks=chunks, compression="gzip")
    return buffer.getvalue()


def encode_npy(values):
    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue()


def write_dataset(path, files, zip_method=zipfile.ZIP_DEFLATED):
    """Write {name: text or bytes}, or a list of names for meshes, as the directory or archive `path`."""
    if not isinstance(files, dict):
        files = {name: make_off_text(index + 1) for index, name in enumerate(files)}
    files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zip_method) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    elif ".tar" in path.suffixes:
        with tarfile.open(path, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}") as archive:
            for name, data in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    else:
        for name, data in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
    return path


def write_and_index_dataset(path, files, variant=None):
    return index_source(write_dataset(path, files), variant)


def get_labels_and_splits(dataset_index):
    return {shape_ref.name: (shape_ref.label, shape_ref.split) for shape_ref in dataset_index.shape_refs}
