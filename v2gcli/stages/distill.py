"""`distill`: the plan of a point network that is trained on labels, teacher embeddings and unlabelled shapes.

This module resolves the inputs and the cache key. training/distillation.py does the training.
"""

from dataclasses import replace

from v2gcli import progress
from v2gcli.config.recipe_values import TrainConfig
from v2gcli.config.recipes import (
    StudentRecipe,
    is_probe_teacher,
    resolve_student_arguments,
    resolve_student_recipe,
    resolve_teacher_recipe,
)
from v2gcli.config.registry import METHODS, STUDENTS, TASKS, TaskSpec
from v2gcli.config.settings import (
    ATTRIBUTES,
    INIT_NONE,
    INIT_PRETRAINED,
    UNLABELLED_NONE,
    UNLABELLED_REST,
    DistillSettings,
    ExtractSettings,
    RenderSettings,
    StudentTaskSettings,
    TeacherSettings,
    get_render_frame,
)
from v2gcli.errors import InputError
from v2gcli.models.pretrained import PACKAGED_SIZE, PACKAGED_STUDENT, PACKAGED_WEIGHTS, has_packaged_weights
from v2gcli.stages.augmented_samples import get_or_build_augmented_samples
from v2gcli.stages.extract_teacher_feats import get_or_build_teacher_embeddings
from v2gcli.stages.import_shapes import resolve_auxiliary_shapes, resolve_input_shapes
from v2gcli.stages.input_choice import resolve_classifier_inputs
from v2gcli.stages.prerequisites import (
    compute_student_digest,
    count_calibration_samples,
    count_reserved_calibration_samples,
    count_training_samples,
    require_trainable,
    resolve_backbone_weights,
)
from v2gcli.stages.render import resolve_render_settings
from v2gcli.stages.run import StageRun
from v2gcli.stages.subset import get_or_build_unlabelled_set
from v2gcli.stages.train_teacher import get_or_train_teacher
from v2gcli.stages.visibility import get_or_build_visibility
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import compute_file_digest
from v2gcli.store.model_config import StudentModelConfig, TeacherModelConfig, get_camera_count
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace
from v2gcli.training.student_inputs import StudentInputs

VERSION = 8


def run_command(run: StageRun, settings: DistillSettings) -> Artifact:
    # Report an invalid --student or a failed download before any shape is imported.
    if settings.student is not None:
        compute_student_digest(settings.student)
    if run.inputs.sources and METHODS[settings.method].uses_teacher:
        resolve_backbone_weights(run.store, make_teacher_settings(run, settings))
    return get_or_train_student(run, resolve_input_shapes(run), settings)


def get_or_train_student(run: StageRun, shapes: Artifact, settings: DistillSettings) -> Artifact:
    """Return the student of `shapes` and `settings`, building it and its inputs unless they are cached."""
    settings, init_model, supervised_recipe = _resolve_supervised_run(run, shapes, settings)
    assert settings.student is not None and settings.task is not None
    inputs = StudentInputs({"shapes": shapes}, init_model)
    hashed = settings.get_cache_key_values() | compute_student_digest(settings.student)
    if settings.init == INIT_PRETRAINED:
        inputs.init_weights, hashed["pretrained_digest"] = PACKAGED_WEIGHTS, compute_file_digest(PACKAGED_WEIGHTS)

    train_count = count_training_samples(shapes, settings.task)
    settings = resolve_classifier_inputs(run, shapes, settings)
    hashed["inputs"] = settings.list_required_inputs()
    _add_unlabelled_inputs(run, inputs, settings, supervised_recipe)
    recipe = resolve_student_recipe(
        settings, train_count, shapes.info.rotated, inputs.unlabelled_count, is_cropped=shapes.info.is_cropped
    )
    hashed["training"] = recipe.training.get_cache_key_values()
    if inputs.unlabelled_count:
        counts = {"own_unlabelled": inputs.primary_unlabelled_count}
        hashed["unlabelled"] = recipe.unlabelled.get_cache_key_values() | counts
    if METHODS[settings.method].uses_teacher:
        recipe = _add_teacher_inputs(run, inputs, settings, recipe)
        hashed["transfer"] = recipe.distillation.get_cache_key_values()
    inputs.can_calibrate = count_calibration_samples(shapes, recipe.training.calibration_share) > 0
    inputs.reserved_calibration_count = count_reserved_calibration_samples(shapes, recipe.training.calibration_share)
    if count := _count_augmented_samples(recipe.training, train_count):
        inputs.augmented_samples = get_or_build_augmented_samples(
            run, shapes, count, inputs.reserved_calibration_count, inputs.primary.get("teacher"), settings.device
        )

    def build_artifact(workspace: Workspace) -> BuildResult:
        from v2gcli.training.distillation import train_student

        return train_student(workspace, inputs, settings, recipe, run.threads)

    plan = BuildPlan("model", "distill", VERSION, hashed, inputs.collect_parents())
    return run.get_or_build(plan, build_artifact, force=settings.force, all_ranks=True)


