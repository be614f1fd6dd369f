"""Training of one job, stage by stage: the network, then graph matching and the recovery transformer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from fcformer.data.augment import EpochPlanner, count_total_steps
from fcformer.data.training_set import Samples, TrainingSet
from fcformer.models.factory import get_network_class, rebuild_network
from fcformer.recipes.settings import Recipe
from fcformer.recipes.versioning import compute_recipe_digest
from fcformer.runs import CHECKPOINT_FILE
from fcformer.runs.model_file import is_native_checkpoint
from fcformer.runs.record import Digests, RunRecord, read_run_record
from fcformer.training.checkpoint import Checkpoint
from fcformer.training.distributed import DistributedContext
from fcformer.training.job import Job, check_unchanged
from fcformer.training.loop import explain_training_errors, run_stage
from fcformer.training.recovery import GRAPH_STAGE, TRANSFORMER_STAGE, RecoveryTrainer, build_bank
from fcformer.training.run_directory import RunDirectory, is_finished
from fcformer.training.teacher import compute_teacher_digest
from fcformer.training.trainer import Trainer
from fcformer_io.console import format_duration
from fcformer_io.errors import InputError
from fcformer_io.logs import logger
from fcformer_io.torch.devices import describe_device, explain_out_of_memory, keep_freed_memory, release_memory
from oil.library import Library

type Confirmation = bool | Callable[[], bool]

LONG_RUN_SECONDS = 24 * 3600
OUT_OF_MEMORY_HINT = "Set speed.checkpointing=true or speed.streaming=true, or lower batch.people or model.image_size."


@contextmanager
def open_run_directory(job: Job, context: DistributedContext) -> Iterator[RunDirectory]:
    """Yield the writer of the checkpoints and metrics of `job`. Rank zero locks its directory during the block."""
    directory = RunDirectory(job.run, job.resume, job.replaces)
    with ExitStack() as stack:
        context.run_on_rank_zero(lambda: stack.enter_context(directory.lock(job.to_pending_run())))
        yield directory


def train_job(
    job: Job,
    directory: RunDirectory,
    context: DistributedContext,
    allow_long: Confirmation,
    data: TrainingSet | None = None,
) -> None:
    """Train `job` from its start or last checkpoint, and write checkpoints and the final model to `directory`.

    The network is trained first, then FRT's feature recovery modules if the recipe has them.

    Resuming a finished run trains nothing. It raises `InputError` if the inputs differ between ranks or from the
    resumed run's, if training diverges, or if memory runs out.

    Args:
        directory: From `open_run_directory`.
        allow_long: Whether a new run may take over 24 hours, or a function that returns that.
        data: The job's decoded crops, if the caller already has them.
    """
    recipe = job.recipe
    with explain_out_of_memory(context.device, OUT_OF_MEMORY_HINT):
        library = check_job(job)
        final_record = read_run_record(directory.path) if job.resume and is_finished(directory.path) else None
        teacher_digest = final_record.digests.teacher if final_record else compute_teacher_digest(recipe.loss.teacher)
        data = data or TrainingSet.load(job.datasets, recipe, context.device)
        library_checksum = None if library is None else library.checksum
        digests = Digests(data.digest, library_checksum, compute_recipe_digest(recipe), teacher_digest)
        if context.reduce_max(context.run_on_rank_zero(lambda: digests) != digests)[0]:
            raise InputError("The data, library or teacher differs between machines. Copy the same files to each.")
        is_done, checkpoint = context.run_on_rank_zero(lambda: _load_resume_state(job, directory, digests))
        if is_done:
            return

        with explain_training_errors(directory), keep_freed_memory():
            if checkpoint is None or checkpoint.progress.stage < GRAPH_STAGE:
                is_confirmed = checkpoint is not None or allow_long
                with closing(Trainer(data, library, recipe, context, checkpoint)) as trainer:
                    _log_setup(job, data, trainer)
                    _train_network(job, trainer, directory, digests, is_confirmed)
                checkpoint = Checkpoint(trainer.model, {}, trainer.progress)
                del trainer  # frees the optimizer state and the CUDA graph before the next stage
            else:
                directory.first_step = checkpoint.progress.steps
            if recipe.trains_recovery:
                _train_recovery(checkpoint, data, library, recipe, context, directory)


def check_job(job: Job) -> Library | None:
    """Validate the occluder library, batch settings, backbone and weights path of `job`, without decoding a crop.

    It returns the opened library, or None if `job` has none, and raises `InputError` if anything is invalid.
    """
    library = Library.open(job.library) if job.library else None
    if library:
        library.verify_checksums()
    # Each of these calls raises `InputError` for invalid settings.
    EpochPlanner(Samples.from_datasets(job.datasets), library, job.recipe)
    with torch.device("meta"):
        get_network_class(job.recipe.model).create_backbone(job.recipe.model)
    if job.recipe.model.weights and not job.resume:
        is_native_checkpoint(Path(job.recipe.model.weights))
    return library


def confirm_duration(seconds: float, allow_long: Confirmation) -> None:
    """Raise `InputError` if a run of `seconds` exceeds 24 hours, unless `allow_long` is true or a call of it is."""
    if seconds > LONG_RUN_SECONDS and not (allow_long() if callable(allow_long) else allow_long):
        raise InputError(
            f"Stopped, because this would take {format_duration(seconds)}. "
            'Pass `allow_long=True` to run it anyway, or shorten it with `recipe="cpu"` or a lower optim.epochs.'
        )


def _load_resume_state(job: Job, directory: RunDirectory, digests: Digests) -> tuple[bool, Checkpoint | None]:
    """Return (whether `job` is already finished, its checkpoint). The checkpoint is None if finished or new.

    Raises `InputError` if the input hashes `digests` differ from the saved run's. For a finished run it completes any
    interrupted cleanup in `directory`.
    """
    if not job.resume:
        return False, None
    if not (is_finished(directory.path) or directory.has_checkpoint()):
        logger.info(f"{job.run} has no checkpoint, so it starts from the beginning.")
        return False, None
    check_unchanged(job, digests)
    if is_finished(directory.path):
        logger.info(f"{job.run} is already finished.")
        directory.finish()
        return True, None
    checkpoint = Checkpoint.read(directory.path / CHECKPOINT_FILE)
    logger.info(f"Resuming after step {checkpoint.progress.steps:,}.")
    return False, checkpoint


def _log_setup(job: Job, data: TrainingSet, trainer: Trainer) -> None:
    """Log the device, the execution settings and the step count of `trainer`."""
    context = trainer.context
    hardware = describe_device(context.device)
    if context.world_size > 1:
        hardware += f", in {context.world_size} processes"
    logger.info(f"Training {job.run} on {hardware}: {data.samples.identity_count:,} identities; {trainer.execution}.")
    step_count = trainer.total_steps
    limit_note = ", limited by optim.most_steps" if step_count == job.recipe.optim.most_steps > 0 else ""
    logger.info(f"Steps: {step_count:,} of {job.recipe.batch.size} crops{limit_note}.")


def _train_network(
    job: Job, trainer: Trainer, directory: RunDirectory, digests: Digests, allow_long: Confirmation
) -> None:
    """Run the remaining steps of `trainer`, saving checkpoints, `run.json` and `recipe.toml` in `directory`.

    `digests` are the input hashes to record. It first times a few steps, and raises `InputError` if the run would take
    over 24 hours without `allow_long`. A non-finite loss raises `DivergenceError`.
    """
    directory.first_step = trainer.progress.steps
    step_seconds = trainer.time_first_steps()
    directory.set_metadata(job.recipe, _create_record(job, digests, trainer))
    remaining_seconds = step_seconds * trainer.steps_left
    if remaining_seconds:
        estimate = format_duration(remaining_seconds)
        logger.info(f"A step takes {step_seconds * 1000:,.0f} ms, so this will take about {estimate}.")
    trainer.context.run_on_rank_zero(lambda: confirm_duration(remaining_seconds, allow_long))
    run_stage(trainer, directory, step_seconds, is_last_stage=not job.recipe.trains_recovery)


def _create_record(job: Job, digests: Digests, trainer: Trainer) -> RunRecord:
    """Return the content of `run.json` for `job`."""
    inputs = job.to_pending_run()
    return RunRecord(
        inputs.format_version,
        inputs.data,
        inputs.library,
        digests=digests,
        device=describe_device(trainer.context.device),
        processes=trainer.context.world_size,
        execution=str(trainer.execution),
        steps=trainer.total_steps,
    )


def _train_recovery(
    checkpoint: Checkpoint,
    data: TrainingSet,
    library: Library | None,
    recipe: Recipe,
    context: DistributedContext,
    directory: RunDirectory,
) -> None:
    """Train FRT's graph matcher, then its recovery transformer, on the frozen network's features of `data`.

    It continues from `checkpoint`, whose model is unusable afterward, and saves checkpoints and the final model in
    `directory`.
    """
    release_memory()
    logger.info("The network is trained. Training its two recovery stages on its features of the training crops.")
    # A resumed run reads the network from a file. Resetting it here gives the same features without an interruption.
    checkpoint = checkpoint._replace(model=rebuild_network(checkpoint.model))
    bank = build_bank(checkpoint.model, data, library, recipe, context.device)
    network_steps = count_total_steps(data.samples, recipe)
    negatives = data.samples.find_negatives()
    for stage in range(max(GRAPH_STAGE, checkpoint.progress.stage), TRANSFORMER_STAGE + 1):
        with closing(RecoveryTrainer(stage, bank, recipe, context, checkpoint, network_steps, negatives)) as trainer:
            run_stage(trainer, directory, 0, is_last_stage=stage == TRANSFORMER_STAGE)
        checkpoint = Checkpoint(trainer.model, {}, trainer.progress)
