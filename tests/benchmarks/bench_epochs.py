"""Shapes a second over whole epochs of the default distillation recipe, on a training set of ModelNet40's size.

An epoch includes sampling, the transforms, the optimiser and reading the losses back. The first epoch, which compiles
the kernels and captures the CUDA graph, is not counted. With --profile, the longest kernels of a step follow.
"""

import tempfile
from pathlib import Path

import numpy as np
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from tests.benchmarks.steps import CLASS_COUNT, TEACHER_EMBED_DIM, build_step_parser, read_clock
from tests.models.students.clouds import make_box_clouds, make_half_space_masks
from v2gcli.config.recipes import resolve_student_arguments, resolve_student_recipe
from v2gcli.config.settings import DistillSettings
from v2gcli.store.model_config import StudentModelConfig
from v2gcli.store.workspace import Workspace
from v2gcli.training.data import Subset, TrainingSet, convert_to_batch
from v2gcli.training.loaders import PointCloudLoader
from v2gcli.training.methods.vafp import VisibilityAwareProjection
from v2gcli.training.model_wrapper import StudentWrapper
from v2gcli.training.objectives import StudentObjective
from v2gcli.training.runtime import Runtime
from v2gcli.training.trainer import Trainer

SHAPE_COUNT, DISTINCT_SHAPE_COUNT, VIEW_COUNT, PROFILE_ROW_COUNT = 9843, 64, 6, 25


class GeneratedRecords:
    def __init__(self, point_count):
        points, generator = make_box_clouds(DISTINCT_SHAPE_COUNT, point_count), np.random.default_rng(0)
        descriptors = generator.standard_normal((len(points), 1 + VIEW_COUNT, TEACHER_EMBED_DIM)).astype(np.float16)
        self.columns = {
            "points": points.numpy(),
            "visible": make_half_space_masks(points, VIEW_COUNT).numpy(),
            "shape_descriptors": descriptors[:, 0],
            "view_descriptors": descriptors[:, 1:],
            "logits": descriptors[:, 0, :CLASS_COUNT],
            "labels": generator.integers(CLASS_COUNT, size=len(points)),
            "radii": np.ones(len(points), np.float32),
        }

    def __getitem__(self, indices):
        return {name: column[indices % DISTINCT_SHAPE_COUNT] for name, column in self.columns.items()}

    def read_columns(self, indices, *names):
        return self[indices]


def measure_epochs(student, batch_size, options, runtime, directory):
    settings = DistillSettings(student=student, task="cls", batch_size=batch_size, epochs=1 + options.repeats)
    recipe = resolve_student_recipe(settings, SHAPE_COUNT, False)
    architecture = {
        "student": student,
        "arguments": resolve_student_arguments(settings, student, "cls"),
        "segmentation": False,
    }
    sampling = {"points": options.points, "up": "z", "sampler": "builtin"}
    model = StudentWrapper.from_config(
        StudentModelConfig(task="cls", classes=["c"] * CLASS_COUNT, parts=[], **architecture, **sampling), 0
    )
    shape_count = SHAPE_COUNT if options.device == "cuda" else 4 * recipe.training.batch_size
    dataset = TrainingSet(Subset(GeneratedRecords(options.points), np.arange(shape_count)))
    method = VisibilityAwareProjection(
        recipe.distillation, model.network, convert_to_batch(dataset[dataset.labelled_indices[:64]])
    )
    dataset.cache_on_device(runtime.device, runtime.get_free_device_memory())
    loader, timestamps = PointCloudLoader(dataset, recipe.training, [method.prepare_batch]), []

    def record_time(epoch):
        timestamps.append(read_clock(options.device))
        return {}

    objective = StudentObjective(model, recipe.training, method)
    objective.is_capturable = True
    trainer = Trainer(objective, loader, recipe.training, runtime, Workspace(directory), 0, record_time)
    trainer.workspace.scratch_directory.mkdir(parents=True)
    trainer.fit(student)
    seconds, batch_size = np.diff(timestamps), recipe.training.batch_size
    throughputs = shape_count / seconds.mean(), shape_count / np.median(seconds)
    print(f"{student:12}{batch_size:6}{throughputs[0]:12,.0f}{throughputs[1]:14,.0f}", flush=True)
    if options.profile:
        print_profile(
            lambda: trainer.run_step(loader.load_batch(dataset.labelled_indices[:batch_size], None, True), 0.0, True),
            options.device,
        )


def print_profile(run_step, device):
    on_gpu = device == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        run_step()
        read_clock(device)
    events = [event for event in profiler.key_averages() if (event.device_type == DeviceType.CUDA) == on_gpu]
    rows = [(event.self_device_time_total or event.self_cpu_time_total, event.count, event.key) for event in events]
    print(f"{sum(row[0] for row in rows) / 1e3:9.3f} ms{sum(row[1] for row in rows):6}x  in all")
    for microseconds, count, name in sorted(rows, reverse=True)[:PROFILE_ROW_COUNT]:
        print(f"{microseconds / 1e3:9.3f} ms{count:6}x  {name.replace('at::native::', '')[:130]}")


def main():
    parser = build_step_parser(__doc__, ["lean", "pointnet", "dgcnn"])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[None], help="by default, the recipe's")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    print(f"{'student':12}{'batch':>6}{'shapes / s':>12}{'median epoch':>14}")
    with Runtime.open_context(options.device, "auto", options.threads) as runtime:
        for student in options.students:
            for batch_size in options.batch_sizes:
                with tempfile.TemporaryDirectory() as directory:
                    measure_epochs(student, batch_size, options, runtime, Path(directory))


if __name__ == "__main__":
    main()