def _resolve_supervised_run(
    run: StageRun, shapes: Artifact, settings: DistillSettings
) -> tuple[DistillSettings, Artifact | None, StudentRecipe]:
    """Return the resolved and validated settings, the model of --init, and the recipe for the labels alone."""
    task = resolve_task(run, shapes, settings)
    is_model = settings.init is not None and settings.init not in (INIT_PRETRAINED, INIT_NONE)
    init_model = run.resolve_auxiliary_model(settings.init) if settings.init and is_model else None
    if settings.student is not None:
        compute_student_digest(settings.student)
    settings = resolve_student_settings(replace(settings, task=task), init_model)
    recipe = resolve_student_recipe(settings, count_training_samples(shapes, task), shapes.info.rotated)
    _validate_distill_settings(shapes, settings, task, recipe)
    return settings, init_model, recipe


def validate_student_run(run: StageRun, shapes: Artifact, settings: DistillSettings) -> None:
    """Raise InputError if `get_or_train_student` would reject these settings or its teacher's. It builds nothing."""
    has_custom_arguments = bool(settings.student_arg)
    settings, _, _ = _resolve_supervised_run(run, shapes, settings)
    assert settings.student is not None
    method, task = METHODS[settings.method], _get_task_spec(settings)
    if settings.unlabelled not in (None, UNLABELLED_NONE, UNLABELLED_REST):
        run.create_auxiliary_run(settings.unlabelled)  # raises if it does not exist
    if has_custom_arguments or settings.student not in STUDENTS:  # only these can fail, and the check imports torch
        from v2gcli.models.students.registry import validate_encoder

        validate_encoder(
            settings.student,
            settings.student_arg or {},
            segmentation=task.predicts_parts,
            pools_views=method.needs_masks,
        )
    if not method.uses_teacher:
        return
    if teacher := find_input_teacher(run, shapes):
        _check_class_logits(teacher, shapes, settings)
        return
    teacher_settings = make_teacher_settings(run, settings)
    resolve_teacher_recipe(teacher_settings, count_training_samples(shapes, teacher_settings.task), shapes.info.rotated)
    resolve_render_settings(shapes, run.apply_stage_options("render", RenderSettings()))
    resolve_backbone_weights(run.store, teacher_settings)


def resolve_task(run: StageRun, shapes: Artifact, settings: StudentTaskSettings) -> str:
    """Return --task, or else the input teacher's task, or else that of the [train-teacher] table."""
    teacher = find_input_teacher(run, shapes)
    configured_task = run.apply_stage_options("train-teacher", TeacherSettings()).task
    return settings.task or (TeacherModelConfig.read(teacher.path).task if teacher else configured_task)


def _get_task_spec(settings: DistillSettings) -> TaskSpec:
    return TASKS[settings.task or TeacherSettings.task]


def find_input_teacher(run: StageRun, shapes: Artifact) -> Artifact | None:
    """Return the teacher in the input. It may have embeddings of `shapes` without having been trained on them."""
    descriptors = run.find_input("descriptors", shapes)
    latest = run.inputs.artifacts[-1] if run.inputs.artifacts else None
    if descriptors is None or (latest is not None and latest.kind == "teacher"):
        return run.find_input("teacher", shapes)
    return descriptors.get_parent("teacher")


