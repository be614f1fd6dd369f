"""Application of a review to a build, so that only the dropped cut-outs are removed.

Class limits, duplicate detection, the surface fraction and source statistics all depend on what has been selected. So
selection first runs as if there were no review, and the choices are applied to its result, the baseline.
"""

import copy
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO

import msgspec
import numpy as np

from oil.candidates import Rejections, UnusableError
from oil.choices import Review, ReviewChoice
from oil.classes import ClassTable
from oil.curation.backgrounds import find_surfaces
from oil.curation.candidate_ranking import CandidateRanker, Pick
from oil.curation.lookup import CandidateIndex, include_all_classes
from oil.curation.selection import Selector
from oil.library import Cutout, CutoutMetadata, Entry, release_for_training
from oil.licenses import Use
from oil.source import Source

_DROPPED = "dropped in review"
_EXCLUDED_CLASS = "moved in review to a class not wanted"


@dataclass
class PreviousLibrary:
    """The index of the library that a build replaces, as in `Library`. It is empty if there is no such library."""

    entries: dict[str, Entry] = field(default_factory=dict)
    choices: dict[str, ReviewChoice] = field(default_factory=dict)
    choice_timestamps: dict[str, int] = field(default_factory=dict)
    excess_count: int = 0


@dataclass
class Rebuild:
    """Applies a user's `review` choices to one build: it drops, restores, relabels and replaces cut-outs.

    `previous` is the library that is replaced. The other fields are the build's own state.
    """

    review: Review
    previous: PreviousLibrary
    sources: list[Source]
    unfiltered_cutouts: Iterator[Source]
    """The `cutouts` directories, ignoring `classes`. They are read lazily."""
    table: ClassTable
    license_use: Use
    ranker: CandidateRanker
    selector: Selector
    rejections: Rejections

    def __post_init__(self) -> None:
        self._choices = self.review.choices
        self._kept_ids = {key for key, choice in self._choices.items() if choice.keep}
        previous_drop_ids = {key for key, choice in self.previous.choices.items() if not choice.keep}
        self._undone_drop_ids = previous_drop_ids - (self._choices.keys() - self._kept_ids)
        self._current_ids = self.previous.entries.keys() | self._undone_drop_ids
        self._undecided_ids = (self.review.reviewed_ids | self._current_ids) - self._choices.keys()
        self._required_ids = self._undecided_ids | {
            key for key in self._kept_ids if self._choices[key].category in self.table.selected_names
        }
        self._exclusion_reasons = {
            key: _EXCLUDED_CLASS if choice.keep else _DROPPED
            for key, choice in self._choices.items()
            if key not in self._required_ids
        }
        self._found_ids: set[str] = set()
        self.user_selected_ids = set(self._kept_ids)
        """The cut-outs that `LibraryWriter.finish` may still release for training."""
        self.excess_count = 0
        """The number of selected cut-outs beyond the selector's capacity."""

    def select_cutouts(self, baseline: Iterable[Cutout], temporary_directory: Path) -> Iterator[Cutout]:
        """Yield the cut-outs of the new library, with the review's classes and within the size limit.

        These are `baseline` without the dropped ones, then the reviewed ones that it lacks, then replacements for the
        drops. Problems are added to `rejections`.

        Args:
            baseline: The result of `Selector.select`, which ignores the review.
            temporary_directory: Holds a file that buffers the pixels.
        """
        # Which cut-outs fit is known only after the last, and a large library's pixels do not fit in memory.
        with tempfile.TemporaryFile(dir=temporary_directory) as file:
            spool = _Spool(file)
            baseline_metadata = list(map(spool.write, baseline))
            release_for_training(baseline_metadata, self.selector.user_selected_ids)
            baseline_ids = {metadata.id for metadata in baseline_metadata}
            missing_ids = self._required_ids - baseline_ids
            index = CandidateIndex(self.sources, missing_ids | self._exclusion_reasons.keys(), self.license_use)
            restored_metadata = list(map(spool.write, self._restore_cutouts(missing_ids, index)))
            self._exclude_other_masks(index, missing_ids, baseline_ids)

            all_metadata = baseline_metadata + restored_metadata
            self._found_ids = {metadata.id for metadata in all_metadata}
            eligible = [metadata for metadata in all_metadata if self._accept_id(metadata.id)]
            baseline_metadata = list(map(copy.copy, baseline_metadata))  # replacements go by the original classes
            for metadata in eligible:
                self._apply_choice(metadata)
            retained = self._truncate_to_size(eligible, baseline_ids)
            self.excess_count = max(len(retained) - self.selector.capacity, 0)
            yield from map(spool.read, retained)

        def is_replacement(cutout_id: str) -> bool:
            return cutout_id not in self._found_ids and self._accept_id(cutout_id)

        retained_ids = {metadata.id for metadata in retained}
        for cutout in self.selector.select_replacements(baseline_metadata, retained, is_replacement):
            if cutout.id in self.selector.user_selected_ids:
                self.user_selected_ids.add(cutout.id)
            retained_ids.add(cutout.id)
            yield cutout
        self._report_problems(self._required_ids - retained_ids)

    def _restore_cutouts(self, missing_ids: set[str], index: CandidateIndex) -> Iterator[Cutout]:
        """Yield the objects and surfaces with `missing_ids`, cut out without curation. Skip IDs that no source has.

        Objects are looked up in `index` and, if they were kept in review, also among the excluded classes.
        """
        picks = self._create_picks(missing_ids, index)
        surface_ids = missing_ids - picks.keys()
        for surface in find_surfaces(self.sources, self.table, self.license_use, surface_ids):
            if surface.id in self._kept_ids or surface.category in self.table.selected_names:
                self.selector.surface_ids.add(surface.id)
                yield surface
        if relabeled_ids := (surface_ids & self._kept_ids) - self.selector.surface_ids:
            sources = chain(include_all_classes(self.sources, relabeled_ids), self.unfiltered_cutouts)
            picks |= self._create_picks(relabeled_ids, CandidateIndex(sources, relabeled_ids, self.license_use))
        yield from self.selector.cut_picks(picks.values())

    def _create_picks(self, cutout_ids: set[str], index: CandidateIndex) -> dict[str, Pick]:
        """Return a pick that bypasses curation, by ID, for each of `cutout_ids` that is in `index`.

        It has the review's class if there is a choice. A box that cannot be segmented is recorded as a rejection.
        """
        picks = {}
        for cutout_id in sorted(cutout_ids):
            matches = index.find_matches(cutout_id)
            if not matches:
                continue
            choice = self._choices.get(cutout_id)
            entry = self.previous.entries.get(cutout_id)
            # Two sources can give one mask under different classes.
            match = next(
                (match for match in matches if entry and match.candidate.category == entry.category), matches[0]
            )
            category = choice.category if choice else match.candidate.category
            candidate = msgspec.structs.replace(match.candidate, category=category)
            try:
                picks[cutout_id] = self.ranker.create_reviewed_pick(candidate, cutout_id, match.region, match.source)
            except UnusableError as error:
                self.rejections.record(error.rejection)
        return picks

    def _exclude_other_masks(self, index: CandidateIndex, missing_ids: set[str], baseline_ids: set[str]) -> None:
        """Exclude the second annotations of each dropped or restored object, unless the reviewed library had them too.

        Args:
            index: The objects of the images that these cut-outs come from.
            missing_ids: The cut-outs that are restored.
            baseline_ids: The cut-outs that were selected without the review.
        """
        reasons = dict.fromkeys(sorted(missing_ids), "duplicates") | self._exclusion_reasons
        for cutout_id, reason in reasons.items():
            other_ids = index.find_overlapping_ids(cutout_id) - self._required_ids
            # With no record of the reviewed library, a baseline that has the cut-out is assumed to be that library.
            if not self._undecided_ids and cutout_id in baseline_ids:
                other_ids -= baseline_ids
            for other_id in other_ids:
                self._exclusion_reasons.setdefault(other_id, reason)

    def _accept_id(self, cutout_id: str) -> bool:
        """Return whether the review allows `cutout_id`. If not, count it as a rejection, unless it is a surface."""
        reason = self._exclusion_reasons.get(cutout_id)
        if reason and cutout_id not in self.selector.surface_ids:
            self.rejections.dropped[reason] += 1
        return reason is None

    def _apply_choice(self, metadata: CutoutMetadata) -> None:
        """Update `metadata` in place with the review's class and prior, and the previous held-out flag, if any."""
        if choice := self._choices.get(metadata.id):
            metadata.category = choice.category
            metadata.prior = self.table.known[choice.category].prior
        metadata.held_out = self.previous.entries.get(metadata.id, metadata).held_out

    def _truncate_to_size(self, eligible: list[CutoutMetadata], baseline_ids: set[str]) -> list[CutoutMetadata]:
        """Return `eligible`, in order, without the cut-outs of lowest priority that exceed the maximum count.

        The priority is: kept in review, in `baseline_ids`, in the previous library, other reviewed ones. Otherwise a
        source added to a full library would add nothing.
        """

        def get_tier(metadata: CutoutMetadata) -> tuple[bool, ...]:
            tiers = (self._kept_ids, baseline_ids, self._current_ids, self._required_ids)
            return tuple(metadata.id not in cutout_ids for cutout_ids in tiers)

        # Within a tier, the worst of the largest class is removed first.
        class_counts: Counter[str] = Counter()
        sort_keys = {}
        for metadata in sorted(eligible, key=lambda metadata: (get_tier(metadata), -metadata.quality)):
            class_counts[metadata.category] += 1
            sort_keys[metadata] = (get_tier(metadata), class_counts[metadata.category])
        retained = set(sorted(sort_keys, key=sort_keys.__getitem__)[: self._compute_max_count()])
        return [metadata for metadata in eligible if metadata in retained]

    def _compute_max_count(self) -> int:
        """Return the maximum cut-out count: the capacity, plus the previous excess, plus one for each undone drop.

        An undone drop thus does not evict its replacement. If `size` was reduced, the result is the capacity alone.
        """
        is_size_reduced = len(self.previous.entries) - self.previous.excess_count > self.selector.capacity
        if is_size_reduced:
            return self.selector.capacity
        return self.selector.capacity + self.previous.excess_count + len(self._undone_drop_ids & self._found_ids)

    def _report_problems(self, lost_ids: Set[str]) -> None:
        """Prepend to `rejections.problems` the review's warnings, and messages for lost and excess cut-outs.

        `lost_ids` are the kept or undecided cut-outs that the new library lacks.
        """
        problems = []
        for cutout_ids, description in ((self._kept_ids, "kept in review"), (self._undecided_ids, "left undecided")):
            for matching_ids, reason in (
                (lost_ids - self._found_ids, "cannot be cut out from these sources, classes and licenses"),
                (lost_ids & self._found_ids, f"did not fit in `size={self.selector.size}`"),
            ):
                if count := len(matching_ids & cutout_ids):
                    problems.append(f"{count:,} cut-outs {description} {reason}.")
        if self.excess_count:
            problems.append(
                f"The library exceeds `size={self.selector.size}` by {self.excess_count:,}, "
                "because the review undid drops that had been replaced."
            )
        # These come first, because the command prints only the first few problems.
        self.rejections.problems = dict.fromkeys([*self.review.warnings, *problems]) | self.rejections.problems


class _Spool:
    """A buffer that stores cut-outs' pixels in a temporary file, so that only their metadata stays in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[CutoutMetadata, int] = {}  # by identity, since `keep_all` can repeat an ID

    def write(self, cutout: Cutout) -> CutoutMetadata:
        """Write the pixels of `cutout` to the file, and return a copy of its metadata, which is the key for `read`."""
        metadata = CutoutMetadata(**cutout.to_metadata_dict())
        self._offsets[metadata] = self._file.tell()
        np.save(self._file, cutout.rgba)
        return metadata

    def read(self, metadata: CutoutMetadata) -> Cutout:
        """Return the cut-out with the current fields of `metadata`, a result of `write`, and its stored pixels."""
        self._file.seek(self._offsets[metadata])
        return Cutout(**metadata.to_metadata_dict(), rgba=np.load(self._file))
