"""Rows, classes and videos are read as their formats define them, or are reported, or are refused."""

import json
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.boxes import save_tracks, save_video
from support.videos import RATE, render_tracks

import fcformer
from fcformer.cli import main
from fcformer_io import InputError
from fcformer_io.annotations.mot import read_tracks
from fcformer_io.reid import find_data
from fcformer_io.reid.reader import CropReader
from fcformer_io.reid.sequences import ReidSequence, compute_occlusion_ratios
from fcformer_io.tracks import Recording

FRAMES, ROWS = render_tracks()
HEADER = ("frame", "id", "left", "top", "width", "height")


@pytest.fixture(scope="module")
def source_video(tmp_path_factory):
    return save_video(tmp_path_factory.mktemp("source") / "door.avi", FRAMES, RATE)


@pytest.fixture
def write_site(tmp_path, cache, source_video):
    """A function that writes `door.avi`, its tracks and its settings, and returns their directory."""

    def write(rows=ROWS, settings_text="", name="site"):
        directory = save_tracks(tmp_path / name / "door.txt", rows, "").parent
        shutil.copy(source_video, directory)
        if settings_text:
            (directory / "seqinfo.ini").write_text(f"[Sequence]\n{settings_text}\n")
        return directory

    return write


def append_columns(first_tail, second_tail):
    """Return `ROWS` with `first_tail` after tracks 1 to 3 (48 rows), and `second_tail` after 4 and 5 (24 rows)."""
    return [(*row, first_tail if row[1] <= 3 else second_tail) for row in ROWS]


def read_track_ids(path):
    return "".join(sorted(set(find_data(path, "all").query.tracks)))


def count_exclusions(path, protocol="all"):
    return {(entry.reason, entry.class_name): entry.row_count for entry in find_data(path, protocol).exclusions}


@pytest.mark.parametrize(
    ("first_tail", "second_tail", "numbering"),
    [
        ("1,1,0,0", "1,4,0,1", "visdrone"),
        ("0.9,1,-1,-1", "0.9,4,-1,-1", "visdrone"),
        ("0.9,1,0", "0.8,3,1", "boxmot"),
        ("0.9,1", "0.9,0", "1:person, 0:car"),
        ("1,1,1", "1,20,1", "1:person, 20:car"),
    ],
)
def test_ambiguous_numbering_requires_class_names(write_site, first_tail, second_tail, numbering):
    rows = append_columns(first_tail, second_tail)
    with pytest.raises(InputError, match=r"ambiguous.*classNames=.*seqinfo\.ini"):
        read_track_ids(write_site(rows))
    site = write_site(rows, f"classNames={numbering}")
    assert read_track_ids(site) == "123"
    assert count_exclusions(site) == {("class", "car"): 24}


def test_class_names_none_reads_world_coordinates_as_one_class(write_site):
    assert read_track_ids(write_site(append_columns("1,3,7,0", "1,12,5,0"), "classNames=none")) == "12345"


@pytest.mark.parametrize("tails", [("person", "car"), (0, 2)])
def test_class_in_seventh_column_requires_header(write_site, tails):
    with pytest.raises(InputError, match="frame,id,left,top,width,height,class"):
        read_track_ids(write_site(append_columns(*tails)))
    assert read_track_ids(write_site([(*HEADER, "class"), *append_columns(*tails)])) == "123"


@pytest.mark.parametrize(("first_class", "expected"), [(0, "123"), (2, "45"), (1, None)])
def test_labels_file_names_tracker_classes_only_if_offset_is_certain(write_site, first_class, expected):
    site = write_site(append_columns(f"0.9,{first_class},-1,-1", f"0.9,{first_class + 1},-1,-1"))
    (site / "labels.txt").write_text("person\ncart\nperson\n")
    if expected is None:
        with pytest.raises(InputError, match="classNames"):
            read_track_ids(site)
    else:
        assert read_track_ids(site) == expected


def test_classes_setting_selects_by_name_or_number(write_site):
    rows = [(*HEADER, "class"), *append_columns("customer", "staff")]
    with pytest.raises(InputError, match=r"\b48\D+'customer', 24\D+'staff'.*classes="):
        read_track_ids(write_site(rows))
    assert read_track_ids(write_site(rows, "classes=Staff")) == "45"
    assert read_track_ids(write_site(rows, "classes=all")) == "12345"
    assert read_track_ids(write_site(append_columns("0.9,5,-1", "0.9,7,-1"), "classes=7")) == "45"
    with pytest.raises(InputError, match="classes=guard"):
        read_track_ids(write_site(rows, "classes=guard"))


