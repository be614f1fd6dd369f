"""`stress`: scoring a model under increasing amounts and different kinds of query occlusion."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fcformer.descriptors import Descriptors
from fcformer.evaluation.comparison import compare_scores
from fcformer.evaluation.evaluate import format_execution, load_models, select_test_dataset, summarize_library
from fcformer.evaluation.evaluator import Evaluator
from fcformer.evaluation.stress_results import StressReport, StressRow
from fcformer.inference.loading import ModelSource
from fcformer.inference.model import Model
from fcformer.inference.splits import OccludedCrops, embed_split
from fcformer.inference.third_party import Preprocessing
from fcformer.metrics.cmc import Labelled
from fcformer.metrics.matching import Matching
from fcformer.pose import Pose
from fcformer.recipes.recovery import Recovery
from fcformer_io.console import format_duration, show_progress
from fcformer_io.errors import InputError, suggest_choice
from fcformer_io.images import read_header
from fcformer_io.logs import logger
from fcformer_io.reid import Split
from oia.planning.bystanders import BYSTANDER, is_upright
from oia.planning.placement import REGIONS, Placement
from oia.rendering.crop_paster import CropPaster, Paster, create_keyed_rng
from oia.rendering.rectangles import RectanglePaster
from oil.library import Library, resolve_library

COVERAGES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
CLASS_COVERAGE = 0.3
REGION_COVERAGE = 0.25
BREAKDOWNS = ("coverage", "kind", "class", "region")
MIN_CUTOUT_COUNT = 30
VIDEO_QUERY_COUNT = 500
"""The default sample size on video, whose adjacent frames are redundant."""
_SHARED_CHUNK_SIZE = 1024


class Condition(NamedTuple):
    """One way to occlude the queries of a stress test: the row `name` ("30%") of the table `breakdown` ("coverage")."""

    breakdown: str
    name: str
    paster: Paster | None
    """None for unoccluded queries."""


def stress(
    model: ModelSource,
    data: str | os.PathLike[str] | None = None,
    library: Library | str | os.PathLike[str] | None = None,
    *,
    against: ModelSource | None = None,
    protocol: str | None = None,
    by: Iterable[str] = BREAKDOWNS,
    queries: int | None = None,
    seed: int = 0,
    realism: bool = True,
    preprocessing: Preprocessing | None = None,
    onnx_output: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    recover: Recovery | bool | None = None,
    pose: Pose | None = None,
) -> StressReport:
    """Score a model on queries occluded by held-out cut-outs, against the unchanged gallery.

    Every model receives the same images for the same `data`, `library`, `queries` and `seed`.

    Args:
        model: Anything that `fcformer.load` accepts: a run, an ONNX file, a torch module or a function.
        data: A re-ID data set. By default the run's, or the one under `data/`.
        library: The occluder library, whose held-out cut-outs are used. By default `data/library.oil` if it exists,
            else "builtin", which is the same on every machine. The default never depends on `model`.
        against: A second model to score on the same images. Each row then has a significance test.
        protocol: The test protocol of a data set that has several, such as Partial-REID.
        by: Any of "coverage", "kind" (objects, surfaces, people, and rectangles of noise as a control), "class" and
            "region".
        queries: The size of a seeded sample of the queries, to save time. By default all, or 500 on video.
        seed: The seed of that sample and of the pastes.
        realism: Match each occluder's blur and lighting to its query.
        preprocessing, onnx_output, device, precision: As for `fcformer.evaluate`.
        recover: As for `fcformer.evaluate`.
        pose: As for `fcformer.load`. Keypoints are estimated again for each occluded query.
    """
    library = resolve_library(library)
    if queries is not None and queries < 1:
        raise InputError(f"`queries` must be at least 1, not {queries}.")
    conditions = list(iter_conditions(library, [by] if isinstance(by, str) else list(by), realism))
    models, reference = load_models(
        model,
        against,
        device=device,
        precision=precision,
        pose=pose,
        preprocessing=preprocessing,
        onnx_output=onnx_output,
    )
    recovery = models[0].resolve_recovery(recover)
    dataset = select_test_dataset(reference, data, protocol, *models)
    evaluator = Evaluator(models[0], dataset)
    use_cameras = evaluator.source is not None and against is None
    description = format_execution(models[0], use_cameras) + (", with recovery" if recovery else "")
    logger.info(f"Stressing on {dataset.root}: {description}.")
    baseline = None if against is None else Evaluator(models[1], dataset)
    report = run_conditions(evaluator, conditions, queries, seed, recovery, baseline)
    return replace(report, **summarize_library(library))


def run_conditions(
    evaluator: Evaluator[Any],
    conditions: list[Condition],
    queries: int | None,
    seed: int,
    recovery: Recovery | None,
    baseline: Evaluator[Any] | None = None,
) -> StressReport:
    """Occlude the queries as each of `conditions` specifies, and score them against the unchanged gallery.

    Args:
        evaluator: The model and the data set.
        queries: The size of the sample of queries. None means all, or 500 on video.
        seed: The seed of that sample and of the pastes.
        recovery: The settings of FRT's feature recovery for the model, or None to skip it.
        baseline: A second model to compare on the same images. Neither then receives camera labels.
    """
    query, gallery_split = evaluator.dataset.load_test_splits()
    has_real_occlusion = query.frame_metadata["occlusion_ratio"].any()
    if queries is None and Matching(query, gallery_split).has_near_duplicates:
        queries = VIDEO_QUERY_COUNT
    query = query.take(np.sort(create_keyed_rng(seed, "queries").permutation(len(query))[:queries]))
    evaluator.check(query)
    conditions = [condition for condition in conditions if _check_condition(condition, query)]
    libraries = [paster.library for _, _, paster in conditions if paster and paster.library]
    held_out_count = sum(entry.held_out for entry in libraries[0].entries) if libraries else MIN_CUTOUT_COUNT
    if held_out_count < MIN_CUTOUT_COUNT:
        logger.warning(f"The library holds out only {held_out_count} cut-outs, so the scores vary with the library.")

    start = time.perf_counter()
    use_cameras = baseline is None
    gallery = evaluator.embed_gallery(use_cameras)
    if baseline:
        baseline.embed_gallery(use_cameras)
    remaining_seconds = (time.perf_counter() - start) / len(gallery.ids) * len(conditions) * len(query)
    if remaining_seconds > 60:
        logger.info(
            f"{len(conditions)} conditions will take about {format_duration(remaining_seconds)}. `queries` limits that."
        )
    rows: dict[str, list[StressRow]] = {}
    comparisons: dict[str, list[dict[str, Any]]] = {}
    models = [evaluator.model, baseline.model] if baseline else [evaluator.model]
    for number, (breakdown, name, paster) in enumerate(conditions, 1):
        occluded = OccludedCrops(query, paster, f"{breakdown} {name}", seed) if paster else None
        label = f"Condition {number} of {len(conditions)}"
        if baseline:
            features, baseline_features = _embed_shared_crops(models, query, occluded, label)
        else:
            features = embed_split(evaluator.model, query, evaluator.source, occluded, label)
        scores = evaluator.model.score(features, gallery, recovery)
        if baseline:
            baseline_scores = baseline.model.score(
                baseline_features, baseline.embed_gallery(use_cameras), baseline.model.resolve_recovery(None)
            )
            comparison = compare_scores(scores, baseline_scores)
            comparison["scores"] |= baseline.collect_warnings()
            comparisons.setdefault(breakdown, []).append(comparison)
        coverage = round(occluded.coverage, 4) if occluded else 0.0
        cutout_count = paster.cutout_count if paster else 0
        row = StressRow(
            name, coverage, scores["rank1"], scores["mAP"], cutout_count, scores.outcomes.compute_intervals()
        )
        rows.setdefault(breakdown, []).append(row)
    summary = scores.summary()
    real_occlusion_rows = []
    if has_real_occlusion:
        unoccluded_scores = evaluator.model.score(evaluator.embed_query(use_cameras), gallery, recovery)
        real_occlusion_rows = unoccluded_scores.summary().get("by_real_occlusion", [])
    warnings = {name: summary[name] for name in ("too_few_people",) if name in summary} | evaluator.collect_warnings()
    return StressReport(
        rows, summary["queries"], len(gallery.ids), seed, summary["people"], real_occlusion_rows, warnings, comparisons
    )


def _check_condition(condition: Condition, query: Split) -> bool:
    """Return whether `condition` can occlude every crop of `query`, and log a warning if it cannot.

    It cannot if its only occluder is a bystander (a person cut from another identity's query), and `query` has one
    identity or a crop too wide for a standing person.
    """
    if not condition.paster or condition.paster.cutout_count or not condition.paster.has_bystanders:
        return True
    if len(np.unique(query.ids)) < 2:
        reason = "the queries have only one identity. Use more `queries`"
    elif wide_path := next((path for path in query.paths if not is_upright(*read_header(path).upright_size)), None):
        reason = f"{wide_path} is too wide for a standing person. Use a `library` with pedestrians"
    else:
        return True
    logger.warning(f"Skipping the row {condition.name!r}, which occludes each query with another one: {reason}.")
    return False


def _embed_shared_crops(
    models: list[Model], split: Split, occluded: OccludedCrops | None, label: str
) -> list[Labelled]:
    """Return the features and labels of `split` for each of `models`, without camera labels.

    `occluded` replaces the split's images, and is rendered only once, in chunks. `label` titles the progress bar.
    """
    chunks: list[list[Descriptors[np.ndarray]]] = [[] for _ in models]
    with show_progress(label, len(models) * len(split)) as advance:
        for images in itertools.batched(occluded or split.paths, _SHARED_CHUNK_SIZE):
            for model, model_chunks in zip(models, chunks, strict=True):
                model_chunks.append(model.describe(images, source=None, on_batch=advance))
    return [
        Labelled(features, split.ids, split.cameras, split.tracks, split.paths, visibilities, split.frame_metadata)
        for features, visibilities in (map(np.concatenate, zip(*parts, strict=True)) for parts in chunks)
    ]


def iter_conditions(library: Library, breakdowns: list[str], realism: bool) -> Iterator[Condition]:
    """Yield the rows of a stress test: first no occlusion, then each way to occlude in each of `breakdowns`.

    "coverage" occludes 10 to 70% of a query; "kind" and "class" vary the occluder; "region" varies the body region. Any
    other raises `InputError`. Occluders are the cut-outs that `library` holds out of training, and `realism` matches
    their blur and lighting to the query.
    """
    for breakdown in breakdowns:
        if breakdown not in BREAKDOWNS:
            raise InputError(f"There is no breakdown by {breakdown!r}. {suggest_choice(breakdown, BREAKDOWNS)}")

    def create_paster(**placement: Any) -> CropPaster:
        return CropPaster(library, Placement(**placement, held_out=True), realism)

    yield Condition("coverage", "0%", None)
    if "coverage" in breakdowns:
        yield from (
            Condition("coverage", f"{coverage:.0%}", create_paster(coverage=coverage)) for coverage in COVERAGES[1:]
        )
    by_kind: dict[str, list[str]] = {"objects": [], "surfaces": [], "people": [BYSTANDER]}
    for name in dict.fromkeys(entry.category for entry in library.entries if entry.held_out):
        kind = "people" if name == "pedestrian" else "surfaces" if library.classes[name].surface else "objects"
        by_kind[kind].append(name)
    if "kind" in breakdowns:
        for kind, names in by_kind.items():
            if names:
                yield Condition("kind", kind, create_paster(coverage=CLASS_COVERAGE, classes=names))
        yield Condition("kind", "rectangles", RectanglePaster((CLASS_COVERAGE, CLASS_COVERAGE)))
    if "class" in breakdowns:
        create_paster()  # raises if the library has no held-out cut-outs
        classes = (name for names in by_kind.values() for name in names if name != BYSTANDER)
        yield from (Condition("class", name, create_paster(coverage=CLASS_COVERAGE, classes=name)) for name in classes)
    if "region" in breakdowns:
        yield from (Condition("region", name, create_paster(coverage=REGION_COVERAGE, region=name)) for name in REGIONS)
