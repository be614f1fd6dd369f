from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors

import oia
from oia import InputError

HEIGHT, WIDTH = 96, 128
PIXELS = np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)
IMAGES = {"array": PIXELS, "tensor": TENSOR, "PIL": Image.fromarray(PIXELS)}
BOX = [20.0, 10.0, 70.0, 90.0]
MASK = np.pad(np.ones((60, 40), np.uint8), ((18, 18), (44, 44)))


@dataclass(slots=True)
class Detections:
    xyxy: np.ndarray


SPATIAL_LABELS = {
    "box tensor": torch.tensor([BOX]),
    "single box": torch.tensor(BOX),
    "box list": [BOX, BOX],
    "no boxes": torch.zeros(0, 4),
    "normalized box": (0.5, 0.5, 0.2, 0.7),
    "YOLO rows": np.array([[0, 0.5, 0.5, 0.2, 0.7]]),
    "boxes under any key": {"target": np.array([BOX])},
    "VOC": {"annotation": {"object": [{"name": "person", "bndbox": {"xmin": "20"}}]}},
    "labelme": {"shapes": [{"label": "person", "points": [[1, 2], [50, 4], [30, 80]]}]},
    "COCO polygons": {"segmentation": [[1, 2, 50, 4, 30, 80]]},
    "RLE": {"size": [HEIGHT, WIDTH], "counts": "abc"},
    "mask array": MASK,
    "mask with a channel axis": MASK[..., None],
    "mask tensor": torch.from_numpy(MASK).long()[None],
    "three instance masks": torch.from_numpy(np.stack([MASK] * 3)),
    "mask list": [MASK, MASK],
    "mask under any key": {"label": MASK.astype(bool)},
    "low-resolution heatmaps": torch.rand(17, HEIGHT // 4, WIDTH // 4),
    "keypoints": torch.tensor([[[30.0, 40.0, 2.0]] * 17]),
    "keypoints of a crowd": torch.full((20, 17, 3), 30.0),
    "flat keypoints": {"gt_keypoints": [30, 40, 2] * 17},
    "object": SimpleNamespace(gt_boxes=object()),
    "dataclass": Detections(np.array([BOX])),
}
OTHER_LABELS = {
    "class": 3,
    "path": Path("a.jpg"),
    "identity tensor": torch.tensor([7]),
    "identity, camera, track and frame": (751, 3, 12, 4500),
    "attributes": np.array([1, 0, 3, 2]),
    "one-hot": torch.eye(4)[1],
    "soft label": torch.tensor([[0.1, 0.2, 0.3, 0.4]]),
    "features": torch.randn(129, 768),
    "caption": {"input_ids": torch.arange(77), "attention_mask": torch.ones(1, 77)},
    "metadata": {"camera": 2, "size": (HEIGHT, WIDTH), "mask_path": "a.png", "names": np.array(["a"] * 4)},
    "identity and a tensor with a gradient": (3, torch.ones((), requires_grad=True)),
    "smaller view": TENSOR[:, ::2, ::2] / 255,
    "smaller array": PIXELS[::2, ::2],
    "intrinsics": np.array([[90.0, 0, 64], [0, 90, 48], [0, 0, 1]]),
}
EXPECTED_LABEL_TYPE = r"tv_tensors\.(BoundingBoxes|Mask)|'keypoints'"


def create_target(labels):
    boxes = tv_tensors.BoundingBoxes([BOX] * len(labels), format="XYXY", canvas_size=(HEIGHT, WIDTH))
    return {"boxes": boxes, "labels": labels}


@pytest.mark.parametrize("image_type", IMAGES)
@pytest.mark.parametrize("name", SPATIAL_LABELS)
def test_plain_spatial_labels_are_rejected(library, image_type, name):
    occlude = oia.Occlude(library, p=0)
    for call in (occlude, occlude.pair, occlude.record):
        with pytest.raises(InputError, match=EXPECTED_LABEL_TYPE):
            call(IMAGES[image_type], SPATIAL_LABELS[name])


@pytest.mark.parametrize("image_type", IMAGES)
@pytest.mark.parametrize("name", OTHER_LABELS)
def test_other_labels_pass_through(library, image_type, name):
    image, label = oia.Occlude(library, p=1, seed=0)(IMAGES[image_type], OTHER_LABELS[name])
    assert not np.array_equal(image, IMAGES[image_type])
    assert repr(label) == repr(OTHER_LABELS[name])


def test_rgb_copy_of_image_passes_through(library):
    image, original = oia.Occlude(library, p=1, seed=0)(TENSOR, TENSOR)
    assert not torch.equal(image, TENSOR)
    assert original is TENSOR


@given(st.integers(1, 12), st.integers(1, 16), st.integers(0, 99))
def test_batch_labels_pass_through(library, batch_size, class_count, seed):
    generator = torch.Generator().manual_seed(seed)
    identities = torch.randint(100, (batch_size,), generator=generator)
    soft_labels = torch.rand(batch_size, class_count, generator=generator).softmax(dim=1)
    identities_and_cameras = torch.stack([identities, identities % 6], dim=1)
    labels = (identities, identities.tolist(), soft_labels, identities_and_cameras)
    _, *output_labels = oia.Occlude(library, p=0)(TENSOR.expand(batch_size, -1, -1, -1), *labels)
    assert repr(tuple(output_labels)) == repr(labels)


@pytest.mark.parametrize("labels", [torch.tensor([BOX] * 2), np.stack([MASK] * 2), [torch.tensor([BOX] * 3)] * 2])
def test_plain_spatial_labels_of_batch_are_rejected(library, labels):
    with pytest.raises(InputError, match=EXPECTED_LABEL_TYPE):
        oia.Occlude(library)(TENSOR.expand(2, -1, -1, -1), labels, people=[1, 2])


@pytest.mark.parametrize(
    ("key", "value"),
    [("semantic", MASK), ("bbox", [BOX] * 4), ("heads", torch.tensor([BOX] * 4)), ("joints", torch.rand(4, 17, 3))],
)
def test_plain_spatial_labels_beside_target_are_rejected_by_key(library, key, value):
    target = create_target([1] * 4) | {"track_ids": torch.tensor([10, 20, 30, 40]), "locations": torch.rand(4, 3)}
    occlude = oia.Occlude(library)
    assert occlude(TENSOR, target)[1]["track_ids"] is target["track_ids"]
    with pytest.raises(InputError, match=f"'{key}'.*({EXPECTED_LABEL_TYPE})"):
        occlude(TENSOR, target | {key: value})


def test_keypoints_beside_semantic_mask_are_rejected(library):
    with pytest.raises(InputError, match=r"keypoints.*boxes"):
        oia.Occlude(library)(TENSOR, {"mask": tv_tensors.Mask(MASK), "keypoints": torch.ones(1, 17, 3)})


@pytest.mark.parametrize(
    ("subjects", "target", "message"),
    [
        (["person"], create_target(torch.tensor([1])), "'person'.*int64, such as 1"),
        ({1: 1.7, "dog": 0.6}, create_target([1]), "'dog'"),
        ([1], create_target(["person"]), "strings, such as 'person'"),
        ([1.75], create_target([1]), "1.75"),
        ([torch.tensor(1)], create_target([1]), "tensor"),
        (["person"], tv_tensors.Mask(MASK), "'person'.*uint8"),
        ([300], tv_tensors.Mask(MASK), "300.*uint8"),
        ([], create_target([1]), "`subjects`"),
    ],
)
def test_subjects_that_cannot_match_are_rejected(library, subjects, target, message):
    with pytest.raises(InputError, match=message):
        oia.Occlude(library, p=0, subjects=subjects)(TENSOR, target)


@pytest.mark.parametrize(("subjects", "labels"), [(["person"], ["dog"]), ([np.int64(1)], [2])])
def test_frame_without_subjects_is_unchanged(library, subjects, labels):
    image, _ = oia.Occlude(library, p=1, subjects=subjects)(TENSOR, create_target(labels))
    assert torch.equal(image, TENSOR)
