"""`fcformer.link` on a synthetic video, with a model that sees each pedestrian's color."""

import csv
import json
import shutil

import numpy as np
import pytest
import timm
from click.testing import CliRunner
from PIL import Image
from support.boxes import create_background, save_tracks, save_video
from support.videos import save_sequence

import fcformer
import fcformer.cli
from fcformer.descriptors import Descriptors
from fcformer.linking import default_model, output
from fcformer.linking.features import embed_boxes
from fcformer.linking.inputs import read_sequences
from fcformer_io import InputError
from fcformer_io.annotations.mot import read_tracks
from fcformer_io.reid import find_data
from fcformer_io.video import Video

FRAME_RATE = 5
COLORS = np.array([(red, green, blue) for red in (20, 235) for green in (20, 235) for blue in (20, 235)])
OCCLUDED_FRAMES = (9, 10, 11)
TRUE_ROWS = [(frame, lane + 1, 10 + 4 * frame, 2 + 35 * lane, 14, 32) for frame in range(1, 21) for lane in range(8)]
ROWS = [
    (frame, 9 if track == 1 and frame > 11 else track, *box)
    for frame, track, *box in TRUE_ROWS
    if track != 1 or frame not in OCCLUDED_FRAMES
]
"""The first pedestrian is lost for three frames, and then has a new track."""
INTERPOLATED_ROWS = [row for row in TRUE_ROWS if row[1] == 1 and row[0] in OCCLUDED_FRAMES]
LINKED_ROWS = [row for row in TRUE_ROWS if row not in INTERPOLATED_ROWS]


def embed_colors(crops):
    """Return a one-hot vector of the nearest of `COLORS` for each crop, padded to 32 dimensions."""
    means = np.array([crop.mean(axis=(0, 1)) for crop in crops])
    return np.eye(32)[np.abs(means[:, None] - COLORS).sum(axis=2).argmin(axis=1)]


def render_frames(colors=COLORS):
    frames = [create_background() for _ in range(20)]
    for frame, track, left, top, width, height in TRUE_ROWS:
        frames[frame - 1][top : top + height, left : left + width] = colors[track - 1]
    return frames


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return save_video(tmp_path_factory.mktemp("video") / "door.avi", render_frames(), FRAME_RATE)


@pytest.fixture
def site(tmp_path, video, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(video, save_tracks(tmp_path / "site" / "door.txt", ROWS, ",0.9,-1,-1,-1").parent)
    return tmp_path / "site"


def link_text(site, text, **options):
    """Link `text` as the tracks file, and return the output's lines."""
    (site / "door.txt").write_text(text)
    return (fcformer.link(site, embed_colors, **options).path / "door.txt").read_text().splitlines()


def format_rows(rows, template):
    return [template.format(*row, right=row[2] + row[4], bottom=row[3] + row[5]) for row in rows]


def read_csv(file):
    return list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))


def test_output_has_relabeled_rows_then_interpolated_rows(site):
    result = fcformer.link(site, embed_colors)
    assert (result.path / "door.txt").read_text().splitlines() == [
        *format_rows(LINKED_ROWS, "{},{},{},{},{},{},0.9,-1,-1,-1"),
        *format_rows(INTERPOLATED_ROWS, "{},{},{}.00,{}.00,{}.00,{}.00,0,-1,-1,-1"),
    ]
    summary = result.sequences[0]
    assert (summary.track_count, summary.identity_count, summary.join_count, summary.split_count) == (9, 8, 1, 0)
    appearances = [row for row in read_csv(result.path / "identities.csv") if row["identity"] == "1"]
    assert [(row["source_track"], row["first_frame"], row["end_seconds"]) for row in appearances] == [
        ("1", "1", "1.4"),
        ("9", "12", "3.8"),
    ]
    assert appearances[0]["join_score"] == ""
    assert float(appearances[1]["join_score"]) > 0
    assert all(appearance.thumbnails for appearance in result.identities[0].appearances)


def test_output_is_data_set_without_interpolated_rows(site):
    path = fcformer.link(site, embed_colors, draw=True).path
    data = find_data(path, "all")
    assert sorted(set(data.query.ids)) == [f"door:{track}" for track in range(1, 9)]
    assert len(data.query.ids) == len(ROWS)
    assert Video(path / "overlays" / "door.mp4").length == 20


def test_interpolation_can_be_disabled(site):
    lines = link_text(site, (site / "door.txt").read_text(), interpolate=False)
    assert lines == format_rows(LINKED_ROWS, "{},{},{},{},{},{},0.9,-1,-1,-1")


