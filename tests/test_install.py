"""v2g as users install it: from a wheel, an sdist or a git URL. `.ci/check-wheel` runs a pipeline from the wheel."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest

ROOT = Path(__file__).parent.parent
BUILD_FILES = ("Makefile", "uv.lock", ".python-version")


def run_process(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **{"input": ""} | options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def install_package(requirement, target):
    run_process(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        target,
        requirement,
    )
    return target


def read_sources(directory):
    files = (file for file in directory.glob("v2gcli/**/*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(directory): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project_directory = tmp_path_factory.mktemp("project")
    ignore = shutil.ignore_patterns("__pycache__")
    for name in ("v2gcli", "tests", "docs", "pipelines", ".ci"):
        shutil.copytree(ROOT / name, project_directory / name, ignore=ignore)
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE", ".gitignore", *BUILD_FILES):
        shutil.copy(ROOT / name, project_directory)
    return project_directory


@pytest.mark.slow
def test_the_sdist_is_complete_and_builds_a_complete_wheel(project, tmp_path):
    run_process(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, project)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        member_names = {name.partition("/")[2] for name in archive.getnames()}
    expected = {"tests/conftest.py", "tests/store/format-1.zip", "docs/demo.png", "pipelines/common.mk", *BUILD_FILES}
    assert expected <= member_names
    assert read_sources(install_package(*tmp_path.glob("*.whl"), tmp_path / "site")) == read_sources(project)


def test_the_lock_file_names_only_public_sources():
    packages = [
        entry for entry in tomllib.loads((ROOT / "uv.lock").read_text())["package"] if entry["name"] != "v2gcli"
    ]
    assert {entry["source"].get("registry") for entry in packages} == {"https://pypi.org/simple"}
    hosts = {urlsplit(wheel["url"]).hostname for entry in packages for wheel in entry.get("wheels", [])}
    assert hosts == {"files.pythonhosted.org"}


@pytest.mark.parametrize(("module", "is_frozen"), [("numpy", True), ("manifold3d", False)])
@pytest.mark.slow
def test_exit_freezes_the_heap_only_where_nanobind_reports_no_leak(module, is_frozen):
    script = f"""
import atexit, gc, {module}
from v2gcli.cli.main import main
atexit.register(lambda: print(gc.get_freeze_count() > 10_000))
main()
"""
    process = subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True, text=True)
    assert (process.stdout.split()[-1], process.stderr) == (str(is_frozen), "")


@pytest.mark.slow
def test_an_error_is_the_last_output_after_timm_is_imported():
    process = subprocess.run(
        [sys.executable, "-m", "v2gcli", "fetch", "--backbone", "absent"], capture_output=True, text=True
    )
    (line,) = process.stderr.splitlines()
    assert line.startswith("Error: --backbone absent")


@pytest.mark.slow
def test_a_git_url_installs_the_same_files(project, tmp_path):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
        run_process("git", *command.split(), cwd=project)
    site = install_package(f"git+{project.as_uri()}", tmp_path / "site")
    assert read_sources(site) == read_sources(project)
    assert "distill" in run_process(
        site / "bin/v2g", "--help", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
