"""Incremental builds: per-block jobs that resume after an interruption, and per-shape records reused across artifacts.

Jobs run serially, on threads or on a Dask cluster.
"""

import hashlib
import shutil
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from v2gcli import progress
from v2gcli.errors import InputError, V2GError, format_truncated_list, import_extra
from v2gcli.store import arrays
from v2gcli.store.arrays import split_into_blocks
from v2gcli.store.files import compute_json_digest, read_json, write_json
from v2gcli.store.record_cache import (
    ArrayColumn,
    CachedRecord,
    Column,
    StagedRecord,
    StagingArea,
    is_small_column,
    iter_cached_records,
    write_row_keys,
)
from v2gcli.store.store import Store
from v2gcli.store.workspace import BuildResult, Workspace

# A job takes no arguments, writes the chunks of its block, and returns a JSON-serialisable value.
Job = Callable[[], Any]
type JobResults[Key] = Generator[tuple[Key, Any], None, None]


def run_block_jobs(
    workspace: Workspace,
    title: str,
    count: int,
    make_job: Callable[[range], Job],
    threads: int,
    scheduler: str | None = None,
) -> list[Any]:
    """Run `make_job(block)()` for each unfinished block of `count` shapes, and return all blocks' results in order.

    Args:
        title: the label of the log line and the progress bar.
        scheduler: the address of a Dask scheduler, which replaces `threads`.
    """
    results_directory = workspace.scratch_directory / title
    results = {
        rows: read_json(path)
        for rows in split_into_blocks(count)
        if (path := results_directory / f"{rows.start}.json").exists()
    }
    jobs = {rows: make_job(rows) for rows in split_into_blocks(count) if rows not in results}
    finished, cached_count = run_jobs(jobs, threads, scheduler), sum(map(len, results))
    progress.log_info(_format_work_summary(title, count, cached_count))
    with progress.open_progress_bar(title, count, cached_count) as advance, closing(finished):
        for rows, result in finished:
            write_json(results_directory / f"{rows.start}.json", result)
            results[rows] = result
            advance(len(rows))
    return [results[rows] for rows in split_into_blocks(count)]


def _format_work_summary(title: str, shape_count: int, cached_count: int) -> str:
    return f"{title}: {shape_count:,} {'shape' if shape_count == 1 else 'shapes'} ({cached_count:,} cached)"


def run_jobs[Key](jobs: Mapping[Key, Job], threads: int, scheduler: str | None) -> JobResults[Key]:
    """Yield each job's key and result, in order of completion."""
    if scheduler:
        return _run_jobs_on_cluster(jobs, scheduler)
    if threads > 1:
        return _run_jobs_on_threads(jobs, threads)
    return ((key, job()) for key, job in jobs.items())