def test_per_class_track_ids_are_not_merged(write_site):
    rows = [(*HEADER, "class"), *append_columns("customer", "customer"), (*ROWS[0], "staff")]
    with pytest.raises(InputError, match=r"\b74\b.*door\.txt.*classes="):
        read_track_ids(write_site(rows, "classes=all"))


def test_interpolated_rows_take_class_of_their_track(write_site):
    rows = [(*row, 0.9, -1 if row[0] % 2 else 2 * (row[1] > 3), -1, -1) for row in ROWS]
    assert count_exclusions(write_site(rows)) == {("class", "car"): 24}


def test_mot17_flag_applies_only_to_pedestrians(write_site):
    rows = append_columns("1,1,0.9", "0,3,0.9")
    rows += [(1, 8, 5, 5, 20, 40, "0,1,0.9"), (1, 9, 5, 5, 20, 40, "0,7,0.9")]
    expected = {("class", "car"): 24, ("class", "static person"): 1, ("ignored", None): 1}
    assert count_exclusions(write_site(rows)) == expected
    assert read_track_ids(write_site(rows, "classes=car")) == "45"


def test_cvat_ignored_flag_applies_to_every_class(write_site):
    site = write_site([*append_columns("1,2,1.0", "0,2,1.0")])
    (site / "labels.txt").write_text("cart\nperson")
    assert count_exclusions(site) == {("ignored", None): 24}


@pytest.mark.parametrize(
    ("tails", "settings_text", "expected"),
    [(("1,1,1.0", "1,1,0.0"), "", [0, 0.25]), (("1,1,0,1", "1,1,0,2"), "classNames=visdrone", [0.25, 0.75])],
)
def test_occlusion_flags_leave_boxes_as_queries(write_site, tails, settings_text, expected):
    queries = find_data(write_site(append_columns(*tails), settings_text), "all").query
    assert len(queries) == len(ROWS)
    assert queries.frame_metadata["occlusion_ratio"].tolist() == [expected[row[1] > 3] for row in ROWS]


def test_occluded_and_junk_rows_are_counted(write_site):
    site = write_site([(*row, 1, 1, {1: 0.3, 4: 0}.get(row[1], 1)) for row in ROWS])
    (site / "people.csv").write_text("track,person\n3,-1\n")
    assert count_exclusions(site) == {("occluded", None): 12, ("junk", None): 12}


@pytest.mark.parametrize("first_frame", [0, 1000])
def test_first_frame_setting_shifts_rows(write_site, first_frame):
    rows = [(row[0] - 1 + first_frame, *row[1:]) for row in ROWS if row[0] > 3]
    queries = find_data(write_site(rows, f"firstFrame={first_frame}"), "all").query
    assert [path.frame for path in queries.paths] == [row[0] for row in ROWS if row[0] > 3]


def test_images_from_zero_require_first_frame(tmp_path, cache):
    (tmp_path / "img1").mkdir()
    for index in range(4):
        Image.fromarray(FRAMES[index]).save(tmp_path / "img1" / f"{index}.bmp")
    save_tracks(tmp_path / "gt.txt", [(2, 1, 5, 5, 20, 40)])
    with pytest.raises(InputError, match="firstFrame=0"):
        read_track_ids(tmp_path)
    for first_frame, expected in ((0, "2.bmp"), (1, "1.bmp")):
        (tmp_path / "seqinfo.ini").write_text(f"[Sequence]\nfirstFrame={first_frame}")
        assert find_data(tmp_path, "all").query.paths[0].name.startswith(expected)


def test_nearest_file_and_video_section_have_priority(write_site):
    site = write_site(append_columns("0.9,1,-1", "0.9,3,-1"))
    (site.parent / "seqinfo.ini").write_text("[Sequence]\nclassNames=boxmot\nclasses=car")
    assert read_track_ids(site) == "45"
    (site / "seqinfo.ini").write_text("[door]\nclasses=person\n[Sequence]\nclasses=all\n[yard]\nclasses=dog")
    assert read_track_ids(site) == "123"