def resolve_student_settings(settings: DistillSettings, init_model: Artifact | None = None) -> DistillSettings:
    """Fill in `student`, `student_arg` and `init`. A custom student is never taken from `init_model`: it runs code."""
    if init_model is None:
        student = settings.student or ("pointnet" if settings.recipe == "paper" else "lean")
        arguments = resolve_student_arguments(settings, student, settings.task or "")
        is_packaged = has_packaged_weights(student, arguments)
        if settings.init == INIT_PRETRAINED and not is_packaged:
            raise InputError(f"--init pretrained needs --student {PACKAGED_STUDENT} --student-arg size={PACKAGED_SIZE}")
        init = settings.init or (INIT_PRETRAINED if is_packaged and settings.recipe != "paper" else INIT_NONE)
        return replace(settings, student=student, student_arg=arguments, init=init)
    init_config = StudentModelConfig.read(init_model.path)
    is_same_student = settings.student == init_config.student or (
        settings.student is None and init_config.student in STUDENTS
    )
    if not is_same_student or init_config.arguments != init_config.arguments | dict(settings.student_arg or {}):
        options = "".join(f" --student-arg {name}={value}" for name, value in init_config.arguments.items())
        raise InputError(f"--init {init_model.name} has another encoder; pass --student {init_config.student}{options}")
    return replace(settings, student=init_config.student, student_arg=init_config.arguments)


def _count_augmented_samples(train_config: TrainConfig, train_count: int) -> int:
    """Limit `train_config.copies` so that each augmented sample is drawn about four times or more."""
    return min(train_config.copies, int(train_config.epochs * train_count * train_config.copy_share / 4))


def _validate_distill_settings(shapes: Artifact, settings: DistillSettings, task: str, recipe: StudentRecipe) -> None:
    method, spec = METHODS[settings.method], TASKS[task]
    if shapes.info.layouts == ["primitives"] and spec.needs_labels:
        raise InputError("primitives have no classes. To fine-tune a pretrained model: distill DATA --init MODEL")
    require_trainable(shapes, task)
    if settings.list_required_inputs() and not spec.predicts_class:
        raise InputError(f"{'--keep-size' if settings.keep_size is True else '--attributes'} is for --task cls")
    required_attributes = [name for name in settings.list_required_inputs() if name in ATTRIBUTES]
    if missing := [name for name in required_attributes if name not in shapes.info.attributes]:
        raise InputError(
            f"--attributes {missing[0]}: some or all of these shapes lack it. "
            f"The attributes that they all have: {', '.join(shapes.info.attributes) or 'none'}."
        )
    for name in ("copies", "calibration_share", "principal_axes", "align_heading", "head_penalty"):
        if getattr(recipe.training, name) and not spec.predicts_class:
            raise InputError(f"--set {name} is for --task cls")
    if not (recipe.unlabelled.labelled_phase or recipe.training.head_penalty):
        raise InputError("--set labelled_phase=0 needs a closed-form head: --set head_penalty above 0")
    if recipe.unlabelled.rounds and not spec.needs_labels:
        raise InputError("--set rounds is for tasks that have labels")
    if method.needs_logits and not spec.predicts_class:
        raise InputError(f"--method {settings.method} is for --task cls")
    if method.needs_logits and not recipe.distillation.logit_weight:
        raise InputError(f"--method {settings.method} with --set logit_weight=0 would learn nothing from its teacher")
    if recipe.distillation.random_view and not method.needs_masks:
        names = " or ".join(name for name, other in METHODS.items() if other.needs_masks)
        raise InputError(f"--random-view is for --method {names}")
    if settings.task_weight is not None and not method.uses_teacher:
        raise InputError(f"--method {settings.method} has no teacher, so --task-weight does not apply")
    if settings.unlabelled not in (None, UNLABELLED_NONE) and not _can_use_unlabelled(settings, recipe):
        raise InputError(
            f"--method {settings.method} has no teacher, so --unlabelled needs pseudo-labels: pass --set rounds=1"
        )


def _can_use_unlabelled(settings: DistillSettings, recipe: StudentRecipe) -> bool:
    has_targets = METHODS[settings.method].uses_teacher or recipe.unlabelled.rounds > 0
    return has_targets or not _get_task_spec(settings).needs_labels


