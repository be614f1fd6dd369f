import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.posing import STANDING, estimate_standing_poses, write_results
from torchvision.models import detection

import fcformer
from fcformer import InputError
from fcformer.pose import FLIPPED_JOINT_INDICES, estimators
from fcformer.pose.keypoints import KeypointFinder
from fcformer_io.images import read_rgb

PIXELS = (STANDING * (64, 128, 1)).ravel().tolist()
needs_mediapipe = pytest.mark.skipif(
    not estimators.BlazePose.DEFAULT_MODEL_PATH.is_file(), reason="docs/frt.md says how to install the model"
)


@pytest.fixture
def crops(tmp_path, cache):
    for index, name in enumerate(("a/0007.jpg", "a/é 2.png", "b/0007.jpg")):
        (tmp_path / "crops" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 128), (80 * index, 0, 0)).save(tmp_path / "crops" / name)
    return tmp_path / "crops"


def read_keypoints(crops, content, images="a"):
    file = crops.parent / "found.JSON"
    file.write_text(json.dumps(content), "utf-8-sig")
    return fcformer.find_poses(crops / images, file).keypoints


@pytest.mark.parametrize(
    "names",
    [
        ("0007.jpg", "é 2.png"),
        (7, "é 2"),
        ("C:\\data\\a\\0007.JPG", "C:\\data\\a\\é 2.png"),
        ("./a/0007.jpg", "/elsewhere/crops/a/é 2.png"),
    ],
)
def test_coco_results_match_image_ids_in_any_convention(crops, names):
    keypoints = read_keypoints(crops, [{"image_id": name, "keypoints": PIXELS} for name in names])
    np.testing.assert_allclose(keypoints, [STANDING] * 2, atol=1e-6)


def test_coco_results_use_the_highest_score_and_the_first_17_joints(crops):
    persons = [(0.9, PIXELS + [1.0] * 27), (0.2, [5.0, 5.0, 1.0] * 17)]
    keypoints = read_keypoints(
        crops, [{"image_id": 7, "score": score, "keypoints": values} for score, values in persons]
    )
    np.testing.assert_allclose(keypoints, [STANDING, 0 * STANDING], atol=1e-6)


@pytest.mark.parametrize("empty_keypoints", [[], [0] * 51, [float("nan")] * 51])
def test_coco_results_ignore_entries_without_joints(crops, empty_keypoints):
    entries = [("a/7", PIXELS), ("a/7", empty_keypoints), ("a/é 2", empty_keypoints)]
    keypoints = read_keypoints(crops, [{"image_id": name, "keypoints": values} for name, values in entries], ".")
    np.testing.assert_allclose(keypoints, [STANDING, 0 * STANDING, 0 * STANDING], atol=1e-6)


def test_coco_visibility_flags_become_confidences(crops):
    flagged = STANDING * (64, 128, 0) + (0, 0, 2)
    flagged[13:, 2] = 1
    images = [{"id": 500, "file_name": "0007.jpg"}, {"id": 7, "file_name": "é 2.png"}]
    keypoints = read_keypoints(
        crops, {"images": images, "annotations": [{"image_id": 500, "keypoints": flagged.ravel().tolist()}]}
    )
    assert keypoints[..., 2].tolist() == [[1] * 13 + [0] * 4, [0] * 17]


@pytest.mark.parametrize(
    ("content", "images", "message"),
    [
        ([{"image_id": "other.jpg", "keypoints": PIXELS}], "a", "fit 2 of 2 images.*It names other"),
        ([{"image_id": 7, "keypoints": [900, 700, 1] * 17}], "b", "in that file's pixels"),
        ([{"image_id": 7, "keypoints": STANDING.ravel().tolist()}], "b", "in that file's pixels"),
        ([{"image_id": 7, "keypoints": PIXELS}], ".", "could be .*a.0007.jpg or .*b.0007.jpg"),
        ([{"image_id": f"{directory}/b/7", "keypoints": PIXELS} for directory in "xy"], "b", "any of x/b/7, y/b/7"),
        ([{"image_id": "a/0007.jpg", "keypoints": PIXELS}], "b", "fit 1 of 1 images"),
        ([{"image_id": 7, "keypoints": PIXELS[:48]}], "b", "has 48 numbers"),
        ([{"image_id": 7, "bbox": [0, 0, 1, 1]}], "b", "not COCO keypoint results"),
        ([], "b", "names no image"),
    ],
)
def test_coco_results_for_other_images_are_rejected(crops, content, images, message):
    with pytest.raises(InputError, match=message):
        read_keypoints(crops, content, images)


def test_pose_command_round_trips_coco_results(project):
    write_results(Path("in.json"), "data/people")
    result = project.run_json("fcformer pose data/people/query --pose in.json --coco out.json")
    assert result["images"] == 15
    assert result["nobody"] == 0
    assert result["regions"]["leg"] == {"visibility": pytest.approx(0.9), "hidden": 0}
    assert Image.open("pose.png").width > 800
    np.testing.assert_allclose(fcformer.find_poses("data/people/query", "out.json").keypoints[3], STANDING, atol=1e-4)
    assert re.search("'hrnet'.*--pose", project.expect_error("fcformer pose img.jpg --pose hrnet"))
    assert re.search(
        r"img\.jpg.*keypointrcnn_resnet50_fpn", project.expect_error("fcformer pose img.jpg --pose img.jpg")
    )


