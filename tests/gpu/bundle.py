"""Gather what `make gpu-check` needs on a machine that has torch, timm, numba and scikit-learn, and no network.

    python -m tests.gpu.bundle --data DIRECTORY [--python-version 3.12] [--platform manylinux_2_28_x86_64]

The archive holds packages/ (wheels for that Python, unpacked, since they compress better so), hub/ (the default
teacher's weights, as a Hugging Face cache) and data/. Versions are those installed here.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.gpu.check import BUNDLE, ROOT

PREINSTALLED_PACKAGES = ("torch", "torchvision", "timm", "numba", "scikit-learn")
TEST_PACKAGES = ("pytest", "pytest-xdist", "hypothesis")
# The check draws no figure, uses no ONNX graph and reads none of these formats, so these only add size.
UNUSED_PACKAGES = (
    "matplotlib",
    "laspy",
    "lxml",
    "networkx",
    "openpyxl",
    "pycollada",
    "onnx",
    "onnxruntime",
    "onnxscript",
)


def get_requirement_names(requirements, python_version):
    """Return the canonical names of the `requirements` that apply on Linux, without extras."""
    target = {"python_version": python_version, "python_full_version": f"{python_version}.0", "sys_platform": "linux"}
    parsed = map(Requirement, requirements or ())
    return {
        canonicalize_name(requirement.name)
        for requirement in parsed
        if not requirement.marker or requirement.marker.evaluate(target)
    }


def list_missing_packages(python_version):
    """Return pinned requirements for the packages that the target machine lacks, with transitive dependencies."""
    skipped = {*PREINSTALLED_PACKAGES, *UNUSED_PACKAGES}
    skipped |= {
        name
        for package in PREINSTALLED_PACKAGES
        for name in get_requirement_names(metadata.requires(package), python_version)
    }
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pending, resolved = get_requirement_names([*dependencies, *TEST_PACKAGES], python_version), set()
    while pending := pending - skipped - resolved:
        resolved |= pending
        pending = {
            name for package in pending for name in get_requirement_names(metadata.requires(package), python_version)
        }
    return [f"{name}=={metadata.version(name)}" for name in sorted(resolved)]


def add_packages(directory, python_version, platform_tag):
    # pip does not count a wheel for an older glibc as one for a newer.
    newest, _, machine = platform_tag.removeprefix("manylinux_2_").partition("_")
    older = [f"manylinux_2_{minor}_{machine}" for minor in range(17, int(newest))] if newest.isdigit() else []
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    command += ["--target", directory, "--python-version", python_version]
    command += [f"--platform={tag}" for tag in (platform_tag, *older)]
    if subprocess.run([*command, *list_missing_packages(python_version)]).returncode:
        sys.exit(f"pip cannot fetch this environment's versions for Python {python_version} on {platform_tag}.")


def add_weights(directory):
    from v2gcli.config.recipes import PROBE_BACKBONE
    from v2gcli.models.teachers.hub import download_weights

    file, revision = download_weights(PROBE_BACKBONE)
    repository = directory / file.parents[2].name
    shutil.copytree(file.parent, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a labelled directory or archive; without it the check uses `demo`")
    parser.add_argument("--python-version", default="{}.{}".format(*sys.version_info), help="the other machine's")
    parser.add_argument("--platform", default=f"manylinux_2_28_{platform.machine()}", help="its wheel tag")
    parser.add_argument("--out", type=Path, default=BUNDLE)
    options = parser.parse_args()
    if options.data and not options.data.exists():
        parser.error(f"--data {options.data} does not exist")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.out.parent) as temporary_directory:
        directory = Path(temporary_directory)
        add_packages(directory / "packages", options.python_version, options.platform)
        add_weights(directory / "hub")
        (directory / "python-version").write_text(options.python_version)
        with tarfile.open(directory / "bundle", "w:xz", dereference=True) as archive:
            for name in ("python-version", "packages", "hub"):
                archive.add(directory / name, name)
            if options.data:
                archive.add(options.data, f"data/{options.data.resolve().name}")
        (directory / "bundle").replace(options.out)
    print(f"{options.out}: {options.out.stat().st_size / 1e6:.1f} MB, for Python {options.python_version}")


if __name__ == "__main__":
    main()
