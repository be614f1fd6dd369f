"""Videos with tracks as re-ID data sets: crops, identities, splits and errors."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.boxes import save_tracks, save_video
from support.videos import RATE, render_tracks, save_sequence

import fcformer
from fcformer_io import InputError
from fcformer_io.images import read_rgb
from fcformer_io.reid import find_data, sequences
from fcformer_io.reid.frame_metadata import NegativePairs
from fcformer_io.reid.sequences import compute_occlusion_ratios
from fcformer_io.video import Video

FRAMES, ROWS = render_tracks()


@pytest.fixture
def video(tmp_path, cache):
    save_tracks(tmp_path / "site" / "door.txt", ROWS)
    return save_video(tmp_path / "site" / "door.avi", FRAMES, RATE)


def read_all_crops(path):
    return find_data(path, "all").query


def create_negative_pairs(crops):
    identities, sequences = (np.unique(column, return_inverse=True)[1] for column in (crops.ids, crops.cameras))
    return NegativePairs(identities, sequences, crops.frame_metadata)


def save_frames(directory):
    (directory / "img1").mkdir(parents=True)
    for number, frame in enumerate(FRAMES, 1):
        Image.fromarray(frame).save(directory / "img1" / f"{number:06}.bmp")
    (directory / "seqinfo.ini").write_text(f"[Sequence]\nname=x\nframeRate={RATE}\n")


def test_crops_have_exact_frame_pixels(video):
    frames = dict(Video(video).frames(range(1, 25)))
    for source in (video, video.parent, video.with_suffix(".txt")):
        crops = read_all_crops(source)
        assert [
            (path.frame, int(track), *path.box) for path, track in zip(crops.paths, crops.tracks, strict=True)
        ] == ROWS
    for path, (frame, _, left, top, width, height) in zip(crops.paths, ROWS, strict=True):
        assert np.array_equal(read_rgb(path), frames[frame][top : top + height, left : left + width])
    assert crops.frame_metadata["seconds"].tolist() == [(row[0] - 1) / RATE for row in ROWS]


def test_video_is_decoded_again_only_after_change(video, monkeypatch):
    decode_calls = []
    frames = Video.frames
    monkeypatch.setattr(Video, "frames", lambda self, numbers: decode_calls.append(1) or frames(self, numbers))
    before = read_rgb(read_all_crops(video).paths[0])
    find_data(video).load_test_splits()
    assert len(decode_calls) == 1
    save_video(video, [255 - frame for frame in FRAMES], RATE)
    assert np.abs(255 - read_rgb(read_all_crops(video).paths[0]).astype(int) - before).mean() < 10


def test_crop_path_is_readable_after_cache_deletion(video, cache, run):
    names = fcformer.list_images(video)[::9]
    model = fcformer.load(run)
    expected = model.embed(names)
    shutil.rmtree(cache / "video-crops")
    np.testing.assert_allclose(model.embed(names), expected, atol=1e-6)


def test_frame_directories_are_read_and_mot17_copies_skipped(tmp_path, cache):
    for name in ("MOT17-02-DPM", "MOT17-02-FRCNN", "MOT17-04-SDP"):
        save_frames(tmp_path / "train" / name)
        save_tracks(tmp_path / "train" / name / "gt" / "gt.txt", ROWS, ",1,1,0.75")
    save_frames(tmp_path / "test" / "MOT17-01-SDP")
    save_tracks(tmp_path / "test" / "MOT17-01-SDP" / "det" / "det.txt", [(row[0], -1, *row[2:]) for row in ROWS])
    dataset = find_data(tmp_path, "all")
    assert sorted(set(dataset.query.cameras)) == ["MOT17-02-FRCNN", "MOT17-04-SDP"]
    assert len(set(dataset.query.ids)) == 10
    assert (dataset.query.frame_metadata["occlusion_ratio"] == 0.25).all()
    _, _, left, top, width, height = ROWS[0]
    assert np.array_equal(read_rgb(dataset.query.paths[0]), FRAMES[0][top : top + height, left : left + width])
    skipped_videos = [(exclusion.file.parent.name, exclusion.reason) for exclusion in dataset.exclusions]
    assert skipped_videos == [("MOT17-02-DPM", "duplicate_video"), ("MOT17-01-SDP", "no_tracks")]


def test_ground_truth_excludes_ignored_rows_and_cars(video):
    rows = [(*row, 1, 1, 1) for row in ROWS] + [(1, 7, 5, 5, 30, 60, 0, 1, 1), (1, 8, 5, 5, 30, 60, 1, 3, 1)]
    save_tracks(video.with_suffix(".txt"), rows, "")
    assert set(read_all_crops(video).tracks) == set("12345")


def test_zero_based_frames_give_same_crops(video):
    expected = read_all_crops(video).paths
    save_tracks(video.with_suffix(".txt"), [(row[0] - 1, *row[1:]) for row in ROWS])
    assert read_all_crops(video).paths == expected


def test_invalid_rows_are_reported_and_edge_box_is_clipped(video):
    save_tracks(video.with_suffix(".txt"), [*ROWS, (1, 7, -10, 5, 40, 60), (1, 8, 900, 5, 30, 60), (99, 1, 5, 5, 9, 9)])
    dataset = find_data(video, "all")
    clipped = dataset.query.take(np.flatnonzero(dataset.query.tracks == "7"))
    assert clipped.paths[0].box == (0, 5, 30, 60)
    assert clipped.frame_metadata["occlusion_ratio"][0] >= 0.25
    assert len(dataset.query) == len(ROWS) + 1
    outside, late = dataset.source.list_warnings()
    assert f"line {len(ROWS) + 2}" in outside
    assert f"line {len(ROWS) + 3}" in late


@pytest.mark.parametrize(
    ("transform_row", "message"),
    [
        (lambda frame, track, *box: (3 * frame, track, *box), "firstFrame=N"),
        (lambda frame, track, *box: (frame, track, *(4 * side for side in box)), "416 x 288"),
        (lambda frame, track, *box: (frame, -1, *box), "no track numbers. Run a tracker"),
        (lambda frame, track, x, y, w, h: (frame, track, x, y, x + w, y + h), "frame,id,x1,y1,x2,y2"),
        (lambda frame, track, *box: (frame, 0, *box), "several boxes in one frame"),
    ],
)
def test_tracks_that_do_not_fit_video_are_rejected(video, transform_row, message):
    save_tracks(video.with_suffix(".txt"), [transform_row(*row) for row in ROWS])
    with pytest.raises(InputError, match=message):
        read_all_crops(video)


def test_damaged_video_is_rejected(video):
    content = video.read_bytes()
    middle = len(content) // 2
    lost = len(content) // 10
    video.write_bytes(content[:middle] + bytes(lost) + content[middle + lost :])
    with pytest.raises(InputError, match="damaged"):
        read_all_crops(video)
    video.write_bytes(b"no video")
    with pytest.raises(InputError, match=r"door\.avi.*H\.264"):
        read_all_crops(video)


def test_video_without_tracks_is_rejected(video):
    video.with_suffix(".txt").unlink()
    for path in (video, video.parent):
        with pytest.raises(InputError, match=r"door\.avi.*`frame,track,left,top,width,height`"):
            find_data(path)


def test_crop_data_set_has_priority_over_video(video, market):
    shutil.copytree(market, video.parent / "people")
    assert find_data(video.parent).root == video.parent / "people"


def test_negative_pairs_require_shared_frame(video):
    negative_mask = create_negative_pairs(read_all_crops(video)).get_negative_mask(np.arange(5))
    assert [np.flatnonzero(row).tolist() for row in negative_mask] == [[1, 2], [0, 2, 3, 4], [0, 1], [1, 4], [1, 3]]


@pytest.mark.parametrize(
    "table",
    [
        "track,person\n1,Ana\n5,Ana\n4,Bo\n3,\n",
        "\ufeffVideo;Track ID;Name\r\ndoor.avi;1.0;Ana \r\ndoor;005;Ana\r\ndoor;4;Bo\r\ndoor;3;unknown\r\n",
    ],
)
def test_identity_table_merges_and_separates_tracks(video, table):
    video.with_name("people.csv").write_text(table)
    crops = read_all_crops(video)
    assert np.unique(crops.ids).tolist() == ["Ana", "Bo", "door:2", "door:3"]
    assert set(crops.tracks[crops.ids == "Ana"]) == {"1", "5"}
    assert create_negative_pairs(crops).get_negative_mask(np.array([1])).tolist() == [[True, False, True, False]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("track,person\n1,Ana\n2,Ana\n", "'Ana' .* 1, 2 .* 12 frames"),
        ("track,person\n1,Ana\n1,Bo\n", "Line 3 .* track 1 "),
        ("sequence,track,person\ndoors,1,Ana\n", "'doors'.*'door'"),
        ("1,Ana\n", "`track,person`"),
        ('track,person\n1,"Ana\n4,Bo\n', r"people\.csv\D+3\D+quote"),
    ],
)
def test_invalid_identity_table_is_rejected(video, table, message):
    video.with_name("people.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        read_all_crops(video.parent)


def test_identity_table_warning_lists_all_unknown_tracks(video):
    video.with_name("people.csv").write_text('track,person\n1,Ana\n"1,203",Ana\n,Bo\n')
    assert any("'', '1,203'" in warning for warning in find_data(video).list_warnings())


def test_identity_table_requires_sequence_for_same_name_videos(tmp_path, cache):
    for camera in ("a", "b"):
        save_sequence(tmp_path / camera / "video.avi")
    (tmp_path / "people.csv").write_text("track,person\n1,Ana\n")
    with pytest.raises(InputError, match="`sequence`"):
        read_all_crops(tmp_path)
    (tmp_path / "people.csv").write_text("sequence,track,person\na/video.avi,1,Ana\nb/video.avi,2,Ana\n")
    assert len(set(read_all_crops(tmp_path).ids)) == 9


def test_latest_identities_are_held_out(video):
    dataset = find_data(video)
    assert set(dataset.train.tracks) == {"1", "2", "3"}
    assert set(dataset.query.tracks) == {"4", "5"}


def test_subsampling_keeps_whole_frames_and_every_track(video, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_CROPS", 25)
    save_tracks(video.with_suffix(".txt"), [*ROWS, (2, 9, 300, 5, 30, 60)])
    crops = read_all_crops(video)
    assert set(crops.tracks) == set("123459")
    assert crops.frame_metadata["frame"].tolist() == [1, 1, 1, 2, *np.repeat(range(4, 25, 3), 3)]
    save_tracks(video.with_suffix(".txt"), [row for row in ROWS if row[0] % 2])
    assert len(read_all_crops(video)) == 18


def test_frame_files_are_in_natural_order(tmp_path, cache):
    save_frames(tmp_path)
    for file in list((tmp_path / "img1").iterdir()):
        file.rename(file.with_stem(f"frame{int(file.stem)}"))
    save_tracks(tmp_path / "gt.txt", ROWS)
    assert all(path.name.startswith(f"frame{path.frame}.") for path in read_all_crops(tmp_path).paths)


@pytest.mark.parametrize(
    ("pedestrian_tail", "car_tail"),
    [(",1,0,0.4", ",1,2,0.4"), (",0.9,0,-1,-1", ",0.9,2,-1,-1"), (",1,1,1,", ",1,3,1,")],
)
def test_tracker_class_and_confidence_columns_are_distinguished(video, pedestrian_tail, car_tail):
    file = save_tracks(video.with_suffix(".txt"), ROWS, pedestrian_tail)
    file.write_text(f"{file.read_text()}1,9,380,5,30,20{car_tail}\n")
    crops = read_all_crops(video)
    assert set(crops.tracks) == set("12345")
    assert not crops.frame_metadata["occlusion_ratio"].any()


def test_tracks_file_has_priority_over_detections(video):
    video.with_suffix(".txt").rename(video.with_name("tracks.txt"))
    save_tracks(video.with_suffix(".txt"), [(row[0], -1, *row[2:]) for row in ROWS])
    assert len(read_all_crops(video)) == len(ROWS)


@pytest.mark.parametrize("directory", ["", "bounding_box_test"])
def test_bot_sort_names_give_tracks_and_frames(tmp_path, directory):
    (tmp_path / directory).mkdir(exist_ok=True)
    for frame, track, left, top, width, height in ROWS:
        crop = FRAMES[frame - 1][top : top + height, left : left + width]
        Image.fromarray(crop).save(tmp_path / directory / f"{track:07}_MOT17-02_FRCNN_{15 * frame:07}_acc_data.bmp")
    crops = find_data(tmp_path).with_all_identities_tested().load_test_splits()[0]
    assert len(crops) == len(ROWS)
    assert set(crops.cameras) == {"MOT17-02_FRCNN"}
    assert create_negative_pairs(crops).get_negative_mask(np.array([0])).tolist() == [[False, True, True, False, False]]
    assert np.ptp(crops.frame_metadata["seconds"]) == 11.5


@given(st.integers(0, 2**32))
def test_occlusion_ratios_match_depth_ordered_rasterization(seed):
    rng = np.random.default_rng(seed)
    boxes = np.column_stack([rng.integers(-20, 90, 6), rng.permutation(100)[:6] - 20, [16] * 6, [32] * 6])
    canvas = np.full((160, 160), -1)
    for number in np.argsort(boxes[:, 1]):
        left, top, width, height = boxes[number] + (30, 30, 0, 0)
        canvas[top : top + height, left : left + width] = number
    visible_fractions = [(canvas[30:130, 30:130] == number).sum() / 512 for number in range(6)]
    np.testing.assert_allclose(
        1 - compute_occlusion_ratios(boxes.astype(float), 100, 100), visible_fractions, atol=0.07
    )