@pytest.mark.parametrize(
    ("header", "template", "output_header", "output_template", "added_template"),
    [
        ("", "{},{},{},{},{},{}", "", "{},{},{},{},{},{},1", "{},{},{}.00,{}.00,{}.00,{}.00,0"),
        ("", "{} {} {} {} {} {} -1 0", "", None, "{} {} {}.00 {}.00 {}.00 {}.00 -0.9999 0"),
        ("", "{},{},{},{},{},{},0", "", None, "{},{},{}.00,{}.00,{}.00,{}.00,-0.9999"),
        ("", "{},{},{},{},{},{},1,3,0.5", "", None, "{},{},{}.00,{}.00,{}.00,{}.00,-0.9999,3,-1"),
        ("", "{};{};{},0;{};{};{};0,125", "", None, "{};{};{},00;{},00;{},00;{},00;0"),
        (
            "note,id,frame,x1,y1,x2,y2,label",
            '"a, b",{1},{0},{2},{3},{right},{bottom},person',
            "note,id,frame,x1,y1,x2,y2,label,confidence",
            '"a, b",{1},{0},{2},{3},{right},{bottom},person,1',
            "-1,{1},{0},{2}.00,{3}.00,{right}.00,{bottom}.00,person,0",
        ),
        (
            "# id frame x y w h",
            "{1} {0} {2} {3} {4} {5}",
            "# id frame x y w h confidence",
            "{1} {0} {2} {3} {4} {5} 1",
            "{1} {0} {2}.00 {3}.00 {4}.00 {5}.00 0",
        ),
    ],
)
def test_dialect_is_kept(site, header, template, output_header, output_template, added_template):
    assert link_text(site, "\r\n".join([header, *format_rows(ROWS, template)])) == [
        output_header,
        *format_rows(LINKED_ROWS, output_template or template),
        *format_rows(INTERPOLATED_ROWS, added_template),
    ]
    tracks = read_tracks(site.parent / "linked" / "door.txt")
    assert (tracks.confidences == 0).tolist() == [False] * len(ROWS) + [True] * 3


def test_unusable_rows_are_kept_and_reported(site):
    extra_lines = [
        "3,2,22,37,14,32,0.1,-1,-1,-1",  # a duplicate
        "4,-1,22,37,14,32,0.9,-1,-1,-1",
        "5,50,9000,37,14,32,0.9,-1,-1,-1",
        "21,2,94,37,14,32,0.9,-1,-1,-1",  # after the last frame
        "x,y,z",
        "20,1,nan,nan,14,32,0.9,-1,-1,-1",
    ]
    (site / "door.txt").write_text((site / "door.txt").read_text() + "\n".join(extra_lines))
    result = fcformer.link(site, embed_colors)
    lines = (result.path / "door.txt").read_text().splitlines()[len(ROWS) : -3]
    assert [line.split(",")[1] for line in lines] == ["9", "-1", "10", "2", "y", "-1"]
    reasons = {entry["reason"] for entry in result.summary()["excluded"]}
    assert reasons == {"untracked", "invalid_box", "missing_frame", "malformed"}


def test_invalid_box_does_not_prevent_join(site):
    lines = link_text(site, (site / "door.txt").read_text() + "9,1,0,0,0,0,0.9,-1,-1,-1")
    assert {line.split(",")[1] for line in lines} == set("12345678")


def test_test_split_is_kept(site):
    for path in ("train/a", "test/b"):
        shutil.copy(site / "door.avi", save_tracks(site.parent / f"data/{path}.txt", ROWS).with_suffix(".avi"))
    assert set(find_data(fcformer.link("data", embed_colors).path).query.cameras) == {"b"}


def test_sequence_without_selected_class_is_reported(site):
    (site / "seqinfo.ini").write_text("[Sequence]\nclasses=pedestrian")
    shutil.copy(site / "door.avi", save_tracks(site / "road.txt", ROWS, ",1,car").with_suffix(".avi"))
    summary = fcformer.link(site, embed_colors).summary()
    assert [sequence["name"] for sequence in summary["sequences"]] == ["door"]
    assert [entry["reason"] for entry in summary["excluded"]] == ["class"]


@pytest.mark.parametrize(
    ("names", "strictness", "expected_id", "expected_names"),
    [
        ("1,Ana\n9,Ana", 10, 1, {"1": "Ana"}),
        ("1,Ana\n9,Bo", 0, 9, {"1": "Ana", "9": "Bo"}),
        ("9,Ana", 0, 1, {"1": "Ana"}),
        ("9,-1", 0, 9, {"9": "-1"}),
    ],
)
def test_named_tracks_override_appearance(site, names, strictness, expected_id, expected_names):
    (site / "people.csv").write_text(f"track,person\n{names}")
    path = fcformer.link(site, embed_colors, strictness=strictness).path
    assert read_tracks(path / "door.txt").ids[len(ROWS) - 8] == expected_id
    assert {row["track"]: row["person"] for row in read_csv(path / "people.csv")} == expected_names
    assert set(find_data(path, "all").query.ids) >= set(expected_names.values()) - {"-1"}


