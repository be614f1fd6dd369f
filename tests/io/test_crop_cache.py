"""The cache of video crops: resolution, hashes, concurrent readers and eviction."""

import os
import subprocess
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support.boxes import save_video

import fcformer
from fcformer.inference.splits import OccludedCrops
from fcformer_io import InputError, cache_eviction
from fcformer_io.cache_eviction import mark_entries_in_use, prune_cache
from fcformer_io.crop_cache import get_source_directory, hash_pixels
from fcformer_io.fragments import Box, ImageBox
from fcformer_io.images import decode_hashed, decode_in_chunks, decode_shrunk, read_header, read_rgb, resize
from fcformer_io.video import Video
from fcformer_io.video_crops import cache_crops
from oia.rendering.rectangles import RectanglePaster

CROP_NAME = "frame=1&xywh=0,0,9,9.png"


@pytest.fixture
def crops(tmp_path, cache):
    """Cache a box of 576 x 256 pixels in each of three frames, and return them with their exact pixels."""
    frames = [
        resize(pixels, 640, 320) for pixels in np.random.default_rng(0).integers(256, size=(3, 20, 10, 3), dtype="u1")
    ]
    file = save_video(tmp_path / "door.avi", frames)
    pixels_by_crop = {
        ImageBox(str(file), Box(8, 16, 256, 576), number): pixels[16:592, 8:264]
        for number, pixels in Video(file).frames({1, 2, 3})
    }
    cache_crops(pixels_by_crop)
    return pixels_by_crop


@pytest.fixture
def decode_calls(monkeypatch):
    calls = []
    frames = Video.frames
    monkeypatch.setattr(Video, "frames", lambda self, numbers: calls.append(1) or frames(self, numbers))
    return calls


def test_large_crop_is_reduced_but_keeps_its_size_and_hash(crops, cache, decode_calls):
    for crop, pixels in crops.items():
        assert read_rgb(crop, min_size=(256, 128)).shape == (384, 171, 3)
        assert read_header(crop).upright_size == (576, 256)
        (decoded,) = decode_hashed([crop], 256, 128)
        assert decoded.hash == hash_pixels(pixels)
        assert cv2.PSNR(decoded.pixels, resize(pixels, 256, 128)) > 38
    assert not decode_calls
    assert not list(cache.rglob("*.png"))


@pytest.mark.parametrize("size", [(384, 128), (385, 128), (224, 224), (500, 250), (600, 300)])
def test_crop_is_never_smaller_than_requested(crops, size):
    crop = next(iter(crops))
    clipped_crop = ImageBox(crop.file, Box(200, 16, 256, 576), 1)
    for path, width in ((crop, 256), (clipped_crop, 120)):
        assert decode_shrunk([path], *size)[0].shape[:2] == (min(size[0], 576), min(size[1], width))


def test_exact_pixels_take_one_more_decoding_pass(crops, decode_calls):
    for crop, pixels in crops.items():
        assert np.array_equal(read_rgb(crop), pixels)
    assert len(decode_calls) == 1


def test_concurrent_readers_decode_video_once(crops, decode_calls):
    assert sum(map(len, decode_in_chunks(list(crops) * 30, 448, 16))) == 90
    assert len(decode_calls) == 1


def test_function_model_receives_exact_pixels(crops):
    received = []
    model = fcformer.load(lambda images: received.extend(images) or np.ones((len(images), 2)))
    model.embed(list(crops))
    assert all(map(np.array_equal, received[-3:], crops.values()))


def test_occluded_crops_have_cached_resolution(crops):
    split = SimpleNamespace(paths=list(crops), ids=np.arange(3))
    images = OccludedCrops(split, RectanglePaster((0.2, 0.2)))
    assert [image.shape[:2] for image in images] == [(384, 171)] * 3


def test_writer_removes_killed_writers_file_and_replaces_empty_file(crops):
    crop = next(iter(crops))
    directory = get_source_directory(crop.file)
    expected_files = set(directory.iterdir())
    min(expected_files).write_bytes(b"")
    (directory / f".{CROP_NAME}.0123abcd.partial").write_bytes(b"x")
    cache_crops(crops)
    assert set(directory.iterdir()) == expected_files
    assert all(file.stat().st_size for file in expected_files)


def create_entry(cache, index):
    """Create a directory with one crop file of 1,000 bytes, last used at `index` seconds after the epoch."""
    directory = cache / "video-crops" / f"{index:032x}"
    directory.mkdir(parents=True)
    (directory / CROP_NAME).write_bytes(bytes(1000))
    os.utime(directory, (index, index))
    return directory


def test_least_recently_used_entries_are_evicted(cache, monkeypatch):
    entries = [create_entry(cache, index) for index in range(4)]
    training_file = cache / "crops" / f"{0:016}-256x128.crops"
    training_file.parent.mkdir()
    training_file.write_bytes(bytes(1000))
    os.utime(training_file, (0, 0))
    temporary_files = [
        file.with_name(f".{file.name}.0123abcd.partial") for file in (training_file, entries[3] / CROP_NAME)
    ]
    for file in temporary_files:
        file.write_bytes(bytes(1000))
    mark_entries_in_use([entries[0]])
    monkeypatch.setenv("FCFORMER_CACHE_GIB", str(2500 / 2**30))
    prune_cache()
    assert [entry.exists() for entry in entries] == [True, False, False, True]
    assert not any(file.exists() for file in [training_file, *temporary_files])


def test_eviction_keeps_foreign_files(cache, tmp_path, monkeypatch):
    entry = create_entry(cache, 1)
    link = entry.with_name("f" * 32)
    link.symlink_to(tmp_path)
    foreign_files = [
        entry / "notes.png",
        entry / ".notes.0123abcd.partial",
        link / CROP_NAME,
        cache / "crops" / "a.crops",
    ]
    for file in foreign_files:
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(b"x")
    monkeypatch.setenv("FCFORMER_CACHE_GIB", "0")
    prune_cache()
    assert not (entry / CROP_NAME).exists()
    assert all(file.exists() for file in foreign_files)


def test_entry_is_retained_until_its_process_is_killed(cache, monkeypatch):
    entry = create_entry(cache, 1)
    temporary_file = entry / f".{CROP_NAME}.0123abcd.partial"
    temporary_file.touch()
    monkeypatch.setenv("FCFORMER_CACHE_GIB", "0")
    monkeypatch.setattr(cache_eviction, "_MIN_EVICTION_INTERVAL_SECONDS", 0)
    script = (
        "import pathlib, sys; from fcformer_io.cache_eviction import mark_entries_in_use; "
        "mark_entries_in_use([pathlib.Path(sys.argv[1])]); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, entry], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        prune_cache()
        assert set(entry.iterdir()) == {entry / CROP_NAME, temporary_file}
        process.kill()
    prune_cache()
    assert not entry.exists()
    assert not list((cache / "leases").iterdir())


@pytest.mark.parametrize("limit", ["10G", "-1", "nan"])
def test_invalid_size_limit_is_refused(cache, monkeypatch, limit):
    monkeypatch.setenv("FCFORMER_CACHE_GIB", limit)
    with pytest.raises(InputError, match="FCFORMER_CACHE_GIB"):
        prune_cache()
