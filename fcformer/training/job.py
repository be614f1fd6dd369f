"""Resolution of the arguments of `train` to a job: data sets, library, recipe and run directory."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from fcformer.models.factory import get_network_class
from fcformer.models.fcformer import FCFormer
from fcformer.recipes import describe_differences, find_explicit_keys, get_recipe_label, load_recipe, override_recipe
from fcformer.recipes.settings import ModelSettings, Recipe
from fcformer.recipes.tuning import apply_fine_tuning_defaults, is_same_network
from fcformer.recipes.versioning import compute_recipe_digest
from fcformer.runs import FORMAT_VERSION, RECIPE_FILE
from fcformer.runs.model_file import load_spec
from fcformer.runs.record import (
    Digests,
    RunInputs,
    decode_library_path,
    encode_library_path,
    make_relative_to_run,
    read_run_record,
    resolve_run_pose,
)
from fcformer.training.run_directory import (
    REPLACEMENT,
    PendingRun,
    get_save_directory,
    has_replacement,
    is_finished,
    is_pending,
    is_run,
    is_unfinished,
    list_run_files,
    read_pending,
)
from fcformer_io import DEFAULT_LIBRARY, RUNS_HOME
from fcformer_io.atomic_writes import is_empty_or_missing
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.logs import logger
from fcformer_io.outputs import StrPath, check_distinct_from_inputs, lock_output_directory
from fcformer_io.reid import ReidData, find_data
from oil.library import resolve_library_path


class Job(NamedTuple):
    """A training run to start or resume: its output directory, data sets, occluder library and settings."""

    run: Path
    datasets: list[ReidData]
    library: Path | None
    """None if the recipe pastes nothing."""
    recipe: Recipe
    resume: bool = False
    replaces: bool = False
    """Whether it replaces an existing run in `run`."""

    @property
    def save_directory(self) -> Path:
        """The directory for checkpoints: `run`, or its `replacement/` subdirectory while replacing an existing run."""
        return get_save_directory(self.run, self.replaces)

    def to_pending_run(self) -> PendingRun:
        """Return the job's recipe and its data and library paths, relative to `save_directory`, for saving as JSON."""
        data = [make_relative_to_run(self.save_directory, dataset.root) for dataset in self.datasets]
        library = encode_library_path(self.save_directory, self.library) if self.library else None
        return PendingRun(FORMAT_VERSION, data, library, self.recipe)

    def is_as_recorded(self) -> bool:
        """Return whether `save_directory` has a `run.json` with this job's recipe, data paths and library path."""
        record = read_run_record(self.save_directory)
        pending = self.to_pending_run()
        if record is None:
            return False
        return (
            record.digests.recipe == compute_recipe_digest(self.recipe)
            and record.data == pending.data
            and record.library == pending.library
        )


def resolve_job(
    device: torch.device,
    data: Sequence[Path] = (),
    library: Path | None = None,
    recipe: StrPath | None = None,
    overrides: Sequence[str] = (),
    start_from: Path | None = None,
    output: Path | None = None,
    *,
    resume: bool = False,
    force: bool = False,
) -> Job:
    """Resolve the arguments of `fcformer.train` to an output directory, data sets, occluder library and settings.

    An argument that is None or empty takes the resumed run's value, or else its default. `device` selects the default
    recipe, `start_from` applies the fine-tuning defaults, and `output` defaults to `runs/<data sets>-<recipe>`. With
    `force`, the job replaces an existing run. It raises `InputError` for `force` with `resume`, or if the run to
    replace holds the job's initial weights or teacher.
    """
    if resume and force:
        raise InputError("`resume=True` continues a run, and `force=True` restarts it. Pass only one of them.")
    run = output or (_find_run_to_resume(data, recipe, start_from) if resume else None)
    has_saved = resume and not (run and is_pending(run))
    if resume and not has_saved:
        logger.info(f"{run} has no checkpoint, so it starts from the beginning.")

    def create_job(replaces: bool) -> Job:
        """Return the job, with any stored inputs read from the run directory, or its `replacement/` if `replaces`."""
        save_directory = get_save_directory(run, replaces) if run else Path()
        stored: RunInputs | None = None
        if has_saved and run and is_run(save_directory) and (save_directory / RECIPE_FILE).is_file():
            stored = read_run_record(save_directory)
        elif resume and not has_saved and not (recipe or start_from):
            stored = read_pending(save_directory)
        if isinstance(stored, PendingRun):
            name: StrPath = ""
            settings = override_recipe(stored.recipe, overrides)
        else:
            stored_recipe = save_directory / RECIPE_FILE if stored else None
            name, settings = _choose_recipe(recipe or stored_recipe, overrides, start_from, device)
        stored_data = [(save_directory / path).resolve() for path in stored.data] if stored else []
        stored_library = decode_library_path(save_directory, stored.library) if stored and stored.library else None
        datasets = find_datasets(data or stored_data)
        if start_from and (recipe or not stored):  # a stored recipe is already adapted
            explicit_keys = find_explicit_keys(recipe, overrides)
            settings = _configure_fine_tuning(settings, start_from, name, explicit_keys, datasets)
        label = "tuned" if start_from else get_recipe_label(name)
        default_name = f"{join_dataset_names(datasets)}-{label}"
        run_directory = run or _choose_run_directory(default_name, is_new=not (resume or force))
        library_path = choose_library(library or stored_library, settings) if settings.occluder == "library" else None
        return Job(run_directory, datasets, library_path, settings, has_saved, replaces)

    if run and resume and has_replacement(run):
        return _select_job_to_resume(create_job(replaces=True), create_job(replaces=False))
    job = create_job(replaces=False)
    if not (force and is_run(job.run)):
        return job
    replaced = [job.run, job.run / REPLACEMENT, *(job.run / name for name in list_run_files(job.run))]
    for model in filter(None, (job.recipe.model.weights, job.recipe.loss.teacher)):
        check_distinct_from_inputs(replaced, [model, Path(model).parent])
    return job._replace(replaces=True)