def _add_unlabelled_inputs(
    run: StageRun, inputs: StudentInputs, settings: DistillSettings, recipe: StudentRecipe
) -> None:
    shapes = inputs.primary["shapes"]
    if settings.unlabelled == UNLABELLED_NONE:
        return
    # A task without labels already has the unlabelled samples among its training samples.
    if _can_use_unlabelled(settings, recipe) and _get_task_spec(settings).needs_labels:
        inputs.primary_unlabelled_count = shapes.info.unlabelled_train
    if settings.unlabelled is None:
        return
    candidates = (
        None
        if settings.unlabelled == UNLABELLED_REST
        else resolve_auxiliary_shapes(run, settings.unlabelled, shapes.info.sampling)
    )
    inputs.unlabelled = {"shapes": get_or_build_unlabelled_set(run.create_auxiliary_run(), shapes, candidates)}


def make_teacher_settings(run: StageRun, settings: DistillSettings) -> TeacherSettings:
    defaults = TeacherSettings(
        task=settings.task or TeacherSettings.task, recipe=settings.recipe, device=settings.device
    )
    teacher = run.apply_stage_options("train-teacher", defaults)
    # A [train-teacher] table fully specifies the teacher, as the same flags do in a pipeline.
    if not run.stage_options.get("train-teacher"):
        teacher = replace(teacher, frozen=_get_task_spec(settings).predicts_parts and settings.recipe != "paper")
    return replace(teacher, rotate="any") if settings.rotate == "any" and is_probe_teacher(teacher) else teacher


def _add_teacher_inputs(
    run: StageRun, inputs: StudentInputs, settings: DistillSettings, recipe: StudentRecipe
) -> StudentRecipe:
    """Add the teacher and its targets to `inputs`. Return `recipe` without the losses that have no targets."""
    shapes = inputs.primary["shapes"]
    teacher = find_input_teacher(run, shapes) or get_or_train_teacher(run, shapes, make_teacher_settings(run, settings))
    task = _get_task_spec(settings)
    teacher_config = TeacherModelConfig.read(teacher.path)
    has_class_logits = _check_class_logits(teacher, shapes, settings)
    if recipe.distillation.logit_weight and not has_class_logits:
        progress.log_info("the teacher has no scores for these classes, so the student learns its features alone")
        recipe = replace(recipe, distillation=replace(recipe.distillation, logit_weight=0.0))
    if not (teacher_config.is_dense and task.predicts_parts):
        recipe = replace(recipe, distillation=replace(recipe.distillation, point_weight=0.0))
    inputs.has_logits = has_class_logits
    inputs.primary |= {"teacher": teacher} | _prepare_teacher_targets(run, teacher, shapes, settings)
    if inputs.unlabelled:
        inputs.unlabelled |= _prepare_teacher_targets(
            run.create_auxiliary_run(), teacher, inputs.unlabelled["shapes"], settings
        )
    return recipe


def _check_class_logits(teacher: Artifact, shapes: Artifact, settings: DistillSettings) -> bool:
    """Return whether `teacher` has logits for the student's classes. Raise InputError if the method lacks them."""
    teacher_config = TeacherModelConfig.read(teacher.path)
    is_classifier = TASKS[teacher_config.task].predicts_class and not teacher_config.frozen
    has_class_logits = (
        _get_task_spec(settings).predicts_class and is_classifier and teacher_config.classes == shapes.info.classes
    )
    if METHODS[settings.method].needs_logits and not has_class_logits:
        raise InputError(f"--method {settings.method}: {teacher.name} was not trained on these shapes' classes")
    return has_class_logits


def _prepare_teacher_targets(
    run: StageRun, teacher: Artifact, shapes: Artifact, settings: DistillSettings
) -> dict[str, Artifact]:
    """Return by role the teacher's embeddings of `shapes` and, if the method needs them, the same cameras' masks."""
    embeddings = run.find_input(
        "descriptors", shapes, lambda artifact: artifact.get_parent("teacher").key == teacher.key
    )
    extract_settings = run.apply_stage_options("extract-teacher-feats", ExtractSettings(device=settings.device))
    embeddings = embeddings or get_or_build_teacher_embeddings(run, teacher, shapes, extract_settings)
    if not METHODS[settings.method].needs_masks:
        return {"descriptors": embeddings}
    camera_count, frame = get_camera_count(embeddings), get_render_frame(TeacherModelConfig.read(teacher.path).render)
    masks = run.find_input(
        "visibility",
        shapes,
        lambda artifact: (artifact.settings["views"], get_render_frame(artifact.settings)) == (camera_count, frame),
    )
    return {"descriptors": embeddings, "visibility": masks or get_or_build_visibility(run, shapes, camera_count, frame)}
