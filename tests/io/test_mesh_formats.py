import numpy as np
import pytest

from tests.io.box import BOX_FILES, FACES, VERTICES, assert_box, assert_rejected, format_lines, parse_content

POSITIONS, TRIANGLES = format_lines("{} {} {}", VERTICES), format_lines("3 {} {} {}", FACES)
OFF = "OFF\n8 12 0\n" + POSITIONS + TRIANGLES
OBJ_VERTICES = format_lines("v {} {} {}", VERTICES)
OBJ = OBJ_VERTICES + format_lines("f {} {} {}", FACES + 1)
FACET = "facet normal nan nan nan\n outer loop\n" + "  vertex {:e} {:e} {:e}\n" * 3 + " endloop\nendfacet"
FACETS = VERTICES[FACES].reshape(-1, 9)
STL = f"solid vertex facet\n{format_lines(FACET, FACETS)}endsolid vertex facet\n"
BINARY_STL = (BOX_FILES / "stl_binary.stl").read_bytes()

FORMS = {
    "colours.off": "COFF\n8 12 0\n" + format_lines("{} {} {} 255 0 0 255", VERTICES) + TRIANGLES,
    "all prefixes.off": "STCNOFF 8 12 18\n" + format_lines("{} {} {} 0 0 1 1 1 1 1 0.5 0.5", VERTICES) + TRIANGLES,
    "homogeneous.off": "4OFF\n8 12 0\n" + format_lines("{} {} {} 2", VERTICES * 2) + TRIANGLES,
    "dimension.off": "nOFF\n3\n8 12 0\n" + POSITIONS + TRIANGLES,
    "qhull.off": "3\n8 12 18\n" + POSITIONS + TRIANGLES,
    "two counts.off": "off\n8 12\n" + POSITIONS + TRIANGLES,
    "edges.off": "OFF\n8 12 1\n" + POSITIONS + TRIANGLES + "0 1\n",
    "float indices.off": "OFF\n8 12 0\n" + POSITIONS + format_lines("3.0 {:e} {:e} {:e}", FACES),
    "fortran.off": "OFF\n8 12 0\n" + format_lines("{:E} {:E} {:E}", VERTICES).replace("E", "D") + TRIANGLES,
    "texture and normal.obj": OBJ_VERTICES + "vt 0 0\nvn 0 0 1\n" + format_lines("f {}/1/1 {}//1 {}/1", FACES + 1),
    "indented.obj": "  " + OBJ.replace("\n", " \n\t"),
    "decimal commas.obj": OBJ.replace(".", ","),
    "faces first.obj": format_lines("f {} {} {}", FACES + 1) + OBJ_VERTICES,
    "groups.obj": 'o 12" box\ng f v\ns off\nusemtl 3\n' + OBJ,
    "backslashes in names.obj": "# C:\\models\\\n" + OBJ.replace("f 1 2 4", "usemtl a\\\nf 1 2 4"),
    "continued.obj": OBJ.replace("f 1 2 4", "f \\\n 1 \\\r\n2 \\ \n4"),
    "upper case.stl": STL.upper(),
    "two solids.stl": (
        f"solid a\n{format_lines(FACET, FACETS[:5])}endsolid\nsolid\n{format_lines(FACET, FACETS[5:])}end solid b"
    ),
    "padded.stl": BINARY_STL + bytes(340),
    "solid header and padding.stl": b"solid a\n".ljust(80) + BINARY_STL[80:] + b"\n",
}
TEXT_ENCODERS = {
    "upper-case suffix": str.encode,
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "CRLF and end-of-file mark": lambda text: text.replace("\n", "\r\n").encode() + b"\x1a",
    "no last line end": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: text.replace("\n", " \n\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
}


@pytest.mark.parametrize("form", FORMS)
def test_valid_forms_are_parsed(form):
    assert_box(parse_content(FORMS[form], form[-4:]))


@pytest.mark.parametrize("encoder_name", TEXT_ENCODERS)
@pytest.mark.parametrize("suffix", [".OFF", ".OBJ", ".STL", ".PLY"])
def test_order_is_kept_however_the_text_is_saved(suffix, encoder_name):
    text = {".OFF": OFF, ".OBJ": OBJ, ".STL": STL, ".PLY": (BOX_FILES / "ply_ascii.ply").read_text()}[suffix]
    shape = parse_content(TEXT_ENCODERS[encoder_name](text), suffix)
    np.testing.assert_array_equal(shape.vertices[shape.faces], VERTICES[FACES])
    np.testing.assert_array_equal(shape.vertices, FACETS.reshape(-1, 3) if suffix == ".STL" else VERTICES)
    assert shape.polygons is None


ERROR_CASES = [
    (OFF.replace("8 12", "8 11"), ".off", "line 22 .* comes after the last face"),
    (OFF.replace("8 12", "8 50000001"), ".off", "over the limit of 50,000,000"),
    (OFF.replace("3 0 1 3", "3 0 1.5 3"), ".off", "line 11 .* not an integer"),
    (OFF.replace("3 0 1 3", "3 0 -1 3"), ".off", "uses vertex -1"),
    (OFF.replace("2.0", "\x1b[2J", 1), ".off", r"line 5 .*\\x1b.* not a plain number"),
    (OFF.replace("2.0", "1e300", 1), ".off", "point 3 "),
    ("OFF BINARY\n\0\0\0\x08", ".off", "binary OFF"),
    (OBJ + "f 1 2", ".obj", "line 21 .* fewer than three"),
    (OBJ + "f -9 1 2", ".obj", "line 21 .* uses vertex -9"),
    ("v1 2 3\n" + OBJ, ".obj", "line 1 .* keyword"),
    (OBJ + "\0" * 64, ".obj", "binary data"),
    (OBJ_VERTICES + "cstype bezier\nsurf 0 1 0 1 1 2 3 4\n", ".obj", "free-form"),
    ("404: Not Found", ".obj", "no points or faces"),
    (STL.replace("  vertex", "  oops", 1), ".stl", "line 2 .* fewer than three"),
    (BINARY_STL + BINARY_STL[84:], ".stl", "declares 12 faces, but the file has room for 24"),
]


@pytest.mark.parametrize(("content", "suffix", "cause"), ERROR_CASES, ids=[cause for *_, cause in ERROR_CASES])
def test_invalid_files_are_rejected(content, suffix, cause):
    assert_rejected(content, suffix, cause)
