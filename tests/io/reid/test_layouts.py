"""Layout detection and labels of published data sets, directory trees and CSV files."""

import shutil
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from fcformer.metrics.cmc import find_unmatched_queries
from fcformer_io import InputError
from fcformer_io.reid import find_data

ZOE_NFD = unicodedata.normalize("NFD", "Zoë")


def create_files(root, names):
    for name in names.split() if isinstance(names, str) else names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def list_crop_names(count=20, crop_count=3):
    return [f"person{identity}/{index}.jpg" for identity in range(count) for index in range(crop_count)]


def format_labels(split):
    """Return `id:camera:track` for each crop of `split`, without trailing unknown fields."""
    return " ".join(":".join(row).rstrip(":") for row in zip(split.ids, split.cameras, split.tracks, strict=True))


@pytest.mark.parametrize(
    ("files", "train", "query", "gallery"),
    [
        (
            "bounding_box_train/0007_c2_f0046985.jpg query/0002_c3s1_1.jpg bounding_box_test/0000_c6s4_1.jpg "
            "bounding_box_test/0002_c1s1_000451_03.jpg.jpg bounding_box_test/0005_c12_f1.JPG gt_bbox/0009_c1s1_1.jpg "
            "bounding_box_test/-1_c1s1_000401_03.jpg bounding_box_test/._0002_c1s1_1.jpg query/Thumbs.db",
            "7:2", "2:3", "0:6 2:1 5:12",
        ),
        (
            "train/occluded_body_images/0012/a.jpg train/whole_body_images/0012/b.jpg "
            "test/occluded_body_images/0013/a.jpg test/whole_body_images/0013/a.jpg",
            "12 12", "13", "13",
        ),
        ("occluded_body_images/001/001_01.tif whole_body_images/001/001_01.tif", None, "1", "1"),
        ("occluded_body_images/001_002.jpg partial_body_images/9_1.jpg whole_body_images/001_1.jpg", None, "1", "1"),
        ("Probe/089.jpg Gallery/89.jpg partial_iLIDS_Probe_nocrop/001.jpg", None, "89", "89"),
        (f"Train/李/1.png query/Zoë/1.png gallery/{ZOE_NFD}/2.png gallery/-1/1.png", "李", "Zoë", "Zoë"),
        ("train/a/1.jpg test/query/b/1.jpg test/gallery/b/2.jpg", "a", "b", "b"),
        ("train/a/1.jpg query/b/1.jpg test/b/2.jpg val/c/1.jpg", "a", "b", "b"),
        ("train/a/day/walk/1.jpg val/b/cam1/t4/1.jpg val/b/cam2/1.jpg", "a::day/walk", "b:1:t4", "b:2"),
        ("train/0001/0001_c5s1_1.jpg test/Ana_c1_1.jpg test/Ana_c2_1.jpg", "1:5", "Ana:1", "Ana:2"),
    ],
)  # fmt: skip
def test_find_data_detects_layout_in_unpacked_archive(tmp_path, files, train, query, gallery):
    root = create_files(tmp_path / "archive" / "set", files)
    create_files(tmp_path / "__MACOSX", files)
    dataset = find_data(tmp_path)
    assert dataset.root == root
    assert dataset.name == "set"
    assert dataset.benchmark is None
    assert format_labels(dataset.query) == query
    assert format_labels(dataset.gallery) == gallery
    if train is None:
        assert dataset.get_fingerprint() is None
    else:
        assert format_labels(dataset.train) == train


@pytest.mark.parametrize("directories", [("train", "test"), ("mask_train_v2", "mask_test_v2")])
def test_msmt17_trains_on_val_and_prefixes_test_identities(tmp_path, directories):
    for number, name in enumerate(("train", "val", "query", "gallery"), 8):
        (tmp_path / f"list_{name}.txt").write_text(f"0000/0000_045_{number:02}_0303morning_0006_2.jpg 0\n")
        create_files(tmp_path / directories[number > 9], f"0000/0000_045_{number:02}_0303morning_0006_2.jpg")
    dataset = find_data(tmp_path)
    assert format_labels(dataset.train) == "0:8 0:9"
    assert format_labels(dataset.query) == "test-0:10"
    assert format_labels(dataset.gallery) == "test-0:11"
    assert all(path.is_file() for path in dataset.train.paths + dataset.gallery.paths)