def choose_library(library: StrPath | None, recipe: Recipe) -> Path:
    """Return the occluder library's path: `library`, else `data/library.oil` if it exists, else the built-in one.

    If `recipe` has the paper's placement rule, "box", it raises `InputError` instead of defaulting to the built-in
    library, which lacks most of the paper's classes.
    """
    if library is None and recipe.augment.rule == "box" and not DEFAULT_LIBRARY.exists():
        raise InputError(
            f"The paper's recipe pastes its 17 classes of real objects, but there is no library at {DEFAULT_LIBRARY}. "
            'Build one with `fcformer-oil build --download`, or pass `library="builtin"` to use generated objects.'
        )
    return resolve_library_path(library)


def _select_job_to_resume(replacement: Job, original: Job) -> Job:
    """Choose which to resume: the `original` run in a directory, or the unfinished run that is replacing it.

    Returns `replacement`, unless the caller's arguments match only the stored settings of `original`, since rerunning
    the original command must not overwrite its result. The choice is logged.
    """
    if replacement.is_as_recorded() or not original.is_as_recorded():
        logger.info(f"Resuming {replacement.save_directory}, which will replace {original.run}.")
        return replacement
    logger.warning(
        f"{replacement.save_directory} is unfinished and has other settings. Delete it, or pass only `resume=True`."
    )
    return original


def _choose_recipe(
    name: StrPath | None, overrides: Sequence[str], start_from: Path | None, device: torch.device
) -> tuple[StrPath, Recipe]:
    """Select and load the training settings, log the choice, and return (recipe name or path, settings).

    The recipe is `name`, or else that of `start_from` (a model to fine-tune), or else the default for `device`.
    `overrides` ("key=value") apply last. The model settings of `start_from` are inherited, and a recipe for another
    network raises `InputError`.
    """
    parent_settings = _load_parent_settings(start_from) if start_from else None
    if start_from and not name:
        parent_recipe = (start_from if start_from.is_dir() else start_from.parent) / RECIPE_FILE
        name = parent_recipe if parent_recipe.is_file() else None
    reason = ""
    if not name:
        network = get_network_class(parent_settings) if parent_settings else FCFormer
        name = network.gpu_recipe if device.type == "cuda" else network.cpu_recipe
        if name == "cpu":
            reason = ' (chosen because training is not on an NVIDIA GPU; `recipe="default"` is ViT-B)'
    if parent_settings:
        recipe_network = load_recipe(name).model.network
        if recipe_network != parent_settings.network:
            raise InputError(
                f"{start_from} is the network {parent_settings.network!r}, and the recipe {name} trains "
                f"{recipe_network!r}. Omit `recipe` or `start_from`."
            )
    recipe = load_recipe(name, overrides, parent_settings)
    logger.info(f"Recipe: {name}{reason}, on {recipe.model.backbone}.")
    return name, recipe


