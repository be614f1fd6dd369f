"""`ablate`: train and score every row of a table, with several seeds."""

from collections.abc import Iterable
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from fcformer.data.training_set import TrainingSet
from fcformer.metrics.cmc import check_scorable
from fcformer.recipes import get_recipe_label, load_recipe
from fcformer.recipes.settings import Recipe
from fcformer.recipes.tables import PaperTable, TableRow, load_tables
from fcformer.recipes.versioning import compute_recipe_digest
from fcformer.runs.model_file import compute_weights_digest
from fcformer.runs.record import read_metrics
from fcformer.training.distributed import DistributedContext, init_distributed
from fcformer.training.job import Job, choose_library, find_datasets, join_dataset_names
from fcformer.training.run_directory import is_finished
from fcformer.training.teacher import compute_teacher_digest
from fcformer.training.train import (
    OUT_OF_MEMORY_HINT,
    Confirmation,
    check_job,
    confirm_duration,
    open_run_directory,
    train_job,
)
from fcformer.training.trainer import Trainer
from fcformer.workflows.ablation.results import AblationReport, RowResult
from fcformer.workflows.ablation.scorer import Scorer, compute_hash
from fcformer.workflows.train import ensure_report, log_data_findings, to_paths
from fcformer_io import RUNS_HOME
from fcformer_io.console import format_duration
from fcformer_io.errors import InputError, suggest_choice
from fcformer_io.logs import logger
from fcformer_io.outputs import StrPath
from fcformer_io.reid import find_data
from fcformer_io.torch.devices import explain_out_of_memory, release_memory

MAX_SEEDS = 100
_FORWARD_FRACTION_OF_STEP = 1 / 3


class _RowRun(NamedTuple):
    """One training run of an ablation: the table's `row`, named `key`, and the `job` that trains it at one seed."""

    key: str
    row: TableRow
    job: Job


def ablate(
    table: str,
    data: StrPath | Iterable[StrPath] | None = None,
    library: StrPath | None = None,
    recipe: StrPath | None = None,
    overrides: Iterable[str] = (),
    output: StrPath | None = None,
    *,
    seeds: int = 1,
    rows: Iterable[str] | None = None,
    test_data: StrPath | None = None,
    protocol: str | None = None,
    occluded: bool = False,
    report: bool = True,
    device: str | None = None,
    allow_long: Confirmation = False,
) -> AblationReport:
    """Train and score the rows of one of the papers' tables. Calling it again resumes an interrupted table.

    Args:
        table: "table-2" to "table-9", "figure-9" or "figure-10"; or FRT's "frt-stages", "frt-neighbours",
            "frt-repeats", "frt-threshold" or "frt-gallery".
        data: One or several re-ID data sets; by default the one under `data/`.
        library: As in `train`.
        recipe: The base recipe of every row; by default `paper` or `frt`.
        overrides: Changes to the base recipe, such as "optim.epochs=10". A row's settings take precedence.
        output: The root directory of the runs; by default `runs/ablations`. Rows with equal settings share a run,
            also across tables.
        seeds: The number of runs for each row, with consecutive seeds from the recipe's.
        rows: The keys of the rows to run; by default all.
        test_data: The data set to score on; by default the first of `data`.
        protocol: The evaluation protocol, as in `evaluate`.
        occluded: Paste the library's held-out occluders on the queries before scoring.
        report: Write each run's `report.html`.
        device: As in `train`.
        allow_long: As in `train`, for the duration of the whole table.
    """
    paper_table = _select_rows(table, rows)
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"`seeds` must be from 1 to {MAX_SEEDS}, not {seeds}.")
    if paper_table.transfer and not test_data:
        raise InputError(f"{table} trains on one data set and scores on another. Pass both `data` and `test_data`.")
    recipe = recipe or paper_table.recipe
    base_recipe = load_recipe(recipe, overrides)
    datasets = find_datasets(to_paths(data))
    if paper_table.recipe == "frt" and not (base_recipe.model.network == "frt" and base_recipe.trains_recovery):
        raise InputError(
            f"{table} is about FRT and its stages, and the recipe {recipe} trains neither. Use frt or frt-cpu."
        )
    test_dataset = find_data(Path(test_data) if test_data else datasets[0].root, protocol)
    root = Path(output or RUNS_HOME / "ablations") / f"{join_dataset_names(datasets)}-{get_recipe_label(recipe)}"
    get_library = cache(partial(choose_library, library, base_recipe))
    row_runs = []
    first_seed = base_recipe.optim.seed
    for seed in range(first_seed, first_seed + seeds):  # complete the table before adding a seed
        for key, row in paper_table.rows.items():
            settings = load_recipe(recipe, [*overrides, *row.set, f"seed={seed}"])
            job = Job(root, datasets, get_library() if settings.occluder == "library" else None, settings, resume=True)
            row_runs.append(_RowRun(key, row, job))

    with init_distributed(device) as context, explain_out_of_memory(context.device, OUT_OF_MEMORY_HINT):
        scorer = Scorer(test_dataset, get_library() if occluded else None, context.device)
        libraries = {row_run.key: check_job(row_run.job) for row_run in row_runs[: len(paper_table.rows)]}
        context.run_on_rank_zero(lambda: log_data_findings(row_runs[0].job))
        context.run_on_rank_zero(lambda: check_scorable(*test_dataset.load_test_splits()))
        teacher_digest = compute_teacher_digest(base_recipe.loss.teacher)
        crops = TrainingSet.load(datasets, base_recipe, context.device)  # no row changes the size of the images
        initial_weights_digest = context.run_on_rank_zero(
            lambda: compute_weights_digest(Path(base_recipe.model.weights)) if base_recipe.model.weights else None
        )
        for index, (key, row, job) in enumerate(row_runs):
            inputs: tuple[object, ...] = (
                compute_recipe_digest(job.recipe),
                initial_weights_digest,
                crops.digest,
                getattr(libraries[key], "checksum", None),
            )
            inputs += (teacher_digest,) if teacher_digest else ()
            run = root / f"seed-{job.recipe.optim.seed}-{compute_hash(inputs)[:12]}"
            row_runs[index] = _RowRun(key, row, job._replace(run=run))

        unfinished_steps = context.run_on_rank_zero(partial(_find_unfinished_runs, row_runs))
        test_crop_count = (1 + report) * (len(test_dataset.query) + len(test_dataset.gallery))
        seconds = _estimate_seconds(row_runs, unfinished_steps, crops, test_crop_count, context)
        runs = {row_run.job.run for row_run in row_runs}
        estimate = f" That will take about {format_duration(seconds)}." if unfinished_steps else ""
        logger.info(f"{table}: {len(unfinished_steps)} of {len(runs)} runs are left to train, in {root}.{estimate}")
        context.run_on_rank_zero(lambda: confirm_duration(seconds, allow_long))
        results: dict[str, RowResult] = {key: RowResult(key, row, [], []) for key, row in paper_table.rows.items()}
        for number, (key, row, job) in enumerate(row_runs, 1):
            if unfinished_steps.pop(job.run, None) is not None:
                logger.info(f"\n[{number}/{len(row_runs)}] {row.title}, seed {job.recipe.optim.seed}")
                with open_run_directory(job, context) as directory:
                    train_job(job, directory, context, allow_long=True, data=crops)
                release_memory()
            if report:
                context.run_on_rank_zero(partial(ensure_report, job.run, scorer.write_report))
            results[key].scores.append(context.run_on_rank_zero(partial(scorer.score, job.run, row)))
            results[key].runs.append(job.run)

    trained_on = "+".join(dataset.benchmark or dataset.name for dataset in datasets)
    scored_on = test_dataset.benchmark or test_dataset.name
    published_recipe = load_recipe(paper_table.recipe)
    return AblationReport(
        table,
        paper_table.title,
        list(results.values()),
        data=scored_on if trained_on == scored_on else f"{trained_on} to {scored_on}",
        is_published_data=not occluded and all(dataset.benchmark for dataset in (*datasets, test_dataset)),
        is_papers_recipe=_compute_unseeded_digest(base_recipe) == _compute_unseeded_digest(published_recipe),
    )


