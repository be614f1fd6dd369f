import pickle
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from torchvision import tv_tensors

import oia

HEIGHT, WIDTH = 200, 300
SUBJECT_BOX = (40, 30, 100, 180)
DOG_BOX = (200, 120, 280, 180)
VERTEX_COUNT = 400


class Instances:
    """The part of Ultralytics' `Instances` that the transform uses, for boxes that are already XYXY pixels."""

    def __init__(self, bboxes, segments, keypoints):
        self.update(bboxes, segments, keypoints)

    def convert_bbox(self, box_format):
        assert box_format == "xyxy"

    def denormalize(self, width, height):
        assert (height, width) == (HEIGHT, WIDTH)

    def update(self, bboxes, segments, keypoints):
        self.bboxes = bboxes
        self.segments = np.zeros((0, VERTEX_COUNT, 2), np.float32) if segments is None else segments
        self.keypoints = keypoints


class Dataset:
    def __init__(self):
        self.transforms = self.build_transforms(None)

    def build_transforms(self, hyp):
        return ["mosaic", "flip", "format"]


def create_sample(task="detect", channel_count=3):
    boxes = np.array([SUBJECT_BOX, DOG_BOX], np.float32)
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    segments = corners.repeat(VERTEX_COUNT // 4, axis=1) if task in ("segment", "obb") else None
    keypoints = None
    if task == "pose":
        points = np.linspace(boxes[:, :2] + 2, boxes[:, 2:] - 2, 30, axis=1)
        keypoints = np.concatenate([points, np.full((2, 30, 1), 2)], axis=2, dtype=np.float32)
    image = np.full((HEIGHT, WIDTH, channel_count), (90, 120, 150)[:channel_count], np.uint8)
    return {"img": image, "cls": np.array([[0], [1]], np.float32), "instances": Instances(boxes, segments, keypoints)}


def create_transform(library, task="detect", names=("Person", "dog", "car"), **options):
    options = {"p": 1, "seed": 0, "subjects": ["person"], "realism": False} | options
    return oia.UltralyticsOcclude(oia.Occlude(library, **options), names, task)


def find_changed_pixels(sample):
    return (sample["img"] != create_sample(channel_count=sample["img"].shape[2])["img"]).any(axis=2)


def fill_polygon(polygon):
    return cv2.fillPoly(np.zeros((HEIGHT, WIDTH), np.uint8), [polygon.astype(np.int32)], (1,)) > 0


def create_trainer(task="detect", classes=None, single_cls=False):
    resets = []
    loader = SimpleNamespace(dataset=Dataset(), reset=lambda: resets.append(True), resets=resets)
    arguments = SimpleNamespace(task=task, classes=classes, single_cls=single_cls)
    return SimpleNamespace(train_loader=loader, args=arguments, data={"names": {0: "person", 1: "dog", 2: "car"}})


def get_epoch_callback(transform):
    callbacks = {}
    transform.attach(SimpleNamespace(add_callback=callbacks.__setitem__))
    return callbacks["on_train_epoch_start"]


def test_image_and_boxes_equal_those_of_occlude_in_rgb(library):
    options = {"p": 1, "seed": 3, "subjects": [0], "class_ids": {"car": 2}}
    transform = oia.UltralyticsOcclude(oia.Occlude(library, **options))
    occlude = oia.Occlude(library, **options)
    for _ in range(5):
        sample = create_sample()
        boxes = tv_tensors.BoundingBoxes(sample["instances"].bboxes.copy(), format="XYXY", canvas_size=(HEIGHT, WIDTH))
        image, target = occlude(sample["img"][..., ::-1], {"boxes": boxes, "labels": torch.tensor([0, 1])})
        transform.occlude.rng.random()  # a call of `occlude` also samples whether to select the image
        transform(sample)
        assert find_changed_pixels(sample).any()
        assert np.array_equal(sample["img"][..., ::-1], image)
        assert np.array_equal(sample["instances"].bboxes, target["boxes"].numpy())
        assert sample["cls"].ravel().tolist() == target["labels"].tolist()


def test_polygons_lose_occluded_pixels_and_pasted_cars_become_instances(library):
    transform = create_transform(library, "segment", classes=["car"], coverage=(0.3, 0.5))
    amodal_mask = fill_polygon(create_sample("segment")["instances"].segments[0])
    images = set()
    for _ in range(5):
        sample = transform(create_sample("segment"))
        changed = find_changed_pixels(sample)
        visible_mask, _, car_mask = map(fill_polygon, sample["instances"].segments)
        assert sample["cls"].tolist() == [[0], [1], [2]]
        mismatch = visible_mask ^ (amodal_mask & ~changed)
        assert (amodal_mask & changed).sum() > 0.25 * amodal_mask.sum()
        assert not cv2.erode(mismatch.view(np.uint8), np.ones((7, 7), np.uint8)).any()  # only feathered edges differ
        assert (car_mask & changed).sum() > 0.85 * (car_mask | changed).sum()
        images.add(sample["img"].tobytes())
    assert len(images) == 5


def test_amodal_polygons_are_unchanged(library):
    sample = create_transform(library, "segment", amodal=True, class_ids={})(create_sample("segment"))
    assert find_changed_pixels(sample).any()
    assert np.array_equal(sample["instances"].segments, create_sample("segment")["instances"].segments)


def test_oriented_box_shrinks_to_a_rectangle_around_the_visible_part(library):
    transform = create_transform(library, "obb", classes=["car"], class_ids={}, coverage=(0.4, 0.6))
    left, top, right, bottom = SUBJECT_BOX
    shrunk_count = 0
    for _ in range(12):
        sample = transform(create_sample("obb"))
        box = sample["instances"].bboxes[0]
        is_visible = ~find_changed_pixels(sample)[top:bottom, left:right]
        rows, columns = np.nonzero(is_visible)
        assert (box[:2] <= (left + columns.min() + 1, top + rows.min() + 1)).all()
        assert (box[2:] >= (left + columns.max(), top + rows.max())).all()
        assert np.unique(sample["instances"].segments[0].round(2), axis=0) == pytest.approx(
            box[[[0, 1], [0, 3], [2, 1], [2, 3]]], abs=0.01
        )
        shrunk_count += box[3] < bottom - 10
    assert shrunk_count


def test_pose_marks_occluded_keypoints_and_adds_no_instance(library):
    transform = create_transform(library, "pose", surfaces=0, coverage=(0.3, 0.5))
    occluded_count = 0
    for _ in range(20):
        sample = transform(create_sample("pose"))
        columns, rows, flags = sample["instances"].keypoints.astype(int).reshape(-1, 3).T
        assert len(sample["cls"]) == 2
        assert find_changed_pixels(sample)[rows, columns][flags == 1].all()
        occluded_count += (flags == 1).sum()
    assert occluded_count > 60


def test_grayscale_sample_keeps_one_channel(library):
    sample = create_transform(library)(create_sample(channel_count=1))
    assert sample["img"].shape == (HEIGHT, WIDTH, 1)
    assert find_changed_pixels(sample).any()


@pytest.mark.parametrize(("min_subject_area", "is_occluded"), [(9000, True), (9001, False)])
def test_min_subject_area_excludes_smaller_instances(library, min_subject_area, is_occluded):
    sample = create_transform(library, min_subject_area=min_subject_area)(create_sample())
    assert find_changed_pixels(sample).any() == is_occluded


@pytest.mark.parametrize("subject", ["persn", 99])
def test_unknown_subject_is_rejected(library, subject):
    with pytest.raises(oia.InputError, match=repr(subject)):
        create_transform(library, subjects=[subject])
    callback = get_epoch_callback(create_transform(library, names=(), subjects=[subject]))
    with pytest.raises(oia.InputError, match=repr(subject)):
        callback(create_trainer())


def test_pastes_and_their_labels_stop_at_padding_but_cover_interior_gray(library):
    transform = create_transform(library, "segment", classes=["car"], coverage=(0.4, 0.6))
    interior = np.s_[165:175, 50:90]
    covered_count = 0
    for _ in range(5):
        sample = create_sample("segment")
        image = sample["img"]
        image[182:] = image[:, :38] = image[interior] = 114
        changed = (transform(sample)["img"] != image).any(axis=2)
        assert not changed[182:].any()
        assert not changed[:, :38].any()
        left, _, _, bottom = sample["instances"].bboxes[2]
        assert left >= 38
        assert bottom <= 182
        covered_count += changed[interior].any()
    assert covered_count


def test_fully_occluded_instance_is_removed(library):
    transform = create_transform(library, "segment", class_ids={}, coverage=(0.8, 1))
    removed_count = 0
    for _ in range(5):
        sample = create_sample("segment")
        instances = sample["instances"]
        instances.bboxes[1] = (55, 130, 85, 160)
        instances.segments[1] = instances.bboxes[1][[[0, 1], [2, 1], [2, 3], [0, 3]]].repeat(VERTEX_COUNT // 4, axis=0)
        transform(sample)
        assert len(sample["cls"]) == len(instances.bboxes) == len(instances.segments)
        if 1 not in sample["cls"]:
            assert find_changed_pixels(sample)[130:160, 55:85].all()
            removed_count += 1
    assert removed_count


def test_attach_keeps_class_zero_with_single_cls_and_a_class_filter(library):
    trainer = create_trainer(classes=[2], single_cls=True)
    trainer.data["names"] = {0: "item"}
    get_epoch_callback(create_transform(library, subjects=None, class_ids={}))(trainer)
    assert find_changed_pixels(trainer.train_loader.dataset.transforms[1](create_sample())).any()


def test_class_id_outside_the_names_is_rejected(library):
    with pytest.raises(oia.InputError, match="`class_ids`"):
        create_transform(library, class_ids={"car": 3})(create_sample())


def test_attach_inserts_one_transform_that_survives_rebuilding_and_pickling(library):
    callback = get_epoch_callback(oia.UltralyticsOcclude(oia.Occlude(library)))
    trainer = create_trainer("segment", classes=[0, 2])
    callback(trainer)
    callback(trainer)
    assert len(trainer.train_loader.resets) == 1
    dataset = pickle.loads(pickle.dumps(trainer.train_loader.dataset))
    for first, transform, *rest in (dataset.transforms, dataset.build_transforms(None)):
        assert [first, *rest] == ["mosaic", "flip", "format"]
        assert (transform.task, transform.names) == ("segment", {0: "person", 2: "car"})


@pytest.mark.parametrize(("options", "name"), [({"task": "classify"}, "task"), ({"single_cls": True}, "class_ids")])
def test_attach_rejects_trainers_whose_labels_would_be_wrong(library, options, name):
    with pytest.raises(oia.InputError, match=f"`{name}`"):
        get_epoch_callback(oia.UltralyticsOcclude(oia.Occlude(library)))(create_trainer(**options))


def test_occlude_repr_evaluates_to_a_transform_with_the_same_pastes(library):
    occlude = oia.Occlude(library, p=1, coverage=0.4, seed=5, surfaces=0.2, subjects={0: 1.2}, realism=False)
    copy = eval(repr(occlude), {"Occlude": oia.Occlude})
    image = np.zeros((128, 64, 3), np.uint8)
    assert copy.settings == occlude.settings
    assert np.array_equal(copy(image), occlude(image))
