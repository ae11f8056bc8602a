"""How `make gpu-check` runs its steps, and what `make offline-bundle` chooses."""

import os
import sys
import tarfile

import pytest

from tests.gpu.bundle import list_missing_packages
from tests.gpu.check import Step, run_steps, unpack_bundle


@pytest.mark.slow
def test_check_continues_after_failures_and_lists_them(tmp_path):
    parallel_steps = [Step(name, ["-c", f"raise SystemExit('FAILED the {name} case')"]) for name in ("first", "second")]
    serial_steps = [Step("last", ["-c", "print('42 ms')"])]
    run_steps(parallel_steps, serial_steps, os.environ, 300, tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert "| first | FAILED |" in report and "| last | passed |" in report and "42 ms" in report
    assert "## Failures\n\n````\nFAILED the first case\nFAILED the second case\n" in report


def test_hanging_step_times_out():
    step = Step("hang", ["-c", "import time; time.sleep(600)"])
    step.run(os.environ, 0.2)
    assert step.outcome == "TIMEOUT"


def test_bundle_lists_missing_packages_transitively():
    names = {pinned.partition("==")[0] for pinned in list_missing_packages("3.12")}
    assert {"zarr", "donfig", "h5py", "pytest", "pluggy"} <= names
    assert (
        not {"torch", "numpy", "scipy", "llvmlite", "matplotlib", "onnx", "onnxruntime", "onnxscript", "onnx-ir"}
        & names
    )


def test_bundle_for_another_python_is_rejected(tmp_path):
    (tmp_path / "python-version").write_text("3.2")
    with tarfile.open(tmp_path / "bundle.tar", "w") as archive:
        archive.add(tmp_path / "python-version", "python-version")
    with pytest.raises(SystemExit, match=rf"for Python 3\.2\..*--python-version 3\.{sys.version_info.minor}"):
        unpack_bundle(tmp_path / "bundle.tar", tmp_path / "unpacked")
