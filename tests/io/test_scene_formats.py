"""COLLADA and 3MF."""

import io
import zipfile

import numpy as np
import pytest

from tests.io.box import (
    FACES,
    QUADS,
    VERTICES,
    assert_box,
    assert_rejected,
    compute_area,
    compute_volume,
    format_lines,
    parse_content,
)

VERTEX = '<input semantic="VERTEX" source="#v" offset="0"/>'
NORMAL = '<input semantic="NORMAL" source="#p" offset="1"/>'
INSTANCE = '<instance_geometry url="#g"/>'


def format_values(values):
    return " ".join(map(str, np.ravel(values).tolist()))


def format_primitives(tag, rows):
    return f"<{tag}>{VERTEX}{''.join(f'<p>{format_values(row)}</p>' for row in rows)}</{tag}>"


TRIANGLES = format_primitives("triangles", [FACES])


def format_collada(primitives=TRIANGLES, nodes=f"<node>{INSTANCE}</node>", libraries="", vertices=VERTICES):
    parameters = "".join(f'<param name="{axis}" type="float"/>' for axis in "XYZ")
    return f"""<?xml version="1.0"?>
<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<asset><created>yesterday</created><up_axis>Z_UP</up_axis></asset>{libraries}
<library_geometries><geometry id="g"><mesh><source id="p"><float_array id="a">{format_values(vertices)}</float_array>
<technique_common><accessor source="#a" stride="3">{parameters}</accessor></technique_common></source>
<vertices id="v"><input semantic="POSITION" source="#p"/></vertices>{primitives}</mesh></geometry></library_geometries>
<library_visual_scenes><visual_scene id="s">{nodes}</visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#s"/></scene></COLLADA>"""


WITH_NORMALS = format_values(np.stack([QUADS, 7 - QUADS], axis=-1))
MATERIAL = (
    '<bind_material><technique_common><instance_material symbol="m" target="#gone"/></technique_common></bind_material>'
)
DAE_FORMS = {
    "fans": format_collada(format_primitives("trifans", QUADS)),
    "strips": format_collada(format_primitives("tristrips", QUADS[:, [0, 1, 3, 2]])),
    "polygons": format_collada(format_primitives("polygons", QUADS)),
    "normals": format_collada(f"<polylist>{VERTEX}{NORMAL}<vcount>{'4 ' * 6}</vcount><p>{WITH_NORMALS}</p></polylist>"),
    "mixed": format_collada(
        format_primitives("polygons", QUADS[:3])
        + format_primitives("lines", [[0, 7]])
        + format_primitives("triangles", [])
        + format_primitives("triangles", [FACES[6:]])
    ),
    "broken material": format_collada(nodes=f'<node><instance_geometry url="#g">{MATERIAL}</instance_geometry></node>'),
    "windows names": format_collada(nodes=f'<node name="Würfel">{INSTANCE}</node>').encode("cp1252"),
    "mirrored": format_collada(
        nodes=f"<node><translate>1 0 0</translate><node><scale>-1 1 1</scale>{INSTANCE}</node></node>"
    ),
    "turned": format_collada(nodes=f"<node><translate>1 2 0</translate><rotate>0 0 1 180</rotate>{INSTANCE}</node>"),
    "library node": format_collada(
        nodes='<node><matrix>1 0 0 0 0 2 0 0 0 0 3 0 0 0 0 1</matrix><instance_node url="#n"/></node>',
        libraries=f'<library_nodes><node id="n">{INSTANCE}</node></library_nodes>',
        vertices=VERTICES / [1, 2, 3],
    ),
}


@pytest.mark.parametrize("form", DAE_FORMS)
def test_collada_forms(form):
    shape = parse_content(DAE_FORMS[form], ".dae")
    assert_box(shape)
    assert shape.up == "z"


def test_collada_instances_number_their_own_polygons():
    shape = parse_content(
        format_collada(
            format_primitives("polygons", QUADS), f"<node>{INSTANCE}</node><node><scale>2 2 2</scale>{INSTANCE}</node>"
        ),
        ".dae",
    )
    assert (compute_area(shape), shape.polygons.tolist()) == (pytest.approx(110), np.repeat(range(12), 2).tolist())


def test_collada_without_faces_is_a_cloud():
    np.testing.assert_array_equal(parse_content(format_collada(""), ".dae").vertices, VERTICES)


def test_collada_that_would_be_misread_is_rejected():
    assert_rejected(format_collada(f"<polygons>{VERTEX}<ph><p>0 1 3</p><h>4 5 6</h></ph></polygons>"), ".dae", "holes")
    assert_rejected(format_collada(nodes='<node><instance_node url="leg.dae#n"/></node>'), ".dae", "other files")
    assert_rejected(format_collada(vertices=VERTICES * [1, 1, np.nan]), ".dae", "NaN")
    assert_rejected(format_collada(format_primitives("triangles", [FACES - 1])), ".dae", "negative")
    assert_rejected(format_collada()[:-40], ".dae", "not valid COLLADA")


def test_a_small_collada_file_cannot_instance_billions():
    levels = "".join(f'<node id="n{i + 1}">' + f'<instance_node url="#n{i}"/>' * 10 + "</node>" for i in range(10))
    library = f'<library_nodes><node id="n0">{INSTANCE}</node>{levels}</library_nodes>'
    assert_rejected(
        format_collada(nodes='<node><instance_node url="#n10"/></node>', libraries=library), ".dae", "the limit"
    )


def encode_3mf(objects, build, other=""):
    namespaces = (
        'xmlns="http://schemas.microsoft.com/3dmanufacturing/core/2015/02" '
        'xmlns:p="http://schemas.microsoft.com/3dmanufacturing/production/2015/06"'
    )
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(
            "3D/3dmodel.model", f"<model {namespaces}><resources>{objects}</resources><build>{build}</build></model>"
        )
        archive.writestr("3D/Objects/a.model", f"<model {namespaces}><resources>{other}</resources><build/></model>")
    return buffer.getvalue()


def format_mesh_object(object_id, scale=1):
    vertices = format_lines('<vertex x="{}" y="{}" z="{}"/>', VERTICES * scale)
    triangles = format_lines('<triangle v1="{}" v2="{}" v3="{}"/>', FACES)
    mesh = f"<mesh><vertices>{vertices}</vertices><triangles>{triangles}</triangles></mesh>"
    return f'<object id="{object_id}">{mesh}</object>'


def test_3mf_builds_only_its_items_with_their_transforms():
    build = '<item objectid="1"/><item objectid="1" transform="-1 0 0 0 1 0 0 0 1 5 0 0"/>'
    shape = parse_content(encode_3mf(format_mesh_object(1) + format_mesh_object(2, 9), build), ".3mf")
    assert (shape.vertices.max(0).tolist(), compute_area(shape), compute_volume(shape), shape.up) == (
        [5, 2, 3],
        44,
        pytest.approx(12),
        "z",
    )


def test_3mf_with_its_meshes_in_another_part_as_slicers_save_it():
    objects = '<object id="9"><components><component p:path="/3D/Objects/a.model" objectid="1"/></components></object>'
    assert_box(
        parse_content(
            encode_3mf(objects, '<item objectid="9"/>', format_mesh_object(1) + format_mesh_object(2, 9)), ".3mf"
        )
    )


def test_corrupt_3mf_is_rejected():
    assert_rejected(encode_3mf(format_mesh_object(1), '<item objectid="1"/>')[:-30], ".3mf", "not valid 3MF")
    assert_rejected(encode_3mf(format_mesh_object(1).replace('v1="0"', 'v1="80"'), '<item objectid="1"/>'), ".3mf", "")
