"""A corrupt file gives a valid shape or an InputError, and nothing else. V2G_FUZZ_ROUNDS makes the run longer."""

import os
import random
import re
from collections import defaultdict

import numpy as np
import pytest

from tests.io import (
    test_arrays,
    test_gltf,
    test_laser_scans,
    test_mesh_formats,
    test_pcd,
    test_ply,
    test_point_fields,
    test_scene_formats,
    test_text_tables,
)
from tests.io.box import BOX_FILES, parse_content
from v2gcli.errors import InputError

ROUNDS = int(os.environ.get("V2G_FUZZ_ROUNDS", "600"))
FIELD_FILES = BOX_FILES.with_name("field-files")
FIELD_STEMS = ("3mf", "npz", "ptx", "colmap", "row_col_first", "splat_packed", "depth_grid")
TOKENS = [
    *b'-1 0 1 3 0.5 255 4294967296 99999999999999999999 1e999 nan null true [] {} "x" " # , ; / \\ list'.split(),
    *[b"", b" ", b"\t", b"\n", b"\r", b"\0", b"\xff\xff\xff\xff", b"\x01\x00\x80\x7f", b"\xc2\xb2"],
]


def collect_samples():
    files = [(path.suffix, path.read_bytes()) for path in sorted(BOX_FILES.glob("*_*"))]
    files += [(name[-4:], content) for name, content in test_mesh_formats.FORMS.items()]
    files += [(".csv", content) for content in test_text_tables.FORMS.values()]
    files += [(".ply", test_ply.encode_box_with_extra_elements(encoding)) for encoding in test_ply.ENCODINGS]
    files += [(".pcd", test_pcd.encode_pcd(encoding)) for encoding in ("ascii", "binary", "binary_compressed")]
    files += [(".gltf", form().encode()) for form in [*test_gltf.FORMS, test_gltf.make_instanced]]
    files += [(".npy", test_arrays.encode_npy(array)) for array in test_arrays.FORMS.values()]
    files += [(".h5", test_arrays.encode_hdf5(array)) for array in test_arrays.FORMS.values()]
    files += [(".dae", content) for content in test_scene_formats.DAE_FORMS.values()]
    files += [
        (".las", test_laser_scans.encode_las("1.2", 3, False)),
        (".las", test_laser_scans.encode_las("1.4", 7, False)),
    ]
    files += [(path.suffix, path.read_bytes()) for path in sorted(FIELD_FILES.iterdir()) if path.stem in FIELD_STEMS]
    files += [(name[name.rindex(".") :], content) for name, (content, _) in test_point_fields.FORMS.items()]
    by_suffix = defaultdict(list)
    for suffix, content in files:
        by_suffix[suffix].append(content.encode() if isinstance(content, str) else content)
    return by_suffix


def mutate_bytes(data, generator):
    start = generator.randrange(len(data) + 1)
    end = start + generator.choice([0, 1, 4, 30])
    token = generator.choice(TOKENS)
    match generator.randrange(7):
        case 0:
            return data[:start]
        case 1:
            return data[:start] + generator.randbytes(1) + data[start + 1 :]
        case 2:
            return data[:start] + token + data[start + len(token) :]
        case 3:
            return data[:end] + data[start:]
        case 4 | 5 if words := list(re.finditer(rb"[-\w.]+", data)):
            start, end = generator.choice(words).span()
    return data[:start] + token + data[end:]


SAMPLES = collect_samples()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:invalid escape sequence")
@pytest.mark.parametrize("suffix", SAMPLES)
def test_mutations(suffix):
    generator, rejected_count = random.Random(suffix), 0
    for _ in range(ROUNDS):
        data = generator.choice(SAMPLES[suffix])
        for _ in range(generator.choice([1, 1, 2, 4])):
            data = mutate_bytes(data, generator)
        try:
            shape = parse_content(data, suffix)
        except InputError as error:
            assert str(error).isprintable(), data
            rejected_count += 1
            continue
        assert shape.vertices.shape[1:] == (3,) and len(shape.vertices) and np.isfinite(shape.vertices).all(), data
        if shape.is_mesh:
            assert np.array_equal(np.unique(shape.faces), np.arange(len(shape.vertices))), data
    assert 0 < rejected_count < ROUNDS
