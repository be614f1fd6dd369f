"""Parsing of tracks files, and pairing them with videos."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.boxes import save_tracks, save_video

from fcformer_io import InputError
from fcformer_io.annotations.mot import read_tracks
from fcformer_io.tracks import Recording, find_recordings
from fcformer_io.video import Video

ROWS = st.lists(
    st.tuples(st.integers(1, 10**6), st.integers(-1, 999), *[st.integers(-50, 4000)] * 3, st.integers(2, 4000)),
    min_size=1,
)


@given(
    ROWS,
    st.sampled_from([",", ", ", " ", "\t", ";"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["", "\ufeff", "frame,id,x,y,w,h\n", "# by a tracker\n"]),
    st.sampled_from([(), (1, -1, -1, -1), (-1, -1, -1, -1), (1, 1, 1)]),
)
def test_read_tracks_accepts_any_delimiter_and_line_ending(tmp_path_factory, rows, separator, ending, start, tail):
    file = tmp_path_factory.mktemp("tracks") / "a.txt"
    file.write_text(
        start.replace(",", separator) + ending.join(separator.join(map(str, (*row, *tail))) for row in rows), newline=""
    )
    tracks = read_tracks(file)
    assert np.column_stack([tracks.frames, tracks.ids, tracks.boxes]).tolist() == list(map(list, rows))
    assert (tracks.confidences == 1).all()


@pytest.mark.parametrize(
    ("tail", "name", "visibility"),
    [
        (",1,-4.1,7.3,0", "pedestrian", np.nan),  # MOT15's world coordinates
        (",1,3,0.25", "car", 0.25),
        (",1,1,-1", "pedestrian", np.nan),
        (",0.8,2,-1", "class 2", np.nan),  # ambiguous: a car if 0-based, a bicycle if 1-based
    ],
)
def test_read_tracks_interprets_trailing_columns(tmp_path, tail, name, visibility):
    tracks = read_tracks(save_tracks(tmp_path / "a.txt", [(1, 1, 5, 5, 20, 40)], tail))
    assert list(tracks.classes.names.values()) == [name]
    np.testing.assert_equal(tracks.visibilities, [visibility])


@pytest.mark.parametrize(
    "content",
    [
        "frame,track_id,x1,y1,x2,y2\n3,7,5.5,6,25.5,46\n",
        ",frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n0,3,7,5.5,6,20,40,1,-1,-1,-1\n",
        "3;7;5,5;6;20;40\n",
        '"id","label","frame","w","h","x","y"\n"7","person","3","20","40","5.5","6"\n',
    ],
)
def test_read_tracks_accepts_headers_and_decimal_commas(tmp_path, content):
    (tmp_path / "img1").mkdir()
    (tmp_path / "a.csv").write_text(content)
    (recording,) = find_recordings(tmp_path)
    tracks = read_tracks(recording.tracks)
    assert np.column_stack([tracks.frames, tracks.ids, tracks.boxes]).tolist() == [[3, 7, 5.5, 6, 20, 40]]


@pytest.mark.parametrize("line", ["2,1,5,5", "2,1,,,,", "nan,1,5,5,9,9", "2,1,5,5,inf,9"])
def test_read_tracks_marks_only_malformed_row(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"1,1,5,5,20,40\n{line}")
    assert np.isnan(read_tracks(tmp_path / "a.txt").boxes).any(axis=1).tolist() == [False, True]


@pytest.mark.parametrize("content", ["1,1,5,5,20,40\n".encode("utf-16"), b"frame,id,cx,cy,w,h\n1,1,5,5,9,9"])
def test_unreadable_tracks_file_is_found_and_named(tmp_path, content):
    (tmp_path / "img1").mkdir()
    (tmp_path / "a.txt").write_bytes(content)
    (recording,) = find_recordings(tmp_path)
    with pytest.raises(InputError, match=r"a\.txt: "):
        read_tracks(recording.tracks)


def test_find_recordings_pairs_files_or_reports_ambiguity(tmp_path):
    rows = [(1, 1, 5, 5, 20, 40)]
    (tmp_path / "a.mp4").touch()
    (tmp_path / "notes.txt").write_text("Filmed at the gate")
    first = save_tracks(tmp_path / "bytetrack.txt", rows)
    assert find_recordings(tmp_path) == [Recording(tmp_path / "a.mp4", first)]
    second = save_tracks(tmp_path / "botsort.txt", rows)
    with pytest.raises(InputError, match=r"botsort\.txt, .*bytetrack\.txt"):
        find_recordings(tmp_path)
    assert find_recordings(second) == [Recording(tmp_path / "a.mp4", second)]
    (tmp_path / "b.mp4").touch()
    with pytest.raises(InputError, match=f"{second.name}.*img1"):
        find_recordings(second)


def test_video_yields_requested_frames_in_rgb(tmp_path):
    frames = [np.full((32, 48, 3), (20 * number, 0, 0), np.uint8) for number in range(1, 11)]
    video = Video(save_video(tmp_path / "a.avi", frames).rename(tmp_path / "100%d é.avi"))
    assert (video.height, video.width, video.length, video.rate) == (32, 48, 10, 5)
    reds = {number: round(pixels[..., 0].mean() / 20) for number, pixels in video.frames({1, 7, 10, 11})}
    assert reds == {1: 1, 7: 7, 10: 10}


def test_settings_file_is_read_in_any_letter_case(tmp_path):
    (tmp_path / "SeqInfo.INI").write_text("[Sequence]\nfirstFrame=3")
    assert read_tracks(save_tracks(tmp_path / "a" / "gt.txt", [(4, 1, 5, 5, 20, 30)])).frames.tolist() == [2]
