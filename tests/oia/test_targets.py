import copy
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import datasets, tv_tensors
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import convert_bounding_box_format

import oia
import oil
from oia import InputError

SIZE = (200, 260)
CLASS_IDS = {"car": 3, "truck": 8, "chair": 62, "wall": 90, "door": 91, "pillar": 92, "foliage": 93}


def to_boxes(rows, size=SIZE):
    return tv_tensors.BoundingBoxes(torch.as_tensor(rows).float().reshape(-1, 4), format="XYXY", canvas_size=size)


def create_ellipse_masks(rows):
    """Return masks, uint8 [N, H, W], of the ellipses inscribed in `rows`, which are XYXY boxes."""
    y, x = np.mgrid[: SIZE[0], : SIZE[1]] + 0.5
    planes = [
        np.hypot((2 * x - left - right) / (right - left), (2 * y - top - bottom) / (bottom - top)) < 1
        for left, top, right, bottom in rows
    ]
    return tv_tensors.Mask(np.array(planes, np.uint8).reshape(-1, *SIZE))


def create_scene(seed=0, count=4, rows=None):
    """Return a noise image, uint8 [3, H, W], and a target with all fields for `count` random, upright ellipses.

    `rows` specifies their XYXY boxes instead.
    """
    rng = np.random.default_rng(seed)
    if rows is None:
        corners = rng.integers(0, (200, 90), (count, 2))
        rows = np.hstack([corners, corners + rng.integers((25, 60), (60, 110), (count, 2))])
    masks = create_ellipse_masks(rows)
    boxes = masks_to_boxes(masks)
    points = boxes[:, None, :2].lerp(boxes[:, None, 2:], torch.from_numpy(rng.random((len(rows), 17, 2), "f")))
    flags = torch.from_numpy(rng.integers(0, 3, (len(rows), 17, 1))).float()
    target = {
        "boxes": to_boxes(boxes),
        "masks": masks,
        "labels": torch.arange(len(rows)) % 2 + 1,
        "keypoints": torch.cat([points, flags], dim=2),
        "area": masks.sum(dim=(1, 2)).float(),
        "iscrowd": torch.zeros(len(rows), dtype=torch.int64),
        "image_id": torch.tensor([7]),
    }
    return torch.from_numpy(rng.integers(0, 256, (3, *SIZE), np.uint8)), target


def select_keys(target, *keys):
    return {key: target[key] for key in keys}


