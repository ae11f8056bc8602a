import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import v2gcli
from tests.support import QUICK_TEACHER, load_demo_samples, write_dataset, write_off
from v2gcli import InputError
from v2gcli.config.registry import STUDENTS
from v2gcli.store.files import read_json
from v2gcli.store.shapes import ShapesReader

pytestmark = pytest.mark.slow

ENCODER = """
from torch import nn
from custom_width import WIDTH

class Tiny(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.layer = nn.Linear(3, WIDTH, bias)

    def forward(self, points):
        return self.layer(points).relu()
"""


def read_history(model):
    return read_json(model.path / "history.json")


def test_teacher_and_student_learn(tiny):
    assert min(tiny.teacher.summary["accuracy"], tiny.model.summary["accuracy"]) > 75


@pytest.mark.parametrize("method", ["vafp", "feature", "logit"])
def test_the_encoder_learns_from_the_teacher_alone(tiny, method):
    """With no task loss and no decay, only the teacher's losses can move the encoder's weights."""
    settings = {"method": method, "task_weight": 0, "set": {"weight_decay": 0, "shape_weight": 0}}
    before, after = (
        load_file(v2gcli.distill(tiny.descriptors, epochs=epochs, **settings).path / "weights.safetensors")
        for epochs in (0, 1)
    )
    layers = [name for name in before if name.startswith("encoder.") and name.endswith("weight")]
    assert layers
    assert not any(torch.equal(before[name], after[name]) for name in layers)


def test_a_student_with_no_task_loss_learns_the_classes_from_the_teachers_logits(tiny):
    model = v2gcli.distill(tiny.descriptors, method="logit", task_weight=0, epochs=30, set={"refit_penalty": 0})
    assert model.summary["accuracy"] > 75


def test_training_restores_the_callers_generator_and_thread_count(tiny):
    descriptors, threads = tiny.descriptors, torch.get_num_threads()
    torch.manual_seed(5)
    state = torch.get_rng_state()
    v2gcli.distill(descriptors, epochs=1, threads=threads + 1)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_concurrent_runs_give_the_weights_of_sequential_runs(tiny, tmp_path):
    def train_and_get_digest(seed, store):
        settings = {"method": "none", "epochs": 4, "batch_size": 8, "threads": 1}
        return v2gcli.distill(shapes, seed=seed, artifacts=tmp_path / store, **settings).digest

    shapes = tiny.shapes
    with ThreadPoolExecutor(2) as executor:
        together = list(executor.map(train_and_get_digest, (0, 1), ("a", "a")))
    assert together == [train_and_get_digest(0, "b"), train_and_get_digest(1, "b")]


@pytest.mark.parametrize("student", STUDENTS)
def test_every_student_trains_and_scores_the_same_when_loaded(tiny, student):
    model = v2gcli.distill(tiny.descriptors, student=student, epochs=1)
    trained, loaded = (read_json(artifact.path / "scores.json") for artifact in (model, v2gcli.eval(model)))
    assert trained["confidence"] == loaded["confidence"]


@pytest.mark.parametrize(
    ("settings", "terms"),
    [
        ({"method": "none"}, set()),
        ({"method": "logit"}, {"logits"}),
        ({"method": "feature", "recipe": "paper"}, {"features"}),
        ({"random_view": True, "recipe": "paper"}, {"features"}),
        ({"precision": "bfloat16"}, {"features", "shape_features", "logits"}),
        ({"method": "feature", "set": {"logit_weight": 2}}, {"features", "logits"}),
    ],
)
def test_each_method_has_the_expected_loss_terms(tiny, settings, terms):
    (epoch,) = read_history(v2gcli.distill(tiny.descriptors, epochs=1, **settings))
    assert epoch.keys() - {"epoch", "loss", "task"} == terms


def test_the_total_is_eq_6(tiny):
    settings = {"recipe": "paper", "task_weight": 0.25, "student_arg": {"transforms": "none"}}
    (epoch,) = read_history(v2gcli.distill(tiny.descriptors, epochs=1, **settings))
    assert epoch["loss"] == pytest.approx(0.25 * epoch["task"] + epoch["features"])


def test_the_baseline_has_the_same_budget_and_no_teacher(tiny):
    baseline = v2gcli.distill(tiny.descriptors, method="none", student="pointnet", epochs=15, batch_size=8)
    assert list(baseline.parents) == ["shapes"]
    assert baseline.settings["training"] == tiny.model.settings["training"]
    assert v2gcli.distill(tiny.shapes, method="none", student="pointnet", epochs=15, batch_size=8).cached