def test_msmt17_rejects_malformed_list(tmp_path):
    create_files(tmp_path, "test/a.jpg")
    (tmp_path / "list_query.txt").write_text("a.jpg 0")
    with pytest.raises(InputError, match=r"list_query\.txt.*MSMT17"):
        len(find_data(tmp_path).query)


@pytest.fixture(params=[".", "Duke"])
def duke(tmp_path, request):
    """DukeMTMC-reID's directories, with Occluded-Duke's lists in its root or in the parent directory."""
    root = create_files(tmp_path / "Duke", "bounding_box_train/1_c1.jpg bounding_box_train/2_c1.jpg query/3_c1.jpg")
    create_files(root, "query/4_c1.jpg bounding_box_test/3_c2.jpg bounding_box_test/3_c3.jpg")
    for name, listed in {"train": "2_c1.jpg", "query": "3_c1.jpg\r\n3_c2.jpg", "gallery": "3_c2.jpg\n3_c3.jpg"}.items():
        (tmp_path / request.param / f"{name}.list").write_text(listed)
    return root


def test_listed_duke_takes_queries_from_gallery(duke):
    dataset = find_data(duke.parent)
    assert format_labels(dataset.train) == "2:1"
    assert dataset.query.paths == [duke / "query/3_c1.jpg", duke / "bounding_box_test/3_c2.jpg"]


def test_listed_duke_original_protocol_ignores_lists(duke):
    assert format_labels(find_data(duke, "original").query) == "3:1 4:1"


def test_listed_duke_rejects_missing_crop(duke):
    (duke / "query/3_c1.jpg").unlink()
    with pytest.raises(InputError, match=r"query\.list names .*3_c1\.jpg"):
        len(find_data(duke).query)


@pytest.fixture
def partial_reid(tmp_path):
    for kind in ("occluded", "partial", "whole"):
        create_files(tmp_path / f"{kind}_body_images", [f"{n // 5 + 1:03}_{n % 5:03}.jpg" for n in range(300)])
    return tmp_path


@pytest.mark.parametrize(
    ("protocol", "directory"), [(None, "occluded_body_images"), ("partial", "partial_body_images")]
)
def test_partial_reid_protocol_selects_queries(partial_reid, protocol, directory):
    dataset = find_data(partial_reid, protocol)
    assert dataset.benchmark == "Partial-REID"
    assert dataset.query.paths[0].parent.name == directory


def test_partial_reid_half_protocol_is_not_benchmark(partial_reid):
    half = find_data(partial_reid, "occluded-31-60")
    assert half.benchmark is None
    assert set(half.query.ids) == set(map(str, range(31, 61)))
    assert len(half.gallery) == 150


def test_find_data_suggests_similar_protocol(partial_reid):
    with pytest.raises(InputError, match=r"'partail'.*'partial'"):
        find_data(partial_reid, "partail")


def test_partial_reid_has_no_training_split(partial_reid):
    with pytest.raises(InputError, match=f"{partial_reid.name}.*`train`"):
        len(find_data(partial_reid).train)


@pytest.mark.parametrize(
    "files",
    [
        list_crop_names(),
        [*list_crop_names(), "Val/1.jpg", "check.png", "masks/person1/1.png"],
        [f"{identity}/track{track}/{index}.jpg" for identity in range(20) for track in (1, 2) for index in (1, 2)],
        [f"{identity:04}_c{camera}s1_{index}.jpg" for identity in range(20) for camera in (1, 2) for index in (1, 2)],
        [f"cam{camera}/{identity:04}_c{camera}_1.jpg" for identity in range(20) for camera in (1, 2)],
    ],
)
def test_automatic_split_is_independent_of_root_path(tmp_path, files):
    dataset = find_data(create_files(tmp_path / "here", files).parent)
    assert len(set(dataset.train.ids) | set(dataset.gallery.ids)) == 20 + ("Val/1.jpg" in files)
    assert set(dataset.train.ids).isdisjoint(dataset.gallery.ids)
    assert not find_unmatched_queries(dataset.query, dataset.gallery).any()
    assert "seeded split" in dataset.layout
    moved = find_data(dataset.root.rename(tmp_path / "there"))
    assert moved.get_fingerprint() == dataset.get_fingerprint()
    assert format_labels(moved.query) == format_labels(dataset.query)
    moved.train.paths[0].unlink()
    assert find_data(moved.root).get_fingerprint() != dataset.get_fingerprint()