def _run_jobs_on_threads[Key](jobs: Mapping[Key, Job], threads: int) -> JobResults[Key]:
    pool = ThreadPoolExecutor(threads)
    try:
        futures = {pool.submit(job): key for key, job in jobs.items()}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _run_jobs_on_cluster[Key](jobs: Mapping[Key, Job], scheduler: str) -> JobResults[Key]:
    dask = import_extra("distributed", "dask", "--scheduler")
    try:
        client = dask.Client(scheduler, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--scheduler {scheduler}: no Dask scheduler answers there ({error})") from error
    with client:
        if not client.nthreads():
            progress.log_info(f"waiting for a worker to join {scheduler}")
        futures = {client.submit(_call_job, job, pure=False): key for key, job in jobs.items()}
        for future in dask.as_completed(futures, loop=client.loop):
            yield futures[future], future.result()


def _call_job(job: Job) -> Any:
    return job()


# For each of its shapes in order, a job yields the values by column name, or the InputError that it raised.
RecordJob = Callable[[], Iterable[dict[str, Any] | InputError]]
_RECORD_KEY_LENGTH = 32


@dataclass(frozen=True)
class RecordWriteResult:
    """The outcome of `write_cached_records`.

    Attributes:
        failures: error messages by input index. Failed shapes are omitted, and later rows are renumbered.
        checksums: by row file, so that the manifest need not read the files again.
    """

    reused_count: int
    computed_count: int
    failures: dict[int, str]
    checksums: dict[str, str]

    def to_build_result(self, summary: dict[str, Any], run: dict[str, Any] | None = None) -> BuildResult:
        counts = {"reused": self.reused_count, "computed": self.computed_count}
        return BuildResult(summary, run=counts | (run or {}), checksums=self.checksums)


def write_cached_records(
    store: Store,
    workspace: Workspace,
    title: str,
    *,
    settings: Any,
    content_digests: Sequence[str],
    names: Sequence[str],
    columns: Sequence[Column],
    make_job: Callable[[list[int]], RecordJob],
    threads: int = 1,
    scheduler: str | None = None,
) -> RecordWriteResult:
    """Write `columns` to the workspace's output, with a row for each of `content_digests`.

    A row's key hashes `settings`, the columns and its content digest. A row with that key is reused from any artifact
    or interrupted build of this kind in which it passes its checksums, unless the build is forced.

    Args:
        title: the label of the log line and the progress bar.
        settings: JSON-serialisable values that determine a row, including the stage's version. They must exclude
            names, labels, splits and artifact keys: a row must not depend on the other shapes.
        content_digests: a digest of each shape's input, such as `compute_row_digests` returns.
        names: each shape's name, for messages.
        make_job: returns the job for up to BLOCK_SIZE ascending row indices. With a scheduler, the job is pickled.
    """
    prefix = compute_json_digest([settings, [repr(column) for column in columns]])
    keys = [
        hashlib.sha256(f"{prefix} {content}".encode()).hexdigest()[:_RECORD_KEY_LENGTH] for content in content_digests
    ]
    output = _RecordWriter(workspace.output_directory, columns)
    _link_cached_records(store, workspace, keys, output)
    reused_count = len(output.records)
    missing_indices = [row for row in range(len(keys)) if row not in output.records]
    message = _format_work_summary(title, len(keys), reused_count)
    if reused_count and missing_indices:
        message += f"; new or changed: {format_truncated_list(names[row] for row in missing_indices)}"
    progress.log_info(message)

    staging, failures = StagingArea.from_workspace(workspace), {}
    batches = (
        missing_indices[start : start + arrays.BLOCK_SIZE]
        for start in range(0, len(missing_indices), arrays.BLOCK_SIZE)
    )
    jobs = {tuple(rows): partial(_run_and_stage_job, make_job(rows), rows, columns, staging) for rows in batches}
    with (
        progress.open_progress_bar(title, len(keys), reused_count) as advance,
        closing(run_jobs(jobs, threads, scheduler)) as finished,
    ):
        for rows, (records, errors) in finished:
            failures.update(errors)
            staging.commit_records({keys[record["row"]]: record for record in records})
            for record in records:
                if not output.link_record(record["row"], staging.to_cached_record(record), verify=False):
                    raise V2GError(
                        f"{staging.directory}: {names[record['row']]} was never written. {arrays.SHARED_STORE_HINT}"
                    )
            advance(len(rows))
    checksums = output.finalise_arrays(keys)
    return RecordWriteResult(
        reused_count, len(missing_indices) - len(failures), dict(sorted(failures.items())), checksums
    )


def _run_and_stage_job(
    job: RecordJob, sample_indices: list[int], columns: Sequence[Column], staging: StagingArea
) -> tuple[list[StagedRecord], dict[int, str]]:
    records, errors = [], {}
    staging.directory.mkdir(parents=True, exist_ok=True)
    for row, values in zip(sample_indices, job(), strict=True):
        if isinstance(values, InputError):
            errors[row] = str(values)
        else:
            records.append(staging.write_record(row, values, columns))
    return records, errors


def _link_cached_records(store: Store, workspace: Workspace, keys: list[str], output: "_RecordWriter") -> None:
    indices_by_key: dict[str, list[int]] = defaultdict(list)
    for row, key in enumerate(keys):
        indices_by_key[key].append(row)
    damaged_keys = set()
    for key, cached_record in iter_cached_records(store, workspace, output.columns, indices_by_key):
        if all(row in output.records or output.link_record(row, cached_record) for row in indices_by_key[key]):
            del indices_by_key[key]
        else:
            damaged_keys.add(key)
    if damaged_keys:
        progress.log_info(
            f"{len(damaged_keys):,} stored rows are damaged and were not reused; `v2g verify` names their files"
        )


class _RecordWriter:
    """Links records into an artifact's output directory, and writes its arrays once all are present."""

    def __init__(self, directory: Path, columns: Sequence[Column]) -> None:
        self.directory, self.columns = directory, columns
        self.records: dict[int, CachedRecord] = {}
        self._linked_columns = {column.name: column for column in columns if not is_small_column(column)}
        for column in self._linked_columns.values():
            column_directory = (directory / column.get_row_path(0)).parent
            if column_directory.exists():  # links from an interrupted build are verified and created again
                shutil.rmtree(column_directory)
            column_directory.mkdir(parents=True)

    def link_record(self, sample_index: int, record: CachedRecord, *, verify: bool = True) -> bool:
        target_paths = {
            name: f"{self.directory}/{self._linked_columns[name].get_row_path(sample_index)}" for name in record.files
        }
        if is_valid := record.link_files(target_paths, verify=verify):
            self.records[sample_index] = record
        return is_valid

    def finalise_arrays(self, keys: list[str]) -> dict[str, str]:
        """Renumber rows to skip failures, write the small columns and row keys, and return the row files' checksums."""
        rows, checksums = sorted(self.records), {}
        for output_index, row in enumerate(rows):
            for name, (_, checksum) in self.records[row].files.items():
                file = self._linked_columns[name].get_row_path(output_index)
                if output_index != row:
                    (self.directory / self._linked_columns[name].get_row_path(row)).rename(self.directory / file)
                checksums[file] = checksum
        for column in (column for column in self.columns if isinstance(column, ArrayColumn)):
            shape = (len(rows), *column.shape)
            if column.is_small:
                data = b"".join(self.records[row].inline_values[column.name] for row in rows)
                arrays.write_small_rows(self.directory, column.name, np.frombuffer(data, column.dtype).reshape(shape))
            else:
                arrays.create_row_file_array(self.directory, column.name, shape, column.dtype)
        write_row_keys(self.directory, [keys[row] for row in rows])
        return checksums
