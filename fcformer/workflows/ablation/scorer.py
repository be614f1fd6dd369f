"""Scoring of ablation runs. Scores are cached in the run directory, so printing a table again is fast."""

import hashlib
import os
from pathlib import Path

import msgspec
import numpy as np
import torch

from fcformer.evaluation.evaluate import create_held_out_paster, format_execution
from fcformer.evaluation.evaluator import Evaluator
from fcformer.figures.report import write_model_report
from fcformer.inference.embedder import Embedder, load_run
from fcformer.metrics.cmc import Labelled
from fcformer.metrics.reranking import Reranking
from fcformer.recipes.tables import TableRow
from fcformer.runs import FORMAT_VERSION, MODEL_FILE
from fcformer_io.atomic_writes import write_atomically
from fcformer_io.fragments import CropPath, get_source_file
from fcformer_io.logs import logger
from fcformer_io.records import Record, read_record
from fcformer_io.reid import ReidData
from oia.rendering.crop_paster import create_keyed_rng

_SCORES_FILE = "scores.json"


class _Scores(Record):
    """The cache of test scores that an ablation keeps in each run directory, as `scores.json`."""

    by_test: dict[str, dict[str, int | float]]
    """The scores, keyed by a hash of the model file, the test crops and the scoring options."""


class Scorer:
    """Scores trained runs on the data set `test`. If `library` is a path, its held-out cut-outs occlude the queries.

    The model and features of the latest run stay in memory, for further table rows and the report of that run.
    """

    def __init__(self, test: ReidData, library: Path | None, device: torch.device) -> None:
        self._test = test
        self._device = device
        self._paster = create_held_out_paster(None, library) if library else None
        self._latest: Evaluator[Embedder] | None = None

    def write_report(self, run: Path) -> None:
        """Write `report.html` in the run directory `run`."""
        evaluator = self._get_evaluator(run)
        write_model_report(run, evaluator.model, evaluator)

    def score(self, run: Path, row: TableRow) -> dict[str, float]:
        """Return the CMC, mAP and mINP, in percent, of the run directory `run`, with the test options of table `row`.

        They are cached in the run's `scores.json`, until the model file, the test crops or the options change.
        """
        path = run / _SCORES_FILE
        query, gallery = self._test.load_test_splits()
        crops = query + gallery
        stored = _Scores(FORMAT_VERSION, {})
        signatures = list(map(_get_file_signature, (run / MODEL_FILE, *crops.paths)))
        library = self._paster.library.checksum if self._paster else None
        options = row.rerank, row.recovery, row.max_gallery_crops, library
        key = compute_hash(
            (options, len(query), signatures, crops.ids.tobytes(), crops.cameras.tobytes(), crops.tracks.tobytes())
        )
        if path.is_file():
            stored = read_record(path, _Scores, FORMAT_VERSION, "Delete it to score the run again.")
        if key not in stored.by_test:
            stored.by_test[key] = self._compute_scores(run, row)
            with write_atomically(path) as file:
                file.write(msgspec.json.encode(stored))
        return stored.by_test[key]

    def _compute_scores(self, run: Path, row: TableRow) -> dict[str, float]:
        """Embed the test set with the model in `run`, and return its CMC, mAP and mINP in percent, without caching.

        `row` sets the gallery crops per identity, feature recovery and re-ranking. The queries are occluded first if
        the scorer has an occluder library.
        """
        evaluator = self._get_evaluator(run)
        evaluator.check()
        query = evaluator.embed_query(paster=self._paster)
        gallery = evaluator.embed_gallery()
        if row.max_gallery_crops:
            gallery = subsample_gallery(gallery, np.asarray(query.ids), row.max_gallery_crops)
        recovery = evaluator.model.resolve_recovery(row.recovery)
        return evaluator.model.score(query, gallery, recovery, Reranking() if row.rerank else None)

    def _get_evaluator(self, run: Path) -> Evaluator[Embedder]:
        """Return an `Evaluator` of the model in the directory `run` on the test set. Only the latest one is cached."""
        if self._latest is None or self._latest.model.directory != run:
            self._latest = None  # so that two models are never held at once
            self._latest = Evaluator(load_run(run, str(self._device)), self._test)
            description = format_execution(self._latest.model, self._latest.source is not None)
            logger.info(f"Scoring {self._test.root} ({self._test.layout}) {description}.")
        return self._latest


def _get_file_signature(path: CropPath) -> tuple[bytes, int, int]:
    """Return `path` as bytes, with the size and the modification time in nanoseconds of the file that contains it."""
    status = get_source_file(path).stat()
    return os.fsencode(str(path)), status.st_size, status.st_mtime_ns


def subsample_gallery(gallery: Labelled, identities: np.ndarray, max_crops: int) -> Labelled:
    """Subsample `gallery` to `max_crops` crops of each of `identities`, and keep all crops of other identities.

    The subsets are nested: a larger `max_crops` keeps every crop that a smaller one keeps.
    """
    ids = np.asarray(gallery.ids)
    shuffled = create_keyed_rng(0, "gallery").permutation(len(ids))
    order = shuffled[ids[shuffled].argsort(kind="stable")]
    ranks = np.arange(len(ids)) - ids[order].searchsorted(ids[order])
    kept = np.sort(order[(ranks < max_crops) | ~np.isin(ids[order], identities)])
    return gallery.take(kept)


def compute_hash(value: object) -> str:
    """Return the SHA-256, in hex, of the MessagePack encoding of `value`."""
    return hashlib.sha256(msgspec.msgpack.encode(value)).hexdigest()