def is_equal_target(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@given(
    st.integers(0, 999),
    st.integers(0, 7),
    st.sampled_from([(0.05, 0.7), (0.2, 0.4), (0.3, 0.3), (0.5, 1)]),
    st.sampled_from([{}, CLASS_IDS]),
    st.sampled_from([{}, {"occluders": (1, 3)}, {"rule": "box"}, {"realism": False}]),
)
def test_updated_labels_match_occlusion_mask(library, seed, count, coverage, class_ids, options):
    image, target = create_scene(seed, count)
    before = image.clone(), copy.deepcopy(target)
    result = oia.Occlude(library, 0.7, coverage, seed, class_ids=class_ids, **options).record(image, target)
    updated = result.target
    is_occluded = result.mask[0, 0] >= 0.5
    assert torch.equal(image, before[0])
    assert is_equal_target(target, before[1])
    assert torch.equal(result.images * (result.mask[0] == 0), image * (result.mask[0] == 0))
    assert {len(updated[key]) for key in updated if key != "image_id"} == {len(result.visible)}
    assert torch.equal(updated["labels"][:count], target["labels"])
    assert set(updated["labels"][count:].tolist()) <= set(class_ids.values())
    assert torch.equal(updated["masks"][:count], target["masks"] * ~is_occluded)
    assert not (updated["masks"][count:] * ~is_occluded).any()
    assert (updated["masks"][count:].sum(dim=0) <= 1).all()
    assert torch.allclose(updated["area"], updated["masks"].sum(dim=(1, 2)).float(), atol=0.01)
    assert torch.allclose(result.visible[:count], updated["area"][:count] / target["area"])
    assert (result.visible >= 1 - coverage[1] - 1e-6).all()
    is_visible = updated["area"] > 0
    assert torch.allclose(updated["boxes"][is_visible], masks_to_boxes(updated["masks"][is_visible]), atol=1)
    x, y, flags = target["keypoints"].long().unbind(dim=2)
    is_keypoint_occluded = is_occluded[y, x] & (flags > 0)
    assert torch.equal(result.hidden_keypoints[:count], is_keypoint_occluded)
    assert torch.equal(updated["keypoints"][:count, :, 2].long(), flags.where(~is_keypoint_occluded, 1))
    assert not updated["keypoints"][count:].any()


@pytest.mark.parametrize("keys", [("boxes", "masks"), ("boxes",), ("masks",)])
def test_subject_coverage_matches_sampled_target(library, keys):
    occlude = oia.Occlude(library, p=0.5, seed=0)
    results = [occlude.record(image, select_keys(target, *keys)) for image, target in map(create_scene, range(50))]
    sampled_coverages = torch.cat([result.drawn_coverage for result in results])
    coverages = 1 - torch.cat([result.visible for result in results])
    is_subject = ~sampled_coverages.isnan()
    assert is_subject.float().mean() == pytest.approx(0.5, abs=0.1)
    assert ((coverages - sampled_coverages)[is_subject].abs() <= 0.05).float().mean() > 0.9
    assert sampled_coverages[is_subject].std() > 0.1


def test_occluders_are_uncropped_and_scale_with_subject(library):
    heights = {}
    for subject_height in (40, 80):
        image, target = create_scene(rows=[(120, 30, 120 + subject_height // 2, 30 + subject_height)])
        occlude = oia.Occlude(library, p=1, seed=0, classes=["car"])
        results = [occlude.record(image, target) for _ in range(20)]
        heights[subject_height] = np.median(
            [masks_to_boxes(result.mask[0] > 0.5)[0, 1::2].diff() for result in results]
        )
        assert all(result.mask[0, 0].any(dim=0).sum() > subject_height / 2 + 8 for result in results)
    assert heights[80] / heights[40] == pytest.approx(2, abs=0.4)


def test_subject_height_sets_occluder_scale(library):
    image, target = create_scene(rows=[(110, 40, 150, 90)])

    def measure_median_width(height_meters):
        occlude = oia.Occlude(library, 1, (0.05, 0.2), 0, subjects={1: height_meters}, classes=["chair"])
        return np.median([occlude.record(image, target).mask[0, 0].any(dim=0).sum() for _ in range(20)])

    assert measure_median_width(1) > 1.5 * measure_median_width(2)


def test_nearer_instance_stays_in_front_of_occluder(library):
    image, target = create_scene(rows=[(100, 10, 130, 70), (118, 20, 175, 199)])
    occlude = oia.Occlude(library, p=1, seed=0, subjects=[1], classes=["car"])
    results = [occlude.record(image, target) for _ in range(20)]
    overlapping_results = [
        result for result in results for paste in result.pastes[0] if paste.box[2] > 150 and paste.box[3] < 199
    ]
    assert len(overlapping_results) > 3
    for result in overlapping_results:
        assert result.visible[0] < 1
        assert torch.equal(result.images * target["masks"][1], image * target["masks"][1])


def test_small_crowd_and_unselected_instances_are_not_subjects(library):
    image, target = create_scene(rows=[(10, 10, 22, 30), (60, 20, 110, 120), (150, 20, 200, 120)])
    target["iscrowd"][2] = 1
    pasted, updated = oia.Occlude(library, p=1, seed=0, subjects=[1])(image, target)
    assert torch.equal(pasted, image)
    assert is_equal_target(updated, target)


def test_small_instance_next_to_subject_is_never_occluded(library):
    image, target = create_scene(rows=[(100, 20, 150, 150), (150, 120, 162, 140)])
    occlude = oia.Occlude(library, p=1, seed=0)
    visible = torch.stack([occlude.record(image, target).visible for _ in range(30)])
    assert (visible[:, 0] < 1).all()
    assert (visible[:, 1] == 1).all()


def test_missing_class_ids_excludes_pedestrians_and_warns_once(tmp_path, capsys):
    for name, shape in (("pedestrian", (90, 30)), ("car", (40, 90))):
        rgba = np.random.default_rng(0).integers(200, 256, (*shape, 4), np.uint8)
        rgba[:8, :8, 3] = 0
        (tmp_path / name).mkdir()
        Image.fromarray(rgba).resize((shape[1] * 2, shape[0] * 2)).save(tmp_path / name / "1.png")
    library = oil.build(cutouts=tmp_path, output=tmp_path / "library.oil", keep_all=True).library
    capsys.readouterr()

    def collect_pasted_classes(**options):
        occlude = oia.Occlude(library, p=1, seed=0, **options)
        return {paste.category for seed in range(8) for paste in occlude.record(*create_scene(seed)).pastes[0]}

    assert collect_pasted_classes().isdisjoint({"pedestrian", "bystander"})
    assert capsys.readouterr().err.count("`class_ids`") == 1
    assert collect_pasted_classes(class_ids={"person": 1}) & {"pedestrian", "bystander"} == {"pedestrian"}
    assert not capsys.readouterr().err


def test_whole_scene_without_target_warns_once(library, capsys):
    occlude = oia.Occlude(library, p=1)
    occlude(np.zeros((256, 128, 3), np.uint8))
    assert not capsys.readouterr().err
    occlude([np.zeros((480, 640, 3), np.uint8)] * 2)
    occlude(np.zeros((480, 640, 3), np.uint8))
    assert capsys.readouterr().err.count("tv_tensors.BoundingBoxes") == 1


def test_amodal_keeps_boxes_masks_and_areas(library):
    image, target = create_scene()
    result = oia.Occlude(library, p=1, seed=0, amodal=True).record(image, target)
    assert result.visible.max() < 1
    assert is_equal_target(
        select_keys(result.target, "boxes", "masks", "area"), select_keys(target, "boxes", "masks", "area")
    )


@pytest.mark.parametrize("name", [box_format.name for box_format in tv_tensors.BoundingBoxFormat])
def test_all_box_formats_give_same_boxes(library, name):
    image, target = create_scene(count=6)
    is_rotated = tv_tensors.is_rotated_bounding_format(name)
    corner_boxes = target["boxes"]
    if is_rotated:
        corner_boxes = tv_tensors.BoundingBoxes(
            corner_boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]], format="XYXYXYXY", canvas_size=SIZE
        )
    _, expected = oia.Occlude(library, p=1, seed=0, class_ids=CLASS_IDS)(image, target)
    converted_target = target | {"boxes": convert_bounding_box_format(corner_boxes, new_format=name)}
    _, updated = oia.Occlude(library, p=1, seed=0, class_ids=CLASS_IDS)(image, converted_target)
    actual_boxes = convert_bounding_box_format(updated["boxes"], new_format=corner_boxes.format)
    assert updated["boxes"].format.name == name
    assert len(actual_boxes) > 6
    assert not torch.equal(expected["boxes"][:6], target["boxes"])
    assert torch.allclose(actual_boxes[:, [0, 1, 4, 5]] if is_rotated else actual_boxes, expected["boxes"], atol=1)


def test_rotated_box_shrinks_along_its_axes(library):
    boxes = tv_tensors.BoundingBoxes([[130.0, 100, 40, 120, 20]], format="CXCYWHR", canvas_size=SIZE)
    occlude = oia.Occlude(library, p=1, coverage=(0.4, 0.6), seed=0)
    updated = torch.cat([occlude(create_scene()[0], boxes)[1] for _ in range(20)])
    assert torch.allclose(updated[:, 4], torch.tensor(20.0), atol=0.01)
    assert (updated[:, 2:4] <= boxes[:, 2:4] + 0.01).all()
    assert (updated[:, 3] < 100).any()


def test_tv_keypoints_are_unchanged_and_record_reports_occlusion(library):
    image, target = create_scene()
    target["keypoints"] = tv_tensors.KeyPoints(target["keypoints"][..., :2], canvas_size=SIZE)
    result = oia.Occlude(library, p=1, seed=0).record(image, target)
    x, y = target["keypoints"].long().unbind(dim=2)
    assert isinstance(result.target["keypoints"], tv_tensors.KeyPoints)
    assert torch.equal(result.target["keypoints"], target["keypoints"])
    assert torch.equal(result.hidden_keypoints, result.mask[0, 0, y, x] >= 0.5)
    assert result.hidden_keypoints.any()


@pytest.mark.parametrize("mode", ["L", "P", "I", "tensor"])
def test_semantic_mask_gets_ignore_value(library, mode):
    image, target = create_scene(rows=[(20, 20, 70, 140), (170, 20, 220, 140)])
    classes = (target["masks"] * torch.tensor([15, 7])[:, None, None]).sum(dim=0).byte()
    mask = tv_tensors.Mask(classes) if mode == "tensor" else Image.fromarray(classes.numpy()).convert(mode)
    pil_image = Image.fromarray(image.permute(1, 2, 0).numpy())
    result = oia.Occlude(library, p=1, seed=0, ignore=250).record(pil_image, mask)
    assert type(result.target) is type(mask)
    assert mode == "tensor" or result.target.mode == mode
    assert np.array_equal(result.target, classes.where(result.mask[0, 0] < 0.5, 250))
    assert result.visible.max() < 1


def test_semantic_mask_gets_label_from_class_ids(library):
    image, target = create_scene(rows=[(100, 20, 150, 140)])
    occlude = oia.Occlude(library, p=1, seed=0, subjects=[15], classes=["car"], class_ids={"car": 7})
    assert occlude(image, tv_tensors.Mask(target["masks"][0] * 15))[1].unique().tolist() == [0, 7, 15]


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: Image.fromarray(image.permute(1, 2, 0).numpy()),
        lambda image: image.permute(1, 2, 0).numpy(),
        lambda image: tv_tensors.Image(image / 255),
        lambda image: (image / 255).bfloat16(),
        pytest.param(lambda image: image.cuda(), marks=pytest.mark.cuda),
    ],
)
def test_all_image_types_give_same_labels(library, convert):
    image, target = create_scene()
    _, expected = oia.Occlude(library, p=1, seed=0, realism=False)(image, target)
    converted = convert(image)
    pasted, updated = oia.Occlude(library, p=1, seed=0, realism=False)(converted, target)
    assert type(pasted) is type(converted)
    assert getattr(pasted, "dtype", None) == getattr(converted, "dtype", None)
    assert getattr(pasted, "device", None) == getattr(converted, "device", None)
    assert is_equal_target(updated, expected)