def test_find_data_ignores_other_data_sets_in_data_root(tmp_path, monkeypatch, coco):
    monkeypatch.chdir(tmp_path)
    data_root = create_files(Path("data"), "library.oil README.md yolo/train/images/a.jpg yolo/test/images/b.jpg")
    shutil.copytree(coco, data_root / "coco")
    for name in list_crop_names(3, 2):
        Image.new("RGB", (400, 300)).save(create_files(data_root / "photos", [name]) / name)
    with pytest.raises(InputError, match=r"\bdata, .*README"):
        find_data()
    with pytest.raises(InputError, match="full frames"):
        find_data(data_root / "photos")
    create_files(data_root / "mine", list_crop_names())
    assert find_data().root == data_root / "mine"
    create_files(data_root / "yours", list_crop_names())
    with pytest.raises(InputError, match="data/mine, data/yours"):
        find_data()


@pytest.mark.parametrize("left", ["1,210", "1.210"])
def test_csv_box_that_may_have_thousands_separator_is_rejected(tmp_path, left):
    Image.new("L", (1400, 100)).save(tmp_path / "a.png")
    table = tmp_path / "train.csv"
    table.write_text(f"path;pid;x;y;w;h\na.png;1;10;20;30;60\na.png;1;{left};20;30;60\n")
    with pytest.raises(InputError, match=rf"3 .*train\.csv.* {left}"):
        len(find_data(table).train)
    table.write_text(table.read_text().replace(";10;", f";10{left[1]}25;"))  # shows that it is a decimal separator
    assert {path.box.left for path in find_data(table).train.paths} == {1, 10}


def test_find_data_reports_csv_beside_other_data_set(tmp_path):
    create_files(tmp_path, "library.oil Market/bounding_box_train/1_c1.jpg")
    (tmp_path / "mine.csv").write_text("path,id")
    with pytest.raises(InputError, match=r"mine\.csv, .*Market"):
        find_data(tmp_path)


def test_train_split_does_not_require_test_split(tmp_path):
    dataset = find_data(create_files(tmp_path / "a" / "train", list_crop_names(3)).parent)
    assert len(dataset.train) == 9
    assert len(find_data(dataset.root / "train").train) == 9
    with pytest.raises(InputError, match="`query` and `gallery`"):
        dataset.load_test_splits()


def test_test_split_does_not_require_train_split(tmp_path):
    dataset = find_data(create_files(tmp_path / "b" / "test", list_crop_names(3)).parent)
    assert len(dataset.query) == 3
    assert len(dataset.gallery) == 6
    assert dataset.get_fingerprint() is None


def test_find_data_ignores_symlink_to_ancestor(tmp_path):
    (create_files(tmp_path / "train", list_crop_names(2)) / "person0" / "again").symlink_to(tmp_path)
    assert len(find_data(tmp_path).train) == 6


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ("bounding_box_test/1_c1.jpg query/1_c2.jpg query/holiday.jpg", ".", r"identity of holiday\.jpg"),
        ("query/1.jpg gallery/1.jpg", ".", r"identity of 1\.jpg"),
        ("query/a/1.jpg gallery/a/2.jpg", "gallery", "only one split"),
        ("cam_a/1/1.jpg cam_a/2/1.jpg cam_b/1/1.jpg", ".", "cam_a, cam_b"),
        ("a/walk/1.jpg a/walk/2.jpg b/walk/1.jpg", ".", "in another track"),
        ("labels.xlsx", "labels.xlsx", "CSV UTF-8"),
        ("labels.csv", ".", r"why labels\.csv"),
        ("labels.csv", "label.csv", r"no file .*label\.csv"),
    ],
)
def test_find_data_rejects_invalid_directory(tmp_path, files, path, message):
    with pytest.raises(InputError, match=message):
        len(find_data(create_files(tmp_path, files) / path).query)