def _configure_fine_tuning(
    recipe: Recipe, start_from: Path, name: StrPath, explicit_keys: set[str], datasets: Sequence[ReidData]
) -> Recipe:
    """Return `recipe` adapted to fine-tune the model `start_from` on `datasets`: a lower learning rate, fewer epochs.

    `name` is the recipe's name or path. `explicit_keys`, which the user set, are not changed. The changes are logged.
    If the architecture differs from that of `start_from`, it warns, and keeps the learning rate and epochs.
    """
    parent_settings = _load_parent_settings(start_from)
    tuned = apply_fine_tuning_defaults(
        recipe,
        parent_settings,
        explicit_keys,
        identity_count=sum(len(set(dataset.train.ids.tolist())) for dataset in datasets),
        crop_count=sum(len(dataset.train) for dataset in datasets),
        is_lr_lowered=load_recipe(name).tuning.is_fine_tuning,
    )
    if not is_same_network(recipe.model, parent_settings):
        logger.warning(
            f"The architecture differs from that of {start_from}, so it is trained at the full learning rate, "
            "and may lose accuracy on that run's data."
        )
    if tuned != recipe:
        logger.info(f"For fine-tuning, {'; '.join(describe_differences(recipe, tuned))}.")
    return tuned


def _choose_run_directory(name: str, is_new: bool) -> Path:
    """Return `runs/<name>`. If that exists and `is_new` is true, add the first free numeric suffix.

    In that case, it logs a warning if the existing run is unfinished.
    """
    run = RUNS_HOME / name
    if not is_new:
        return run
    if is_unfinished(run) and not is_empty_or_missing(run):
        logger.warning(f"{run} is unfinished. Starting a new run; pass `resume=True` to continue that one.")
    with lock_output_directory(None, run) as free_path:
        return free_path  # `RunDirectory.lock` locks it again once every rank has the name


def _load_parent_settings(start_from: Path) -> ModelSettings:
    """Return the model settings of the run or model file `start_from`, with `weights` set to it."""
    settings = load_spec(start_from).settings
    pose = resolve_run_pose(start_from if start_from.is_dir() else start_from.parent, settings.pose)
    return msgspec.structs.replace(settings, weights=str(start_from.resolve()), pose=pose)


def find_datasets(data: Sequence[Path]) -> list[ReidData]:
    """Read the data set at each path in `data`, or in `data/` if there is none. A duplicate raises `InputError`."""
    datasets = [find_data(path) for path in data] or [find_data()]
    if len({dataset.root.resolve() for dataset in datasets}) < len(datasets):
        raise InputError("A data set is given twice in `data`, which would duplicate its identities. Pass it once.")
    return datasets


def check_unchanged(job: Job, digests: Digests) -> None:
    """Raise `InputError` if the settings, data, occluder library or teacher of a resumed `job` have changed.

    `digests` are their current hashes, which are compared with those in `run.json`. A missing file also raises.
    """
    record = read_run_record(job.save_directory)
    if record is None:
        raise InputError(f"{job.run} has no run.json, so it cannot be resumed. Start again with `force=True`.")
    stored = record.digests
    changes = []
    if digests.recipe != stored.recipe:
        changed_keys = describe_differences(load_recipe(job.save_directory / RECIPE_FILE), job.recipe)
        changes.append(f"the recipe ({'; '.join(changed_keys) or f'{RECIPE_FILE} was edited'})")
    else:  # another size or occluder would change these too
        changes += ["the training images or their labels or keypoints"] if digests.data != stored.data else []
        changes += [f"the library {job.library}"] if digests.library != stored.library else []
        changes += [f"the teacher {job.recipe.loss.teacher}"] if digests.teacher != stored.teacher else []
    if changes:
        raise InputError(
            f"Cannot resume {job.run}. Changed since it started: {' and '.join(changes)}. Revert that, or start "
            "a new run with another `output`; `start_from` can initialize it with this run's weights."
        )


def join_dataset_names(datasets: Sequence[ReidData]) -> str:
    """Join the names of `datasets` with "+", truncated to 120 characters to fit in a file name."""
    return "+".join(dataset.name for dataset in datasets)[:120]


def _find_run_to_resume(data: Sequence[Path], recipe: StrPath | None, start_from: Path | None) -> Path | None:
    """Return the directory under `runs/` to resume: an unfinished run, else a finished one, else None.

    Its name must be the default one for the data sets `data` and for `recipe`, or for fine-tuning if `start_from` is
    set. An omitted argument matches any name. Several candidates raise `InputError`.
    """
    data_name = re.escape(join_dataset_names(find_datasets(data))) if data else ".*"
    label = "tuned" if start_from else re.escape(get_recipe_label(recipe)) if recipe else ".*"
    pattern = rf"{data_name}-{label}(-\d+)?" if data or recipe or start_from else ".*"
    matches = [run for run in sorted(RUNS_HOME.glob("*")) if re.fullmatch(pattern, run.name)]
    runs = list(filter(is_unfinished, matches)) or list(filter(is_finished, matches))
    if len(runs) > 1:
        raise InputError(f"Several runs can be resumed: {format_truncated_list(runs)}. Select one with `output`.")
    return runs[0] if runs else None
