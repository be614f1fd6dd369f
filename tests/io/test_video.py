"""Frame counts and timestamps of real containers."""

import io
import struct

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.boxes import save_tracks

from fcformer_io import InputError
from fcformer_io.reid import find_data
from fcformer_io.video import Video

TICKS_PER_SECOND = 10


def encode_video(ticks, container_format):
    """Return H.264 with B-frames and one frame at each of `ticks`. MP4 hides negative ticks with an edit list."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container_format) as container:
        stream = container.add_stream("libx264", TICKS_PER_SECOND, {"g": "8", "bf": "2", "sc_threshold": "0"})
        stream.codec_context.width = 64
        stream.codec_context.height = 48
        for index, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 4 * index, np.uint8), format="rgb24")
            frame.pts = int(tick)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def open_video(file, content):
    file.write_bytes(content)
    return Video(file)


def count_decoded_frames(video):
    return sum(1 for _ in video.frames(range(1, 200)))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([1, 1, 1, 2, 70]), min_size=4, max_size=20),
    st.sampled_from([("mp4", "a.mp4"), ("matroska", "a.mkv"), ("mpegts", "a.ts")]),
)
def test_timestamps_equal_encoded_times(tmp_path_factory, intervals, container):
    ticks = np.cumsum([0, 1, 1, *intervals])
    video = open_video(tmp_path_factory.mktemp("video") / container[1], encode_video(ticks, container[0]))
    np.testing.assert_allclose(video.timeline.timestamps, ticks / TICKS_PER_SECOND)


def test_crop_times_include_recording_pause(tmp_path, cache):
    video = open_video(tmp_path / "a.mp4", encode_video([0, 1, 2, 3, 3000, 3001], "mp4"))
    save_tracks(tmp_path / "a.txt", [(frame, 1, 5, 5, 20, 30) for frame in range(1, 7)])
    assert find_data(tmp_path, "all").query.frame_metadata["seconds"].tolist() == [0, 0.1, 0.2, 0.3, 300, 300.1]
    assert video.rate == TICKS_PER_SECOND


def test_length_excludes_frames_outside_edit_list(tmp_path):
    content = bytearray(encode_video(range(-5, 20), "mp4"))
    video = open_video(tmp_path / "start.mp4", content)
    assert video.length == video.declared_length == count_decoded_frames(video) == 20

    duration_offset = content.rindex(b"elst") + 12
    struct.pack_into(">I", content, duration_offset, struct.unpack_from(">I", content, duration_offset)[0] // 2)
    video = open_video(tmp_path / "both.mp4", content)
    assert video.length == video.declared_length == count_decoded_frames(video) == 10
    np.testing.assert_allclose(video.timeline.timestamps, np.arange(10) / TICKS_PER_SECOND)


def test_length_excludes_packets_before_first_keyframe(tmp_path):
    content = encode_video(range(40), "mpegts")
    video = open_video(tmp_path / "a.ts", content[188 * 12 :])
    assert video.length == count_decoded_frames(video) == 32


def test_timestamps_increase_in_concatenated_recordings(tmp_path):
    video = open_video(tmp_path / "a.ts", 2 * encode_video(range(10), "mpegts"))
    np.testing.assert_allclose(video.timeline.timestamps, np.arange(20) / TICKS_PER_SECOND)


def test_raw_stream_reports_assumed_rate_and_accepts_setting(tmp_path, cache):
    open_video(tmp_path / "a.h264", encode_video(range(4), "h264"))
    save_tracks(tmp_path / "a.txt", [(frame, 1, 5, 5, 20, 30) for frame in range(1, 5)])
    assert "`frameRate=10`" in find_data(tmp_path).list_warnings()[0]
    (tmp_path / "seqinfo.ini").write_text("[Sequence]\nframeRate=2")
    dataset = find_data(tmp_path, "all")
    assert dataset.query.frame_metadata["seconds"].tolist() == [0, 0.5, 1, 1.5]
    assert not dataset.list_warnings()


@pytest.mark.parametrize("container_format", ["mp4", "matroska", "mpegts", "avi"])
def test_damaged_video_raises_only_input_error(tmp_path, container_format):
    content = np.frombuffer(encode_video(range(20), container_format), np.uint8)
    rng = np.random.default_rng(0)
    readable_count = 0
    for _ in range(25):
        damaged = content.copy()
        damaged[rng.integers(0, len(content), 8)] = rng.integers(0, 256, 8)
        try:
            timestamps = open_video(tmp_path / "a.mp4", damaged.tobytes()).timeline.timestamps
        except InputError:
            continue
        assert (np.diff(timestamps) > 0).all()
        readable_count += 1
    assert readable_count
