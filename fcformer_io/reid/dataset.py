"""Build the training, query and gallery splits of a data set in any layout."""

import hashlib
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import get_args

import numpy as np

from fcformer_io import skip_reasons
from fcformer_io.directories import make_absolute
from fcformer_io.errors import InputError, format_truncated_list, suggest_choice
from fcformer_io.exclusions import Exclusion, record_exclusions
from fcformer_io.filenames import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, is_named_as_label_map
from fcformer_io.fragments import CropPath
from fcformer_io.images import create_unreadable_error
from fcformer_io.logs import logger
from fcformer_io.reid.crops import Crop, Split, index_crops
from fcformer_io.reid.frame_metadata import MAX_OCCLUSION_RATIO
from fcformer_io.reid.holdout import (
    MAX_TEST_FRAME_RATE,
    choose_queries,
    has_video_crops,
    hold_out,
    hold_out_cameras,
    select_test_frames,
)
from fcformer_io.reid.layouts import Layout
from fcformer_io.reid.names import JUNK_IDENTITY, TEST_ROLES, Role, normalize_identity, parse_labels
from fcformer_io.reid.near_identical import FrameScan, scan_frames
from fcformer_io.skip_reasons import SkipReason
from fcformer_io.video import VIDEO_SUFFIXES, exclude_videos

HELD_OUT_PROTOCOL = "held-out"
ALL_PROTOCOL = "all"
"""The protocols of video data: test only the identities that are held out from training, or all of them."""

_UNUSED_ROW_DESCRIPTIONS = {
    "junk": "are of tracks that the identity table marks with -1",
    "occluded": f"are training boxes over {MAX_OCCLUSION_RATIO:.0%} occluded, or test boxes that are fully occluded",
    "subsampled": f"are test boxes in skipped frames: at most {MAX_TEST_FRAME_RATE} frames per second are scored",
}
_SAMPLE_CROP_COUNT = 3000
_MIN_SAMPLE_IDENTITIES = 20
# Keyed by the numbers of training, query and gallery crops.
_BENCHMARKS = {
    (12_936, 3_368, 15_913): "Market-1501",
    (16_522, 2_228, 17_661): "DukeMTMC-reID",
    (15_618, 2_210, 17_661): "Occluded-Duke",
    (12_927, 2_163, 9_053): "P-DukeMTMC",
    (0, 1_000, 1_000): "Occluded-REID",
    (0, 300, 300): "Partial-REID",
    (0, 119, 119): "Partial-iLIDS",
    (32_621, 11_659, 82_161): "MSMT17",
}
# A custom test set could have the same round counts, so these benchmarks also need a substring in their paths.
_BENCHMARK_PATH_SUBSTRINGS = {"Occluded-REID": "_body_images", "Partial-REID": "_body_images", "Partial-iLIDS": "probe"}


