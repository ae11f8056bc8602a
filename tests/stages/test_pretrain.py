import shutil

import numpy as np
import pytest

import v2gcli
from tests.support import parse_json_lines, run_cli, write_dataset
from v2gcli import InputError
from v2gcli.store import arrays
from v2gcli.store.files import read_json
from v2gcli.store.shapes import ShapesReader

pytestmark = pytest.mark.slow

QUICK = {"student": "pointnet", "tasks": "type", "epochs": 4}


def test_an_object_depends_only_on_the_seed_and_its_index(tiny):
    def generate_points(**settings):
        return arrays.open_array(v2gcli.gen_primitives(points=128, **settings).path, "points")[:5]

    np.testing.assert_array_equal(generate_points(count=5), arrays.open_array(tiny.primitives.path, "points")[:5])
    assert not np.array_equal(generate_points(count=5), generate_points(count=5, seed=1))


@pytest.mark.parametrize(
    ("source", "settings", "terms"),
    [
        ("primitives", {}, {"type", "instance", "recon"}),
        ("primitives", {"tasks": "instance", "student": "pointnet2"}, {"instance"}),
        ("primitives", {"tasks": "recon", "chamfer": "plain", "student": "pointnet"}, {"recon"}),
        ("shapes", {"student": "pointnet"}, {"class", "recon"}),
    ],
)
def test_each_task_can_be_switched(tiny, source, settings, terms):
    (epoch,) = read_json(v2gcli.pretrain(getattr(tiny, source), epochs=1, **settings).path / "history.json")
    assert epoch.keys() - {"epoch", "loss", "objects"} == terms


@pytest.mark.parametrize("by", ["mmd", "random"])
def test_pruning_shrinks_the_set_between_epochs(tiny, by):
    model = v2gcli.pretrain(tiny.primitives, prune_to=tiny.shapes, prune_by=by, min_size=20, **QUICK)
    assert [epoch["objects"] for epoch in read_json(model.path / "history.json")] == [48, 33, 23, 20]


def test_pruning_sees_neither_the_targets_test_shapes_nor_its_labels(tiny, tmp_path):
    (tmp_path / "flat").mkdir()
    for file in tiny.data_directory.glob("*/train/*.off"):
        shutil.copy(file, tmp_path / "flat")
    targets = tiny.shapes, v2gcli.import_shapes(tmp_path / "flat", points=128)
    assert (
        len({v2gcli.pretrain(tiny.primitives, prune_to=target, min_size=20, **QUICK).digest for target in targets}) == 1
    )
    assert (
        len(
            {
                v2gcli.prune(tiny.pretrained, target=target, keep=20).manifest["files"]["index.json"]
                for target in targets
            }
        )
        == 1
    )


def test_prune_keeps_what_resembles_the_target(tiny, tmp_path):
    target = write_dataset(tmp_path / "target", ("lamp",))
    pruned = v2gcli.prune(tiny.shapes, model=tiny.model, target=target, keep=8)
    table = ShapesReader(pruned.path).table
    assert {name.split("/")[0] for name in table.select_samples(table.get_split_indices("train")).names} == {"lamp"}
    assert (pruned.summary["test"], pruned.summary["dropped"]) == (9, 16)


def test_the_svm_report_has_an_untrained_baseline_whose_features_are_cached(tiny):
    report = tiny.svm_report
    trained, untrained = (report.get_parent(role) for role in ("features", "untrained_features"))
    assert trained.digest != untrained.digest
    assert min(report.summary["accuracy"], report.summary["untrained_accuracy"]) > 60
    zero_epoch_model = tiny.run_stage("pretrain", tiny.primitives, student="pointnet", tasks="type", epochs=0)
    second_report = tiny.run_stage("eval_svm", zero_epoch_model, on=tiny.shapes)
    assert second_report.parents["untrained_features"]["key"] == untrained.key
    assert second_report.get_parent("features").digest == untrained.digest


def test_with_one_label_per_class_a_supervised_pretrained_encoder_beats_an_untrained_one(tmp_path):
    directory = write_dataset(tmp_path / "data", ("chair", "lamp", "mug", "table"), train=12, test=20)
    shapes = v2gcli.import_shapes(directory, points=64)
    one_shot = v2gcli.import_shapes(shapes, train_size=4)
    options = {"student": "pointnet", "student_arg": {"transforms": "none"}, "batch_size": 8}

    def fine_tune_encoder(pretraining_epochs):
        encoder = v2gcli.pretrain(shapes, tasks="class", epochs=pretraining_epochs, **options)
        return v2gcli.distill(one_shot, method="none", init=encoder, epochs=5, **options).summary["accuracy"]

    pretrained_accuracy, untrained_accuracy = fine_tune_encoder(30), fine_tune_encoder(0)
    assert pretrained_accuracy > untrained_accuracy


def test_invalid_requests_are_rejected(tiny):
    for call, message in [
        (lambda: v2gcli.pretrain(tiny.shapes, tasks="instance"), "needs the shapes of gen-primitives"),
        (lambda: v2gcli.pretrain(tiny.primitives, tasks="class"), "two or more classes"),
        (lambda: v2gcli.prune(tiny.primitives, target=tiny.shapes, keep=5), "--model MODEL"),
        (lambda: v2gcli.prune(tiny.pretrained, keep=5), "needs --target"),
        (lambda: v2gcli.eval(tiny.pretrained), "eval-svm"),
        (lambda: v2gcli.eval_svm(tiny.pretrained), "--on DATA"),
        (lambda: v2gcli.distill(tiny.pretrained, method="none"), "--init MODEL"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_the_whole_pipe_runs_with_its_default_tasks(tiny):
    stream = run_cli("gen-primitives", "--count", 24, "--points", 128).stdout
    stream = run_cli("pretrain", "--epochs", 2, "--prune-to", tiny.shapes.path, "--min-size", 16, stdin=stream).stdout
    *_, model, report = parse_json_lines(run_cli("eval-svm", "--on", tiny.shapes.path, stdin=stream))
    assert (model["summary"]["tasks"], model["summary"]["objects_seen"]) == ("instance,recon,type", 24 + 16)
    assert report["summary"]["n"] == 9


def test_the_fast_recipe_folds_no_more_points_than_a_cloud_has(tiny):
    def get_recon_loss(**settings):
        model = v2gcli.pretrain(tiny.primitives, student="pointnet", tasks="recon", epochs=1, **settings)
        return model.summary["loss"]

    assert get_recon_loss() == get_recon_loss(set={"grid_side": 11}) != get_recon_loss(set={"grid_side": 4})


def test_the_reconstruction_does_not_collapse(tiny):
    model = v2gcli.pretrain(tiny.primitives, tasks="recon", epochs=20, set={"recon_weight": 1, "stretch": 1})
    assert model.summary["loss"] < 0.25  # a reconstruction collapsed to one point has about 0.65
