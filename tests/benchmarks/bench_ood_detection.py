"""How well `unknown` finds the classes that a model was not trained on: every fourth, by name.

python -m tests.benchmarks.bench_ood_detection DATA|SHAPES.jsonl [--first 0] [OPTIONS OF distill]
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import v2gcli
from tests.support import parse_json_lines, run_cli


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--first", type=int, choices=range(4), default=0, help="the first class that is left out")
    arguments, options = parser.parse_known_args()
    source = {} if arguments.data.endswith(".jsonl") else {"skip_bad": True}
    shapes = v2gcli.import_shapes(arguments.data, **source)
    with tempfile.TemporaryDirectory() as temporary_directory:
        all_classes, known_classes = Path(temporary_directory, "every"), Path(temporary_directory, "known")
        run_cli("export", shapes.path, all_classes, "--format", "ply" if shapes.info.meshes else "ply-points")
        held_out_classes = sorted(shapes.info.classes)[arguments.first :: 4]
        shutil.copytree(
            all_classes,
            known_classes,
            ignore=lambda directory, _: held_out_classes if Path(directory) == all_classes else [],
        )
        model = parse_json_lines(run_cli("distill", known_classes, *options))[-1]["path"]
        summary = v2gcli.eval(model, on=all_classes).summary
    print(f"left out: {', '.join(held_out_classes)}")
    for name in ("n", "accuracy", "calibration_error", "unknown", "foreign", "foreign_unknown", "unknown_auroc"):
        print(f"  {name:<20}{summary[name]}")


if __name__ == "__main__":
    main()
