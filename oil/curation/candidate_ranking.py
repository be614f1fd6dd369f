"""Ranking of each class's candidates by quality. Masks are decoded lazily, one block at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from operator import attrgetter
from typing import NamedTuple, cast

import msgspec

from oil.candidates import MISSING_IMAGE, Candidate, CutoutImage, Rejection, Rejections, SegmentFunction, UnusableError
from oil.choices import compute_region_id
from oil.curation.measures import MaskShape
from oil.curation.rules import (
    DEFECT_WEIGHTS,
    Evaluation,
    SourceStatistics,
    compute_defect_weight,
    evaluate_annotation,
    evaluate_cutout,
    evaluate_mask,
    is_polygon_incomplete,
)
from oil.licenses import Use, is_use_allowed
from oil.region import Region
from oil.source import Source
from oil.source_images import decode_region

_MASK_BLOCK_SIZE = 128
"""The number of masks ranked together. It is constant, so that the order does not depend on the library's size."""
_BOX_BLOCK_SIZE = 16
"""The block size for boxes, which is smaller because each needs a segmenter pass."""
_MIN_FALLBACK_WEIGHT = 0.15
"""The minimum defect weight of a fallback. It allows one severe defect or two mild ones."""


class Pick(NamedTuple):
    """A candidate whose mask passed curation, ready to be cut out."""

    candidate: Candidate
    id: str
    quality: float
    source_statistics: SourceStatistics | None
    """The reference for the contrast and sharpness checks. None skips those checks."""
    is_reviewed: bool = False
    """Whether it was in a reviewed library, so that it is never rejected as a duplicate."""
    is_user_selected: bool = False
    """Whether it comes from a hand-picked source."""
    allows_duplicates: bool = False
    """Whether it is excluded from duplicate detection."""
    defect: str | None = None
    """The defect that it is accepted in spite of, if any."""


@dataclass
class ClassQueues:
    """Queues of picks by class. The fields are tiers, which are consumed in order."""

    uncurated: dict[str, Iterator[Pick]]
    """The picks of the sources that `keep_all` applies to."""
    hand_picked: dict[str, Iterator[Pick]]
    """The picks of hand-picked sources: supplied cut-outs, and objects annotated in a few images."""
    curated: dict[str, Iterator[Pick]]
    """The other picks that pass curation."""
    fallback: dict[str, Iterator[Pick]]
    """Usable picks that failed curation. Read a class's queue only after its other queues are exhausted."""


class _PendingCandidate(msgspec.Struct, gc=False):
    """A candidate whose mask is not yet decoded."""

    estimated_quality: float
    """In [0, 1], from the annotation's fields. It sets the order in which masks are decoded."""
    candidate: Candidate
    defect: str | None


@dataclass
class _SourcePolicy:
    """The curation settings and state of one source."""

    source_statistics: SourceStatistics
    keeps_all: bool
    is_hand_picked: bool
    is_public_dataset: bool
    deferred: dict[str, list[_PendingCandidate]]
    """By class, the rejected candidates that may become fallbacks."""


