import errno
import stat

import numpy as np
import pytest
from support.boxes import save_video

from fcformer_io.cache import create_cache_directory, open_store, write_cache_file
from fcformer_io.errors import InputError
from fcformer_io.video import Video
from oil.candidates import Rejections
from oil.sources.frames import save_frames


@pytest.mark.parametrize("already_exists", [False, True])
def test_cached_video_frames_are_private(tmp_path, already_exists):
    frames_directory = tmp_path / "cache" / "frames"
    if already_exists:
        frames_directory.mkdir(parents=True)
        frames_directory.chmod(0o755)
    video = Video(save_video(tmp_path / "door.avi", [np.zeros((48, 64, 3), np.uint8)] * 2))
    assert list(save_frames(video, [1], tmp_path / "cache", Rejections())) == [1]
    assert stat.S_IMODE(frames_directory.stat().st_mode) == 0o700


def test_store_is_private_and_keeps_its_rows(cache):
    with open_store("results.sqlite") as store:
        store.put([(b"key", b"value")])
    with open_store("results.sqlite", cache) as store:
        assert (store.get(b"key"), store.get(b"other")) == (b"value", None)
    assert stat.S_IMODE((cache / "results.sqlite").stat().st_mode) == 0o600


def test_failed_cache_write_keeps_the_previous_file(cache):
    path = create_cache_directory("images") / "key" / "1.png"
    with write_cache_file(path) as file:
        file.write(b"previous")
    with pytest.raises(InputError, match="FCFORMER_CACHE"), write_cache_file(path, sync=False):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"previous"]
