"""Units and --columns, from a file through `import` and `predict`."""

from dataclasses import replace

import numpy as np
import pytest

import v2gcli
from tests.inference.commands import get_sample_file, run_command
from tests.io.box import POINTS, format_lines
from tests.io.test_export_files import EXPORT_FILES, encode_inch_box
from v2gcli.errors import InputError
from v2gcli.inference.inputs import ShapeSampler, list_shapes_in_paths
from v2gcli.store.artifact import SamplingConfig
from v2gcli.store.shapes import ShapesReader

pytestmark = pytest.mark.slow


def test_sizes_are_in_one_unit_except_for_models_trained_on_each_files_own(tmp_path):
    (directory := tmp_path / "boxes").mkdir()
    (directory / "inch.3mf").write_bytes(encode_inch_box(".3mf", "inch", 0.0254))
    (directory / "metre.dae").write_text(encode_inch_box(".dae", "", 1))
    (directory / "millimetre.3mf").write_bytes(encode_inch_box(".3mf", "millimeter", 1e-3))
    shapes = v2gcli.import_shapes(directory, points=256)
    expected_radius = 25.4 * np.linalg.norm([0.5, 1, 1.5])
    np.testing.assert_allclose(ShapesReader(shapes.path).table.radii, expected_radius, rtol=0.06)

    def compute_query_radii(sampling):
        return [ShapeSampler(sampling).sample_shape(ref).radius for ref in list_shapes_in_paths([directory])]

    np.testing.assert_allclose(compute_query_radii(shapes.info.sampling), ShapesReader(shapes.path).table.radii)
    stored_sampling = replace(shapes.info.sampling, converts_units=SamplingConfig(points=256).converts_units)
    np.testing.assert_allclose(compute_query_radii(stored_sampling), expected_radius / np.array([25.4, 1e3, 1]), 0.06)


def test_import_reads_the_selected_columns_and_keys_its_cache_by_them(tmp_path):
    (directory := tmp_path / "scans").mkdir()
    (directory / "a.csv").write_text(
        "a,b,c,d,e,f\n" + format_lines("{},{},{},{},{},{}", np.hstack([POINTS, 10 * POINTS]))
    )
    with pytest.raises(InputError, match="--columns"):
        v2gcli.import_shapes(directory, points=64)
    small, large = (v2gcli.import_shapes(directory, points=64, columns=columns) for columns in ("a,b,c", "4,5,6"))
    assert ShapesReader(large.path).table.radii == pytest.approx(10 * ShapesReader(small.path).table.radii)
    with pytest.raises(InputError, match=r"^--columns 'a,b' is not valid"):
        v2gcli.import_shapes(directory, columns="a,b")


def test_predict_reads_the_selected_columns(tmp_path, tiny, capfd):
    points = v2gcli.read_shape(get_sample_file(tiny)).vertices
    (tmp_path / "plain.csv").write_text(format_lines("{},{},{}", points))
    (tmp_path / "reordered.csv").write_text(format_lines("0.5,{2},{0},{1}", points))
    (expected,) = run_command(capfd, "predict", tiny.model.path, tmp_path / "plain.csv").lines
    (actual,) = run_command(capfd, "predict", tiny.model.path, tmp_path / "reordered.csv", "--columns", "3,4,2").lines
    assert actual | {"file": ""} == expected | {"file": ""}


@pytest.mark.parametrize("name", ["compressed.obj.gz", "veloview.csv", "geographic.csv", "las_withheld.las"])
def test_exported_files_import_as_one_shape(name):
    (radius,) = ShapesReader(v2gcli.import_shapes(EXPORT_FILES / name, points=64).path).table.radii
    assert radius == pytest.approx(np.linalg.norm([0.5, 1, 1.5]), rel=0.15)