def test_tensor_subclass_is_accepted_as_image(library):
    image, target = create_scene()
    expected, _ = oia.Occlude(library, p=1, seed=0)(image, target)
    pasted, _ = oia.Occlude(library, p=1, seed=0)(torch.nn.Parameter(image, requires_grad=False), target)
    assert torch.equal(pasted, expected)


@pytest.mark.parametrize("count", [1, 4])
def test_flat_tuple_and_dict_samples_give_same_result(library, count):
    image, target = create_scene(count=count)
    parts = select_keys(target, "boxes", "labels", "masks")
    pasted, expected = oia.Occlude(library, p=1, seed=0, class_ids=CLASS_IDS)(image, parts)
    tuple_sample = oia.Occlude(library, p=1, seed=0, class_ids=CLASS_IDS)(image, *parts.values())
    dict_sample = oia.Occlude(library, p=1, seed=0, class_ids=CLASS_IDS)({"image": image} | parts)
    assert all(map(torch.equal, tuple_sample, [pasted, *expected.values()]))
    assert is_equal_target(dict_sample, {"image": pasted} | expected)


def test_clip_with_one_target_gets_same_occluders_on_every_frame(library):
    image, target = create_scene()
    clip, updated = oia.Occlude(library, p=1, seed=0)(tv_tensors.Video(image.expand(3, -1, -1, -1)), target)
    pasted, expected = oia.Occlude(library, p=1, seed=0)(image, target)
    assert all(torch.equal(frame, pasted) for frame in clip)
    assert is_equal_target(updated, expected)


