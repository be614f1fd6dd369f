"""`evaluate`: a model's CMC, mAP and mINP on a data set's query and gallery splits."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fcformer.evaluation.comparison import compare_scores
from fcformer.evaluation.evaluator import Evaluator, select_unseen_tracks
from fcformer.inference.loading import ModelSource, is_option_applicable, load
from fcformer.inference.model import Model
from fcformer.inference.third_party import Preprocessing, is_onnx
from fcformer.metrics import centering
from fcformer.metrics.cmc import Labelled
from fcformer.metrics.expansion import Expansion
from fcformer.metrics.matching import Matching
from fcformer.metrics.reranking import Reranking
from fcformer.metrics.scores import Scores
from fcformer.pose import Pose
from fcformer.recipes.recovery import Recovery
from fcformer.runs import RECORD_FILE
from fcformer.runs.record import open_run_library, read_training_paths
from fcformer_io.errors import InputError
from fcformer_io.exclusions import collect_exclusions, summarize_exclusions
from fcformer_io.logs import logger
from fcformer_io.reid import ReidData, find_data
from oia.planning.placement import Placement
from oia.rendering.crop_paster import CropPaster
from oil.library import Library


@collect_exclusions()
def evaluate(
    run: ModelSource,
    data: str | os.PathLike[str] | None = None,
    *,
    against: ModelSource | None = None,
    protocol: str | None = None,
    rerank: Reranking | None = None,
    expansion: Expansion | None = None,
    recover: Recovery | bool | None = None,
    centre_cameras: bool = False,
    occluded: bool = False,
    library: str | os.PathLike[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
    feature: str | None = None,
    pose: Pose | None = None,
    use_cameras: bool = True,
    preprocessing: Preprocessing | None = None,
    onnx_output: str | None = None,
) -> dict[str, Any]:
    """Score a model on a re-ID data set, and return what `fcformer eval --json` prints.

    Args:
        run: Anything that `fcformer.load` accepts: a run, an ONNX file, a torch module or a function.
        data: By default the run's first training data set or, if that has moved, the one under `data/`.
        against: A second model to score on the same queries. The result then has `against`, with a significance test.
            Neither model receives camera labels, and each uses its default recovery.
        protocol: The test protocol of a data set that has several, such as Partial-REID.
        rerank, expansion: Settings for k-reciprocal re-ranking and for query expansion. Both follow recovery.
        recover: Recover each query's features from its nearest gallery crops. By default only FRT does. The result
            then has `methods`: the scores of each stage, of query expansion and of re-ranking.
        centre_cameras: Subtract each camera's mean feature first. It excludes recovery.
        occluded: Occlude 5 to 70% of each query with the held-out cut-outs of `library`.
        library: The occluder library for `occluded`; by default the run's. The result names it under `library`.
        device, precision: As for `fcformer.load`, for both models.
        feature, pose: As for `fcformer.load`, for `run`.
        use_cameras: Pass camera labels to the model, if it was trained on this data set. The result then has
            `without_cameras`: the scores that `embed`, `search` and an export achieve.
        preprocessing, onnx_output: As for `fcformer.load`, for `against` if they apply to it, and otherwise for `run`.
    """
    if library and not occluded:
        raise InputError("`library` supplies the cut-outs for `occluded`. Pass both, or neither.")
    models, reference = load_models(
        run,
        against,
        device=device,
        precision=precision,
        feature=feature,
        pose=pose,
        preprocessing=preprocessing,
        onnx_output=onnx_output,
    )
    model = models[0]
    recovery = model.resolve_recovery(recover, centre_cameras)
    evaluator = Evaluator(model, select_test_dataset(reference, data, protocol, *models))
    paster = create_held_out_paster(reference.run_directory, library) if occluded else None
    if (
        (rerank or expansion)
        and occluded
        and Matching(evaluator.dataset.query, evaluator.dataset.gallery).has_near_duplicates
    ):
        raise InputError(
            "On video, the gallery holds each query without its occlusion, which `expansion` and `rerank` would "
            "exploit. Omit them, or `occluded`."
        )
    evaluator.check()
    if centre_cameras:
        # This raises for a gallery of under two cameras, before anything is embedded.
        centering.list_gallery_cameras(evaluator.dataset.load_test_splits()[1].cameras)
    use_cameras = use_cameras and evaluator.source is not None and against is None
    logger.info(
        f"Scoring {evaluator.dataset.root} ({evaluator.dataset.layout}) {format_execution(model, use_cameras)}."
    )

    def compute_scores(evaluator: Evaluator[Any], use_cameras: bool, recovery: Recovery | None) -> Scores:
        splits = evaluator.embed_query(use_cameras, paster), evaluator.embed_gallery(use_cameras)
        if centre_cameras:
            splits = centering.centre_cameras(*splits)
        return evaluator.model.score(*splits, recovery, rerank=rerank, expansion=expansion)

    result = summarize_library(paster.library) if paster else {}
    if recovery:
        query = evaluator.embed_query(use_cameras, paster)
        scores, methods = _score_stages(model, query, evaluator.embed_gallery(use_cameras), recovery, rerank, expansion)
        result["methods"] = {name: method_scores.summary() for name, method_scores in methods.items()}
    else:
        scores = compute_scores(evaluator, use_cameras, None)
    if use_cameras:
        result["without_cameras"] = compute_scores(evaluator, False, recovery).summary()
    if against is not None:
        baseline = Evaluator(models[1], evaluator.dataset)
        name = against if isinstance(against, str | os.PathLike) else "the second model"
        logger.info(f"Scoring {name} {format_execution(baseline.model, False)}.")
        baseline_scores = compute_scores(baseline, False, baseline.model.resolve_recovery(None, centre_cameras))
        result["against"] = compare_scores(scores, baseline_scores)
        result["against"]["scores"] |= baseline.collect_warnings()
    return scores.summary() | result | evaluator.collect_warnings() | summarize_exclusions()


def format_execution(model: Model, use_cameras: bool) -> str:
    """Describe how `model` is run, for a log line: its device and precision or its preprocessing, and `use_cameras`."""
    return f"{model.description}, {'with' if use_cameras else 'without'} cameras"


def create_held_out_paster(run: Path | None, library: str | os.PathLike[str] | None) -> CropPaster:
    """Return a `CropPaster` that pastes only the occluder cut-outs that are held out of training.

    They are from the library file `library`, else the library that the run directory `run` was trained with, else the
    default library.
    """
    return CropPaster(open_run_library(run, library), Placement(held_out=True))


def summarize_library(library: Library) -> dict[str, Any]:
    """Return the JSON keys that identify `library`: its path or "builtin", and a CRC-32 of its content in hex."""
    return {"library": str(library.path), "library_checksum": f"{library.checksum:08x}"}


def select_test_dataset(
    model: Model,
    data: str | os.PathLike[str] | None,
    protocol: str | None = None,
    *other_models: Model,
) -> ReidData:
    """Open the data set to test `model` on: the path `data`, else its first training data set, else that in `data/`.

    `protocol` names the query and gallery split, if there are several. Without it, a video is tested on all of its
    tracks, unless `model` or one of `other_models` was trained on it: then only on those held out of training.
    """
    return select_unseen_tracks(_find_dataset(model, data, protocol), protocol, *dict.fromkeys([model, *other_models]))


def load_models(model: ModelSource, against: ModelSource | None, **options: Any) -> tuple[list[Model], Model]:
    """Load `model` and the optional second model `against`, giving each the `options` of `load` that apply to it.

    `feature` and `pose` go to `model`, and `preprocessing` and `onnx_output` to the last model that accepts them.
    `precision` is ignored if all are ONNX files. Any other option that no model accepts raises `InputError`.

    Returns:
        The models, and the one that supplies the default data and library: the first with a run record, or else the
        first.
    """
    sources = [model] if against is None else [model, against]
    if all(map(is_onnx, sources)):
        options.pop("precision", None)
    options_by_source: list[dict[str, Any]] = [{} for _ in sources]
    for name, value in options.items():
        indices = [index for index, source in enumerate(sources) if is_option_applicable(source, name)]
        if name in ("preprocessing", "onnx_output"):
            indices = indices[-1:]
        if name in ("feature", "pose") or not indices:
            indices = [0]  # `load` raises if the option does not apply
        for index in indices:
            options_by_source[index][name] = value
    models = [load(source, **keywords) for source, keywords in zip(sources, options_by_source, strict=True)]
    return models, next(filter(_has_run_record, models), models[0])


def _score_stages(
    model: Model,
    query: Labelled,
    gallery: Labelled,
    recovery: Recovery,
    rerank: Reranking | None,
    expansion: Expansion | None,
) -> tuple[Scores, dict[str, Scores]]:
    """Score `query` against `gallery` with and without each stage of FRT's recovery of occluded features.

    Returns:
        The final scores, which use `recovery`, `rerank` and `expansion`; and the scores of each method by name. "E" is
        the features alone, "+G" adds graph matching and "+T" the recovery transformer. Query expansion and re-ranking
        are among the methods unless the gallery has near-duplicates of the queries.
    """
    variants = {
        "E+G": Recovery(transformer=False),
        "E+T": replace(recovery, graph=False, transformer=True, rescore=False),
        "E+G+T": replace(recovery, graph=True, transformer=True),
    }
    if len(set(np.asarray(gallery.cameras).tolist()) - {""}) > 1:
        variants["E+G+T, other cameras"] = replace(variants["E+G+T"], other_cameras=True)
    distinct = list(dict.fromkeys([recovery, *variants.values()]))
    scores_by_variant = dict(zip(distinct, model.recoverer.score(query, gallery, distinct), strict=True))
    methods = {
        "E": model.score(query, gallery),
        **{name: scores_by_variant[variant] for name, variant in variants.items()},
    }
    # These two would use the near-duplicates of a query, which recovery excludes.
    if not Matching(query, gallery).has_near_duplicates:
        methods["E, query expansion"] = model.score(query, gallery, expansion=Expansion())
        methods["E, re-ranking"] = model.score(query, gallery, rerank=Reranking())
    if rerank or expansion:
        return model.score(query, gallery, recovery, rerank, expansion), methods
    return scores_by_variant[recovery], methods


def _has_run_record(model: Model) -> bool:
    """Return whether the directory of `model` has `run.json`, the record of its training data and library."""
    return model.run_directory is not None and (model.run_directory / RECORD_FILE).is_file()


def _find_dataset(model: Model, data: str | os.PathLike[str] | None, protocol: str | None) -> ReidData:
    """Open the data set at `data`, else the first that `model` was trained on, else the one in `data/`.

    `protocol` names its query and gallery split. If the training data set is used but has changed, a model with camera
    embeddings logs a warning. If it is missing and `data/` holds a different one, `InputError` is raised.
    """
    training_paths = read_training_paths(model.run_directory) if model.run_directory and not data else []
    if training_paths and training_paths[0].exists():
        dataset = find_data(training_paths[0], protocol)
        if model.cameras and not model.is_trained_on(dataset):
            logger.warning(
                f"The training crops of {dataset.root} have changed since training, so its camera labels may no longer "
                "match the model's. They are not used, which can lower the scores."
            )
        return dataset
    dataset = find_data(Path(data) if data else None, protocol)
    if training_paths and not model.is_trained_on(dataset):
        raise InputError(
            f"{model.directory} was trained on {training_paths[0]}, which no longer exists. "
            "Pass `data` with the data set to use."
        )
    return dataset