@pytest.mark.parametrize(
    ("settings_text", "message"),
    [
        ("first_frame=0", "'first_frame'.*'firstFrame'"),
        ("firstFrame=one", "firstFrame in .* is 'one'"),
        ("frameRate=0", "frameRate in .* is '0'"),
        ("classNames=person, car", "classNames .* 'person, car'"),
        ("classes", "Cannot read .*seqinfo.ini"),
    ],
)
def test_invalid_setting_is_named(write_site, settings_text, message):
    with pytest.raises(InputError, match=message):
        read_track_ids(write_site(append_columns("0.9,0,-1", "0.9,2,-1"), settings_text))


def test_skipped_videos_and_tracks_files_are_named(write_site, tmp_path):
    write_site(name="all/monday")
    (write_site(name="all/tuesday") / "door.txt").write_text("")
    write_site(name="all/a/b/c/d")
    save_tracks(tmp_path / "all/monday/yard.txt", ROWS)
    exclusions = find_data(tmp_path / "all").exclusions
    assert {entry.file.relative_to(tmp_path / "all").as_posix(): entry.reason for entry in exclusions} == {
        "a/b/c/d/door.avi": "too_deep",
        "monday/yard.txt": "unpaired_tracks",
        "tuesday/door.avi": "no_tracks",
    }


def test_video_among_images_is_named(write_site, run, tmp_path):
    site = write_site(rows=[])
    Image.fromarray(FRAMES[0]).save(site / "a.png")
    result = fcformer.embed(run, site, tmp_path / "a.npz")
    assert [entry["file"] for entry in result["excluded"]] == [str(site / "door.avi")]


@pytest.mark.parametrize(("train_name", "test_name"), [("train", "val"), ("MOT-train", "MOT-test-dev"), ("a", "val")])
def test_validation_directory_is_test_split(write_site, tmp_path, train_name, test_name):
    write_site(name=f"all/{train_name}")
    test_site = write_site(name=f"all/{test_name}")
    save_video(test_site / "door.avi", [255 - frame for frame in FRAMES], RATE)
    dataset = find_data(tmp_path / "all").with_all_identities_tested()
    assert Counter(dataset.train.cameras) == {f"{train_name}/door.avi": len(ROWS)}
    assert Counter(dataset.query.cameras) == {f"{test_name}/door.avi": len(ROWS)}
    assert set(dataset.get_fingerprint().split()).isdisjoint(
        find_data(test_site / "door.avi").get_fingerprint().split()
    )
    assert len(find_data(tmp_path / "all", "all").query) == 2 * len(ROWS)


def test_same_name_videos_have_distinct_identities(write_site, tmp_path):
    monday = write_site(name="all/monday")
    tuesday = write_site(name="all/tuesday")
    (tuesday / "people.csv").write_text("track,person\n1,Ana\n")
    assert CropReader().read_paths([monday, tuesday / "door.avi"]) == CropReader().read_paths([tmp_path / "all"])
    assert {crop.camera for crop in CropReader().read_paths([monday, monday / "door.avi"])} == {"door"}
    second_tracks = save_tracks(monday / "botsort.txt", ROWS)
    assert len({crop.identity for crop in CropReader().read_paths([monday / "door.txt", second_tracks])}) == 10


def test_same_name_videos_in_two_embeddings_files_do_not_match(write_site, run, tmp_path):
    files = []
    for name in ("monday", "copy", "tuesday"):
        site = write_site(name=name)
        if name == "tuesday":
            save_video(site / "door.avi", [255 - frame for frame in FRAMES], RATE)
        files.append(fcformer.embed(run, site, tmp_path / f"{name}.npz")["path"])
    assert fcformer.score_embeddings(files[0], files[1]) == fcformer.score_embeddings(files[0], files[0])
    with pytest.raises(InputError, match="No query can be scored"):
        fcformer.score_embeddings(files[0], files[2])


@pytest.mark.parametrize(
    "arguments",
    [
        "check {site} -o {output}.png",
        "eval {run} --data {site}",
        "embed {run} {site} -o {output}.npz",
        "search {run} {site}/door.avi#track=1 --gallery {site} -o {output}.png",
        "calibrate {run} --data {site} --fmr 0.2 --no-occluded -o {output}.json",
        "train --data {site} --library {library} --recipe tiny --set optim.epochs=0 --set recovery.stage_steps=0 "
        "--set batch.people=2 --no-report -o {output}",
    ],
    ids=lambda arguments: arguments.split()[0],
)
def test_every_command_reports_exclusions(write_site, run, library, tmp_path, arguments):
    site = write_site([*append_columns("0.9,0,-1,-1", "0.9,0,-1,-1"), (1, 9, 380, 5, 30, 20, "0.9,16,-1,-1")])
    command = arguments.format(site=site, run=run, library=library.path, output=tmp_path / "output")
    result = CliRunner().invoke(main, [*command.split(), "--json"])
    assert result.exit_code == 0, result.output
    (entry,) = json.loads(result.stdout)["excluded"]
    assert (entry["file"], entry["class_name"], entry["row_count"]) == (str(site / "door.txt"), "dog", 1)
    assert command.startswith("check") or entry["message"] in result.stderr