def test_clip_occluder_is_static_while_subject_moves(library):
    images, targets = zip(*(create_scene(rows=[(left, 30, left + 40, 130)]) for left in (80, 100, 120)), strict=True)
    result = oia.Occlude(library, p=1, seed=0, clip=True).record(list(images), list(targets))
    assert torch.equal(result.mask[0], result.mask[2])
    assert len(set(torch.cat(result.visible).tolist())) == 3
    assert torch.cat(result.visible).min() >= 0.3
    for updated, target in zip(result.target, targets, strict=True):
        assert torch.equal(updated["masks"], target["masks"] * (result.mask[0] < 0.5))


def test_clip_with_target_rejects_frame_tuple(library):
    image, target = create_scene()
    with pytest.raises(InputError, match="`clip=True`"):
        oia.Occlude(library, clip=True)((image, image), target)


def test_pil_instance_masks_keep_type_and_foreground_value(library):
    image, target = create_scene(count=6)
    target["masks"] = [Image.fromarray(255 * mask.numpy()) for mask in target["masks"]]
    _, updated = oia.Occlude(library, p=1, seed=0, class_ids=CLASS_IDS)(image, target)
    assert len(updated["masks"]) > 6
    assert {mask.getextrema() for mask in updated["masks"]} == {(0, 255)}


