"""FRT's feature recovery: rebuilding an occluded query's feature from its nearest gallery crops.

A query's result depends on no identity label and on no other query.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fcformer.descriptors import Descriptors
from fcformer.metrics.cmc import Labelled, score_blocks, sync_duplicate_scores
from fcformer.metrics.matching import Matching
from fcformer.metrics.scores import Scores
from fcformer.metrics.similarity import SimilarityBlocks, create_similarity_backend, iter_slices
from fcformer.models.network import Network
from fcformer.models.recovery.stages import RecoveryStages, RecoveryStep
from fcformer.recipes.recovery import Recovery
from fcformer_io.console import show_progress
from fcformer_io.errors import InputError
from fcformer_io.torch.devices import use_inference_mode

_MAX_BATCH_ELEMENTS = {"cpu": 2**22, "cuda": 2**26, "mps": 2**24}
_SHORTLIST_SCORE_OFFSET = 3  # ranks a shortlisted crop above any cosine similarity


class Shortlists(NamedTuple):
    """The n candidate gallery crops of each of Q queries, with their similarity scores."""

    rows: Tensor
    """Gallery indices, int64 [Q, n]."""
    scores: Tensor
    """float32 [Q, n]; -inf for an excluded candidate."""


class Recoverer:
    """Rebuilds occluded query features from their gallery neighbors, with the FRT modules of `network` on `device`.

    Graph matching (the paper's G) rescores each query's candidates part by part. The recovery transformer (T) then
    merges the best ones into the query. Raises `InputError` if `network` lacks these modules.
    """

    def __init__(self, network: Network, device: torch.device) -> None:
        if network.recovery is None:
            raise InputError(
                "This model cannot recover: its run is unfinished or had recovery.stage_steps=0, or `feature` is not "
                "the one that it was trained with."
            )
        self.stages: RecoveryStages = network.recovery
        self._backend = create_similarity_backend(str(device))
        self._device = device

    def to_device(self, crops: Descriptors[np.ndarray] | Labelled) -> Descriptors[Tensor]:
        """Return the features [N, D] and part visibilities [N, P] of `crops` as tensors on the device."""
        assert crops.visibilities is not None
        return Descriptors(self._copy_to_device(crops.features), self._copy_to_device(crops.visibilities))

    def to_shortlists(self, rows: np.ndarray, scores: np.ndarray) -> Shortlists:
        """Copy gallery indices `rows` and their `scores`, both [Q, n], to the device."""
        return Shortlists(self._copy_to_device(rows), self._copy_to_device(scores))

    def find_shortlists(
        self,
        queries: Descriptors[Tensor],
        gallery: Descriptors[Tensor],
        matching: Matching | None = None,
        other_cameras: bool = False,
    ) -> Shortlists:
        """Return the indices and cosine similarities, both [Q, n], of each query's n nearest gallery crops.

        Args:
            matching: The labels of both sets, used to exclude crops from video frames close in time to the query's.
            other_cameras: Also exclude the crops from the query's camera.
        """
        count = self.stages.settings.shortlist
        nearest = self._backend.find_nearest(queries.features, gallery.features, count, matching, other_cameras)
        return self.to_shortlists(nearest.columns, nearest.similarities)

    def match_graphs(
        self, queries: Descriptors[Tensor], gallery: Descriptors[Tensor], shortlists: Shortlists
    ) -> Shortlists:
        """Rescore each query's gallery candidates in `shortlists` with FRT's learned part-by-part similarity.

        Returns the same candidates, in the same order, with the new scores. Excluded candidates keep -inf.
        """
        with use_inference_mode(self._device, "fp32"):
            batches = (
                [self.stages.graph(queries.take(rows), gallery, shortlists.rows[rows])]
                for rows in self._iter_batch_slices(shortlists, gallery)
            )
            (scores,) = _concatenate_batches(batches, len(shortlists.rows))
            return Shortlists(shortlists.rows, scores.where(shortlists.scores > -torch.inf, -torch.inf))

    def run_transformer(
        self, queries: Descriptors[Tensor], gallery: Descriptors[Tensor], shortlists: Shortlists, recovery: Recovery
    ) -> RecoveryStep:
        """Rebuild `queries` from their best-scoring gallery candidates in `shortlists`, with FRT's transformer.

        Returns the last iteration's part features [Q, P, C], neighbor indices and attention weights. `recovery` may
        override the trained numbers of neighbors and iterations.
        """
        settings = self.stages.settings
        counts = recovery.neighbours or settings.neighbours, recovery.repeats or settings.repeats
        with use_inference_mode(self._device, "fp32"):
            steps = (
                self.stages(queries.take(rows), gallery, shortlists.rows[rows], shortlists.scores[rows], *counts)[-1]
                for rows in self._iter_batch_slices(shortlists, gallery)
            )
            return RecoveryStep(*_concatenate_batches(steps, len(shortlists.rows)))

    def recover(
        self, queries: Descriptors[Tensor], gallery: Descriptors[Tensor], shortlists: Shortlists, recovery: Recovery
    ) -> RecoveryStep:
        """Rebuild `queries` from their gallery candidates in `shortlists`, which are ranked by cosine similarity.

        If `recovery.graph` is set, graph matching first rescores the candidates. Returns the rebuilt part features [Q,
        P, C], with the neighbors' indices and attention weights.
        """
        if recovery.graph:
            shortlists = self.match_graphs(queries, gallery, shortlists)
        return self.run_transformer(queries, gallery, shortlists, recovery)

    def score(self, queries: Labelled, gallery: Labelled, variants: Sequence[Recovery]) -> list[Scores]:
        """Return CMC, mAP and mINP of `queries` against `gallery`, once for each recovery setting in `variants`."""
        matching = Matching(queries, gallery)
        query_crops = self.to_device(queries)
        gallery_crops = self.to_device(gallery)

        @cache
        def get_shortlists(use_graph: bool, other_cameras: bool) -> Shortlists:
            """Return each query's nearest gallery crops, scored by graph matching if `use_graph`, else by cosine."""
            if use_graph:
                return self.match_graphs(query_crops, gallery_crops, get_shortlists(False, other_cameras))
            return self.find_shortlists(query_crops, gallery_crops, matching, other_cameras)

        scores = []
        with show_progress("Recovering", len(variants)) as advance:
            for recovery in variants:
                if recovery.transformer:
                    shortlists = get_shortlists(recovery.graph, recovery.other_cameras)
                    features = self.run_transformer(query_crops, gallery_crops, shortlists, recovery).parts.flatten(1)
                    top_ranked = self._score_recovered(features, gallery_crops) if recovery.rescore else None
                else:
                    features = query_crops.features
                    top_ranked = get_shortlists(True, False) if recovery.graph else None
                blocks = sync_duplicate_scores(
                    self._iter_similarity_blocks(features, gallery_crops, top_ranked), gallery.features
                )
                scores.append(score_blocks(blocks, matching))
                advance(1)
        return scores

    def recover_queries(self, queries: Labelled, gallery: Labelled, recovery: Recovery) -> Labelled:
        """Return `queries` with each feature rebuilt from its nearest `gallery` crops, and the labels unchanged.

        Raises `InputError` if `recovery` ends with graph matching, which produces scores and not features.
        """
        if recovery.rescore or not recovery.transformer:
            raise InputError("Re-ranking and query expansion take features, so recovery cannot end with the graph.")
        query_crops = self.to_device(queries)
        gallery_crops = self.to_device(gallery)
        shortlists = self.find_shortlists(
            query_crops, gallery_crops, Matching(queries, gallery), recovery.other_cameras
        )
        step = self.recover(query_crops, gallery_crops, shortlists, recovery)
        return queries._replace(features=step.parts.flatten(1).cpu().numpy())

    def _score_recovered(self, recovered: Tensor, gallery: Descriptors[Tensor]) -> Shortlists:
        """Return the nearest gallery crops of the rebuilt queries `recovered` [Q, D], scored by graph matching."""
        queries = Descriptors(recovered, recovered.new_ones(len(recovered), gallery.visibilities.shape[1]))
        return self.match_graphs(queries, gallery, self.find_shortlists(queries, gallery))

    def _iter_similarity_blocks(
        self, features: Tensor, gallery: Descriptors[Tensor], top_ranked: Shortlists | None
    ) -> SimilarityBlocks:
        """Yield (query slice, cosine similarities [q, G]) of the query `features` [Q, D] to the gallery.

        The candidates in `top_ranked` get their score plus an offset instead, so that they rank above all others.
        """
        for rows, block in self._backend.iter_blocks(features, gallery.features):
            if top_ranked:
                scores = top_ranked.scores[rows] + _SHORTLIST_SCORE_OFFSET
                np.put_along_axis(block, top_ranked.rows[rows].cpu().numpy(), scores.cpu().numpy(), axis=1)
            yield rows, block

    def _copy_to_device(self, array: np.ndarray) -> Tensor:
        """Return `array` as a tensor on the device. On the CPU they share memory."""
        return torch.from_numpy(array).to(self._device)

    def _iter_batch_slices(self, shortlists: Shortlists, gallery: Descriptors[Tensor]) -> Iterator[slice]:
        """Yield slices of the queries, sized so that a batch's candidate features stay within a memory limit."""
        elements_per_query = shortlists.rows.shape[1] * gallery.features[0].numel()
        batch_size = max(1, _MAX_BATCH_ELEMENTS[self._device.type] // elements_per_query)
        return iter_slices(len(shortlists.rows), batch_size)


def _concatenate_batches(batches: Iterable[Sequence[Tensor]], row_count: int) -> list[Tensor]:
    """Concatenate tuples of tensors along axis 0, and return one tensor of `row_count` rows per tuple position.

    The results are preallocated, because keeping the small batches until the end would fragment memory.
    """
    columns: list[Tensor] = []
    start = 0
    for batch in batches:
        columns = columns or [tensor.new_empty(row_count, *tensor.shape[1:]) for tensor in batch]
        for column, tensor in zip(columns, batch, strict=True):
            column[start : start + len(tensor)] = tensor
        start += len(batch[0])
    return columns
