import io

import h5py
import numpy as np
import pytest

from tests.io.box import POINTS, assert_rejected, parse_content
from v2gcli.errors import InputError
from v2gcli.io.readers import read_shape

BATCH = np.stack([POINTS, POINTS + 1])


def encode_npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def encode_hdf5(array=None, **datasets):
    """A data set is an array, or the arguments that create it."""
    with h5py.File(stream := io.BytesIO(), "w") as file:
        for name, content in (datasets or {"scans/first": array}).items():
            file.create_dataset(name, **(content if isinstance(content, dict) else {"data": content}))
    return stream.getvalue()


parametrize_container = pytest.mark.parametrize(("encode", "suffix"), [(encode_npy, ".npy"), (encode_hdf5, ".h5")])
FORMS = {
    "plain": POINTS,
    "with normals": np.hstack([POINTS, POINTS * 0]),
    "big-endian, column-major": np.asfortranarray(POINTS.astype(">f8")),
    "channels first": POINTS.T,
    "stack of one": POINTS[None],
    "records": np.rec.fromarrays(POINTS.T[::-1], names="Z,Y,X"),
}


@parametrize_container
@pytest.mark.parametrize("form", FORMS)
def test_valid_forms_are_parsed(encode, suffix, form):
    np.testing.assert_array_equal(parse_content(encode(FORMS[form]), suffix).vertices, POINTS)


@parametrize_container
def test_a_batch_is_not_one_shape(tmp_path, encode, suffix):
    (path := tmp_path / f"clouds{suffix}").write_bytes(encode(BATCH))
    with pytest.raises(InputError, match="a batch of 2 clouds"):
        read_shape(path)


@parametrize_container
def test_invalid_files_are_rejected(encode, suffix):
    assert_rejected(encode(POINTS)[:-40], suffix, "ends after|not a readable")
    assert_rejected(encode(np.zeros((32, 32, 32))), suffix, "not clearly a cloud")
    assert_rejected(encode(POINTS[:8].T), suffix, "not clearly a cloud")
    assert_rejected(encode(POINTS.astype(complex)), suffix, "not real numbers")


def test_pickles_and_false_sizes_are_rejected():
    assert_rejected(encode_npy(np.array({"points": POINTS})), ".npy", "pickled")
    assert_rejected(
        encode_npy(POINTS).replace(b"(20, 3), }" + b" " * 9, b"(20000000000, 3), }"), ".npy", "ends after 60"
    )


def test_hdf5_finds_the_points_among_other_data_sets():
    for content in (
        encode_hdf5(normal=POINTS * 0, data=POINTS),
        encode_hdf5(**dict(zip("XYZ", POINTS.T, strict=True))),
    ):
        np.testing.assert_array_equal(parse_content(content, ".hdf5").vertices, POINTS)
    assert_rejected(encode_hdf5(a=POINTS, b=POINTS), ".h5", "cannot tell which")


def test_hdf5_without_its_data_is_rejected(tmp_path):
    (tmp_path / "other").write_bytes(POINTS.tobytes())
    empty = {"shape": (20, 3), "dtype": "f8"}
    assert_rejected(encode_hdf5(data=empty), ".h5", "never written")
    assert_rejected(encode_hdf5(data={**empty, "external": str(tmp_path / "other")}), ".h5", "other files")
    assert_rejected(encode_hdf5(data={**empty, "shape": (10**12, 3), "chunks": True}), ".h5", "over the limit")
