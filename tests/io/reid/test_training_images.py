"""`find_training_images` never lists an image of a test identity."""

import shutil

import pytest
from support.fitted_detector import save_figures

from fcformer_io.reid import find_data
from fcformer_io.reid.reader import find_training_images

TRAIN = [f"{identity:04d}_c{camera}_f00{identity}{camera}.jpg" for identity in (1, 2, 3) for camera in (1, 2)]


def get_identities_by_path(root):
    return {crop.to_path(): crop.identity for crop in find_training_images(root)[0]}


@pytest.fixture(scope="module")
def duke(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets") / "Occluded_Duke"
    save_figures(root / "bounding_box_train", TRAIN)
    save_figures(root / "query", ["0100_c1_f001.jpg"], seed=50)
    save_figures(root / "bounding_box_test", ["0100_c2_f002.jpg"], seed=60)
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["set/bounding_box_train/0007_c1_a.jpg", "set/query/0009_c1_a.jpg", "set/gt_bbox/0009_c1_a.jpg"], ["7"]),
        (["mask_train_v2/0003/0003_000_01_0303.jpg", "mask_test_v2/0001/0001_000_01_0303.jpg"], ["3"]),
        (["train/whole_body_images/0012/a.jpg", "train/occluded_body_images/0012/a.jpg", "test/x/a.jpg"], ["12", "12"]),
        (["train/Zoë/1.png", "query/Ana/1.png", "gallery/Ana/2.png"], ["Zoë"]),
        (["whole_body_images/001/001_01.tif", "occluded_body_images/001/001_01.tif"], []),
        (["bbox_train/0001/0001C1T0001F001.jpg", "bbox_test/0002/0002C1T0001F001.jpg"], ["1"]),
        (["image_train/0001_c001_a.jpg", "image_query/0002_c001_a.jpg", "image_test/0002_c002_a.jpg"], ["1"]),
        (["occluded_body_images/001/001_01.tif"], []),
        (["train/images/a.jpg", "valid/images/b.jpg", "test/images/c.jpg"], [None]),
        (["gallery/a.jpg", "test/b.jpg", "c.jpg"], [None] * 3),
        (["Probe/089.jpg", "Gallery/89.jpg"], []),
        (["gallery/a.jpg", "street/b.JPG", "__MACOSX/street/._b.JPG", "street/.c.jpg"], [None, None]),
    ],
)
def test_training_images_excludes_test_splits(tmp_path, files, expected):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [image.identity or None for image in find_training_images(tmp_path)[0]] == expected


def test_training_images_follows_occluded_duke_list(duke, tmp_path):
    root = shutil.copytree(duke, tmp_path / "DukeMTMC-reID")
    (root / "train.list").write_text("\r\n".join(TRAIN[:2]), "utf-8-sig")
    for path in (root, root / "bounding_box_train"):
        assert [image.name for image in find_training_images(path)[0]] == TRAIN[:2]


def test_training_images_resolves_symlinks_to_splits_and_lists(duke, tmp_path):
    (tmp_path / "pictures").symlink_to(duke / "query")
    assert find_training_images(tmp_path) == ([], [tmp_path / "pictures"])
    for split in duke.iterdir():
        (tmp_path / split.name).symlink_to(split)
    (tmp_path / "train.list").write_text(TRAIN[0])
    assert [image.name for image in find_training_images(tmp_path)[0]] == TRAIN[:1]


@pytest.mark.parametrize("name", ["{identity}/{index}.jpg", "{identity}/walk/{index}.jpg", "{identity}_c{index}_a.jpg"])
@pytest.mark.parametrize("has_table", [False, True])
def test_training_images_excludes_held_out_identities(tmp_path, name, has_table):
    crops = tmp_path / "set" / "crops"
    rows = [
        (name.format(identity=identity, index=index), identity, index) for identity in range(30) for index in (1, 2)
    ]
    for file, _, _ in rows:
        (crops / file).parent.mkdir(parents=True, exist_ok=True)
        (crops / file).touch()
    if has_table:
        lines = [f"crops/{file},Nr {identity},{index}" for file, identity, index in rows]
        (crops.parent / "labels.csv").write_text("\n".join(["path,id,camera", *lines]))
    dataset = find_data(tmp_path)
    train = dict(zip(dataset.train.paths, dataset.train.ids, strict=True))
    assert 30 < len(train) < 60
    assert get_identities_by_path(tmp_path) == train
    listed = get_identities_by_path(crops).items()
    assert len(listed) > 20
    assert listed <= train.items()
    assert not any(
        image.to_path() in dataset.gallery.paths for image in find_training_images(dataset.gallery.paths[0].parent)[0]
    )