def test_keypoint_cache_is_keyed_by_pixels_and_skips_arrays(crops, monkeypatch):
    batch_sizes = []

    def estimate(self, images):
        batch_sizes.append(len(images))
        return np.array([STANDING * (1, 1, image[0, 0, 0] / 255) for image in images], np.float32)

    monkeypatch.setattr(estimators.KeypointRcnn, "__call__", estimate)
    first = fcformer.find_poses(crops, device="cpu").keypoints
    moved = shutil.copytree(crops, crops.with_name("moved"))
    assert np.array_equal(fcformer.find_poses(moved, device="cpu").keypoints, first)
    Image.new("RGB", (64, 128), "white").save(moved / "b/0007.jpg")
    assert fcformer.find_poses(moved, device="cpu").keypoints[2, 0, 2] == pytest.approx(0.9)
    finder = KeypointFinder("keypoint-rcnn", torch.device("cpu"))
    pasted = np.full((20, 10, 3), 9, np.uint8)
    for _ in range(2):
        finder.find([read_rgb(crops / "b/0007.jpg"), pasted])
    assert batch_sizes == [3, 1, 1, 1]


def test_find_poses_error_names_an_unreadable_image(crops):
    (crops / "a/0007.jpg").write_text("not an image")
    with pytest.raises(InputError, match=r"a.0007\.jpg"):
        fcformer.find_poses(crops, estimate_standing_poses)


def test_pose_function_nans_are_zeroed_and_wrong_shapes_rejected(crops):
    assert not fcformer.find_poses(crops, lambda images: np.full((3, 17, 3), np.nan)).keypoints.any()
    with pytest.raises(InputError, match=r"shape \(3, 17, 2\)"):
        fcformer.find_poses(crops, lambda images: np.zeros((3, 17, 2)))


@pytest.mark.slow
def test_keypoint_rcnn_maps_the_largest_detection_to_crop_coordinates(crops, tmp_path):
    torch.manual_seed(0)
    model = detection.keypointrcnn_resnet50_fpn(weights=None, weights_backbone=None)
    file = tmp_path / "weights.pth"
    torch.save(model.state_dict(), file)
    rcnn = estimators.KeypointRcnn(file, torch.device("cpu"))
    outputs = []
    for layer in rcnn._model.modules():  # untrained, they would let the activations overflow
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_var.fill_(4)
    rcnn._model.register_forward_hook(lambda module, inputs, keypoints: outputs.extend(keypoints))
    heatmaps = []
    rcnn._model.roi_heads.keypoint_predictor.register_forward_hook(lambda *arguments: heatmaps.append(arguments[-1]))
    (keypoints,) = rcnn([read_rgb(crops / "b/0007.jpg")])
    boxes = outputs[0]["boxes"]
    best = (outputs[0]["scores"] * (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])).argmax()
    # The crop lies at 112 x 224 in the middle of 192 x 256.
    np.testing.assert_allclose(
        keypoints[:, :2] * (112, 224) + (40, 16), outputs[0]["keypoints"][best, :, :2], atol=1e-3
    )
    np.testing.assert_allclose(keypoints[:, 2], estimators.compute_confidences(heatmaps[0][best]), atol=1e-6)

    # A constant offset of the logits leaves the training loss unchanged, so it must not change the confidences.
    rcnn._model.roi_heads.keypoint_predictor.kps_score_lowres.bias.data += 10
    batch = rcnn([read_rgb(crops / "a/0007.jpg"), read_rgb(crops / "b/0007.jpg")])
    np.testing.assert_allclose(batch[1, :, 2], keypoints[:, 2], atol=1e-3)


def test_compute_confidences_sums_probability_around_the_maximum():
    heatmaps = torch.full((4, 56, 56), 8.0)
    heatmaps[0, 30, 30] += 1e-3  # nearly uniform
    heatmaps[1, 0, 55] += 30  # one peak, in a corner
    heatmaps[2, 20, [20, 23]] += 30  # two peaks within one window
    heatmaps[3, 20, [20, 24]] += 30  # two peaks in separate windows
    np.testing.assert_allclose(estimators.compute_confidences(heatmaps), [49 / 56**2, 1, 1, 0.5], atol=1e-4)


@needs_mediapipe
def test_mediapipe_returns_zeros_for_a_blank_image_and_rejects_other_files(crops, tmp_path):
    assert not KeypointFinder("mediapipe", torch.device("cpu")).find([np.full((128, 64, 3), 128, np.uint8)]).any()
    file = tmp_path / "other.tflite"
    file.write_bytes(b"not a model")
    with pytest.raises(InputError, match=r"other\.tflite.*MediaPipe"):
        fcformer.find_poses(crops, file)


@needs_mediapipe
@pytest.mark.real
def test_mediapipe_keypoints_are_upright_and_flip_with_the_image(real_library, cache):
    persons = [cutout.rgba[..., :3] for cutout in real_library if cutout.category == "pedestrian"]
    finder = KeypointFinder("mediapipe", torch.device("cpu"))
    keypoints = finder.find(persons)
    mirrored = finder.find([crop[:, ::-1].copy() for crop in persons])
    nose, hips, ankles = (np.median(keypoints[:, joints, 1]) for joints in ([0], [11, 12], [15, 16]))
    assert 0 < nose < 0.25 < hips < 0.7 < ankles < 1.05
    assert np.median(abs(1 - mirrored[:, FLIPPED_JOINT_INDICES, 0] - keypoints[..., 0])) < 0.08