DEFECTS = {
    "malformed": ["1,7,5,x,20,40,1,0,-1,-1", "1.5,7,5,5,20,40,1,0,-1,-1", "1,7,1,005,5,20,40,1,0,-1,-1", "Total,72"],
    "untracked": ["1,-1,5,5,20,40,1,0,-1,-1"],
    "class": ["1,7,5,5,20,40,1,2,-1,-1"],
    "ignored": ["1,7,5,5,20,40,0,0,-1,-1"],
    "duplicate": ["1,1,5,5,20,40,1,0,-1,-1"],
    "invalid_box": ["2,8,900,5,20,40,1,0,-1,-1"],
    "missing_frame": ["99,7,5,5,20,40,1,0,-1,-1"],
}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([(reason, line) for reason in DEFECTS for line in DEFECTS[reason]]), unique=True))
def test_excluded_rows_are_counted_once(source_video, tmp_path_factory, defects):
    file = save_tracks(tmp_path_factory.mktemp("tracks") / "door.txt", ROWS, ",1,0,-1,-1")
    file.write_text(file.read_text() + "\n".join(line for _, line in defects))
    sequence = ReidSequence("door", Recording(source_video, file))
    assert len(sequence.create_crops({})) == len(ROWS)
    assert {entry.reason: entry.row_count for entry in sequence.exclusions} == Counter(reason for reason, _ in defects)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 120), st.sampled_from([*',;"\t\n\0#-. ', "1e308", "nan", "x", "9" * 30]))))
@pytest.mark.filterwarnings("error", "ignore::hypothesis.errors.HypothesisWarning")  # see pyproject.toml
def test_corrupted_tracks_raise_only_input_error(source_video, tmp_path_factory, insertions):
    text = "".join(f"{frame},1,5,5,20,40,1,1,0.5\n" for frame in range(1, 6))
    for position, insertion in insertions:
        text = text[:position] + insertion + text[position:]
    file = tmp_path_factory.mktemp("tracks") / "door.txt"
    file.write_text(text)
    try:
        sequence = ReidSequence("door", Recording(source_video, file))
        crops = sequence.create_crops({})
    except InputError:
        return
    assert len(crops) + sum(entry.row_count for entry in sequence.exclusions) == len(sequence.tracks.frames)


def test_unclosed_quote_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text('1,1,5,5,20,40\n\n2,1,"5,5,20,40\n3,1,5,5,20,40\n')
    with pytest.raises(InputError, match=r"a\.txt\D+3\D+quote"):
        read_tracks(tmp_path / "a.txt")


@pytest.mark.parametrize("row", ["2;1;1.270;5,5;20;40", "2;1;1,270;5.5;20;40"])
def test_thousands_separator_is_refused(tmp_path, row):
    (tmp_path / "a.txt").write_text(f"1;1;5;5;20;40\n{row}\n")
    with pytest.raises(InputError, match=r"Line 2 .* thousands"):
        read_tracks(tmp_path / "a.txt")


def test_titles_are_skipped_and_specific_headers_have_priority(tmp_path):
    header = "id;frame;class_id;class_name;tracker_id;x (px);y (px);w;h"
    (tmp_path / "a.csv").write_text(f"Tracks, Monday\n;;;\n{header}\n0;3;16;dog;7;5,5;6;20;40\n;;;\n")
    tracks = read_tracks(tmp_path / "a.csv")
    assert np.column_stack([tracks.frames, tracks.ids, tracks.boxes]).tolist() == [[3, 7, 5.5, 6, 20, 40]]
    assert (list(tracks.classes.names.values()), tracks.line_numbers.tolist()) == (["dog"], [4])


def test_occlusion_memory_is_bounded():
    boxes = np.column_stack([np.zeros(2000), np.arange(2000) / 1000, np.full((2000, 2), 64)])
    tracemalloc.start()
    ratios = compute_occlusion_ratios(boxes, 100, 100)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert ratios.tolist() == [1] * 1999 + [0]
    assert peak_bytes < 40 * 2**20