def _select_rows(name: str, keys: Iterable[str] | None) -> PaperTable:
    """Return the papers' ablation table `name`, such as "table-5", with only the rows `keys`; all if there are none.

    Raises `InputError` for an unknown table or row.
    """
    if name not in load_tables():
        raise InputError(f"There is no table {name!r}. {suggest_choice(name, load_tables())}")
    table = load_tables()[name]
    selected_keys = [keys] if isinstance(keys, str) else list(keys or ())
    for key in selected_keys:
        if key not in table.rows:
            raise InputError(f"{name} has no row {key!r}. {suggest_choice(key, table.rows)}")
    return msgspec.structs.replace(table, rows={key: table.rows[key] for key in selected_keys or table.rows})


def _estimate_seconds(
    row_runs: list[_RowRun],
    unfinished_steps: dict[Path, int],
    crops: TrainingSet,
    test_crop_count: int,
    context: DistributedContext,
) -> float:
    """Estimate the seconds to finish training and scoring `row_runs`, by timing a few steps of each on `crops`.

    `unfinished_steps` maps the directory of each unfinished run to its completed steps; other runs cost nothing. Each
    run embeds `test_crop_count` crops for scoring. Missing weights or too little memory raise here, before any run.
    """
    timings: dict[str, tuple[float, int]] = {}
    total_seconds = 0.0
    for job in {row_run.job.run: row_run.job for row_run in row_runs if row_run.job.run in unfinished_steps}.values():
        digest = _compute_unseeded_digest(job.recipe)
        if digest not in timings:
            with closing(Trainer(crops, check_job(job), job.recipe, context)) as trainer:
                timings[digest] = trainer.time_first_steps(), trainer.total_steps
            del trainer
            release_memory()
        step_seconds, steps = timings[digest]
        test_batch_count = test_crop_count * context.world_size / (job.recipe.batch.size * job.recipe.model.views)
        total_seconds += step_seconds * (
            steps - unfinished_steps[job.run] + test_batch_count * _FORWARD_FRACTION_OF_STEP
        )
    return total_seconds


def _find_unfinished_runs(row_runs: list[_RowRun]) -> dict[Path, int]:
    """Return the number of logged steps of each unfinished run in `row_runs`, by its directory."""
    metrics = {job.run: read_metrics(job.run) for _, _, job in row_runs if not is_finished(job.run)}
    return {run: int(lines[-1]["step"]) if lines else 0 for run, lines in metrics.items()}


def _compute_unseeded_digest(recipe: Recipe) -> str:
    """Return a hash of the training settings `recipe` that is equal for recipes that differ only in their seed."""
    return compute_recipe_digest(msgspec.structs.replace(recipe, optim=msgspec.structs.replace(recipe.optim, seed=0)))
