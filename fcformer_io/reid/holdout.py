"""Split a data set that has no split. The result depends only on labels and file names, not on a training seed."""

import hashlib
import os
import statistics
from collections import defaultdict

from fcformer_io.reid.crops import Crop
from fcformer_io.reid.frame_metadata import MAX_OCCLUSION_RATIO
from fcformer_io.reid.names import normalize_identity

TEST_FRACTION = 0.2
VIDEO_TEST_FRACTION = 0.35
"""Larger, because a video has few identities, and only co-occurring ones are known negatives."""
MAX_TEST_FRAME_RATE = 10
"""Frames per second. Closer frames are nearly identical, and hardly change a score."""
_MAX_UNSAMPLED_TEST_CROPS = 2000
_MIN_IDENTITIES_PER_SPLIT = 2
_MAX_QUERIES_PER_IDENTITY = 6
"""Keeps an identity with many crops from dominating the score."""


def hold_out(crops: list[Crop]) -> tuple[list[Crop], list[Crop]]:
    """Split `crops` into training and test crops with disjoint identities.

    An identity is a test identity if its hash is below `TEST_FRACTION`, so adding others rarely changes its split. If a
    split would be too small, identities are moved in hash order. For video crops, the test identities are instead those
    that appear last, and training crops above `MAX_OCCLUSION_RATIO` are dropped.
    """
    if has_video_crops(crops):
        return _hold_out_latest(crops)
    views = _group_by_view(crops)
    identities = sorted(views, key=_hash_to_unit)
    min_count = min(_MIN_IDENTITIES_PER_SPLIT, len(identities) // 2)
    matchable = [identity for identity in identities if _can_be_matched(views[identity])][:min_count]
    sampled = [
        identity for identity in identities if _hash_to_unit(identity) < TEST_FRACTION and identity not in matchable
    ]
    held_out = set((matchable + sampled)[: len(identities) - max(min_count, 1)])
    return [crop for crop in crops if crop.identity not in held_out], [
        crop for crop in crops if crop.identity in held_out
    ]


def hold_out_cameras(crops: list[Crop], test_cameras: set[str]) -> tuple[list[Crop], list[Crop]]:
    """Split `crops` into training crops and test crops, which are those whose camera is in `test_cameras`.

    Training crops above `MAX_OCCLUSION_RATIO` are dropped.
    """
    training_crops = _select_visible([crop for crop in crops if crop.camera not in test_cameras])
    return training_crops, [crop for crop in crops if crop.camera in test_cameras]


def choose_queries(crops: list[Crop]) -> tuple[list[Crop], list[Crop]]:
    """Split the test `crops` deterministically into (queries, gallery), so that each query has a match.

    An identity gives one query for each camera (else track) in which it has two or more crops, up to six. Crops with
    neither label give up to three. If each camera has one crop, the first is the query. In video, every crop not fully
    occluded is a query, and those up to `MAX_OCCLUSION_RATIO` are the gallery.
    """
    if has_video_crops(crops):
        return [crop for crop in crops if crop.sighting.occlusion_ratio < 1], _select_visible(crops)
    queries: set[Crop] = set()
    for views in filter(_can_be_matched, _group_by_view(crops).values()):
        shuffled = {
            view: sorted(view_crops, key=lambda crop: _hash_to_unit(crop.name)) for view, view_crops in views.items()
        }
        candidates = [
            crop
            for view, view_crops in shuffled.items()
            for crop in view_crops[: min(len(view_crops) // 2, 1 if view else 3)]
        ]
        if candidates:
            queries.update(candidates[:_MAX_QUERIES_PER_IDENTITY])
        else:  # every view has one crop, so that of the first view becomes the query
            queries.update(next(iter(shuffled.values())))
    return [crop for crop in crops if crop in queries], [crop for crop in crops if crop not in queries]


def select_test_frames(crops: list[Crop]) -> list[Crop]:
    """Return the video `crops` in at most `MAX_TEST_FRAME_RATE` frames per second, and the first crop of each track.

    `crops` are in frame order in each video. Whole frames are kept, which preserves the known negatives. Up to 2,000
    crops are returned unchanged.
    """
    if len(crops) <= _MAX_UNSAMPLED_TEST_CROPS:
        return crops
    frame_by_interval: dict[tuple[str, int], int] = {}
    tracks = set()
    selected_crops = []
    for crop in crops:
        # The offset keeps timestamps at common frame rates away from the boundaries, where rounding would decide.
        interval = int(crop.sighting.seconds * MAX_TEST_FRAME_RATE + 0.1)
        selected_frame = frame_by_interval.setdefault((crop.camera, interval), crop.sighting.frame)
        if crop.sighting.frame == selected_frame or (crop.camera, crop.track) not in tracks:
            selected_crops.append(crop)
            tracks.add((crop.camera, crop.track))
    return selected_crops


def has_video_crops(crops: list[Crop]) -> bool:
    """Return whether any of `crops` is from a video."""
    return any(crop.sighting.frame for crop in crops)


def _hold_out_latest(crops: list[Crop]) -> tuple[list[Crop], list[Crop]]:
    """Split video `crops` into (training, test) crops: the 35% of identities that appear last are for testing.

    They co-occur, and are the least likely to repeat earlier tracks. Training crops above `MAX_OCCLUSION_RATIO` are
    dropped.
    """
    frame_counts: dict[str, int] = defaultdict(int)
    for crop in crops:
        frame_counts[crop.camera] = max(frame_counts[crop.camera], crop.sighting.frame)
    relative_times = defaultdict(list)
    for crop in crops:
        relative_times[crop.identity].append(crop.sighting.frame / max(frame_counts[crop.camera], 1))
    identities = sorted(
        relative_times, key=lambda identity: (-statistics.fmean(relative_times[identity]), _hash_to_unit(identity))
    )
    held_out = set(
        identities[
            : max(round(VIDEO_TEST_FRACTION * len(identities)), min(_MIN_IDENTITIES_PER_SPLIT, len(identities) // 2))
        ]
    )
    return _select_visible([crop for crop in crops if crop.identity not in held_out]), [
        crop for crop in crops if crop.identity in held_out
    ]


def _select_visible(crops: list[Crop]) -> list[Crop]:
    """Return the `crops` whose occlusion ratio is at most `MAX_OCCLUSION_RATIO`."""
    return [crop for crop in crops if crop.sighting.occlusion_ratio <= MAX_OCCLUSION_RATIO]


def _group_by_view(crops: list[Crop]) -> dict[str, dict[str, list[Crop]]]:
    """Group `crops` by identity and view: the camera, else the track, else "". Crops of one view are not matches."""
    has_cameras = len({crop.camera for crop in crops}) > 1
    views: dict[str, dict[str, list[Crop]]] = defaultdict(lambda: defaultdict(list))
    for crop in crops:
        views[crop.identity][f"/{crop.camera}" if has_cameras and crop.camera else crop.track].append(crop)
    return views


def _can_be_matched(views: dict[str, list[Crop]]) -> bool:
    """Return whether one identity's crops, grouped by camera or track in `views`, have a valid query and match.

    That takes two groups, or two crops in the group "", whose camera and track are unknown.
    """
    return len(views) > 1 or len(views.get("", ())) > 1


def _hash_to_unit(name: str) -> float:
    """Map `name` to a number in [0, 1) that is the same on every machine."""
    return int.from_bytes(hashlib.sha256(os.fsencode(f"split {normalize_identity(name)}")).digest()[:6]) / 2**48
