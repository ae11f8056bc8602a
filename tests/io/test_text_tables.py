import numpy as np
import pytest

from tests.io.box import POINTS, assert_rejected, format_lines, parse_content
from v2gcli.errors import InputError
from v2gcli.io.text_tables import parse_numeric_table

SPACES, COMMAS = format_lines("{} {} {}", POINTS), format_lines("{},{},{}", POINTS)
FORMS = {
    "columns in any order and case": "Z,intensity,x,Y\n" + format_lines("{2},5,{0},{1}", POINTS),
    "normals first": "nx ny nz x y z\n" + format_lines("0 0 1 {} {} {}", POINTS),
    "longer names": "Normal X,Position Z (mm),pos_x,yCoord\n" + format_lines("1,{2},{0},{1}", POINTS),
    "units between spaces": "id X [m] Y [m] Z [m]\n" + format_lines("7 {} {} {}", POINTS),
    "survey": "Point,Northing,Easting,Elevation,Code\n" + format_lines("{i},{1},{0},{2},tree {i}", POINTS),
    "paraview": '"Normals:0","Points:0","Points:1","Points:2"\n' + format_lines("1,{},{},{}", POINTS),
    "cloudcompare": "//X,Y,Z,R,G,B\n20\n" + format_lines("{},{},{},1,2,3", POINTS),
    "numpy header": "# z y x\n" + format_lines("{2} {1} {0}", POINTS),
    "comment of three words": "# my nice scan\n" + SPACES,
    "pandas index": ",x,y,z\n" + format_lines("{i}0,{},{},{}", POINTS),
    "pandas unnamed": "0,1,2\n" + COMMAS,
    "pandas unnamed with index": ",0,1,2\n" + format_lines("{i},{},{},{}", POINTS),
    "r": '"x" "y" "z"\n' + format_lines('"{i}" {} {} {}', POINTS),
    "other names": "id,a,b,c\n" + format_lines("5,{},{},{}", POINTS),
    "numbered names": "V1,V2,V3,V4\n" + format_lines("{},{},{},1", POINTS),
    "index without header": format_lines("{i} {} {} {}", POINTS),
    "names without header": "20\nwater, 2 frames\n" + format_lines("H {} {} {}", POINTS),
    "quotes": '"name","x","y","z"\n' + format_lines('"a, ""b""","{}","{}","{}"', POINTS),
    "quoted decimal commas": format_lines('"{}","{}","{}"', POINTS).replace(".", ","),
    "semicolons": "sep=;\nx;y;z\n" + format_lines("{};{};{}", POINTS).replace(".", ","),
    "titles": "Scan 3 of 4,,\nPoints,20,\n2024-05-01\n,,\nx,y,z\nm,m,m\n" + COMMAS + ",,\n\n",
    "title without header": "Bridge survey,,,\n,,,\n" + format_lines("{},{},{},1", POINTS),
    "title of three words": "Point cloud export\n" + SPACES,
    "r after filtering": "x y z\n" + format_lines("{i}5 {} {} {}", POINTS),
    "index as floats": format_lines("{i:e} {} {} {}", POINTS),
    "year as title": "2024 survey,,\nx,y,z\n" + COMMAS,
    "trailing separators": "x,y,z\n" + format_lines("{}, {}, {},", POINTS),
    "gaps in other columns": "x\ty\tnote\tz\n" + format_lines("{}\t{}\t\t{}", POINTS).replace("\t\t", "\tnan\t", 1),
    "tabs that line up": SPACES.replace(" -", "\t-").replace(" ", "\t\t"),
    "blocks": "5\n" + format_lines("{} {} {} 9", POINTS[:5]) + "15\n" + format_lines("{} {} {} 9", POINTS[5:]),
    "typography": SPACES.replace("-", "\N{MINUS SIGN}").replace(" ", "\N{NO-BREAK SPACE}"),
    "utf-16": ("x\ty\tz\r\n" + SPACES.replace(" ", "\t")).encode("utf-16"),
    "latin-1": ("Messung Süd\r" + SPACES.replace("\n", "\r")).encode("latin-1"),
}
ERROR_CASES = {
    "line 1 .* 2 values where other rows have 3": "1 2\n" + SPACES,
    "line 1 .* not a plain number": "1 2 oops\n" + SPACES,
    "line 2 ..#N/A.* not a plain number": "x,y,z\n#N/A,2,3\n" + COMMAS,
    "line 2 .* missing": "x,y,z\n,,3\n" + COMMAS,
    "line 21 .* missing": COMMAS + "1,,3\n",
    "line 21 .* not a finite": SPACES + "1 2 1e999\n",
    "line 21 .* 2 values": SPACES + "1 2",
    "count of points, but 20 follow": "21\n" + SPACES,
    "decimals or thousands": "1,234 2,345 17\n5,000 12 1,001\n",
    "line 21 .* decimals or thousands": SPACES + "1,5 2 3\n",
    "names no z": "x,y,intensity\n" + COMMAS,
    "names an axis twice": "x,y,z,x\n" + format_lines("{},{},{},1", POINTS),
    "which three columns": "time,a,b,c\n" + format_lines("1,{},{},{}", POINTS),
    "3 names for 4 columns": "z,y,x\n" + format_lines("{},{},{},1", POINTS),
    "fewer than three": format_lines("{} {}", POINTS),
    "not a plain number": format_lines("{}mm {}mm {}mm 0 0 1", POINTS),
    "may be an id or x": format_lines("{i}5 {} {} {}", POINTS),
    "sums up": "name,x,y,z\n" + format_lines("p,{},{},{}", POINTS) + "Total,1,2,3\n",
    "no rows of numbers": "x,y,z\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_cloud_forms(form):
    np.testing.assert_array_equal(parse_content(FORMS[form], ".csv").vertices, POINTS)


@pytest.mark.parametrize("cause", ERROR_CASES)
def test_cloud_errors(cause):
    assert_rejected(ERROR_CASES[cause], ".xyz", cause)


def test_a_first_point_at_0_1_2_is_kept_among_integers():
    assert parse_content("0 1 2\n5 5 5\n", ".xyz").vertices.tolist() == [[0, 1, 2], [5, 5, 5]]


def test_a_table_keeps_every_column_and_row():
    assert parse_numeric_table(b"2\r\n1\r\n\r\n1\r\n", "a.seg").tolist() == [[2], [1], [1]]
    assert parse_numeric_table(b"4", "a.seg").tolist() == [[4]]
    table = parse_numeric_table(format_lines("{i};{};{};{};", POINTS).encode(), "a.txt")
    np.testing.assert_array_equal(table, np.column_stack([np.arange(20), POINTS]))
    with pytest.raises(InputError, match=r"^a\.seg: line 2 "):
        parse_numeric_table(b"1\nleg\n2\n", "a.seg")
