from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcformer_io import InputError
from fcformer_io.annotations import yolo
from fcformer_io.annotations.instance import ImageEdit, Instance, InstanceEdit, encode_raw
from fcformer_io.annotations.yolo_config import YoloConfig, find_config
from fcformer_io.annotations.yolo_layout import YoloLayout, infer_layout

BOX = "0 0.25 0.5 0.125 0.5"
TRIANGLE = "0 0.1 0.1 0.6 0.1 0.1 0.7"
PENTAGON = "0 0.1 0.2 0.5 0.1 0.6 0.4 0.4 0.8 0.1 0.7"
ROTATED = "0 0.5 0.4 0.6 0.42 0.58 0.6 0.48 0.58"
QUADRILATERAL = "0 0.1 0.1 0.6 0.1 0.3 0.7 0.2 0.6"
POSE_2D = f"{BOX} 0.25 0.3 0.2 0.6 0.3 0.7"
POSE_3D = f"{BOX} 0.25 0.3 2 0 0 0 0.3 0.7 1"


def infer(lines, **settings):
    return infer_layout(YoloConfig(Path("data.yaml"), {}, **settings), lines)


@pytest.mark.parametrize(
    ("lines", "task", "has_confidence"),
    [
        ([BOX], "detect", False),
        ([f"{BOX} 0.8"], "detect", True),
        ([f"{BOX} 3", BOX], "detect", False),
        ([f"{BOX} 0.8 1", f"{BOX} 0.7 2"], "detect", True),
        ([f"{BOX} 0.8 1", f"{BOX} 0.7"], "detect", True),
        ([TRIANGLE, PENTAGON, BOX], "segment", False),
        ([f"{TRIANGLE} 0.8 1", f"{PENTAGON} 0.8 5"], "segment", True),
        ([PENTAGON, "0 0.1 0.1 0.6 0.1 0.1 1"], "segment", False),
        ([ROTATED], "obb", False),
        ([f"{ROTATED} 0.8 12"], "obb", True),
    ],
)
def test_layout_is_inferred_from_all_rows(lines, task, has_confidence):
    assert infer(lines) == YoloLayout(task, has_confidence)


@pytest.mark.parametrize(
    ("line", "key", "settings", "coordinate_count"),
    [
        (f"{BOX} 0.8 1", "save_conf", {"has_confidence": True}, 4),
        (f"{BOX} 0.8 1", "save_conf", {"has_confidence": False}, 6),
        (POSE_2D, "kpt_shape", {"task": "pose", "keypoint_shape": (3, 2)}, 10),
        (POSE_3D, "kpt_shape", {"task": "pose", "keypoint_shape": (3, 3)}, 13),
        (f"{POSE_2D} 0.9 4", "kpt_shape", {"task": "pose", "keypoint_shape": (3, 2)}, 10),
        (QUADRILATERAL, "task: obb", {"task": "obb"}, 8),
    ],
)
def test_ambiguous_rows_name_the_key_that_settles_them(line, key, settings, coordinate_count):
    with pytest.raises(InputError, match=f"data.yaml, add.*{key}"):
        infer([line] * 3)
    assert infer([line] * 3, **settings).count_coordinates(yolo.summarize_row(line)) == coordinate_count


def test_added_row_has_the_columns_of_the_others(tmp_path):
    lines = {tmp_path / "a.txt": [f"{BOX} 0.8 7"], tmp_path / "b.txt": [f"{BOX} 0.6 9"]}
    (dataset,) = yolo.read_datasets(lines, tmp_path)
    addition = InstanceEdit(Instance(None, 2, encode_raw([[0, 0, 50, 0, 50, 20]]), (0, 0, 50, 20)), 1)
    track_ids = []
    for labels in dataset.labels:
        edits = [InstanceEdit(instance, 1) for instance in labels.read_instances(100, 200)]
        content = labels.encode_edit(ImageEdit(edits, [addition], np.zeros((100, 200), bool), tmp_path, False))
        first, second = content.decode().splitlines()
        assert first == labels.lines[0]
        assert list(map(float, second.split()[:6])) == [2, 0.125, 0.1, 0.25, 0.2, 1]
        track_ids.append(int(second.split()[6]))
    assert 9 < track_ids[0] < track_ids[1]


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ({"a.yaml": "lr0: 0.01", "b.yml": "names: [no, 7]\nmade: 2020-13-40"}, {0: "no", 1: "7"}),
        ({"model.yaml": "nc: 80\nbackbone: []", "site.yaml": "names:\n  3: car"}, {3: "car"}),
        ({"data.yaml": "nc: 1\nnames:\nkpt_shape:", "voc.names": "dog\n"}, {0: "dog"}),
        ({"data.yaml": "train: images\rnames: [car]", "old.yaml": "names: [bus]"}, {0: "car"}),
    ],
)
def test_config_is_found_by_its_keys(tmp_path, files, names):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert find_config([tmp_path]).names == names


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.yaml": "names: [car]", "b.yaml": "names: [bus]"}, "a.yaml, .*b.yaml differ"),
        ({"data.yaml": "names: [car]\ntask: pose"}, "no kpt_shape"),
        ({"data.yaml": "names: " + "[" * 2000}, "Cannot read .*data.yaml"),
    ],
)
def test_invalid_config_is_rejected(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        find_config([tmp_path])


@given(
    st.lists(st.lists(st.sampled_from(["0", "1", "2", "0.5", "0.25", "nan", "x", "9" * 30]), min_size=4, max_size=13))
)
def test_rows_are_rejected_or_written_back_unchanged(rows):
    lines = [" ".join(["0", *row]) for row in rows]
    try:
        labels = yolo.YoloLabels(Path("a.txt"), infer(lines), lines)
        edits = [InstanceEdit(instance, 1) for instance in labels.read_instances(30, 40)]
    except InputError:
        return
    content = labels.encode_edit(ImageEdit(edits, [], np.zeros((30, 40), bool), Path(), False))
    assert content.decode().splitlines() == lines