def test_occlude_rejects_unwrapped_coco_target_and_string_class_ids(library):
    image, target = create_scene(count=6)
    with pytest.raises(InputError, match="wrap_dataset_for_transforms_v2"):
        oia.Occlude(library)(image, [{"bbox": [1, 2, 30, 40], "area": 9}] * 2)
    with pytest.raises(InputError, match=r"`class_ids`.*thing"):
        oia.Occlude(library, p=1, seed=0, class_ids=dict.fromkeys(CLASS_IDS, "thing"))(image, target)


def test_batch_requires_target_or_mask_per_image(library):
    images, targets = zip(*map(create_scene, range(3)), strict=True)
    masks = tv_tensors.Mask(torch.stack([target["masks"].amax(dim=0) for target in targets]))
    occlude = oia.Occlude(library, seed=0)
    _, updated, occlusion_masks = occlude.pair(torch.stack(images), masks)
    assert torch.equal(updated == 255, occlusion_masks[:, 0] >= 0.5)
    _, updated, occlusion_masks = occlude.pair(torch.stack(images), list(targets))
    assert len(occlusion_masks.unique(dim=0)) == 3
    assert torch.equal(updated[2]["masks"], targets[2]["masks"] * (occlusion_masks[2] < 0.5))
    with pytest.raises(InputError, match=r"3 .*`clip=True`"):
        occlude(torch.stack(images), targets[0])


def test_pair_distinguishes_target_from_identities(library):
    image, target = create_scene(count=1)
    _, updated, mask = oia.Occlude(library, p=0, seed=0).pair(image, target)
    assert torch.equal(updated["masks"], target["masks"] * (mask[0] < 0.5))
    assert updated["area"] < target["area"]
    with pytest.raises(InputError, match=r"Occlude .*`people`"):
        oia.Occlude(library).pair(image, {"labels": [3]})
    with pytest.raises(InputError, match=r"CutOut .*`target`"):
        oia.CutOut().pair(image, target)
    with pytest.raises(InputError, match=r"^`people` .*`target`"):
        oia.Occlude(library).pair(image, people=target)


