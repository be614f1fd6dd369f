import os
from concurrent.futures import BrokenExecutor

import pytest
from PIL import Image

from fcformer_io.images import decode_in_chunks
from fcformer_io.parallel import run_in_process


def test_worker_uses_caller_directory_and_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("REMOVED_VARIABLE", "1")
    assert run_in_process(os.getpid) != os.getpid()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("REMOVED_VARIABLE")
    monkeypatch.setenv("ADDED_VARIABLE", "2")
    assert run_in_process(os.getcwd) == str(tmp_path.resolve())
    assert [run_in_process(os.getenv, name) for name in ("REMOVED_VARIABLE", "ADDED_VARIABLE")] == [None, "2"]


def test_pool_recovers_after_worker_crash():
    with pytest.raises(BrokenExecutor):
        run_in_process(os._exit, 1)
    assert run_in_process(abs, -3) == 3


def test_worker_decodes_unpicklable_path(tmp_path):
    Image.new("RGB", (4, 8), (1, 2, 3)).save(tmp_path / "crop.png")
    (pixels,) = decode_in_chunks(list(os.scandir(tmp_path)), 8, 4, processes_after=0)
    assert pixels.shape == (1, 8, 4, 3)
    assert (pixels == (1, 2, 3)).all()