class ReidData:
    """A re-ID data set with `train`, `query` and `gallery` splits, which are read on first access.

    Accessing a missing or empty split raises `InputError`.

    Args:
        source: The reader of the data set's file layout.
        protocol: The name of one of its query and gallery selections, or None for the default. For video: "held-out"
            tests the identities that are excluded from training, and "all" tests every identity.
    """

    def __init__(self, source: Layout, protocol: str | None = None) -> None:
        protocols = (HELD_OUT_PROTOCOL, ALL_PROTOCOL) if source.is_unsplit_video else source.protocols
        if protocol is not None and protocol not in protocols:
            hint = suggest_choice(protocol, protocols) if protocols else "It has a single protocol: omit `protocol`."
            raise InputError(f"{source.root} has no protocol {protocol!r}. {hint}")
        self.source = source
        self.root = source.root
        self.protocol = next(iter(protocols), None) if protocol is None else protocol
        self._crops_by_role: dict[Role, list[Crop]] = {}
        self._junk_by_role: dict[Role, list[Crop]] = {}

    @property
    def name(self) -> str:
        """The name of the root directory, or the stem of the root file."""
        absolute_root = make_absolute(self.root)
        return absolute_root.stem if absolute_root.is_file() else absolute_root.name

    @property
    def layout(self) -> str:
        """A description of the file layout and the protocol for messages, such as "a CSV file, with a seeded split"."""
        if self.source.is_unsplit_video:
            test_cameras = sorted(self.source.get_test_cameras())
            test_description = (
                f"{format_truncated_list(test_cameras, 3)} held out as val or test"
                if test_cameras
                else "its last identities held out"
            )
            test_description = "all tested" if self.protocol == ALL_PROTOCOL else test_description
            return f"{self.source.description}, {test_description}"
        protocol = f", protocol {self.protocol}" if len(self.source.protocols) > 1 else ""
        return self.source.description + protocol + (", with a seeded split" if self._get_crops("unsplit") else "")

    @cached_property
    def benchmark(self) -> str | None:
        """The name of the published data set that has the same split sizes, or None."""
        with suppress(InputError):
            counts = (len(self._get_crops("train")), len(self._get_crops("query")), len(self._get_crops("gallery")))
            name = _BENCHMARKS.get(counts)
            if (
                name
                and _BENCHMARK_PATH_SUBSTRINGS.get(name, "")
                in str(Path(self._get_crops("query")[0].file).relative_to(self.root)).lower()
            ):
                return name
        return None

    @property
    def is_published(self) -> bool:
        """Whether it has published results, so that scoring must follow its protocol exactly."""
        return self.source.is_published or self.benchmark is not None

    @property
    def has_test_split(self) -> bool:
        """Whether the layout has a test split, even an unreadable one."""
        try:
            return any(map(self._get_crops, TEST_ROLES))
        except InputError:
            return True

    @cached_property
    def train(self) -> Split:
        """The training split. Raises `InputError` if it is empty, has unlabeled crops, or has one crop per identity."""
        hint = "Add a `train` split, or use this data set only for scoring."
        split = self._create_split(self.training_crops, "crops to train on", hint)
        if len(set(split.ids.tolist())) == len(split) > 2:
            raise InputError(
                f"Each of the {len(split):,} training crops of {self.root} is read as a different identity "
                f"({format_truncated_list(split.ids.tolist(), 3)}), so no identity has two crops. "
                "Give all crops of a person the same identity."
            )
        return split

    @cached_property
    def query(self) -> Split:
        """The query split. Raises `InputError` if it is empty or has unlabeled crops."""
        return self._create_split(self.test_crops[0], "queries", self._get_missing_test_hint())

    @cached_property
    def gallery(self) -> Split:
        """The gallery split. Raises `InputError` if it is empty or has unlabeled crops."""
        return self._create_split(self.test_crops[1], "gallery", self._get_missing_test_hint())

    @cached_property
    def training_crops(self) -> list[Crop]:
        """The crops of the `train` split or, without one, of the identities that `hold_out` leaves for training.

        Unlike `train`, it does not raise if they are empty or unlabeled.
        """
        crops = self._get_crops("train")
        return crops if crops else self._seeded_split[0]

    @cached_property
    def test_crops(self) -> tuple[list[Crop], list[Crop]]:
        """The query and gallery crops, which may be empty or unlabeled.

        Without such splits, queries are chosen from the `test` split, else from `val`, else from the held-out
        identities.
        """
        if not self._get_crops("query") and has_video_crops(self._get_crops("gallery")):  # as BoT-SORT writes them
            return choose_queries(self._get_crops("gallery"))
        if self._get_crops("query") or self._get_crops("gallery"):
            return self._get_crops("query"), self._get_crops_or_fallback("gallery", "test")
        crops = self._get_crops_or_fallback("test", "val")
        return choose_queries(crops if crops else self._held_out_crops)

    def iterate_crops(self) -> Iterator[Crop]:
        """Yield every crop of the data set, with its split in `role`, including those that no split uses.

        `is_trainable` is true only for a labeled training crop whose identity is in no test split.
        """
        used: dict[Role, list[Crop]] = {
            "train": self.training_crops,
            "query": self.test_crops[0],
            "gallery": self.test_crops[1],
        }
        role_crops = [(role, crop) for role, crops in used.items() for crop in crops] + self._unused_crops
        test_identities = {crop.identity for role, crop in role_crops if role in TEST_ROLES} | {"", JUNK_IDENTITY}
        for role, crop in role_crops:
            yield crop._replace(role=role, is_trainable=role == "train" and crop.identity not in test_identities)

    @cached_property
    def skipped_files(self) -> dict[SkipReason, list[CropPath]]:
        """The files that are used neither for training nor for scoring, by reason.

        The first access also records skipped videos with `record_exclusions`.
        """
        unused: dict[SkipReason, list[CropPath]] = defaultdict(list)
        for _, crop in () if self.source.get_tracks_files() else self._unused_crops:  # `exclusions` has those of videos
            reason = skip_reasons.UNKNOWN_IDENTITY if crop.identity == JUNK_IDENTITY else skip_reasons.UNUSED_SPLIT
            unused[reason].append(crop.to_path())
        unused_crops = (crop for _, crop in self._unused_crops)
        index = index_crops(itertools.chain(self.training_crops, *self.test_crops, unused_crops))
        for directory, names in self.source.iterate_files():
            listed_names = index.get(directory.resolve(), {})
            videos = [
                directory / name for name in names if name not in listed_names and name.lower().endswith(VIDEO_SUFFIXES)
            ]
            if videos:
                unused[skip_reasons.SKIPPED_VIDEO] += videos
                record_exclusions(exclude_videos(videos))
            images = [
                name
                for name in names
                if name not in listed_names and name.lower().endswith(IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES)
            ]
            reason = self.source.get_skip_reason(directory) if images else skip_reasons.OUTSIDE_SPLIT
            for name in images:
                if name.lower().endswith(UNSUPPORTED_SUFFIXES):
                    unused[skip_reasons.UNSUPPORTED_FORMAT].append(directory / name)
                else:
                    is_label_map = is_named_as_label_map(name, directory.parts[-2:])
                    unused[skip_reasons.LABEL_MAP if is_label_map else reason].append(directory / name)
        return dict(unused)

    @cached_property
    def exclusions(self) -> list[Exclusion]:
        """The videos, and the rows of tracks files, that are neither trained nor scored on.

        The first access also records them with `record_exclusions`.
        """
        exclusions = self.source.list_exclusions() + self._unused_rows
        record_exclusions(exclusions)
        return exclusions

    def list_warnings(self) -> list[str]:
        """Return a message for each exclusion, and for any input that may be misinterpreted."""
        source_warnings = self.source.list_warnings()
        return list(dict.fromkeys([*source_warnings, *(exclusion.message for exclusion in self.exclusions)]))

    @cached_property
    def _unused_rows(self) -> list[Exclusion]:
        """An `Exclusion` for the rows of each tracks file that no split uses: junk, occluded or subsampled."""
        tracks_files = self.source.get_tracks_files()
        unused_crops = (crop for _, crop in self._unused_crops) if tracks_files else ()
        skipped = set(map(id, self._seeded_split[1])) - set(map(id, self._held_out_crops)) if tracks_files else set()

        def get_reason(crop: Crop) -> str:
            if crop.identity == JUNK_IDENTITY:
                return "junk"
            return "subsampled" if id(crop) in skipped else "occluded"

        counts = Counter((crop.camera, get_reason(crop)) for crop in unused_crops)
        exclusions = []
        for (camera, reason), count in counts.items():
            message = f"{count:,} rows in {tracks_files[camera]} {_UNUSED_ROW_DESCRIPTIONS[reason]}. They are excluded."
            exclusions.append(Exclusion(tracks_files[camera], reason, count, message))
        return exclusions

    @cached_property
    def trainable_crops(self) -> list[Crop]:
        """The training crops of the default protocol, even if this protocol tests all identities."""
        return ReidData(self.source).training_crops if self.protocol == ALL_PROTOCOL else self.training_crops

    def with_all_identities_tested(self) -> "ReidData":
        """Return this video data set with no training split, so that all identities are scored.

        Return `self` if it is not video, or has directories such as `train` and `test`.
        """
        is_unsplit = self.source.is_unsplit_video and not self.source.get_test_cameras()
        return ReidData(self.source, ALL_PROTOCOL) if is_unsplit else self

    def get_fingerprint(self) -> str | None:
        """Return a hash of the training crops' names and labels, or None if there are no training crops.

        It identifies the data set that a model's camera labels belong to. The digest of each training video follows,
        separated by spaces, so that a video is also recognized with another tracks file.
        """
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str | None:
        with suppress(InputError):
            lines = sorted(_format_fingerprint_line(crop) for crop in self.trainable_crops if crop.identity)
            if lines:
                listing_digest = hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()
                return " ".join([listing_digest, *self.source.compute_video_digests()])
        return None

    def load_test_splits(self) -> tuple[Split, Split]:
        """Decode all test crops once, and return the query and gallery splits with their pixel hashes.

        In a custom data set without cameras or tracks, each group of near-identical frames is assigned one track.
        Skipped files are logged, and an unreadable image raises `InputError`.
        """
        return self._validated_test_splits

    def load_test_sample(self) -> tuple[Split, Split]:
        """Return a subset of `load_test_splits` for a quick check: the first identities' crops, about 3,000.

        Consecutive identities are selected because tracks with close IDs are likely to share frames. They are the
        queries' identities, and at least 20 if there are that many, even beyond 3,000 crops.
        """
        query, gallery = self.load_test_splits()
        ids = (query + gallery).ids
        identities, counts = np.unique(ids[np.isin(ids, query.ids)], return_counts=True)
        selected_identities = identities[
            : max(_MIN_SAMPLE_IDENTITIES, int(counts.cumsum().searchsorted(_SAMPLE_CROP_COUNT)))
        ]
        query, gallery = (
            split.take(np.flatnonzero(np.isin(split.ids, selected_identities))) for split in (query, gallery)
        )
        return query, gallery

    @cached_property
    def gallery_query_indices(self) -> np.ndarray | None:
        """int [G]: each gallery crop's index among the queries. None unless all are queries too, as in video data."""
        if not self.query.is_video:
            return None
        rows = {crop: row for row, crop in enumerate(self.test_crops[0])}
        query_indices = [rows.get(crop) for crop in self.test_crops[1]]
        return None if None in query_indices else np.array(query_indices, int)

    @cached_property
    def _validated_test_splits(self) -> tuple[Split, Split]:
        """The query and gallery splits with pixel hashes and inferred tracks: the cache of `load_test_splits`."""
        if self.gallery_query_indices is not None:
            for warning in self.list_warnings():
                logger.warning(warning)
            query = replace(self.query, hashes=_require_readable(scan_frames(self.query, group=False)).hashes)
            return query, query.take(self.gallery_query_indices)
        combined = self.query + self.gallery
        with suppress(InputError):  # an error in the training split does not stop scoring
            unused = {} if self.benchmark or self.protocol else self.skipped_files
            for reason, paths in unused.items():
                logger.warning(reason.describe(paths))
        cameras = set(combined.cameras.tolist())
        has_all_cameras = len(cameras) > 1 and "" not in cameras
        scan = _require_readable(scan_frames(combined, group=not (self.is_published or has_all_cameras)))
        if scan.groups:
            logger.warning(
                f"{sum(map(len, scan.groups)):,} test crops are near-identical frames, in {len(scan.groups):,} "
                "groups. A query's own group does not count as a match, but the groups are a guess, so these scores "
                "cannot be trusted. Specify tracks as subdirectories or a CSV column, "
                "or pass the video with its tracks."
            )
        query_tracks, gallery_tracks = np.split(scan.tracks, [len(self.query)])
        query_hashes, gallery_hashes = np.split(scan.hashes, [len(self.query)])
        query = replace(self.query, tracks=query_tracks, hashes=query_hashes)
        return query, replace(self.gallery, tracks=gallery_tracks, hashes=gallery_hashes)

    def _get_crops(self, role: Role) -> list[Crop]:
        """Return the crops of the split `role`, cached, except junk (the identity "-1"); [] for a missing split."""
        if role not in self._crops_by_role:
            crops = self.source.list_crops(role, self.protocol or "")
            self._crops_by_role[role] = [crop for crop in crops if crop.identity != JUNK_IDENTITY]
            self._junk_by_role[role] = [crop for crop in crops if crop.identity == JUNK_IDENTITY]
        return self._crops_by_role[role]

    def _get_crops_or_fallback(self, preferred: Role, fallback: Role) -> list[Crop]:
        """Return the crops of the split `preferred` or, if there are none, those of the split `fallback`."""
        return self._get_crops(preferred if self._get_crops(preferred) else fallback)

    @cached_property
    def _unused_crops(self) -> list[tuple[Role, Crop]]:
        """The (role, crop) pairs neither trained nor scored on, including junk. Unreadable splits are skipped."""
        used = {id(crop) for crops in (self.training_crops, *self.test_crops) for crop in crops}
        unused = []
        for role in get_args(Role.__value__):
            with suppress(InputError):  # only a split that is not used can still fail
                unused += [(role, crop) for crop in self._get_crops(role) if id(crop) not in used]
                unused += [(role, crop) for crop in self._junk_by_role[role]]
        return unused

    @cached_property
    def _seeded_split(self) -> tuple[list[Crop], list[Crop]]:
        """The (training, test) crops of a data set that has no splits of its own. The division is deterministic.

        The protocol "all" tests every crop. Otherwise the videos in test directories are held out or, if there are
        none, the identities that `hold_out` selects.
        """
        crops = self._get_crops("unsplit")
        if self.protocol == ALL_PROTOCOL:
            return [], crops
        if self.source.get_test_cameras():
            return hold_out_cameras(crops, self.source.get_test_cameras())
        train, test = hold_out([crop for crop in crops if crop.identity])
        unlabeled = [crop for crop in crops if not crop.identity]
        return train + unlabeled, test

    @cached_property
    def _held_out_crops(self) -> list[Crop]:
        """The test crops of `_seeded_split`, after `select_test_frames` if they are from videos with tracks."""
        crops = self._seeded_split[1]
        return select_test_frames(crops) if self.source.is_unsplit_video else crops

    def _get_missing_test_hint(self) -> str:
        """Return the fix that the error for an empty query or gallery split suggests."""
        if self._get_crops("unsplit") or (self.test_crops[1] and not self._get_crops("gallery")):
            return "A query needs a match from another camera or in another track. Add identities that have one."
        return (
            "Add `query` and `gallery` splits, or one called `test`; "
            "or remove all splits, so that some identities are held out automatically."
        )

    def _create_split(self, crops: list[Crop], description: str, hint: str) -> Split:
        """Return `crops` as a `Split`. Raise `InputError` if any has no identity, or if there are none.

        The latter message names `description` and ends with `hint`.
        """
        unlabeled = [Path(crop.file) for crop in crops if not crop.identity]
        if unlabeled:
            file_names = format_truncated_list([path.name for path in unlabeled])
            raise InputError(
                f"Cannot determine the identity of {file_names} in {unlabeled[0].parent}. "
                "Name each crop like 0002_c1_anything.jpg (identity 2, camera 1), give each identity a directory, "
                "or remove the images that are not crops."
            )
        if not crops:
            raise InputError(f"{self.root} has no {description}: it is read as {self.layout}. {hint}")
        return Split.from_crops(crops)


def _require_readable(scan: FrameScan) -> FrameScan:
    """Return `scan`, or raise `InputError` if it found unreadable images."""
    if scan.unreadable:
        raise create_unreadable_error(list(scan.unreadable.values()))
    return scan


def _format_fingerprint_line(crop: Crop) -> str:
    """Return the fingerprint line of `crop`: its file name, with its labels unless the name contains them."""
    name = normalize_identity(crop.name)
    return name if parse_labels(name) == (crop.identity, crop.camera) else f"{crop.identity}/{crop.camera}/{name}"