def test_degenerate_and_out_of_bounds_boxes_pass_through(library):
    invalid_boxes = [
        (300, 10, 400, 150),
        (50, 50, 50, 120),
        (90, 90, 40, 20),
        (-1e9, 0, -5, 1e9),
        (0, 0, np.inf, np.inf),
    ]
    boxes = to_boxes([*invalid_boxes, (-20, 40, 50, 260)])
    result = oia.Occlude(library, p=1, seed=0).record(create_scene()[0], {"boxes": boxes})
    assert torch.equal(result.target["boxes"][:5], boxes[:5])
    assert (result.visible < 1).tolist() == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("create_overrides", "message"),
    [
        (lambda target: {"masks": target["masks"][:3]}, "'masks' .* 4 .* 3"),
        (lambda target: {"labels": [1]}, "'labels' .* 4 .* 1"),
        (lambda target: {"masks": target["masks"][:, 1:]}, r"'masks' .*\(199, 260\)"),
        (lambda target: {"boxes": to_boxes(target["boxes"], (9, 9))}, r"'boxes' .*\(9, 9\)"),
        (lambda target: {"boxes": torch.zeros(4, 4)}, "'boxes' .*tv_tensors.BoundingBoxes"),
        (lambda target: {"keypoints": torch.zeros(4, 17, 5)}, r"'keypoints' .*\[4, 17, 5\]"),
        (lambda target: {"heads": target["boxes"]}, "'boxes' .* 'heads'"),
    ],
)
def test_inconsistent_target_error_names_field(library, create_overrides, message):
    image, target = create_scene()
    with pytest.raises(InputError, match=message):
        oia.Occlude(library, p=0)(image, target | create_overrides(target))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": {1: 180}}, "`subjects`.*180"),
        ({"class_ids": {"carr": 1}}, "`class_ids`.*'car'"),
        ({"subjects": [1]}, "`subjects`.*'labels'"),
    ],
)
def test_invalid_label_options_are_rejected(library, options, message):
    image, target = create_scene()
    with pytest.raises(InputError, match=message):
        oia.Occlude(library, **options)(image, select_keys(target, "boxes"))


def load_wrapped_coco(directory, transforms, keys=("image_id", "boxes", "labels", "masks", "area", "iscrowd")):
    (file,) = (directory / "annotations").glob("instances*.json")
    name = json.loads(file.read_text())["images"][0]["file_name"]
    dataset = datasets.CocoDetection(next(directory.rglob(name)).parent, file, transforms=transforms)
    return datasets.wrap_dataset_for_transforms_v2(dataset, target_keys=keys)


def test_occlude_runs_in_compose_on_wrapped_dataset(coco, library):
    occlude = oia.Occlude(library, p=1, seed=0, class_ids=CLASS_IDS)
    before = load_wrapped_coco(coco, v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1)]))
    after = load_wrapped_coco(
        coco, v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), occlude, v2.SanitizeBoundingBoxes()])
    )
    for index in range(5):
        target = before[index][1]
        updated = after[index][1]
        assert updated["masks"][: len(target["masks"])].sum() < target["masks"].sum()
        assert len(updated["area"]) == len(updated["iscrowd"]) == len(updated["boxes"])
    image = before[0][0]
    pasted, empty = occlude(image, {"image_id": 5})  # the wrapper's target for an image without instances
    assert torch.equal(pasted, image)
    assert empty == {"image_id": 5}


@pytest.mark.parametrize(
    ("model", "loss"), [(detection.MaskRCNN, "loss_mask"), (detection.KeypointRCNN, "loss_keypoint")]
)
@pytest.mark.slow
def test_torchvision_detectors_train_on_output(library, model, loss):
    torch.manual_seed(0)
    image, target = oia.Occlude(library, p=1, seed=0, class_ids=dict.fromkeys(CLASS_IDS, 2))(*create_scene(count=6))
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d)
    network = model(backbone, 3, min_size=100, max_size=130, box_batch_size_per_image=8)
    losses = network([image / 255], [target])
    sum(losses.values()).backward()
    torch.optim.SGD(network.parameters(), 0.01).step()
    assert len(target["boxes"]) > 6
    assert losses[loss] > 0
    assert all(parameter.isfinite().all() for parameter in network.parameters())


@pytest.mark.real
def test_real_subject_coverage_matches_target_and_stays_in_range(coco_sample, real_library):
    occlude = oia.Occlude(real_library, seed=0)
    results = [occlude.record(image, target) for image, target in load_wrapped_coco(coco_sample, None)]
    coverages = 1 - torch.cat([result.visible for result in results])
    errors = coverages - torch.cat([result.drawn_coverage for result in results])
    assert (errors[~errors.isnan()].abs() <= 0.05).float().mean() >= 0.9
    assert coverages.max() <= 0.7 + 1e-6