def test_distillation_reads_neither_images_nor_the_teacher(tiny, monkeypatch):
    from v2gcli.store import arrays
    from v2gcli.training.model_wrapper import TeacherWrapper

    descriptors, opened, open_array = tiny.descriptors, [], arrays.open_array
    monkeypatch.setattr(
        arrays, "open_array", lambda directory, name: opened.append(name) or open_array(directory, name)
    )
    monkeypatch.delattr(TeacherWrapper, "__init__")
    v2gcli.distill(descriptors, epochs=1)
    assert {"points", "views", "visible"} <= set(opened)
    assert "pictures" not in opened


def test_a_seed_fixes_the_weights_and_a_last_batch_of_one_works(tiny, tmp_path):
    def train_and_get_digest(seed, store):
        return v2gcli.distill(tiny.descriptors, epochs=2, batch_size=23, seed=seed, artifacts=tmp_path / store).digest

    assert train_and_get_digest(0, "a") == train_and_get_digest(0, "b") != train_and_get_digest(1, "a")


def test_with_a_validation_split_only_eval_scores_the_test_split(tiny):
    shapes = v2gcli.import_shapes(tiny.shapes, val_fraction=0.3)
    teacher = v2gcli.train_teacher(v2gcli.render(shapes, size=32, views=4), epochs=2, **QUICK_TEACHER)
    model, table = v2gcli.distill(teacher, epochs=2), ShapesReader(shapes.path).table
    for network in (teacher, model):
        assert read_json(network.path / "scores.json")["rows"] == table.get_split_indices("val").tolist()
        assert all("val_accuracy" in epoch for epoch in read_history(network))
        assert len(read_json(network.path / "trained_on.json")) == shapes.summary["train"] < 24
        assert read_json(v2gcli.eval(network).path / "scores.json")["rows"] == table.get_split_indices("test").tolist()


def test_unlabelled_rest_is_what_train_size_left_out(tiny):
    shapes = v2gcli.import_shapes(tiny.shapes, train_size=6, val_fraction=0.25)
    teacher = v2gcli.train_teacher(v2gcli.render(shapes, size=32, views=4), epochs=1, **QUICK_TEACHER)
    model = v2gcli.distill(teacher, unlabelled="rest", epochs=1)
    unlabelled = ShapesReader(model.get_parent("unlabelled_shapes").path).table
    assert len(unlabelled) == model.summary["unlabelled"] == 24 - 6 - shapes.summary["val"]
    assert (unlabelled.labels == -1).all()
    assert not set(unlabelled.names) & set(ShapesReader(shapes.path).table.names)
    with pytest.raises(InputError, match="import with --train-size"):
        v2gcli.distill(tiny.descriptors, unlabelled="rest")


def test_duplicates_of_test_shapes_are_excluded_from_the_unlabelled_set(tiny, tmp_path):
    samples = load_demo_samples("mug")[0]
    for index in (9, 20, 21):  # 9 is a test shape, here moved, scaled and saved anew
        write_off(tmp_path / f"pool/{index}.off", 3 * samples[index].shape.vertices + 5, samples[index].shape.faces)
    shutil.copy(tiny.data_directory / "chair/test/chair_8.off", tmp_path / "pool/copy.off")
    unlabelled = v2gcli.import_shapes(tmp_path / "pool", points=128)
    model = v2gcli.distill(tiny.descriptors, unlabelled=unlabelled, epochs=1)
    assert (model.summary["unlabelled"], model.summary["held_out_copies"]) == (2, 2)


def test_keep_size_tells_apart_shapes_that_differ_only_in_size(tmp_path):
    for index, sample in enumerate(load_demo_samples("mug")[0][:16]):
        unit = sample.shape.vertices / np.ptp(sample.shape.vertices)
        for name, size in (("m4", 4), ("m8", 8)):
            write_off(
                tmp_path / "data" / name / ("train" if index < 10 else "test") / f"{index}.off",
                unit * size,
                sample.shape.faces,
            )
    shapes = v2gcli.import_shapes(tmp_path / "data", points=64)
    without_size, with_size = (
        v2gcli.distill(shapes, method="none", epochs=25, keep_size=keep) for keep in (False, True)
    )
    assert without_size.summary["accuracy"] <= 60
    assert with_size.summary["accuracy"] == 100


def test_rotate_any_serves_shapes_in_any_pose(tmp_path):
    directory = write_dataset(tmp_path / "data", ("chair", "lamp", "mug", "table"), train=12, test=20)
    upright, rotated = (v2gcli.import_shapes(directory, points=64, rotate=rotate) for rotate in ("none", "any"))
    options = {"method": "none", "epochs": 60, "student": "pointnet", "student_arg": {"transforms": "none"}}
    models = [v2gcli.distill(upright, rotate=rotate, **options) for rotate in ("none", "any")]
    upright_accuracy, augmented_accuracy = (v2gcli.eval(model, on=rotated).summary["accuracy"] for model in models)
    assert augmented_accuracy > upright_accuracy + 20


