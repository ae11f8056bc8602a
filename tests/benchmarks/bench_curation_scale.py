"""Time and memory of `similar`, `suggest` and `audit` from the shell, on 100,000 shapes that are already embedded.

Embedding so many takes half an hour, so the index is synthetic: the demo set's rows, repeated with noise.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import v2gcli
from tests.benchmarks.measure import measure_command
from tests.support import load_demo_samples, write_off
from v2gcli.config.settings import AuditSettings
from v2gcli.curation.dataset import IndexedDataset
from v2gcli.curation.index import get_index_array_path, l2_normalise
from v2gcli.datasets.inputs import StageInputs
from v2gcli.stages.run import StageRun
from v2gcli.stages.shape_records import copy_samples
from v2gcli.store import arrays
from v2gcli.store.plan import BuildPlan
from v2gcli.store.shapes import NO_LABEL
from v2gcli.store.store import Store
from v2gcli.store.workspace import BuildResult


def build_large_dataset(store, count):
    """The first half is labelled."""
    settings, rng = AuditSettings(artifacts=store), np.random.default_rng(0)
    run = StageRun(
        settings, StageInputs.from_arguments(Store(store), v2gcli.import_shapes("demo", points=1024, artifacts=store))
    )
    small = IndexedDataset.open(run, settings)
    rows = rng.integers(len(small.table), size=count)
    index_arrays = {
        name: small.index.load_array(name)[rows]
        for name in ("descriptors", "invariants", "floors", "signatures", "hubness")
    }
    index_arrays["descriptors"] = l2_normalise(
        index_arrays["descriptors"] + 0.02 * rng.standard_normal((count, 512), np.float32)
    )
    index_arrays["signatures"][:, :20] += 0.1 * rng.standard_normal((count, 20), np.float32)

    def build_shapes(workspace):
        checksums, table = copy_samples(run, workspace, small.shapes, rows), small.table.select_samples(rows)
        arrays.write_small_rows(workspace.output_directory, "signatures", index_arrays["signatures"])
        labels = np.where(np.arange(count) < count // 2, table.labels, NO_LABEL)
        names = [f"parts/shape_{row:06}.stl" for row in range(count)]
        replace(table, names=names, digests=[f"{row:064x}" for row in range(count)], labels=labels).write(
            workspace.output_directory
        )
        return BuildResult(
            small.shapes.summary, replace(small.shapes.info, count=count).to_metadata(), checksums=checksums
        )

    def build_index(workspace):
        for file in small.index.artifact.manifest["files"]:
            (workspace.output_directory / file).write_bytes((small.index.artifact.path / file).read_bytes())
        for name, values in index_arrays.items():
            np.save(get_index_array_path(workspace.output_directory, name), values)
        return BuildResult(small.index.artifact.summary)

    shapes, manifest = (
        run.get_or_build(BuildPlan("shapes", "synthetic", 1, {"count": count}), build_shapes),
        small.index.artifact.manifest,
    )
    run.get_or_build(
        BuildPlan("index", "index", manifest["stage_version"], manifest["settings"], {"shapes": shapes}), build_index
    )
    return shapes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--artifacts", help="Keep the library in this store.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        store = options.artifacts or Path(temporary_directory, "store")
        shapes, shape = build_large_dataset(store, options.count), load_demo_samples("chair")[0][0].shape
        write_off(
            query := Path(temporary_directory, "query.off"), shape.vertices[:, [1, 2, 0]] * [1, 1.1, 1], shape.faces
        )
        for command, *arguments in (["similar", query], ["similar", query], ["suggest", "--count", 200], ["audit"]):
            measurement = measure_command(command, shapes.path, *arguments, "--artifacts", store)
            print(
                f"{command}: {measurement.seconds:.2f} s, "
                f"{measurement.cpu_seconds:.2f} s of CPU, {measurement.peak_megabytes:,.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