@pytest.fixture
def write_csv(tmp_path):
    create_files(tmp_path, ["x/a.jpg", "x/b.jpg", f"x/{ZOE_NFD}.jpg"])

    def write(text, encoding="utf-8", name="labels.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        "path,id,camera,track,split\nx/a.jpg,\uff17,1,,train\nx/Zoë.jpg,Zoë,2,3,train",
        "\ufeffFile Path; Person ID ;Cam;Tracklet;Set\r\n;;;;\r\nx\\a.jpg;7,0;01;-1;Train\r\n\r\n"
        "x\\Zoë.jpg;Zoë;2;3.0;TRAIN",
        'Our crops\n\nid\tsplit\tpid\ttrack_id\tcamera_id\timage\n1\ttrain\t"Zoë"\t3\t2\tx/Zoë.jpg\n'
        "2\ttraining\t007\tNaN\t1.0\t./x/a.jpg\t\n3\ttrain\t7\t\t1\tx/a.jpg\n4\ttrain\t-1\t\t1\tx/b.jpg",
    ],
)
def test_csv_layout_reads_spreadsheet_dialects(write_csv, text):
    file = write_csv(text)
    for dataset in (find_data(file), find_data(file.parent)):
        assert dataset.root == file
        assert dataset.name == "labels"
        assert format_labels(dataset.train) == "Zoë:2:3 7:1"
        assert all(path.is_file() for path in dataset.train.paths)


def test_csv_layout_infers_split_from_file_name(tmp_path, write_csv):
    for name, row in (("train", "x/a.jpg,1"), ("query", "x/b.jpg,2"), ("gallery", "x/Zoë.jpg,2")):
        write_csv(f"path,id\n{row}", name=f"{name}.csv")
    dataset = find_data(tmp_path)
    assert dataset.root == tmp_path
    assert format_labels(dataset.train) == "1"
    assert format_labels(dataset.gallery) == "2"


def test_csv_layout_infers_split_from_directories(tmp_path, write_csv):
    create_files(tmp_path, "train/a.jpg test/a.jpg test/b.jpg")
    dataset = find_data(write_csv("path,id\ntrain/a.jpg,1\ntest/a.jpg,2\ntest/b.jpg,2"))
    assert format_labels(dataset.train) == "1"
    assert format_labels(dataset.query) == "2"
    assert "seeded" not in dataset.layout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("x/a.jpg,1", "no header"),
        ("path,id", "lists no crops"),
        ("path,pid,person\nx/a.jpg,1,2", "'pid' and 'person'"),
        ("path,id\nx/a.jpg,1\nx/b.jpg,", "Line 3 .* has no id"),
        ("path,id\nx/a.jpg,Smith, Ann", "Line 2 .* more cells"),
        ('path,id\nx/a.jpg,"Ann\nx/b.jpg,Bo', "unclosed quote"),
        ("path,id\nx/a.jpg,1.23457E+11", r"Line 2 .* 1\.23457E\+11"),
        ("path,id\nx/a.jpg,1\nx/a.jpg,2", "Lines 2 and 3"),
        ("path,id,split\nx/a.jpg,1,train\nx/b.jpg,2,", "Line 3 .* has the split ''"),
        ("path,id\ny/a.jpg,1", r"a\.jpg on line 2"),
    ],
)
def test_csv_layout_rejects_invalid_file(write_csv, text, message):
    with pytest.raises(InputError, match=message):
        len(find_data(write_csv(text)).train)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_csv_layout_requires_utf8(write_csv, encoding):
    with pytest.raises(InputError, match=r"labels\.csv .* UTF-8"):
        len(find_data(write_csv("path,id\nx/a.jpg,Zoë", encoding)).train)