def test_frame_over_box_limit_is_refused(write_site):
    with pytest.raises(InputError, match=r"\b2,001\b.*\b2,000\b"):
        read_track_ids(write_site([(1, track, 5, 5, 20, 3) for track in range(2001)]))


def test_visdrone_header_gives_class_and_occlusion(write_site):
    header = (
        "frame_index,target_id,bbox_left,bbox_top,bbox_width,bbox_height,score,object_category,truncation,occlusion"
    )
    rows = [(header,), *append_columns("1,1,0,1", "1,4,0,0")]
    with pytest.raises(InputError, match="classNames"):
        read_track_ids(write_site(rows))
    queries = find_data(write_site(rows, "classNames=visdrone"), "all").query
    assert set(queries.tracks) == set("123")
    assert set(queries.frame_metadata["occlusion_ratio"]) == {0.25}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("frame,id,x1,y1,x2,y2", (3, 7, 5, 6, 25, 46)),
        ("id,frame,x,y,w,h", (7, 3, 5, 6, 20, 40)),
        ("frame,id,x,y,w,h", (3, 7, 5, 6, 20, 40)),
        ("tracked on Monday", (3, 7, 5, 6, 20, 40)),
    ],
)
def test_savetxt_comment_header_names_columns(tmp_path, header, row):
    np.savetxt(tmp_path / "a.txt", [row], delimiter=",", header=header)
    tracks = read_tracks(tmp_path / "a.txt")
    assert np.column_stack([tracks.frames, tracks.ids, tracks.boxes]).tolist() == [[3, 7, 5, 6, 20, 40]]


@pytest.mark.parametrize("second_class", [4, 5])
@pytest.mark.parametrize("classes_setting", ["", "classes=pedestrian"])
def test_sequence_without_pedestrian_class_is_skipped(write_site, tmp_path, second_class, classes_setting):
    write_site(append_columns("1,1,0,0", "1,1,0,0"), name="all/street")
    highway = write_site(append_columns("1,4,0,0", f"1,{second_class},0,0"), name="all/highway")
    with pytest.raises(InputError, match="classNames"):
        read_track_ids(tmp_path / "all")
    (tmp_path / "all/seqinfo.ini").write_text(f"[Sequence]\nclassNames=visdrone\n{classes_setting}")
    dataset = find_data(tmp_path / "all", "all")
    assert set(dataset.query.cameras) == {"street/door.avi"}
    assert [(entry.file, entry.reason) for entry in dataset.exclusions] == [(highway / "door.avi", "class")]


def test_only_class_is_read_with_warning(write_site):
    dataset = find_data(write_site(append_columns("1,4,0,0", "1,4,0,0"), "classNames=visdrone"), "all")
    assert len(dataset.query) == len(ROWS)
    assert "'car'" in dataset.list_warnings()[0]


@pytest.mark.parametrize("path", ["..", ".", "sequences", "annotations/uav1.txt"])
def test_visdrone_layout_is_refused_with_working_hint(tmp_path, cache, path):
    root = tmp_path / "download/VisDrone2019-MOT-val"
    for name in ("uav1", "uav2"):
        save_tracks(root / f"annotations/{name}.txt", ROWS[:6], ",1,1,0,0")
        (root / "sequences" / name).mkdir(parents=True)
        for number in (1, 2):
            Image.fromarray(FRAMES[number - 1]).save(root / f"sequences/{name}/{number:07}.jpg")
    for read in (find_data, lambda path: CropReader().read_paths([path])):
        with pytest.raises(InputError, match="NAME/img1"):
            read(root / path)
    (tmp_path / "linked/uav1").mkdir(parents=True)
    (tmp_path / "linked/uav1/img1").symlink_to(root / "sequences/uav1")
    (tmp_path / "linked/uav1/gt.txt").symlink_to(root / "annotations/uav1.txt")
    assert read_track_ids(tmp_path / "linked") == "123"


def test_visdrone_layout_does_not_hide_other_data_set(tmp_path, market):
    save_tracks(tmp_path / "VisDrone2019-MOT-val/annotations/uav1.txt", ROWS)
    (tmp_path / "VisDrone2019-MOT-val/sequences/uav1").mkdir(parents=True)
    (tmp_path / "market").symlink_to(market)
    assert find_data(tmp_path).root == tmp_path / "market"
