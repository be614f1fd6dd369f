"""Lookup of objects in a build's sources by cut-out ID."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from oil.candidates import Candidate, CutoutImage, Rejections, SourceImage, UnusableError
from oil.choices import hash_image_name
from oil.curation.candidate_ranking import compute_candidate_id, decode_annotated_region, filter_usable
from oil.curation.duplicates import is_same_box
from oil.licenses import Use
from oil.region import Region
from oil.source import Source


class Match(NamedTuple):
    """An object of `source`, with its cut-out ID and its mask or box. A transparent image has no `region`."""

    id: str
    source: Source
    candidate: Candidate
    region: Region | None


def get_image_key(cutout_id: str) -> str:
    """Return the part of `cutout_id` before the first hyphen, which is the hash of its source image's name."""
    return cutout_id.partition("-")[0]


class CandidateIndex:
    """A lookup by cut-out ID of the objects in `sources`, for only the images that `cutout_ids` refer to.

    It omits crowds, invalid masks, and images that are missing or whose license forbids `license_use`.
    """

    def __init__(self, sources: Iterable[Source], cutout_ids: Set[str], license_use: Use) -> None:
        image_keys = set(map(get_image_key, cutout_ids))
        self._matches_by_image: dict[str, list[Match]] = defaultdict(list)
        for source in sources if image_keys else ():
            candidates = [candidate for candidate in source.candidates if _hash_image(candidate.image) in image_keys]
            # Ranking has already recorded the rejections.
            for candidate in filter_usable(candidates, license_use, Rejections()):
                try:
                    region = decode_annotated_region(candidate)
                except UnusableError:
                    continue
                cutout_id = compute_candidate_id(candidate, region)
                self._matches_by_image[get_image_key(cutout_id)].append(Match(cutout_id, source, candidate, region))

    def find_matches(self, cutout_id: str) -> list[Match]:
        """Return each source's object with this ID, in the order of the sources."""
        return [match for match in self._matches_by_image[get_image_key(cutout_id)] if match.id == cutout_id]

    def find_overlapping_ids(self, cutout_id: str) -> set[str]:
        """Return the IDs of other masks of the same object: those of its image whose boxes have a high IoU with its."""
        boxes = [match.region.box for match in self.find_matches(cutout_id) if match.region]
        return {
            other.id
            for other in self._matches_by_image[get_image_key(cutout_id)]
            if other.id != cutout_id and other.region and any(is_same_box(other.region.box, box) for box in boxes)
        }


def include_all_classes(sources: Iterable[Source], cutout_ids: Set[str]) -> Iterator[Source]:
    """Yield each source restricted to the images of `cutout_ids`, with every annotation as a candidate.

    A review can relabel an object from a class that `classes` excludes. The candidates' class is a placeholder.
    """
    image_keys = set(map(get_image_key, cutout_ids))
    for source in sources:
        unfiltered = Source(source.name, source.classes, Rejections(), has_segmenter=source.has_segmenter)
        for image in source.images:
            if _hash_image(image) in image_keys:
                for annotation in image.annotations:
                    unfiltered.add_object(image, annotation, source.classes.selected_names[0], None)
        yield unfiltered


def _hash_image(image: SourceImage) -> str:
    """Return the prefix of the cut-out IDs of `image`: from its ID if it is a supplied cut-out, else from its name."""
    return get_image_key(image.id) if isinstance(image, CutoutImage) else hash_image_name(image.name)
