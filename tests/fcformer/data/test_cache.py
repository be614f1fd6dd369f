import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from fcformer import InputError
from fcformer.data import cache as caching
from fcformer.data import training_set
from fcformer.data.cache import CachedCrops
from fcformer.data.crops import ResidentCrops
from fcformer.recipes import load_recipe
from fcformer_io.images import decode_in_chunks
from fcformer_io.reid import find_data

CPU = torch.device("cpu")
SIZE = (32, 16)


@pytest.fixture
def paths(tmp_path, cache):
    """Images whose height and width are each smaller or larger than `SIZE`."""
    rng = np.random.default_rng(0)
    files = [tmp_path / f"{number}.bmp" for number in range(70)]
    for file in files:
        Image.fromarray(rng.integers(256, size=(rng.integers(1, 64), rng.integers(1, 32), 3), dtype=np.uint8)).save(
            file
        )
    return files


def read_all_crops(crops):
    return next(crops.iter_batches(np.arange(70)[None])).cpu().numpy()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_both_stores_match_inference_pixels(paths, device):
    expected = np.concatenate(list(decode_in_chunks(paths, *SIZE)))
    rows = np.random.default_rng(0).integers(70, size=(20, 8))
    stores = ResidentCrops(paths, SIZE, torch.device(device)), CachedCrops(paths, SIZE, torch.device(device), "set")
    for crops in stores:
        np.testing.assert_array_equal(torch.stack(list(crops.iter_batches(rows))).cpu(), expected[rows])
    np.testing.assert_array_equal(stores[0].checksums, stores[1].checksums)


def test_cache_is_written_once_and_records_unreadable_files(paths, capsys):
    paths[3].write_bytes(b"text")
    paths[4].unlink()
    assert [list(CachedCrops(paths, SIZE, CPU, "set").decode_errors) for _ in range(2)] == [[3, 4], [3, 4]]
    assert capsys.readouterr().err.count("Caching") == 1


def rewrite_keeping_size_and_mtime(paths, file):
    before = paths[0].stat()
    with Image.open(paths[0]) as image:
        image.rotate(180).save(paths[0])
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        rewrite_keeping_size_and_mtime,
        lambda paths, file: paths.reverse(),
        lambda paths, file: file.write_bytes(file.read_bytes()[100:]),
        lambda paths, file: file.write_bytes(file.read_bytes()[:-1]),
        lambda paths, file: file.write_bytes(b""),
    ],
)
def test_stale_or_corrupt_cache_is_rebuilt(paths, change):
    file = CachedCrops(paths, SIZE, CPU, "set").file
    change(paths, file)
    file.with_name(f".{file.name}.1234abcd.partial").touch()
    np.testing.assert_array_equal(
        read_all_crops(CachedCrops(paths, SIZE, CPU, "set")), read_all_crops(ResidentCrops(paths, SIZE, CPU))
    )
    assert [path for path in file.parent.iterdir() if path.suffix != ".lock"] == [file]


def test_cache_checks_disk_space_before_writing(paths, cache, monkeypatch):
    required_bytes = CachedCrops(paths, SIZE, CPU, "set").file.stat().st_size
    shutil.rmtree(cache / "crops")
    monkeypatch.setattr(caching.shutil, "disk_usage", lambda _: SimpleNamespace(free=required_bytes - 1))
    with pytest.raises(InputError, match="FCFORMER_CACHE"):
        CachedCrops(paths, SIZE, CPU, "set")
    assert not list(cache.rglob("*.crops*"))


@pytest.mark.parametrize(("free", "kind"), [(2**30, ResidentCrops), (2**20, CachedCrops)])
def test_training_set_streams_when_memory_is_low(market, cache, monkeypatch, free, kind):
    monkeypatch.setattr(training_set, "get_free_memory", lambda device: free)
    assert type(training_set.TrainingSet.load([find_data(market)], load_recipe("tiny"), CPU).crops) is kind
