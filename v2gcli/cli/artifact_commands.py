"""Commands on the store and its artifacts: `ls`, `verify`, `gc`, `export` and `fetch`."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from v2gcli import progress
from v2gcli.cli.options import add_store_option, add_student_option, format_examples
from v2gcli.cli.terminal import escape_control_characters, format_summary, print_json_line, print_table
from v2gcli.datasets import downloads
from v2gcli.errors import InputError, V2GError

if TYPE_CHECKING:
    from v2gcli.store.store import Store


def _open_store(artifacts: str | None) -> "Store":
    from v2gcli.store.store import Store

    return Store(artifacts)


def _format_megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


@click.command(epilog=format_examples("v2g ls --kind model"), short_help="List the store's artifacts.")
@click.option("--kind", help="Only artifacts of this kind, such as model.")
@add_store_option
def ls(kind: str | None, artifacts: str | None) -> None:
    """List the store's artifacts, oldest first: a table on a terminal, else JSON Lines.

    Each has the settings and inputs in which it differs from others of its stage.
    """
    from v2gcli.store.plan import find_distinguishing_settings

    store = _open_store(artifacts)
    stored_artifacts = [artifact for artifact in store.list_artifacts() if kind in (None, artifact.kind)]
    entries = zip(stored_artifacts, find_distinguishing_settings(stored_artifacts), strict=True)
    if not stored_artifacts:
        progress.log_info(f"there are no {kind + ' ' if kind else ''}artifacts in {store.root}")
    elif sys.stdout.isatty():
        rows = (
            [
                artifact.kind,
                artifact.key,
                artifact.manifest["run"]["finished"][:16],
                _format_settings(settings),
                format_summary(artifact.summary),
            ]
            for artifact, settings in entries
        )
        print_table(["kind", "key", "finished (UTC)", "differs in", "summary"], rows)
    else:
        for artifact, settings in entries:
            print_json_line(artifact.to_stream_record() | ({"differs_in": settings} if settings else {}))


def _format_settings(settings: dict[str, Any]) -> str:
    """Format settings on one line. Keys are cut to six digits, which `Store.find_artifact` accepts."""
    return ", ".join(
        f"{name.rpartition('_')[0]} {str(value)[:6]}" if name.endswith(("_key", "_digest")) else f"{name} {value}"
        for name, value in settings.items()
    )


@click.command(epilog=format_examples("v2g verify", "v2g verify model.jsonl"), short_help="Check artifacts' checksums.")
@click.argument("names", nargs=-1, type=click.Path(allow_dash=True), metavar="[ARTIFACT]...")
@add_store_option
def verify(names: tuple[str, ...], artifacts: str | None) -> None:
    """Check every file of these artifacts, or of the whole store, against its checksum."""
    from v2gcli.cli.stream import read_inputs, warn_unread_pipe

    store = _open_store(artifacts)
    if names:
        inputs = read_inputs("verify", store, names)
        if inputs.sources:
            raise InputError(f"{inputs.sources[0]} is not an artifact")
        directories = [artifact.path for artifact in inputs.artifacts]
        for key, missing in inputs.missing.items():
            progress.log_info(f"{missing.kind} {key} no longer exists, so it is not verified")
    else:
        warn_unread_pipe("verify")
        directories = store.list_directories()
    integrity_errors = [
        message
        for directory in progress.track_progress(directories, "Verifying", len(directories))
        for message in _list_integrity_errors(directory)
    ]
    if integrity_errors:
        remedy = "Delete each with `v2g gc KEY --delete`, and run its pipeline again."
        raise V2GError("\n".join(["the store is damaged", *(f"  {message}" for message in integrity_errors), remedy]))
    progress.log_info(f"{len(directories):,} artifacts are intact")


def _list_integrity_errors(directory: Path) -> list[str]:
    from v2gcli.store.artifact import Artifact

    try:
        return [f"{directory.name}: {message}" for message in Artifact.open(directory).iter_integrity_errors()]
    except InputError as error:
        return [str(error)]


@click.command(
    epilog=format_examples("v2g gc", "v2g gc --delete"),
    short_help="List or delete the data that the store does not need.",
)
@click.argument("keys", nargs=-1, metavar="[KEY]...")
@click.option(
    "--all", "include_training_data", is_flag=True, help="Also the rebuildable data behind models and teachers."
)
@click.option("--delete", is_flag=True, help="Delete it. Without this, nothing is touched.")
@add_store_option
def gc(keys: tuple[str, ...], include_training_data: bool, delete: bool, artifacts: str | None) -> None:
    """Show the interrupted work and the data that no model, teacher or report came from; or just the named artifacts.

    Models, teachers, reports and shapes whose source files are missing are deleted only when named. Artifacts that a
    running stage uses are never deleted.
    """
    from v2gcli.stages.source_locations import get_source_state
    from v2gcli.store import garbage_collection

    store = _open_store(artifacts)
    named_directories = [path for key in keys for path in store.find_directories(key)]
    garbage = garbage_collection.find_garbage(
        store,
        named_directories,
        include_training_data=include_training_data,
        get_source_state=partial(get_source_state, store),
    )
    if delete:
        garbage = [entry for entry in garbage if garbage_collection.delete_garbage(store, entry)]
    if sys.stdout.isatty() and garbage:
        print_table(
            ["artifact", "size", "why"],
            ([entry.name, _format_megabytes(entry.size), entry.reason] for entry in garbage),
        )
    elif not sys.stdout.isatty():
        for entry in garbage:
            print_json_line({"path": str(entry.path), "bytes": entry.size, "reason": entry.reason, "deleted": delete})
    total = _format_megabytes(sum(entry.size for entry in garbage))
    progress.log_info(f"freed {total}" if delete else f"--delete would free {total}")
    if busy := sorted({path.name for path in set(named_directories) - {entry.path for entry in garbage}}):
        raise V2GError(f"a running stage is using {', '.join(busy)}")


@click.command(
    short_help="Write an artifact as a bundle, ONNX, HDF5 or PLY.",
    epilog=format_examples(
        "v2g export model.jsonl model.zip",
        "v2g export model.jsonl model.onnx",
        "v2g import demo | v2g export - demo_hdf5/",
        "v2g gen-primitives --count 20 | v2g export - objects/ --format ply",
    ),
)
@click.argument("source", type=click.Path(allow_dash=True), metavar="ARTIFACT")
@click.argument("out", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "form",
    type=click.Choice(("onnx", "bundle", "hdf5", "ply", "ply-points")),
    help="ply writes meshes where there are any; ply-points, the sampled points. [default: by OUT's name]",
)
@click.option("--force", is_flag=True, help="Replace the file OUT, or the directory if an export wrote it.")
@add_student_option
@add_store_option
def export(source: str, out: Path, form: str | None, force: bool, student: str | None, artifacts: str | None) -> None:
    """Write an artifact as files that other programs read.

    \b
    A model or a classifying teacher            OUT.zip, a bundle that is accepted wherever MODEL is
    A classifier or a segmentation model        OUT.onnx, with its classes in OUT.classes.txt
    Shapes                                      a directory of HDF5 or PLY files, or OUT.h5
    Views, visibility, descriptors or features  OUT.h5, as are a frozen backbone's activations

    ARTIFACT is a directory, a key, a saved stream, or - for standard input.
    """
    from v2gcli.cli.stream import read_inputs, redirect_stdout_to_stderr
    from v2gcli.datasets.inputs import get_primary_input
    from v2gcli.inference.export import export_artifact as write
    from v2gcli.store.store import Store

    store = Store(artifacts)
    artifact = get_primary_input(read_inputs("export", store, [source]), "what a stage made (for data, `import`)")
    with redirect_stdout_to_stderr():
        write(artifact, out, export_format=form, student=student, force=force)


@click.command(
    short_help="Download data sets and teacher weights ahead of time.",
    epilog=format_examples(
        "v2g fetch modelnet40 --backbone resnet18.a1_in1k", "v2g fetch modelnet40 --from ~/Downloads/ModelNet40.zip"
    ),
)
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--backbone", "backbones", multiple=True, metavar="TIMM_NAME", help="Fetch this backbone's weights.")
@click.option(
    "--from", "archive", type=click.Path(path_type=Path), metavar="FILE", help="Take your copy of one NAME's archive."
)
@add_store_option
def fetch(names: tuple[str, ...], backbones: tuple[str, ...], archive: Path | None, artifacts: str | None) -> None:
    """Download data sets and teacher weights, for nodes that share your caches but have no network.

    NAME is modelnet40, modelnet10 or modelnet40_hdf5. With no NAME and no --backbone, it fetches the default
    teachers' weights. Data goes to $V2G_CACHE, else your cache directory; weights go to Hugging Face's ($HF_HOME).
    Set HF_HUB_OFFLINE=1 on those nodes.
    """
    from v2gcli.config.recipes import MOBILENET_BACKBONE, PROBE_BACKBONE
    from v2gcli.datasets.inputs import DEMO

    if archive and len(names) != 1:
        raise InputError("--from goes with one data set's name; for weights that you have, use train-teacher --weights")
    if DEMO in names:
        progress.log_info(f"{DEMO} is built in, and needs no download")
    dataset_names = [name for name in dict.fromkeys(names) if name != DEMO]
    for name in dataset_names:
        downloads.get_download(name)  # rejects an unknown name before any long download
    for backbone in backbones or ([] if names else [PROBE_BACKBONE, MOBILENET_BACKBONE]):
        _print_download_path(backbone, _fetch_weights(backbone, artifacts))
    for name in dataset_names:
        _print_download_path(
            name,
            downloads.add_archive_to_cache(name, archive.expanduser()) if archive else downloads.fetch_dataset(name),
        )


def _fetch_weights(backbone: str, artifacts: str | None) -> Path:
    """Cache the latest revision, which a new store will use, and the revision that this store has pinned, if any."""
    from v2gcli.models.teachers.hub import download_weights
    from v2gcli.store.store import Store

    file, latest = download_weights(backbone, refresh=True)
    pinned = Store(artifacts).get_memo("weights", backbone)
    return file if pinned in (None, latest) else download_weights(backbone, pinned)[0]


def _print_download_path(name: str, path: Path) -> None:
    if sys.stdout.isatty():
        print(escape_control_characters(f"{name}: {path}"))
    else:
        print_json_line({"name": name, "path": str(path)})
