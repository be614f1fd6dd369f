"""Class-balanced selection of cut-outs from the ranked queues."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

from fcformer_io.parallel import map_in_threads
from oil.candidates import Rejection, Rejections, SourceImage
from oil.classes import OccluderClass
from oil.curation.candidate_ranking import ClassQueues, Pick
from oil.curation.cutting import cut_image
from oil.curation.duplicates import DuplicateIndex
from oil.library import Cutout, CutoutMetadata

MIN_CLASS_LIMIT = 12
MAX_MEDIAN_MULTIPLE = 3
MIN_CLASS_SIZE = 3
"""A class with fewer cut-outs is filled to this count from its fallback queue."""
MAX_SURFACE_FRACTION = 0.25
_MAX_ROUND_SIZE = 4096
_PREFETCH_COUNT = 128


class Selector:
    """Fills a library with surfaces, then with equal numbers of the best objects of each class.

    Args:
        queues: The ranked objects.
        surfaces: The surface cut-outs, which are generated on demand.
        classes: The known classes, by name.
        size: The maximum number of cut-outs.
        rejections: Receives the counts of duplicates and of objects with unusable pixels.
        thread_count: The number of threads that read images; None for the CPU count.

    Attributes:
        capacity: The maximum number of cut-outs: `size`, plus the uncurated objects.
        class_quota: The maximum number of cut-outs of one class. Unused quota is not redistributed.
        object_counts: The number of selected objects of each class, without surfaces.
        user_selected_ids: The IDs of the cut-outs from hand-picked sources.
        surface_ids: The IDs of the cut-outs that come from images' backgrounds.
        defects: By cut-out ID, the defect that it was selected in spite of.
    """

    def __init__(
        self,
        queues: ClassQueues,
        surfaces: Iterator[Cutout],
        classes: dict[str, OccluderClass],
        size: int,
        rejections: Rejections,
        thread_count: int | None,
    ) -> None:
        self._queues = queues
        self._surfaces = surfaces
        self._classes = classes
        self._rejections = rejections
        self._thread_count = thread_count
        self._duplicates = DuplicateIndex()
        self.size = size
        self.capacity = size
        self.class_quota = size
        self.object_counts: Counter[str] = Counter()
        self.user_selected_ids: set[str] = set()
        self.surface_ids: set[str] = set()
        self.defects: dict[str, str] = {}

    def select(self, uncurated_count: int) -> Iterator[Cutout]:
        """Yield the surfaces, then the uncurated, hand-picked, curated and fallback objects, and update the attributes.

        Surfaces take at most a quarter of `size`. Up to `uncurated_count` uncurated objects do not count toward it.
        """
        for surface in islice(self._surfaces, int(self.size * MAX_SURFACE_FRACTION)):
            self.surface_ids.add(surface.id)
            yield surface
        max_total = self.size - len(self.surface_ids)
        self.class_quota = math.ceil(max_total / max(len({*self._queues.hand_picked, *self._queues.curated}), 1))

        def select_evenly(queues: dict[str, Iterator[Pick]], limit: int, max_total: int) -> Iterator[Cutout]:
            return self._select_from_queues(queues, dict.fromkeys(queues, limit), max_total)

        yield from select_evenly(self._queues.uncurated, max_total + uncurated_count, max_total + uncurated_count)
        self.capacity += self.object_counts.total()
        max_total += self.object_counts.total()
        yield from select_evenly(self._queues.hand_picked, self.class_quota, max_total)
        # Pedestrians are half of COCO's objects and would dominate a small library, so the limit follows the median.
        limit = 0
        while self._compute_class_limit() > limit:
            limit = self._compute_class_limit()
            yield from select_evenly(self._queues.curated, limit, max_total)
        yield from select_evenly(self._queues.fallback, min(MIN_CLASS_SIZE, self.class_quota), max_total)

    def cut_picks(self, picks: Iterable[Pick]) -> Iterator[Cutout]:
        """Yield the cut-out of each of `picks`, ignoring `capacity` and `class_quota`.

        An unusable pick, or a duplicate that was not reviewed, is recorded as a rejection and yields nothing.
        """
        return self._cut_groups(_group_by_image(picks))

    def select_replacements(
        self, baseline: list[CutoutMetadata], retained: list[CutoutMetadata], is_allowed: Callable[[str], bool]
    ) -> Iterator[Cutout]:
        """Yield the next best cut-outs, to replace those that a review dropped. Surfaces come first, as one class.

        Args:
            baseline: The result of `select`. Each class is refilled to its count there, unless the library is full.
            retained: The cut-outs that remain after the review. They reset `object_counts`.
            is_allowed: Returns whether a cut-out ID may be a replacement.
        """
        limits = Counter(cutout.category for cutout in baseline if cutout.id not in self.surface_ids)
        self.object_counts = Counter(cutout.category for cutout in retained if cutout.id not in self.surface_ids)
        vacancy_count = self.capacity - len(retained)
        surface_count = sum(
            cutout.id in self.surface_ids and self._classes[cutout.category].surface for cutout in retained
        )
        max_surfaces = max(min(len(baseline) - limits.total() - surface_count, vacancy_count), 0)
        for surface in self._surfaces if max_surfaces else ():
            self.surface_ids.add(surface.id)
            if is_allowed(surface.id):
                yield surface
                vacancy_count -= 1
                max_surfaces -= 1
                if not max_surfaces:
                    break
        max_total = self.object_counts.total() + vacancy_count
        fallback_limits = Counter({name: min(limit, MIN_CLASS_SIZE) for name, limit in limits.items()})
        tiers = (
            (self._queues.hand_picked, limits),
            (self._queues.curated, limits),
            (self._queues.fallback, fallback_limits),
        )
        for queues, tier_limits in tiers:
            for name, queue in queues.items():
                queues[name] = (pick for pick in queue if is_allowed(pick.id))
            yield from self._select_from_queues(queues, tier_limits, max_total)

    def is_class_exhausted(self, name: str) -> bool:
        """Return whether the class `name` has no curated or hand-picked candidates left."""
        return name not in self._queues.curated and name not in self._queues.hand_picked

    def _compute_class_limit(self) -> int:
        """Return 3 times the median count of the nonempty classes, but at least 12 and at most `class_quota`."""
        counts = list((+self.object_counts).values())
        median = statistics.median_high(counts) if counts else 0
        return min(self.class_quota, max(MIN_CLASS_LIMIT, MAX_MEDIAN_MULTIPLE * median))

    def _select_from_queues(
        self, queues: dict[str, Iterator[Pick]], limits: Mapping[str, int], max_total: int
    ) -> Iterator[Cutout]:
        """Yield cut-outs from `queues` until each class reaches its limit or runs out, or the total is `max_total`.

        `queues` and `limits` are by class name. The counts include earlier selections. Exhausted queues are deleted
        from `queues`.
        """
        while max_total > self.object_counts.total() and any(
            self.object_counts[name] < limits[name] for name in queues
        ):
            yield from self._cut_groups(self._plan_round(queues, limits, max_total))

    def _cut_groups(self, groups: Iterable[list[Pick]]) -> Iterator[Cutout]:
        """Cut out `groups`, each the picks of one image, in threads. Yield each cut-out and add it to the counts.

        Unusable picks, and duplicates that were not reviewed, are recorded as rejections instead.
        """
        for outcomes in map_in_threads(
            lambda picks: cut_image(picks, self._classes), groups, self._thread_count, _PREFETCH_COUNT
        ):
            for outcome in outcomes:
                if isinstance(outcome, Rejection):
                    self._rejections.record(outcome)
                    continue
                pick, cutout, fingerprint = outcome
                if fingerprint is not None:
                    if not pick.is_reviewed and self._duplicates.has_duplicate(cutout, fingerprint):
                        self._rejections.dropped["duplicates"] += 1
                        continue
                    self._duplicates.add(cutout, fingerprint)
                self.object_counts[cutout.category] += 1
                if pick.defect:
                    self.defects[cutout.id] = pick.defect
                if pick.is_user_selected:
                    self.user_selected_ids.add(cutout.id)
                yield cutout

    def _plan_round(
        self, queues: dict[str, Iterator[Pick]], limits: Mapping[str, int], max_total: int
    ) -> Iterator[list[Pick]]:
        """Take from `queues` the picks that fit `limits` and `max_total`, and yield them grouped by class and image.

        A round has at most 4,096 picks, allocated to the smallest class first. Exhausted queues are deleted from
        `queues`. One class can be cut out while the masks of the next are evaluated.
        """
        open_classes = [name for name in self._classes if name in queues and self.object_counts[name] < limits[name]]
        counts = self.object_counts.copy()
        for _ in range(min(max_total - self.object_counts.total(), _MAX_ROUND_SIZE)):
            if not open_classes:
                break
            smallest = min(open_classes, key=counts.__getitem__)
            counts[smallest] += 1
            if counts[smallest] >= limits[smallest]:
                open_classes.remove(smallest)
        for name, requested_count in (counts - self.object_counts).items():
            picks = list(islice(queues[name], requested_count))
            if len(picks) < requested_count:
                del queues[name]
            yield from _group_by_image(picks)


def _group_by_image(picks: Iterable[Pick]) -> Iterable[list[Pick]]:
    """Group `picks` by source image, keeping their order."""
    groups: dict[SourceImage, list[Pick]] = defaultdict(list)
    for pick in picks:
        groups[pick.candidate.image].append(pick)
    return groups.values()
