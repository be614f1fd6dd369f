"""Checks for defects of a re-ID data set. `splits` maps "train", "query" and "gallery", where present, to crops."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fcformer.metrics.cmc import find_unmatched_queries, find_unscorable_reason
from fcformer.metrics.matching import Matching
from fcformer_io.errors import InputError
from fcformer_io.fragments import CropPath, ImageBox, get_source_file, parse_image_path
from fcformer_io.reid import ReidData, Split, parse_identity
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.names import ROLES
from fcformer_io.skip_reasons import SkipReason


class Finding(NamedTuple):
    """One defect of a data set, of a `kind` such as "unreadable", "duplicates" or "layout"."""

    kind: str
    message: str
    """One line with the defect, a few examples and the fix."""
    items: Sequence[Any] = ()
    """Every affected identity, file or group of files."""


def _report_items(kind: str, description: str, items: Sequence[Any], hint: str) -> Iterator[Finding]:
    """Yield one `Finding` of `kind` for the defective `items` (identities, files or file groups); none if empty.

    Its message is `description`, the item count, a few examples, and then `hint`, which says how to fix them.
    """
    if items:
        examples = [" = ".join(map(str, item[:2])) if isinstance(item, list) else item for item in items]
        yield Finding(kind, SkipReason(description, hint).describe(examples), items)


def check_labels(splits: Mapping[str, Split]) -> Iterator[Finding]:
    """Yield a `Finding` for each kind of suspect identity label in `splits`, the crops by split name.

    The kinds are: an identity in both train and test, tracks without identity labels, labels that differ only in case
    or spacing, and a file name that names another identity than its label.
    """
    identities = {name: set(split.ids.tolist()) for name, split in splits.items()}
    test_identities = identities.get("query", set()) | identities.get("gallery", set())
    yield from _report_items(
        "leaked_people",
        "Identities in both train and test",
        sorted(identities.get("train", set()) & test_identities),
        "They inflate the scores. Keep each in one split or, if they are different identities, rename them.",
    )
    are_named = all(split.frame_metadata["is_named"].all() for split in splits.values())
    if "train" in splits and not are_named and _is_frame_box(splits["train"].paths[0]):
        yield Finding(
            "unnamed_tracks",
            "A person who re-enters gets a new track, so a held-out track may show a training identity. Before "
            "training, label every track in a people.csv, with the columns track and person.",
        )
    all_identities = set[str]().union(*identities.values())
    spellings = defaultdict(list)
    for identity in sorted(all_identities):
        spellings["".join(identity.casefold().replace("_", " ").split())].append(identity)
    yield from _report_items(
        "similar_names",
        "Identities that differ only in case or spacing",
        # Numeric labels such as 1_12 and 11_2 are distinct identities.
        [names for key, names in spellings.items() if len(names) > 1 and not key.isdecimal()],
        "They count as different identities. If they are the same, use one spelling.",
    )
    yield from _report_items(
        "misfiled",
        "Crops whose file name has another identity",
        [
            path
            for split in splits.values()
            for path, identity in zip(split.paths, split.ids.tolist(), strict=True)
            if parse_identity(path.name) != identity and parse_identity(path.name) in all_identities
        ],
        "The directory or the CSV file sets the label. If it is wrong, move the crop or correct its row.",
    )


def check_unmatched_queries(splits: Mapping[str, Split]) -> Iterator[Finding]:
    """Yield a `Finding` if the "query" and "gallery" of `splits` cannot be scored, and one for unmatched queries.

    A query is unmatched if the gallery has no valid crop of its identity. That is normal on video, and not reported.
    """
    if "query" in splits and "gallery" in splits:
        reason = find_unscorable_reason(splits["query"], splits["gallery"])
        if reason:
            yield Finding("layout", reason)
        if Matching(splits["query"], splits["gallery"]).has_near_duplicates:
            return  # every frame is a query, and those of short or isolated tracks are skipped by design
        yield from _report_items(
            "unmatched_queries",
            "Queries with no match",
            splits["query"].take(np.flatnonzero(find_unmatched_queries(splits["query"], splits["gallery"]))).paths,
            "Scoring skips them. Add a gallery crop of each identity from another camera or track.",
        )


def report_unreadable(paths: Sequence[CropPath], first_error: InputError | None = None) -> Iterator[Finding]:
    """Yield a finding for the unreadable `paths`, if any. Its message ends with `first_error`."""
    hint = "Training skips them, and scoring fails on any in the test split. Replace or remove them."
    return _report_items("unreadable", "Missing or unreadable files", paths, f"{hint} {first_error or ''}".strip())


def check_skipped_files(data: ReidData) -> Iterator[Finding]:
    """Yield a `Finding` per reason why images of `data` are in no split, such as lying outside identity directories.

    Nothing is yielded if `data` cannot be listed.
    """
    try:
        skipped_paths = data.skipped_files
    except InputError:
        return  # another finding reports why a split cannot be listed
    for reason, paths in skipped_paths.items():
        reported = reason._replace(hint="The published protocol excludes them.") if data.benchmark else reason
        yield Finding("passed_over", reported.describe(paths), paths)


def report_near_identical(groups: Sequence[list[CropPath]]) -> Iterator[Finding]:
    """Yield one `Finding` that lists `groups`, each the paths of nearly identical images; none if it is empty."""
    hint = (
        "Scoring does not count a query's own group as a match, and training learns little from repeats. "
        "Specify the tracks as subdirectories or a CSV column, or pass the video with its tracks."
    )
    return _report_items("near_identical", "Groups of near-identical frames", groups, hint)


def check_duplicates(splits: Mapping[str, Split]) -> Iterator[Finding]:
    """Yield findings for byte-identical files: across train and test, across identities, and within an identity."""
    leaked: list[list[CropPath]] = []
    mislabeled: list[list[CropPath]] = []
    repeated: list[list[CropPath]] = []
    for crops in _group_identical_files(splits):
        roles = {crop.role for crop in crops}
        paths = [crop.to_path() for crop in crops]
        if "train" in roles and len(roles) > 1:
            leaked.append(paths)
        elif len({crop.identity for crop in crops}) > 1:
            mislabeled.append(paths)
        elif not _is_query_in_gallery(crops):
            repeated.append(paths)
    for description, groups, hint in (
        ("Duplicate files in both train and test", leaked, "They inflate the scores. Keep each in one split."),
        ("Duplicate files under different identities", mislabeled, "Keep each under its correct identity only."),
        ("Duplicate files", repeated, "They count twice. Keep one of each."),
    ):
        yield from _report_items("duplicates", description, groups, hint)


def _is_query_in_gallery(crops: list[Crop]) -> bool:
    """Return whether the identical `crops` are one query and its copy in the gallery.

    Occluded-Duke has such copies by design. They are harmless, because scoring excludes a query's own file and camera.
    """
    keys = {(crop.name, crop.camera) if crop.camera else crop.path for crop in crops}
    return len(keys) == 1 and sorted(crop.role for crop in crops) == ["gallery", "query"]


def _group_identical_files(splits: Mapping[str, Split]) -> Iterator[list[Crop]]:
    """Yield each group of two or more crops in `splits` whose files are byte-identical and whose boxes are equal.

    Crops from video frames, and empty or unreadable files, are skipped. A file of a unique size is not read.
    """
    by_size = defaultdict(list)
    for name, split in splits.items():
        for path, identity, camera in zip(split.paths, split.ids.tolist(), split.cameras.tolist(), strict=True):
            if not _is_frame_box(path):  # its file may be a whole video
                crop = Crop(parse_image_path(path), identity, camera, role=ROLES[name])
                by_size[get_file_size(path), crop.box].append(crop)
    for crops in (crops for (size, _), crops in by_size.items() if size and len(crops) > 1):
        by_content = defaultdict(list)
        for crop in crops:
            by_content[_compute_digest(Path(crop.file))].append(crop)
        yield from (group for digest, group in by_content.items() if digest and len(group) > 1)


def _is_frame_box(path: CropPath) -> bool:
    """Return whether the crop `path` is a tracked box in a video frame, rather than a still image or part of one."""
    return isinstance(path, ImageBox) and path.frame > 0


def get_file_size(path: CropPath) -> int:
    """Return the size in bytes of the file that contains the crop at `path`, or 0 if it is missing."""
    try:
        return get_source_file(path).stat().st_size
    except OSError:
        return 0


def _compute_digest(path: Path) -> bytes | None:
    """Return the SHA-256 of the file `path`, or None if it cannot be read."""
    try:
        with path.open("rb", buffering=0) as file:
            return hashlib.sha256(file.read()).digest()
    except OSError:
        return None  # the error is reported when the image is decoded
