import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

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
    parse_content,
    require_module,
)
from v2gcli.errors import InputError
from v2gcli.io import conversion

pytestmark = pytest.mark.slow


def encode_step_box(prefix):
    """The box as a faceted solid, in the metre of that SI prefix."""
    entities = []

    def add_entity(text):
        entities.append(f"#{len(entities) + 1}={text};")
        return f"#{len(entities)}"

    def add_direction(vector):
        return add_entity(f"DIRECTION('',{tuple((vector / np.linalg.norm(vector)).tolist())})")

    points = [add_entity(f"CARTESIAN_POINT('',{tuple(vertex)})") for vertex in VERTICES.tolist()]
    faces = []
    for quad in QUADS:
        a, b, c, _ = VERTICES[quad]
        frame = add_entity(
            f"AXIS2_PLACEMENT_3D('',{points[quad[0]]},{add_direction(np.cross(b - a, c - a))},{add_direction(b - a)})"
        )
        loop = add_entity(f"POLY_LOOP('',({','.join(points[corner] for corner in quad)}))")
        bound, plane = add_entity(f"FACE_OUTER_BOUND('',{loop},.T.)"), add_entity(f"PLANE('',{frame})")
        faces.append(add_entity(f"FACE_SURFACE('',({bound}),{plane},.T.)"))
    shell = add_entity(f"CLOSED_SHELL('',({','.join(faces)}))")
    solid = add_entity(f"FACETED_BREP('',{shell})")
    length = add_entity(f"(LENGTH_UNIT()NAMED_UNIT(*)SI_UNIT({prefix},.METRE.))")
    angle = add_entity("(NAMED_UNIT(*)PLANE_ANGLE_UNIT()SI_UNIT($,.RADIAN.))")
    units = f"GLOBAL_UNIT_ASSIGNED_CONTEXT(({length},{angle}))"
    context = add_entity(f"(GEOMETRIC_REPRESENTATION_CONTEXT(3){units}REPRESENTATION_CONTEXT('',''))")
    geometry = add_entity(f"FACETED_BREP_SHAPE_REPRESENTATION('',({solid}),{context})")
    application = add_entity("APPLICATION_CONTEXT('')")
    field = add_entity(f"PRODUCT_CONTEXT('',{application},'mechanical')")
    product = add_entity(f"PRODUCT('box','box','',({field}))")
    formation = add_entity(f"PRODUCT_DEFINITION_FORMATION('','',{product})")
    stage = add_entity(f"PRODUCT_DEFINITION_CONTEXT('part definition',{application},'design')")
    definition = add_entity(f"PRODUCT_DEFINITION('','',{formation},{stage})")
    shape = add_entity(f"PRODUCT_DEFINITION_SHAPE('','',{definition})")
    add_entity(f"SHAPE_DEFINITION_REPRESENTATION({shape},{geometry})")
    header = "FILE_DESCRIPTION((''),'2;1');FILE_NAME('','',(''),(''),'','','');FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));"
    return "\n".join(["ISO-10303-21;HEADER;", header, "ENDSEC;DATA;", *entities, "ENDSEC;END-ISO-10303-21;"])


def test_step_is_in_millimetres_on_its_own_axes():
    require_module("cascadio")
    shape = parse_content(encode_step_box(".MILLI."), ".STEP")
    assert_box(shape)
    assert shape.up is None
    np.testing.assert_allclose(
        parse_content(encode_step_box("$"), ".stp").vertices.max(0), [1000, 2000, 3000], rtol=1e-6
    )


def test_bad_step_is_rejected_without_output(capfd):
    require_module("cascadio")
    assert_rejected(encode_step_box("$")[:900], ".step", "truncated")
    assert_rejected("ISO-10303-21;\nnonsense\nEND-ISO-10303-21;", ".step", "finds no shape")
    assert capfd.readouterr() == ("", "")


def test_a_step_file_reads_the_same_after_any_other():
    require_module("cascadio")
    conversion.close_workers()
    first = parse_content(encode_step_box(".MILLI."), ".step")
    parse_content(encode_step_box("$"), ".step")
    np.testing.assert_array_equal(parse_content(encode_step_box(".MILLI."), ".step").vertices, first.vertices)


def test_meshlab_formats(tmp_path):
    require_module("pymeshlab")
    script = f"""
import pymeshlab
meshes = pymeshlab.MeshSet()
meshes.add_mesh(pymeshlab.Mesh({VERTICES.tolist()}, {FACES.tolist()}))
for suffix in ("dae", "x3d", "wrl", "3ds"):
    meshes.save_current_mesh("box." + suffix)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    for suffix, up in {".dae": "y", ".x3d": "y", ".wrl": "y", ".3ds": None}.items():
        shape = parse_content((tmp_path / f"box{suffix}").read_bytes(), suffix)
        assert_box(shape)
        assert shape.up == up


def test_the_reading_process_never_loads_meshlab():
    """Beside torch, it aborts the process at exit."""
    require_module("pymeshlab")
    script = """
import sys
from v2gcli.io.readers import parse_shape
assert parse_shape(b"#VRML V2.0 utf8\\nShape { geometry Box { } }", "a.wrl").is_mesh
assert "pymeshlab" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "error::ResourceWarning", "-c", script], check=True)


def format_vrml(geometry):
    return f"#VRML V2.0 utf8\n# Text {{ }}\nTransform {{ translation 0 5 0 children Shape {{ geometry {geometry} }} }}"