def test_init_starts_from_the_models_encoder(tiny):
    initial_weights = load_file(tiny.pretrained.path / "weights.safetensors")
    for task in ("cls", "partseg"):
        tuned = v2gcli.distill(tiny.shapes, task=task, method="none", init=tiny.pretrained, epochs=0)
        weights = load_file(tuned.path / "weights.safetensors")
        assert all(
            torch.equal(weights[name], initial_weights[name]) for name in initial_weights if name.startswith("encoder.")
        )
    with pytest.raises(InputError, match="pass --student pointnet"):
        v2gcli.distill(tiny.shapes, student="dgcnn", method="none", init=tiny.pretrained)


def test_editing_a_custom_encoder_or_what_it_imports_reruns_it(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom_encoder.py").write_text(ENCODER)
    (tmp_path / "custom_width.py").write_text("WIDTH = 8")

    def train_student():
        return v2gcli.distill(tiny.descriptors, student="custom_encoder:Tiny", student_arg={"bias": False}, epochs=1)

    model = train_student()
    assert train_student().cached
    (tmp_path / "custom_width.py").write_text("WIDTH = 16")
    assert not train_student().cached
    with pytest.raises(InputError, match="pass --student custom_encoder:Tiny"):
        v2gcli.eval(model)
    assert v2gcli.eval(model, student="custom_encoder:Tiny").summary["n"] == 9


def test_a_nan_loss_leaves_no_artifact(tiny, store):
    with pytest.raises(v2gcli.V2GError, match="turned NaN"):
        v2gcli.distill(tiny.shapes, method="none", epochs=20, set={"optimizer": "sgd", "learning_rate": 1e30})
    assert not [*store.glob("model-*"), *store.glob(".work/*")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"student": "pointnot"}, "--student must be one of"),
        ({"student": "absent.module:Net"}, "no Python source"),
        ({"method": "none", "unlabelled": "rest", "recipe": "paper"}, "has no teacher"),
        ({"method": "feature", "set": {"random_view": True}}, "is for --method vafp"),
        ({"method": "logit", "set": {"logit_weight": 0}}, "would learn nothing"),
        ({"task": "partseg", "keep_size": True}, "is for --task cls"),
        ({"method": "logit", "random_view": True}, "is for --method vafp"),
        ({"device": "cuda:99"}, "CUDA devices"),
    ],
)
def test_invalid_settings_are_rejected(tiny, settings, message):
    with pytest.raises(InputError, match=message):
        v2gcli.distill(tiny.descriptors, **settings)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("student", STUDENTS)
def test_a_model_trained_on_cuda_scores_the_same_on_the_cpu(tiny, student):
    teacher = v2gcli.train_teacher(tiny.views, epochs=2, device="cuda", **QUICK_TEACHER)
    model = v2gcli.distill(teacher, student=student, epochs=15, batch_size=8, device="cuda", precision="float32")
    assert v2gcli.eval(model, device="cpu").summary["accuracy"] == model.summary["accuracy"]


@pytest.mark.parametrize(
    ("vary", "read_value"),
    [
        ({"batch-size": "4, 8"}, lambda settings: settings["training"]["batch_size"]),
        ({"learning_rate": [4, 8]}, lambda settings: settings["training"]["learning_rate"]),
        ({"student-arg.drop_path": "0.4,0.8"}, lambda settings: 10 * settings["student_arg"]["drop_path"]),
    ],
)
def test_compare_varies_an_option_a_recipe_value_or_an_argument_on_validation(tiny, vary, read_value):
    shapes = tiny.run_stage("import_shapes", tiny.shapes, val_fraction=0.3)
    report = v2gcli.compare(shapes, methods="none", vary=vary, epochs=0, seeds=1)
    first, second = report.summary["methods"]
    assert [read_value(report.get_parent(f"{variant} 0").settings) for variant in (first, second)] == [4, 8]
    assert (report.summary["split"], report.summary["baseline"]) == ("val", first)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"epochs": "1,2"}, "the test split must not"),
        ({"epochs": 1}, "two or more different values"),
        ({"epochs": "1,many"}, "not a value of that option"),
        ({"seed": "1,2"}, "varies that itself"),
    ],
)
def test_an_invalid_vary_is_rejected(tiny, vary, message):
    with pytest.raises(InputError, match=message):
        v2gcli.compare(tiny.shapes, vary=vary)


def test_tensorboard_gets_each_epochs_losses(tiny, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model = v2gcli.distill(tiny.shapes, method="none", epochs=3, tensorboard=tmp_path / "logs")
    logged = EventAccumulator(str(tmp_path / "logs" / model.name)).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in logged] == [
        (record["epoch"], pytest.approx(record["loss"])) for record in read_history(model)
    ]