def test_named_track_is_not_split(site):
    (site / "people.csv").write_text("track,person\n2,Ana")
    rows = [(frame, 5 - track if track in (2, 3) and frame > 10 else track, *box) for frame, track, *box in TRUE_ROWS]
    save_tracks(site / "door.txt", [row for row in rows if row[0] != 10])
    linked_ids = read_tracks(fcformer.link(site, embed_colors, interpolate=False).path / "door.txt").ids
    assert set(linked_ids[read_tracks(site / "door.txt").ids == 2]) == {2}


def test_overlapping_tracks_of_one_name_keep_different_ids(site):
    (site / "people.csv").write_text("track,person\n1,Ana\n9,Ana")
    save_tracks(site / "door.txt", [*ROWS, (8, 9, 44, 2, 14, 32)])
    path = fcformer.link(site, embed_colors).path
    assert [(row["track"], row["person"]) for row in read_csv(path / "people.csv")] == [("1", "Ana"), ("9", "Ana")]


def test_names_are_shared_between_videos(site):
    shutil.copy(site / "door.avi", save_tracks(site / "hall.txt", TRUE_ROWS).with_suffix(".avi"))
    (site / "people.csv").write_text("sequence,track,person\ndoor,2,4\nhall,2,Bo\nhall,3,4")
    path = fcformer.link(site, embed_colors, cross_video=True).path
    assert read_tracks(path / "hall.txt").ids[:8].tolist() == [1, 9, 2, 4, 5, 6, 7, 8]
    assert len(set(find_data(path, "all").query.ids)) == 9


def test_part_visibilities_scale_sample_weights(site, monkeypatch):
    model = fcformer.load(embed_colors)
    (source,) = read_sequences(site, None)
    expected_weights = embed_boxes(source, source.boxes, model)[0].weights
    expected_weights[source.boxes.tracks == 1] /= 4

    def iter_descriptors(crops):
        features = embed_colors(crops)
        yield Descriptors(features, 1 - features[:, [1]] * [1, 0])  # the second pedestrian's upper half is occluded

    monkeypatch.setattr(model, "iter_descriptors", iter_descriptors)
    assert embed_boxes(source, source.boxes, model)[0].weights == pytest.approx(expected_weights)


