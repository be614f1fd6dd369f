"""Grouping of near-identical frames, by pixel similarity and by file names."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fcformer_io.images import decode_hashed
from fcformer_io.reid import Split, near_identical
from fcformer_io.reid.crops import Crop

SCENES = np.random.default_rng(0).integers(0, 256, (3, 32, 16, 3), np.uint8)


def group_indices(labels):
    return sorted(np.flatnonzero(labels == label).tolist() for label in set(labels))


def group_scenes(scenes, tracks):
    return group_indices(near_identical.group_frames(SCENES[scenes], np.array(tracks)))


def create_tracklet(length, scene=0, noise=0.39):
    """Return `length` thumbnails of `scene` that are similar, but below the near-identical threshold."""
    noise_pixels = np.random.default_rng(scene + 1).integers(0, 256, (length, 32, 16, 3))
    return ((1 - noise) * SCENES[scene] + noise * noise_pixels).astype(np.uint8)


def get_group_sizes(thumbnails, names):
    labels = near_identical.group_frames(thumbnails, np.full(len(thumbnails), ""), [f"{name}.jpg" for name in names])
    return [len(rows) for rows in group_indices(labels)]


@pytest.fixture(autouse=True, params=[2, 512])
def block_size(request, monkeypatch):
    monkeypatch.setattr(near_identical, "_BLOCK_SIZE", request.param)
    monkeypatch.setattr(near_identical, "_CONTINUITY_BLOCK_SIZE", request.param)


def test_group_frames_joins_copies_in_any_order():
    assert group_scenes([0, 1, 1, 2, 1, 0], [""] * 6) == [[0, 5], [1, 2, 4], [3]]


def test_group_frames_joins_groups_with_common_track():
    assert group_scenes([0, 1, 2, 0, 1], ["", "", "", "walk", "walk"]) == [[0, 1, 3, 4], [2]]


def test_group_frames_joins_tracklet_by_file_names():
    assert get_group_sizes(create_tracklet(24), []) == [1] * 24
    assert get_group_sizes(create_tracklet(24), range(24)) == [24]


def test_group_frames_bridges_brief_occlusion_and_small_gap():
    thumbnails = create_tracklet(24)
    thumbnails[10:12] = create_tracklet(2, scene=1)
    assert get_group_sizes(thumbnails, [*range(18), *range(30, 36)]) == [24]


@pytest.mark.parametrize(
    "names",
    [
        [*range(1, 15), *range(90, 100)],
        [*range(5, 75, 5), *range(150, 200, 5)],
        [f"c{1 + frame // 14}_f{frame}" for frame in range(24)],
        [f"{'door' if frame < 14 else 'hall'}_{frame % 14}" for frame in range(24)],
    ],
)
def test_group_frames_splits_at_name_gap_despite_one_similar_frame(names):
    thumbnails = create_tracklet(24)
    thumbnails[20] = thumbnails[3]
    assert get_group_sizes(thumbnails, names) == [14, 10]


def test_group_frames_splits_at_scene_cut():
    assert get_group_sizes(np.concatenate([create_tracklet(14), create_tracklet(10, scene=1)]), range(24)) == [14, 10]


def test_group_frames_joins_duplicated_tracklet():
    assert get_group_sizes(
        np.concatenate([create_tracklet(12), create_tracklet(12)]), [*range(12), *range(100, 112)]
    ) == [24]


def test_group_frames_lowers_threshold_for_strided_names():
    thumbnails = create_tracklet(24, noise=0.48)
    assert get_group_sizes(thumbnails, range(24)) == [1] * 24
    assert get_group_sizes(thumbnails, range(0, 120, 5)) == [24]


def test_group_frames_requires_min_frame_count():
    assert get_group_sizes(create_tracklet(10), range(10)) == [1] * 10


def test_scan_frames_sorts_numerically_and_keeps_known_tracks(tmp_path):
    crops = []
    for number, pixels in enumerate(create_tracklet(26), 1):
        crops.append(Crop(f"{tmp_path}/{number}.png", "Ana", track="known" if number > 24 else ""))
        Image.fromarray(pixels).save(crops[-1].path)
    split = Split.from_crops(sorted(crops))
    scan = near_identical.scan_frames(split)
    (group,) = scan.groups
    assert sorted(int(path.stem) for path in split.take(group).paths) == list(range(1, 25))
    assert scan.tracks.tolist().count("known") == 2


@pytest.mark.parametrize("min_crops_for_processes", [0, 1000])
def test_scan_frames_never_splits_identity_between_chunks(tmp_path, monkeypatch, min_crops_for_processes):
    monkeypatch.setattr(near_identical, "_MIN_CROPS_FOR_PROCESSES", min_crops_for_processes)
    monkeypatch.chdir(tmp_path)
    lengths = {"Ana": 22, "Bo": 45, "Cy": 25}
    crops = [Crop("gone.png", "Bo")]
    for identity, length in lengths.items():
        for number, pixels in enumerate(create_tracklet(length)):
            crops.append(Crop(f"{number}-{identity}.png", identity))
            Image.fromarray(pixels).save(crops[-1].path)
    split = Split.from_crops(sorted(crops))
    scan = near_identical.scan_frames(split)
    assert [split.ids[rows].tolist() for rows in scan.groups] == [[name] * count for name, count in lengths.items()]
    assert list(scan.unreadable) == [Path("gone.png")]
    decoded = decode_hashed(split.paths, 32, 16)
    assert scan.hashes.tolist() == [getattr(crop, "hash", 0) for crop in decoded]
    assert near_identical.scan_frames(split, group=False).hashes.tolist() == scan.hashes.tolist()
