from dataclasses import replace

import pytest

from v2gcli import InputError
from v2gcli.config import recipes
from v2gcli.config.fields import parse_setting_value
from v2gcli.config.pretraining import PretrainSettings, PrimitiveSettings, resolve_pretrain_recipe
from v2gcli.config.recipe_values import Override, TrainConfig, When, merge_matching_overrides
from v2gcli.config.recipes import get_default_backbone, resolve_teacher_kind, resolve_teacher_recipe
from v2gcli.config.settings import CompareSettings, DistillSettings, ImportSettings, RenderSettings, TeacherSettings


def resolve_configs(settings, *arguments):
    resolved = replace(settings, task=settings.task or "cls", student=settings.student or "pointnet")
    recipe = recipes.resolve_student_recipe(resolved, *arguments)
    return recipe.training, recipe.distillation


@pytest.mark.parametrize(
    ("settings", "values", "message"),
    [
        (RenderSettings, {"views": 5}, "--views must be one of 12, 16, 6, 4"),
        (RenderSettings, {"size": 100_000}, "--size must be at most 1,024"),
        (ImportSettings, {"points": 3}, "--points must be at least 64"),
        (ImportSettings, {"val_fraction": float("nan")}, "--val-fraction must be a finite number"),
        (DistillSettings, {"batch_size": 1}, "--batch-size must be at least 2"),
        (CompareSettings, {"methods": "none,magic"}, "--methods must be one of"),
    ],
)
def test_an_invalid_value_is_reported_with_its_flag(settings, values, message):
    with pytest.raises(InputError, match=message):
        settings(**values)


def test_execution_settings_are_not_hashed():
    unhashed_changes = DistillSettings(
        threads=3, device="cpu", force=True, artifacts="there", scheduler="tcp://127.0.0.1:1"
    )
    assert (
        unhashed_changes.get_cache_key_values()
        == DistillSettings().get_cache_key_values()
        != DistillSettings(seed=1).get_cache_key_values()
    )


@pytest.mark.parametrize(("text", "expected"), [("1-6", (1, 6)), ("3", (3, 3)), (4, (4, 4))])
def test_leaf_ranges_are_parsed(text, expected):
    assert PrimitiveSettings(leaves=text).parse_leaf_range() == expected


@pytest.mark.parametrize("text", ["0", "6-1", "1-99", "many", ""])
def test_invalid_leaf_ranges_are_rejected(text):
    with pytest.raises(InputError, match="--leaves"):
        PrimitiveSettings(leaves=text).parse_leaf_range()


def test_the_paper_recipes_are_the_published_ones():
    training, distillation = resolve_configs(DistillSettings(recipe="paper", task="cls"), 9843, False)
    assert (training.optimizer, training.learning_rate, training.epochs, training.batch_size) == ("sgd", 0.1, 500, 64)
    assert (distillation.task_weight, distillation.logit_weight, distillation.standardise) == (0.1, 0, False)
    _, distillation = resolve_configs(DistillSettings(recipe="paper", task="partseg", student="dgcnn"), 14007, False)
    assert distillation.task_weight == 1
    training, teacher_config, _ = resolve_teacher_recipe(TeacherSettings(recipe="paper"), 9843, False)
    assert (training.optimizer, training.learning_rate, training.epochs) == ("adam", 1e-4, 128)
    assert (teacher_config.views_per_step, teacher_config.frozen_stride) == (16, 0)
    training, pretext = resolve_pretrain_recipe(PretrainSettings(recipe="paper"), 150_000, 1024, False)
    assert (training.schedule, training.epochs, pretext.instance_weight, pretext.recon_weight) == (
        "step",
        50,
        0.05,
        0.2,
    )


def test_flags_and_set_change_a_recipe():
    settings = DistillSettings(task="cls", epochs=0, task_weight=2, set={"learning-rate": 1, "standardise": False})
    training, distillation = resolve_configs(settings, 100, False)
    assert (training.epochs, training.learning_rate, distillation.task_weight, distillation.standardise) == (
        0,
        1.0,
        2.0,
        False,
    )


def test_rotate_defaults_to_that_of_the_import():
    assert resolve_configs(DistillSettings(), 100, True)[0].rotate == "any"
    assert resolve_configs(DistillSettings(rotate="none"), 100, True)[0].rotate == "none"


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"speed": 1}, "no such value"), ({"epochs": "ten"}, "takes int"), ({"smoothing": 2}, "--set smoothing must be")],
)
def test_an_invalid_set_override_is_rejected(changes, message):
    with pytest.raises(InputError, match=message):
        resolve_configs(DistillSettings(set=changes), 100, False)


