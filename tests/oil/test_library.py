import pickle

import pytest

import oil
from fcformer_io import InputError


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: b"PK" + content, "not an occluder library"),
        (lambda content: content[:16], "damaged"),
        (lambda content: content[: len(content) // 2], "damaged"),
        (lambda content: content.replace(b'"height":', b'"height":1', 1), "damaged"),
        (lambda content: content[:8] + b"\x03" + content[9:], "format version 3"),
    ],
)
def test_open_rejects_damaged_or_newer_library(library, tmp_path, damage, message):
    (tmp_path / "bad.oil").write_bytes(damage(library.path.read_bytes()))
    with pytest.raises(InputError, match=message):
        oil.Library.open(tmp_path / "bad.oil")


def test_info_prints_class_and_license_tables(project):
    project.run_json("fcformer-oil build --coco coco --classes car,truck --force")
    assert project.run_command("fcformer-oil info").stdout.splitlines()[1:] == [
        "class  cut-outs",
        "car          30",
        "truck        30",
        "",
        "image license  cut-outs",
        "unknown              60",
    ]


def test_pickled_library_contains_only_path(library):
    pickled = pickle.dumps(library)
    assert len(pickled) < 500
    assert len(pickle.loads(pickled)) == 214


def test_unpickling_detects_rebuilt_library(project):
    pickled = pickle.dumps(oil.Library.open())
    project.run_json("fcformer-oil build --coco coco --size 7 --force")
    with pytest.raises(InputError, match="rebuilt"):
        pickle.loads(pickled)