def test_output_of_trained_run_serves_eval_search_and_train(project, run):
    # Four groups of three tracks that are visible together.
    tracks = {index + 1: (index, index % 3, index // 3 * 6 + 1, index // 3 * 6 + 6) for index in range(12)}
    save_sequence(project.root / "site" / "door.avi", tracks)
    identity_count = project.run_json(f"fcformer link site --model {run} --strictness 10")["identity_count"]
    assert identity_count == 12
    assert project.run_json(f"fcformer eval {run} --data linked") == project.run_json(
        f"fcformer eval {run} --data site"
    )
    search = project.run_json(f"fcformer search {run} linked/door.avi#track=1 --gallery linked")
    assert (search["gallery"], search["tracks"]) == (72, 12)
    training = project.run_json(
        f"fcformer train --from {run} --data linked --set epochs=1 --set stage_steps=0 --no-report"
    )
    assert training["before_and_after"]["new_data"]["gallery"] == 24


def test_name_that_is_not_utf8_is_refused(site):
    for file in list(site.iterdir()):
        file.rename(file.with_stem("T\udcfcr"))
    with pytest.raises(InputError, match="UTF-8"):
        fcformer.link(site, embed_colors)


def test_copies_of_mot17_give_readable_data_set(site):
    for name in ("MOT17-02-DPM", "MOT17-02-FRCNN"):
        shutil.copy(site / "door.avi", save_tracks(site / f"{name}.txt", ROWS).with_suffix(".avi"))
    assert len(set(find_data(fcformer.link(site, embed_colors, cross_video=True).path, "all").query.ids)) == 8


def test_one_track_is_unchanged(site):
    assert link_text(site, "1,7,14,2,14,32,1\n2,7,18,2,14,32,1") == ["1,1,14,2,14,32,1", "2,1,18,2,14,32,1"]


def test_unselected_class_is_not_linked(site):
    (site / "seqinfo.ini").write_text("[Sequence]\nclassNames=0:person, 1:cart\nclasses=person")
    lines = link_text(site, "\n".join(",".join(map(str, (*row, 1, int(row[1] in (1, 9))))) for row in ROWS))
    assert [int(line.split(",")[1]) for line in lines] == [row[1] for row in ROWS]
    assert len(set(find_data(site.parent / "linked", "all").query.ids)) == 7


@pytest.mark.parametrize(("first_image", "first_frame"), [(1, 1), (101, 1), (1, 0)])
def test_frame_directory_is_scored_against_its_truth(tmp_path, first_image, first_frame):
    sequence = tmp_path / "train" / "0007"
    (sequence / "img1").mkdir(parents=True)
    for number, frame in enumerate(render_frames(), first_image):
        Image.fromarray(frame).save(sequence / "img1" / f"{number:06}.bmp")
    (sequence / "seqinfo.ini").write_text(f"[Sequence]\nframeRate={FRAME_RATE}\nfirstFrame={first_frame}")
    save_tracks(sequence / "gt" / "gt.txt", TRUE_ROWS)
    save_tracks(sequence / "tracker.txt", [(frame + first_frame - 1, *row) for frame, *row in ROWS])
    for _ in range(2):  # the second call replaces the symlink, and does not read the first's output
        result = fcformer.link(tmp_path, embed_colors, tmp_path / "linked", force=True)
    (summary,) = result.sequences
    assert summary.scores == {
        "before": {"IDF1": pytest.approx(200 * 149 / 317), "switches": 1},
        "after": {"IDF1": 100, "switches": 0},
    }
    assert len(list((sequence / "img1").iterdir())) == 20
    for path in (result.path, result.path / "0007.txt"):
        assert find_data(path, "all").query.frame_metadata["seconds"].max() == (first_image + 18) / FRAME_RATE
    assert read_tracks(result.path / "0007.txt").frames[-3:].tolist() == list(OCCLUDED_FRAMES)


@pytest.mark.parametrize("cross_video", [False, True])
def test_identities_are_shared_only_on_request(site, cross_video):
    save_video(site / "later" / "door.avi", render_frames(COLORS[::-1]), FRAME_RATE)
    save_tracks(site / "later" / "door.txt", TRUE_ROWS)
    path = fcformer.link(site, embed_colors, cross_video=cross_video).path
    expected = list(range(8, 0, -1) if cross_video else range(9, 17))
    assert read_tracks(path / "later" / "door.txt").ids[:8].tolist() == expected
    assert len(set(find_data(path, "all").query.ids)) == (8 if cross_video else 16)


@pytest.mark.parametrize(
    "text",
    ["", "1,-1,14,2,14,32,1", "1,1,14,2,14,32,1\n" * 9, "".join(f"{frame},1,14,2,14,32,1\n" for frame in range(1, 99))],
)
def test_invalid_tracks_are_named_and_leave_no_output(site, text):
    with pytest.raises(InputError, match=r"door\.(txt|avi)"):
        link_text(site, text)
    assert [path.name for path in site.parent.iterdir()] == ["site"]


def test_interruption_keeps_previous_output(site, monkeypatch):
    path = fcformer.link(site, embed_colors).path
    files = {file: file.read_bytes() for file in path.iterdir()}

    def raise_interrupt(directory):
        raise KeyboardInterrupt

    monkeypatch.setattr(output, "write_manifest", raise_interrupt)
    for target in (path, site.parent / "other"):
        with pytest.raises(KeyboardInterrupt):
            fcformer.link(site, embed_colors, target, interpolate=False, force=True)
    assert {file: file.read_bytes() for file in path.iterdir()} == files
    assert not (site.parent / "other").exists()


def test_input_directory_is_never_replaced(site):
    with pytest.raises(InputError, match="site"):
        fcformer.link(site, embed_colors, site, force=True)


def test_command_uses_default_model(site, monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create_model(name))
    save_tracks(site.parent / "truth.txt", TRUE_ROWS)
    result = CliRunner().invoke(fcformer.cli.main, ["link", "site", "--truth", "truth.txt", "--json"])
    summary = json.loads(result.stdout)
    assert summary["path"] == "linked"
    assert summary["sequences"][0]["scores"]["before"]["switches"] == 1
    assert default_model.load_default_model().embed([create_background()]).shape == (1, 704)


def test_failed_download_names_the_alternative(site, monkeypatch):
    def fail_download(name, **options):
        raise ConnectionError

    monkeypatch.setattr(timm, "create_model", fail_download)
    result = CliRunner().invoke(fcformer.cli.main, ["link", "site"])
    assert result.exit_code == 1
    assert default_model.BACKBONE in result.stderr
    assert "--model" in result.stderr
    assert not (site.parent / "linked").exists()