def format_x3d(*geometries):
    shapes = "".join(f"<Shape>{geometry}</Shape>" for geometry in geometries)
    return f'<?xml version="1.0"?><X3D><Scene><Transform translation="0 5 0">{shapes}</Transform></Scene></X3D>'


@pytest.mark.parametrize(
    ("kind", "fields", "extents", "surface"),
    [
        ("Box", {"size": "1 2 3e0"}, [1, 2, 3], 22),
        ("Box", {}, [2, 2, 2], 24),
        ("Sphere", {"radius": "2"}, [4, 4, 4], 16 * np.pi),
        ("Cylinder", {"radius": ".5", "height": "3"}, [1, 3, 1], 3.5 * np.pi),
        ("Cylinder", {"top": "FALSE", "height": "3"}, [2, 3, 2], 7 * np.pi),
        ("Cone", {"bottomRadius": "3", "height": "4"}, [6, 4, 6], 24 * np.pi),
    ],
)
def test_built_in_solids(kind, fields, extents, surface):
    require_module("pymeshlab")
    forms = {
        ".wrl": format_vrml(f"{kind} {{ {' '.join(f'{name} {value}' for name, value in fields.items())} }}"),
        ".x3d": format_x3d(f"<{kind} {' '.join(f'{name}={value.lower()!r}' for name, value in fields.items())}/>"),
    }
    for suffix, text in forms.items():
        shape = parse_content(text, suffix)
        np.testing.assert_allclose(shape.vertices.max(0), np.divide(extents, 2) + np.array([0, 5, 0]), atol=1e-4)
        assert compute_area(shape) == pytest.approx(surface, rel=0.01)
        assert compute_volume(shape) > 0 or "top" in fields


def test_a_solid_that_is_used_twice():
    require_module("pymeshlab")
    assert compute_area(
        parse_content(format_x3d('<Box DEF="b" size="1 2 3"></Box>', '<Box USE="b"/>'), ".x3d")
    ) == pytest.approx(44)
    second_instance = "\nTransform { translation 9 0 0 children Shape { geometry USE b } }"
    assert compute_area(
        parse_content(format_vrml("DEF b Box { size 1 2 3 }") + second_instance, ".wrl")
    ) == pytest.approx(44)


def test_scenes_that_meshlab_would_misread_are_rejected():
    assert_rejected(format_vrml('Inline { url "leg.wrl" }'), ".wrl", "other files")
    assert_rejected(format_vrml('Text { string "a" }'), ".wrl", "Text node is not read")
    assert_rejected(format_vrml("Box { size IS dimensions }"), ".wrl", "plain numbers")
    assert_rejected(format_x3d("<Box/>", "<Extrusion/>"), ".x3d", "Extrusion node is not read")


FAKE_CASCADIO = """
import os, time

def step_to_glb(source, target, *arguments, **options):
    text = open(source).read()
    print("chatter")
    if "crash" in text:
        os.abort()
    if "hang" in text:
        time.sleep(60)
    open(target, "w").write(f"{os.getpid()} {text}")
"""


@pytest.fixture
def install_module(tmp_path, monkeypatch):
    """Return a function that shadows a library with a module of the given name and source."""
    conversion.close_workers()
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda module, text: (tmp_path / f"{module}.py").write_text(text)
    conversion.close_workers()


def convert_text(text):
    """Return the worker's process id and the text that it read."""
    return conversion.convert_in_subprocess("cascadio", text.encode(), ".step", ".glb").decode().split()


def test_one_process_converts_many_files_and_a_crash_or_hang_fails_only_one(install_module, monkeypatch):
    install_module("cascadio", FAKE_CASCADIO)
    first, _ = convert_text("a")
    assert convert_text("b") == [first, "b"]
    with pytest.raises(InputError, match="finds no shape"):
        convert_text("crash")
    second, _ = convert_text("c")
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"limit of 0\.2 s"):
        patch.setattr(conversion, "CONVERSION_TIMEOUT_SECONDS", 0.2)
        convert_text("hang")
    assert len({first, second, convert_text("d")[0]}) == 3


def test_threads_receive_their_own_results(install_module):
    install_module("cascadio", FAKE_CASCADIO)
    texts = [str(number) for number in range(30)]
    with ThreadPoolExecutor(3) as pool:
        processes, contents = zip(*pool.map(convert_text, texts), strict=True)
    assert list(contents) == texts
    assert len(set(processes)) <= 3


def test_a_missing_extra_names_itself(install_module):
    for module, suffix, extra in (("cascadio", ".step", "step"), ("pymeshlab", ".3ds", "meshlab")):
        install_module(module, f"raise ModuleNotFoundError('No module named {module}')")
        with pytest.raises(InputError, match=f"Install the '{extra}' extra"):
            parse_content("END-ISO-10303-21", suffix)


def test_an_extra_that_cannot_load_names_the_system_libraries(install_module):
    install_module("pymeshlab", "raise ImportError('libGL.so.1: cannot open shared object file')")
    with pytest.raises(InputError, match=r"installed but cannot load \(libGL.*apt install libgl1"):
        parse_content("anything", ".3ds")


def test_x3d_unit_statement_sets_the_scale():
    require_module("pymeshlab")
    head = '<X3D><head><unit category="length" name="inch" conversionFactor="0.0254"/></head>'
    shape = parse_content(format_x3d('<Box size="1 2 3"/>').replace("<X3D>", head), ".x3d")
    np.testing.assert_allclose(np.ptp(shape.convert_to_standard_unit().vertices, axis=0), [25.4, 50.8, 76.2])
