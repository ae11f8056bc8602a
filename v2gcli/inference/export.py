"""`export`: an artifact as files for other programs or other machines."""

from pathlib import Path

from v2gcli import progress
from v2gcli.errors import InputError
from v2gcli.inference.ensemble import get_ensemble_teacher
from v2gcli.io.file_types import HDF5_SUFFIXES, SHAPE_SUFFIXES
from v2gcli.io.output_paths import check_output_paths, create_directory_atomically
from v2gcli.store.artifact import Artifact
from v2gcli.store.bundle import write_bundle
from v2gcli.store.files import write_atomically
from v2gcli.store.model_config import TeacherModelConfig

# The export formats of each kind of artifact.
EXPORT_FORMATS = {
    "model": ("onnx", "bundle"),
    "teacher": ("bundle",),
    "shapes": ("hdf5", "ply", "ply-points"),
    **dict.fromkeys(("views", "visibility", "activations", "descriptors", "features"), ("hdf5",)),
}
_NETWORK_SUFFIXES = {"onnx": ".onnx", "bundle": ".zip"}


def export_artifact(
    artifact: Artifact,
    output_path: Path,
    *,
    export_format: str | None = None,
    student: str | None = None,
    force: bool = False,
) -> None:
    """Write `artifact` to `output_path`.

    Args:
        export_format: one of the kind's EXPORT_FORMATS; by default it follows from `output_path`.
        student: as `load_model` takes it.
        force: replace an existing file, or a directory that an export wrote.
    """
    if artifact.kind not in EXPORT_FORMATS:
        raise InputError(
            f"a {artifact.kind} cannot be exported, only {', '.join(EXPORT_FORMATS)}; its files are in {artifact.path}"
        )
    if export_format not in (None, *EXPORT_FORMATS[artifact.kind]):
        raise InputError(
            f"--format {export_format}: {artifact.name} can be exported as {' or '.join(EXPORT_FORMATS[artifact.kind])}"
        )
    if artifact.kind in ("model", "teacher"):
        _export_network(artifact, output_path, export_format, student, force)
    elif artifact.kind == "shapes" and output_path.suffix.lower() not in HDF5_SUFFIXES:
        _export_shape_directory(artifact, output_path, export_format or "hdf5", force)
    elif export_format in (None, "hdf5"):
        _export_hdf5(artifact, output_path, force)
    else:
        raise InputError(
            f"--format {export_format} writes a file for each shape, so {output_path} must be a directory's name"
        )


def _export_network(
    network: Artifact, output_path: Path, export_format: str | None, student: str | None, force: bool
) -> None:
    formats = [export_format] if export_format else EXPORT_FORMATS[network.kind]
    suffixes = [_NETWORK_SUFFIXES[name] for name in formats]
    if output_path.suffix.lower() not in suffixes:
        raise InputError(
            f"{output_path}: {network.name} is exported as {' or '.join(formats)}, "
            f"so the name must end in {' or '.join(suffixes)}"
        )
    if output_path.suffix.lower() == _NETWORK_SUFFIXES["bundle"]:
        _export_bundle(network, output_path, force)
        return
    classes_path = output_path.with_suffix(".classes.txt")
    check_output_paths([output_path, classes_path], force)
    from v2gcli.inference.onnx_export import write_onnx

    write_onnx(network, student, output_path, classes_path)
    progress.log_info(f"wrote {output_path} and {classes_path}")


def _export_bundle(network: Artifact, output_path: Path, force: bool) -> None:
    check_output_paths([output_path], force)
    artifacts = [network]
    if network.kind == "teacher" and not TeacherModelConfig.read(network.path).is_classifier:
        raise InputError(f"{network.name} is a teacher that predicts no classes, so it cannot be exported")
    if network.kind == "model" and "teacher" in network.parents:
        try:
            artifacts.append(get_ensemble_teacher(network))
        except InputError as error:
            progress.log_info(f"the bundle has no teacher, since {error}")
    write_bundle(output_path, artifacts)
    progress.log_info(f"wrote {' and '.join(artifact.name for artifact in artifacts)} to {output_path}")


def _export_hdf5(artifact: Artifact, output_path: Path, force: bool) -> None:
    from v2gcli.inference import array_export

    if output_path.suffix.lower() not in HDF5_SUFFIXES:
        raise InputError(f"{output_path}: {artifact.name} is exported as HDF5, so the name must end in .h5")
    check_output_paths([output_path], force)
    artifact.verify_checksums()
    with write_atomically(output_path) as temporary:
        if artifact.kind == "shapes":
            array_export.write_hdf5_shapes(artifact, temporary)
            progress.log_info("one file holds every split; for ModelNet40-style loaders, export to a directory")
        else:
            shapes = artifact.get_parent("shapes")
            shapes.verify_checksums()
            array_export.write_hdf5_arrays(artifact, shapes, temporary)
    progress.log_info(f"wrote {output_path}")


def _export_shape_directory(shapes: Artifact, output_path: Path, export_format: str, force: bool) -> None:
    if output_path.suffix.lower() in {*SHAPE_SUFFIXES, ".onnx", ".npz", ".zip"}:
        raise InputError(
            f"{output_path}: shapes are exported to one .h5 file, or to a directory as HDF5 or, with --format, PLY"
        )
    with create_directory_atomically(output_path, force) as directory:
        shapes.verify_checksums()
        if export_format == "hdf5":
            from v2gcli.inference.array_export import write_hdf5_directory

            write_hdf5_directory(shapes, directory)
        else:
            from v2gcli.inference.array_export import write_ply_directory

            write_ply_directory(shapes, directory, meshes=export_format == "ply")
    progress.log_info(f"wrote {shapes.info.count:,} shapes to {output_path}")
