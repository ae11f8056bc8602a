import zipfile

import numpy as np
import pytest

from v2gcli.io.readers import parse_shape
from v2gcli.io.tokeniser import (
    TOKEN_DECIMAL_COMMA,
    TOKEN_DECIMAL_POINT,
    TOKEN_EMPTY,
    TOKEN_INTEGER,
    TOKEN_TEXT,
    tokenise_lines,
)


def tokenise_reference(text):
    return [[float(cell) for cell in line.split()] for line in text.splitlines() if line.split()]


@pytest.mark.parametrize(
    ("pattern", "decades", "tolerance"),
    [("{:.6f}", 8, 0), ("{:+.7E}", 12, 0), ("{:.0f}", 14, 0), ("{!r}", 280, 5e-16), ("{:.25f}", 25, 5e-16)],
)
def test_numbers_match_float(pattern, decades, tolerance):
    generator = np.random.default_rng(1)
    numbers = generator.normal(size=3000) * 10.0 ** generator.integers(-decades, decades, 3000)
    separators = generator.choice([" ", "\t", "  ", "\n", " \r\n", "\r", "\n\n "], 3000)
    text = "".join(
        pattern.format(number) + separator for number, separator in zip(numbers.tolist(), separators, strict=True)
    )
    rows, expected = tokenise_lines(text.encode()), tokenise_reference(text)
    assert rows.field_counts.tolist() == [len(row) for row in expected]
    np.testing.assert_allclose(rows.values, np.concatenate(expected), rtol=tolerance, atol=0)


def test_other_spellings():
    rows = tokenise_lines(b"1.5D+02 .5 5. -0,25 1e999 1e-999 0e999 000000000000000000000007 3#note")
    assert rows.values.tolist() == [150, 0.5, 5, -0.25, np.inf, 0, 0, 7, 3]


@pytest.mark.parametrize(
    "cell", ["-", ".", "1e", "1.2.3", "1-2", "0x10", "1.#QNAN", "inf", "nano", "1/2", "1,2,3", "\0"]
)
def test_a_malformed_number_is_text(cell):
    rows = tokenise_lines(f"1 {cell} 2".encode())
    assert rows.token_types.tolist() == [TOKEN_INTEGER, TOKEN_TEXT, TOKEN_INTEGER]
    assert np.isnan(rows.values[1])


def test_cells_between_separators():
    rows = tokenise_lines(b'1, 2.5 ,,"3,5","a,""b",1 2,"",#f00,"4"x,\n# note\n', separator=ord(","))
    assert rows.token_types.tolist() == [
        TOKEN_INTEGER,
        TOKEN_DECIMAL_POINT,
        TOKEN_EMPTY,
        TOKEN_DECIMAL_COMMA,
        TOKEN_TEXT,
        TOKEN_TEXT,
        TOKEN_EMPTY,
        TOKEN_TEXT,
        TOKEN_TEXT,
        TOKEN_EMPTY,
    ]
    assert rows.values[[0, 1, 3]].tolist() == [1, 2.5, 3.5]


def test_modelnet_meshes_match_loadtxt(real_data):
    with zipfile.ZipFile(real_data / "ModelNet10-subset.zip") as archive:
        for name in [name for name in archive.namelist() if name.endswith(".off")][::40]:
            text = archive.read(name).decode().splitlines()
            count = int(text[1].split()[0])
            vertices, faces = np.loadtxt(text[2 : 2 + count]), np.loadtxt(text[2 + count :], int)[:, 1:]
            shape = parse_shape(archive.read(name), name)
            np.testing.assert_array_equal(shape.vertices[shape.faces], vertices[faces])