class CandidateRanker:
    """Sorts each class's candidate objects by quality, and rejects those with defects.

    Args:
        license_use: The use that an image's license must allow.
        segment: Predicts the mask of a candidate that has only a box; None if there are no such candidates.
        rejections: Receives the count of each rejected candidate.
    """

    def __init__(self, license_use: Use, segment: SegmentFunction | None, rejections: Rejections) -> None:
        self._license_use = license_use
        self._segment = segment
        self._rejections = rejections
        self._seen_ids: set[str] = set()
        self._statistics_by_source: dict[Source, SourceStatistics] = {}

    def rank(self, sources: Iterable[Source], uncurated: list[Source]) -> ClassQueues:
        """Return lazy queues of the candidates of `sources`, by tier and class, and count the rejected ones.

        Sources in `uncurated` skip the quality rules. In a queue, the sources alternate, each with its best picks
        first.
        """
        tiers: dict[str, dict[str, list[Iterator[Pick]]]] = defaultdict(lambda: defaultdict(list))
        for source in sources:
            accepted: list[Candidate] = []
            source_statistics = SourceStatistics(accepted, source.classes.known)
            self._statistics_by_source[source] = source_statistics
            policy = _SourcePolicy(
                source_statistics,
                source in uncurated,
                source.is_hand_picked,
                source.is_public_dataset,
                defaultdict(list),
            )
            ranked = defaultdict(list)
            for candidate in filter_usable(source.candidates, self._license_use, self._rejections):
                estimated_quality, defect = evaluate_annotation(
                    candidate, source_statistics.classes[candidate.category]
                )
                pending = _PendingCandidate(estimated_quality, candidate, defect)
                if not defect or policy.keeps_all or (policy.is_hand_picked and defect in DEFECT_WEIGHTS):
                    accepted.append(candidate)
                    ranked[candidate.category].append(pending)
                else:
                    self._reject_candidate(pending, defect, policy)
            tier = "uncurated" if policy.keeps_all else "hand_picked" if policy.is_hand_picked else "curated"
            for name, queue in ranked.items():
                tiers[tier][name].append(self._rank_masks(queue, policy))
            for name in source.classes.selected_names:
                tiers["fallback"][name].append(self._rank_fallbacks(name, policy))
        interleaved_tiers = (
            {name: _interleave_queues(queues) for name, queues in tiers[tier].items()}
            for tier in ("uncurated", "hand_picked", "curated", "fallback")
        )
        return ClassQueues(*interleaved_tiers)

    def create_reviewed_pick(self, candidate: Candidate, cutout_id: str, region: Region | None, source: Source) -> Pick:
        """Return a scored pick of `candidate` that bypasses curation and duplicate rejection. A box is segmented.

        `region` is its mask or filled box, or None for a supplied cut-out. Raises `UnusableError` if segmentation
        fails.
        """
        masked_candidate, shape = self._measure_mask(candidate, region)
        quality, _ = _evaluate_candidate(
            masked_candidate, shape, self._statistics_by_source.get(source, SourceStatistics([], source.classes.known))
        )
        return Pick(masked_candidate, cutout_id, quality, None, is_reviewed=True)

    def _reject_candidate(self, pending: _PendingCandidate, defect: str, policy: _SourcePolicy) -> None:
        """Count `pending` as rejected for `defect`, and store that in it.

        A hand-picked object is also reported as a problem. Another is deferred as a fallback if its defect is tolerable
        and its source is not a public dataset.
        """
        self._rejections.dropped[defect] += 1
        pending.defect = defect
        candidate = pending.candidate
        if policy.is_hand_picked:
            self._rejections.add_problem(f"Not usable: a {candidate.category} in {candidate.image.name} ({defect}).")
        # A public dataset's rejects are mostly fragments, so they are not used as fallbacks.
        elif not policy.is_public_dataset and defect in DEFECT_WEIGHTS:
            policy.deferred[candidate.category].append(pending)

    def _rank_masks(self, queue: list[_PendingCandidate], policy: _SourcePolicy) -> Iterator[Pick]:
        """Evaluate the masks of `queue` in blocks, and yield each block's accepted picks by descending quality.

        Defective masks and repeated IDs are counted as rejections. A hand-picked source keeps tolerable defects, and
        `policy.keeps_all` keeps every mask that decodes. `queue` has candidates of one class and of the source that
        `policy` describes.
        """
        is_strict = not policy.keeps_all and not policy.is_hand_picked
        for block in _split_into_blocks(queue):
            plausible = []
            for pending in block:
                if is_strict and is_polygon_incomplete(pending.candidate, policy.source_statistics):
                    self._reject_candidate(pending, "partly hidden", policy)
                else:
                    plausible.append(pending)
            picks = []
            for pending, candidate, shape, region in self._decode_masks(plausible):
                quality, defect = _evaluate_candidate(candidate, shape, policy.source_statistics)
                if policy.keeps_all:
                    defect = None
                if defect and (
                    is_strict
                    or not (shape and compute_defect_weight(candidate, shape, policy.source_statistics, defect))
                ):
                    self._reject_candidate(pending, defect, policy)
                    continue
                # An exported cut-out keeps its held-out flag, so it does not count as selected by the user.
                is_exported = isinstance(candidate.image, CutoutImage) and candidate.image.held_out is not None
                pick = Pick(
                    candidate,
                    compute_candidate_id(candidate, region),
                    quality,
                    policy.source_statistics if is_strict else None,
                    is_user_selected=policy.is_hand_picked and not is_exported,
                    allows_duplicates=policy.keeps_all,
                    defect=defect,
                )
                picks.append(pick)
            if not policy.keeps_all:
                picks = self._remove_duplicate_ids(picks)
            yield from sorted(picks, key=lambda pick: -pick.quality)

    def _rank_fallbacks(self, name: str, policy: _SourcePolicy) -> Iterator[Pick]:
        """Yield rejected objects of class `name` whose defects are tolerable, by descending quality.

        Only the best block of `policy.deferred` is evaluated. A pick's quality is scaled by its defect weight, and
        yielding it removes it from the rejection counts.
        """
        block = next(_split_into_blocks(policy.deferred[name]), ())
        # They were counted when rejected. The counts are removed, because each is evaluated again.
        self._rejections.dropped -= Counter(str(pending.defect) for pending in block)
        picks = []
        for pending, masked_candidate, shape, region in self._decode_masks(block):
            defect = str(pending.defect)
            self._rejections.dropped[defect] += 1
            weight = compute_defect_weight(masked_candidate, shape, policy.source_statistics, defect) if shape else 0
            if weight >= _MIN_FALLBACK_WEIGHT:
                quality = round(weight * _evaluate_candidate(masked_candidate, shape, policy.source_statistics)[0], 4)
                cutout_id = compute_candidate_id(masked_candidate, region)
                picks.append(Pick(masked_candidate, cutout_id, quality, policy.source_statistics, defect=defect))
        for pick in sorted(picks, key=lambda pick: -pick.quality):
            self._rejections.dropped -= Counter([str(pick.defect)])
            yield pick

    def _decode_masks(
        self, block: Sequence[_PendingCandidate]
    ) -> Iterator[tuple[_PendingCandidate, Candidate, MaskShape | None, Region | None]]:
        """Yield each item of `block` with its masked candidate, its shape and its `decode_annotated_region`.

        Boxes are segmented. An unusable item is skipped and recorded as a rejection. A supplied cut-out has no shape.
        """
        for pending in block:
            try:
                region = decode_annotated_region(pending.candidate)
                masked_candidate, shape = self._measure_mask(pending.candidate, region)
            except UnusableError as error:
                self._rejections.record(error.rejection)
                continue
            yield pending, masked_candidate, shape, region

    def _measure_mask(self, candidate: Candidate, region: Region | None) -> tuple[Candidate, MaskShape | None]:
        """Return `candidate`, segmented if it is a box, and the shape of its mask; None if there is no `region`."""
        if candidate.is_box and self._segment:
            candidate = self._segment(candidate)
            region = candidate.region
        return candidate, None if region is None else MaskShape(region)

    def _remove_duplicate_ids(self, picks: list[Pick]) -> list[Pick]:
        """Return the `picks` whose IDs no call has seen before, and count the others as rejected duplicates."""
        unique_picks = []
        for pick in picks:
            if pick.id in self._seen_ids:
                self._rejections.dropped["duplicates"] += 1
            else:
                self._seen_ids.add(pick.id)
                unique_picks.append(pick)
        return unique_picks


