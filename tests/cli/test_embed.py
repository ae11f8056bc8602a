import h5py
import numpy as np
import pytest

import v2gcli
from tests.inference.commands import get_sample_file, run_command

pytestmark = pytest.mark.slow


def test_rows_and_names_stay_paired_around_a_bad_file(tiny, capfd, tmp_path):
    files = [str(get_sample_file(tiny, name)) for name in ("mug", "chair")]
    for name in ("x.npy", "x.h5"):
        arguments = [files[0], tmp_path / "absent.off", files[1], "--out", tmp_path / name]
        assert (
            "absent.off" in run_command(capfd, "embed", tiny.pretrained.path, *arguments, expect_success=False).stderr
        )
    expected = v2gcli.load_model(tiny.pretrained).embed(files)
    assert np.allclose(np.load(tmp_path / "x.npy"), expected, atol=1e-5)
    with h5py.File(tmp_path / "x.h5") as file:
        assert np.allclose(file["embeddings"], expected, atol=1e-5)
        assert list(file["files"].asstr()) == (tmp_path / "x.files.txt").read_text().splitlines() == files


@pytest.mark.parametrize("existing_name", ["x.npy", "x.files.txt"])
def test_a_file_is_replaced_only_by_force(tiny, capfd, tmp_path, existing_name):
    (tmp_path / existing_name).write_text("existing")
    arguments = ["embed", tiny.model.path, tiny.data_directory, "--out", tmp_path / "x.npy"]
    assert "--force" in run_command(capfd, *arguments, expect_success=False).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]
    run_command(capfd, *arguments, "--force")
    assert np.load(tmp_path / "x.npy").shape == (33, 1024)


def test_an_input_is_never_replaced(tiny, capfd, tmp_path):
    np.save(tmp_path / "x.npy", np.eye(3))
    result = run_command(
        capfd, "embed", tiny.model.path, tmp_path, "--out", tmp_path / "x.npy", "--force", expect_success=False
    )
    assert ("is an input" in result.stderr, np.load(tmp_path / "x.npy").shape) == (True, (3, 3))


@pytest.mark.parametrize(("name", "message"), [("x.csv", ".npy or .h5"), ("x.h5", "1 of 1 shapes")])
def test_a_failure_writes_nothing(tiny, capfd, tmp_path, name, message):
    assert (
        message
        in run_command(
            capfd, "embed", tiny.model.path, "absent.off", "--out", tmp_path / name, expect_success=False
        ).stderr
    )
    assert not list(tmp_path.iterdir())