@pytest.mark.parametrize("student", ["lean", "pointnet"])
def test_self_training_has_the_budget_of_distillation(student):
    distilled, baseline = (
        recipes.resolve_student_recipe(DistillSettings(task="cls", student=student, method=method), 1200, False, 8000)
        for method in ("vafp", "none")
    )
    assert (distilled.training, distilled.unlabelled) == (baseline.training, baseline.unlabelled)


def test_a_small_unlabelled_set_gets_a_small_batch_fraction():
    settings = DistillSettings(task="cls", student="lean")
    fractions = [
        recipes.resolve_student_recipe(settings, 1000, False, count).unlabelled.unlabelled_share
        for count in (3, 400, 9000)
    ]
    assert fractions == [0.05, 0.3, 0.75]


def test_a_value_added_later_leaves_keys_unchanged_at_its_default():
    assert "stretch" not in TrainConfig().get_cache_key_values()
    assert TrainConfig(stretch=1.1).get_cache_key_values()["stretch"] == 1.1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "probe"),
        ({"recipe": "best", "backbone": "resnet18", "set": {"most-views": 12}}, "probe"),
        ({"teacher": "probe", "rotate": "any"}, "probe"),
        ({"teacher": "finetune"}, "finetune"),
        ({"epochs": 3}, "finetune"),
        ({"set": {"learning_rate": 0.1}}, "finetune"),
        ({"pretrained": False}, "finetune"),
        ({"recipe": "paper"}, "finetune"),
        ({"task": "partseg"}, "finetune"),
        ({"task": "partseg", "frozen": True}, "dense"),
        ({"task": "partseg", "teacher": "dense"}, "dense"),
        ({"task": "partseg", "frozen": True, "recipe": "paper"}, "frozen"),
        ({"frozen": True}, "frozen"),
    ],
)
def test_the_teacher_kind_is_explicit_or_follows_from_the_options(settings, expected):
    assert resolve_teacher_kind(TeacherSettings(**settings)) == expected


@pytest.mark.parametrize(
    ("kind", "settings", "conflict"),
    [
        ("probe", {"epochs": 3}, "--epochs 3"),
        ("probe", {"set": {"learning_rate": 0.1}}, "--set learning_rate"),
        ("probe", {"task": "partseg"}, "--task partseg"),
        ("probe", {"pretrained": False, "recipe": "paper"}, "--recipe paper or --no-pretrained"),
        ("probe", {"frozen": True}, "--frozen"),
        ("finetune", {"frozen": True}, "--frozen"),
        ("finetune", {"set": {"landmarks": 9}}, "--set landmarks"),
        ("dense", {}, "--task cls"),
        ("dense", {"task": "partseg", "batch_size": 4}, "--batch-size 4"),
    ],
)
def test_options_that_contradict_the_teacher_kind_are_rejected(kind, settings, conflict):
    with pytest.raises(InputError, match=f"--teacher {kind} cannot be combined with {conflict}"):
        resolve_teacher_kind(TeacherSettings(teacher=kind, **settings))


@pytest.mark.parametrize(
    ("conditions", "values", "error"),
    [
        ([When.FAST], {"learning_rat": 0.1}, TypeError),
        (["fats"], {"learning_rate": 0.1}, ValueError),
        ([When.FAST], {"optimizer": "adamv"}, InputError),
        ([When.FAST], {"batch_size": 0.5}, InputError),
    ],
)
def test_an_invalid_recipe_row_fails_on_creation(conditions, values, error):
    with pytest.raises(error):
        Override(*conditions, **values)


def test_a_recipe_row_needs_all_its_conditions_and_overrides_earlier_rows():
    table = [Override(When.FAST, epochs=1, shift=0.1), Override(When.FAST, When.CLS, epochs=2)]
    assert merge_matching_overrides(table, {When.FAST, When.CLS}) == {"epochs": 2, "shift": 0.1}
    assert merge_matching_overrides(table, {When.FAST, When.RECON}) == {"epochs": 1, "shift": 0.1}
    assert merge_matching_overrides(table, {When.PAPER, When.CLS}) == {}


def test_weights_without_a_backbone_are_mobilenet_v2s():
    assert get_default_backbone(TeacherSettings(weights="own.safetensors")) == recipes.MOBILENET_BACKBONE


@pytest.mark.parametrize(("recipe", "changes", "weight"), [("paper", {}, 1), ("fast", {"logit_weight": 3}, 3)])
def test_method_logit_follows_its_weight(recipe, changes, weight):
    assert (
        resolve_configs(DistillSettings(method="logit", recipe=recipe, set=changes), 9, False)[1].logit_weight == weight
    )


@pytest.mark.parametrize(("text", "value"), [(".5", 0.5), ("-.5e1", -5.0), ("2.", 2.0), ("2", 2), (".", ".")])
def test_a_number_may_leave_out_its_zero(text, value):
    assert (parse_setting_value(text), type(parse_setting_value(text))) == (value, type(value))