def filter_usable(candidates: Iterable[Candidate], license_use: Use, rejections: Rejections) -> Iterator[Candidate]:
    """Yield the non-crowd `candidates` whose image exists and allows `license_use`. Add the others to `rejections`."""
    for candidate in candidates:
        image = candidate.image
        if image.path is None and image.fetch is None:
            rejections.record(Rejection(MISSING_IMAGE, f"Cannot find {image.name}."))
        elif candidate.annotation.iscrowd:
            rejections.dropped["crowds"] += 1
        elif license_use != "any" and not is_use_allowed(image.license, license_use):
            rejections.dropped[f"not known to be {license_use}"] += 1
        else:
            yield candidate


def decode_annotated_region(candidate: Candidate) -> Region | None:
    """Return the mask or filled box of `candidate` before segmentation, or None if it is a supplied cut-out.

    Raises `UnusableError` for an invalid mask, box or image.
    """
    return None if isinstance(candidate.image, CutoutImage) else decode_region(candidate)


def compute_candidate_id(candidate: Candidate, annotated_region: Region | None) -> str:
    """Return the cut-out ID of `candidate`. `annotated_region` is the result of `decode_annotated_region` for it."""
    if annotated_region is None:
        return cast(CutoutImage, candidate.image).id
    # A box's ID is computed from the box, because a segmenter's mask varies slightly between devices.
    return compute_region_id(candidate.image.name, annotated_region)


def _evaluate_candidate(
    candidate: Candidate, shape: MaskShape | None, source_statistics: SourceStatistics
) -> Evaluation:
    """Return the quality and first defect of `candidate` from `shape`, or as a supplied cut-out if that is None."""
    if shape:
        return evaluate_mask(candidate, shape, source_statistics)
    return evaluate_cutout(cast(CutoutImage, candidate.image))


def _split_into_blocks(queue: list[_PendingCandidate]) -> Iterator[Sequence[_PendingCandidate]]:
    """Sort `queue` in place by descending estimated quality, and split it into blocks of 128 masks or 16 boxes."""
    queue.sort(key=attrgetter("estimated_quality"), reverse=True)
    size = _BOX_BLOCK_SIZE if any(pending.candidate.is_box for pending in queue) else _MASK_BLOCK_SIZE
    return batched(queue, size)


def _interleave_queues(queues: list[Iterator[Pick]]) -> Iterator[Pick]:
    """Yield from `queues` in round-robin order, removing each from the list when it is exhausted.

    In a joint ranking, small mined pedestrians would always lose to COCO's.
    """
    while queues:
        for queue in list(queues):
            pick = next(queue, None)
            if pick is None:
                queues.remove(queue)
            else:
                yield pick
