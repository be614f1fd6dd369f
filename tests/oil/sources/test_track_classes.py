"""Tests of which rows of a tracks file become candidates, and of their classes."""

import pytest
from support.boxes import create_background, save_tracks, save_video

from fcformer_io import InputError
from fcformer_io.exclusions import collect_exclusions, summarize_exclusions
from fcformer_io.tracks import find_recordings
from oil.candidates import Rejections
from oil.classes import ClassTable
from oil.source import Source
from oil.sources.mot import read_recordings


def write_sequence(directory, row_suffixes):
    """Write a one-frame video with one track for each of `row_suffixes`, the columns after the box."""
    save_video(directory / "gate.avi", [create_background()])
    save_tracks(
        directory / "gate.txt",
        [(1, index, 60 * index + 10, 20, 40, 90, suffix) for index, suffix in enumerate(row_suffixes)],
        "",
    )


def read_classes(root):
    """Return the candidates' classes, and the reason and the class of each exclusion."""
    source = Source(str(root), ClassTable([], None, allow_new_classes=True), Rejections(), has_segmenter=True)
    with collect_exclusions():
        read_recordings(source, find_recordings(root), root / "cache")
        exclusions = summarize_exclusions().get("excluded", [])
    assert list(source.rejections.problems) == [entry["message"] for entry in exclusions]
    names = sorted(candidate.annotation.category_id for candidate in source.candidates)
    return names, [(entry["reason"], entry["class_name"]) for entry in exclusions]


def test_mot17_vehicles_and_static_pedestrians_are_candidates(tmp_path):
    write_sequence(tmp_path, ["1,1,0.9", "0,1,0.9", "0,3,0.9", "0,5,0.9", "0,7,0.9", "0,12,0.9"])
    names, exclusions = read_classes(tmp_path)
    assert names == ["car", "motorcycle", "pedestrian", "pedestrian"]
    assert exclusions == [("class", "reflection"), ("ignored", None)]


def test_visdrone_requires_class_names(tmp_path):
    write_sequence(tmp_path, ["1,4,0,0", "1,4,0,1"])
    with pytest.raises(InputError, match="classNames"):
        read_classes(tmp_path)
    (tmp_path / "seqinfo.ini").write_text("[Sequence]\nclassNames=visdrone")
    assert read_classes(tmp_path) == (["car", "car"], [])


def test_validation_sequences_give_no_candidates(tmp_path):
    write_sequence(tmp_path / "train", ["1,3,1"])
    write_sequence(tmp_path / "val", ["1,1,1"])
    assert read_classes(tmp_path) == (["car"], [("test_split", None)])
    assert read_classes(tmp_path / "val") == (["pedestrian"], [])


def test_read_recordings_rejects_xyxy_boxes(tmp_path):
    write_sequence(tmp_path, [])
    save_tracks(tmp_path / "gate.txt", [(1, 1, 250, 100, 290, 200)])
    with pytest.raises(InputError, match="frame,id,x1,y1,x2,y2"):
        read_classes(tmp_path)
