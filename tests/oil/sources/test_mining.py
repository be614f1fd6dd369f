import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support.fitted_detector import BLUE, assert_categories_match_colors, create_training_sample, save_figures
from torchvision.models import detection

import oia
import oil
from fcformer.data.augment import AugmentParams, EpochPlanner
from fcformer.data.training_set import Samples
from fcformer.recipes import load_recipe
from fcformer_io import InputError
from fcformer_io.coco_classes import COCO_CLASS_NAMES
from fcformer_io.reid import find_data
from oil.sources.mining import miner
from oil.sources.mining.torchvision_detector import DEFAULT_WEIGHTS, TorchvisionDetector

PEDESTRIAN_CLASS_ID = 1
SUITCASE_CLASS_ID = 33
STEP_COUNT = 140
LEARNING_RATE = 6e-3
PRUNING_FACTOR = 8
TRAIN_NAMES = [f"{identity:04d}_c{camera}_f00{identity}{camera}.jpg" for identity in (1, 2, 3) for camera in (1, 2)]


def prune_channels(model):
    """Keep the first `1 / PRUNING_FACTOR` of the hidden channels of each layer of `model`, in place."""
    for tensor in model.state_dict(keep_vars=True).values():
        # Only the hidden dimensions of Mask R-CNN are multiples of 64.
        slices = tuple(slice(None if size % 64 else size // PRUNING_FACTOR) for size in tensor.shape)
        tensor.data = tensor.data[slices].clone()


def pad_with_zeros(tensor, shape):
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Return a Mask R-CNN checkpoint, briefly trained to detect red figures as persons and blue ones as suitcases.

    It trains a pruned network, which is many times faster, and pads its tensors with zeros, which changes no output.
    """
    torch.manual_seed(0)
    model = detection.maskrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, min_size=192, max_size=384, box_batch_size_per_image=24,
        box_positive_fraction=0.2, rpn_post_nms_top_n_train=100, rpn_batch_size_per_image=32,
    )  # fmt: skip
    full_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    prune_channels(model)
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            parameter.data.zero_()
        elif parameter.ndim > 1:  # compensates for the smaller fan-in
            parameter.data *= math.sqrt(full_shapes[name][1] / parameter.shape[1])
    model.backbone.body.requires_grad_(False)
    model.train().backbone.body.eval()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=STEP_COUNT, pct_start=0.15)
    for step in range(STEP_COUNT):
        rgb, mask, box, is_red = create_training_sample(step)
        target = {
            "boxes": torch.tensor([box]).float(),
            "labels": torch.tensor([PEDESTRIAN_CLASS_ID if is_red else SUITCASE_CLASS_ID]),
            "masks": torch.from_numpy(mask)[None],
        }
        optimizer.zero_grad()
        sum(model([torch.from_numpy(rgb).permute(2, 0, 1) / 255], [target]).values()).backward()
        optimizer.step()
        schedule.step()
    path = tmp_path_factory.mktemp("detector") / "fitted.pth"
    torch.save({name: pad_with_zeros(tensor, full_shapes[name]) for name, tensor in model.state_dict().items()}, path)
    return path


@pytest.fixture(scope="module")
def duke(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets") / "Occluded_Duke"
    save_figures(root / "bounding_box_train", TRAIN_NAMES)
    save_figures(root / "query", ["0100_c1_f001.jpg"], seed=50)
    save_figures(root / "bounding_box_test", ["0100_c2_f002.jpg"], seed=60)
    return root


@pytest.fixture(scope="module")
def mined(duke, weights, tmp_path_factory):
    return oil.build(output=tmp_path_factory.mktemp("mined") / "a.oil", mine=duke, mining=oil.Mining(weights=weights))


@pytest.fixture(autouse=True)
def prune_loaded_detectors(monkeypatch):
    """Skip the zero channels of `weights` after loading them. `mined` is built earlier, with the whole network."""
    build_model = TorchvisionDetector._build_model

    def build_and_prune(self, *arguments):
        build_model(self, *arguments)
        prune_channels(self._model)

    monkeypatch.setattr(TorchvisionDetector, "_build_model", build_and_prune)


@pytest.fixture
def detected_batches(monkeypatch):
    """Record the image sizes of each batch that `TorchvisionDetector.detect` receives."""
    batches = []
    detect = TorchvisionDetector.detect

    def record_and_detect(self, images):
        batches.append([image.shape[:2] for image in images])
        return detect(self, images)

    monkeypatch.setattr(TorchvisionDetector, "detect", record_and_detect)
    return batches


def test_coco_class_names_match_torchvision():
    names = DEFAULT_WEIGHTS.meta["categories"]
    assert {number: name for number, name in enumerate(names) if number and name != "N/A"} == COCO_CLASS_NAMES


def test_mined_training_crops_pass_curation_and_keep_identity(mined):
    assert len(mined.library) >= 4
    assert {cutout.category for cutout in mined.library} == {"pedestrian"}
    assert all(cutout.source in TRAIN_NAMES for cutout in mined.library)
    assert all(cutout.person == cutout.source[3] for cutout in mined.library)


def test_mining_upscales_batches_and_classifies_crops(project, weights, detected_batches):
    save_figures(Path("crops"), ["a.png", "b.png"])
    save_figures(Path("crops/deeper"), ["c.png", "d.png"], BLUE, seed=9)
    Path("crops/broken.jpg").write_bytes(b"\xff\xd8\xff")
    result = project.run_json(f"fcformer-oil build --mine crops --weights {weights} --keep-all -o new.oil")
    assert result["classes"] == {"pedestrian": 2, "suitcase": 2}
    assert "broken.jpg" in result["problems"][0]
    assert detected_batches == [[(384, 192)] * 4]
    assert_categories_match_colors(oil.Library.open("new.oil"))


def test_batch_size_of_tiny_crops_is_limited_by_roi_memory():
    detector = SimpleNamespace(device=SimpleNamespace(type="cuda"))
    crops = [miner._ResizedImage(Path(), 32, 16, np.zeros((96, 48, 3), np.uint8))] * 1000
    assert max(map(len, miner._iterate_batches(crops, detector, None))) < 50  # about 3 GB, at 62 MB per image


def test_mining_resizes_image_to_detector_limits(project, weights, detected_batches):
    Path("images").mkdir()
    Image.new("RGB", (3000, 300), "gray").save("images/wide.jpg")
    assert "no masked object" in project.expect_error(
        f"fcformer-oil build --mine images --weights {weights} -o new.oil"
    )
    assert detected_batches == [[(133, 1333)]]


def test_interrupted_mining_resumes_from_cache(duke, weights, tmp_path, monkeypatch, detected_batches):
    options = {"mine": duke, "mining": oil.Mining(weights=weights, batch_size=2)}
    oil.build(output=tmp_path / "whole.oil", cache=tmp_path / "other", **options)
    detected_batches.clear()
    detect = TorchvisionDetector.detect

    def detect_until_interrupt(self, images):
        if len(detected_batches) == 2:
            raise KeyboardInterrupt
        return detect(self, images)

    with monkeypatch.context() as patch:
        patch.setattr(TorchvisionDetector, "detect", detect_until_interrupt)
        with pytest.raises(KeyboardInterrupt):
            oil.build(output=tmp_path / "resumed.oil", cache=tmp_path / "cache", **options)
    oil.build(output=tmp_path / "resumed.oil", cache=tmp_path / "cache", **options)
    assert sum(map(len, detected_batches)) == len(TRAIN_NAMES)
    assert (tmp_path / "resumed.oil").read_bytes() == (tmp_path / "whole.oil").read_bytes()


def test_mining_repeats_only_changed_images(project, weights, detected_batches):
    build = f"fcformer-oil build --mine crops --weights {weights} --keep-all --force"
    save_figures(Path("crops"), ["a.png", "b.png"])
    project.run_json(build)
    save_figures(Path("crops"), ["b.png"], BLUE)
    assert set(project.run_json(build)["classes"]) == {"pedestrian", "suitcase"}
    assert list(map(len, detected_batches)) == [2, 1]


def test_mining_loads_checkpoints_with_80_or_custom_classes(project, weights):
    state = torch.load(weights)

    def save_class_subset(rows):
        rows_per_class = {"cls_score": 1, "bbox_pred": 4, "mask_fcn_logits": 1}
        subset = {}
        for name, tensor in state.items():
            layer = name.split(".")[-2]
            if name.startswith("roi_heads") and layer in rows_per_class:
                tensor = tensor.unflatten(0, (91, rows_per_class[layer]))[rows].flatten(0, 1)
            subset[f"module.{name}"] = tensor
        torch.save({"model": subset, "args": argparse.Namespace(lr=0.02)}, "cut.pth")

    save_figures(Path("crops"), ["a.png"], BLUE)
    build = "fcformer-oil build --mine crops --weights cut.pth --keep-all --force"
    save_class_subset([0, *COCO_CLASS_NAMES])
    assert set(project.run_json(build)["classes"]) == {"suitcase"}
    save_class_subset([0, SUITCASE_CLASS_ID, PEDESTRIAN_CLASS_ID])
    assert "--labels" in project.expect_error(build)
    assert set(project.run_json(f"{build} --labels rucksack,human")["classes"]) == {"backpack"}


def test_default_weights_download_once_and_failure_names_url(project, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path_factory.mktemp("torch")))
    save_figures(Path("crops"), ["a.png"])
    build = "fcformer-oil build --mine crops --force"
    requested_urls = []

    def fail_download(url, *_, **__):
        raise OSError("no route to host")

    def mock_download(url, file, *_, **__):
        requested_urls.append(url)
        torch.save(detection.maskrcnn_resnet50_fpn_v2(weights=None, weights_backbone=None).state_dict(), file)

    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)
    assert f"download {DEFAULT_WEIGHTS.url} and pass it with --weights" in project.expect_error(build)
    monkeypatch.setattr(torch.hub, "download_url_to_file", mock_download)
    for _ in range(2):
        assert "would be empty" in project.expect_error(build)  # the untrained v2 model loads and runs
    assert requested_urls == [DEFAULT_WEIGHTS.url]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mine nowhere", "no directory nowhere"),
        ("--mine coco/annotations", "Found no images"),
        ("--mine data/people/query", "is for testing"),
        ("--mine coco --weights nowhere.pth", "no file nowhere.pth"),
        ("--mine coco --weights img.jpg", "img.jpg is not a checkpoint"),
        ("--mine coco --weights pickled.pth", "more than tensors"),
        ("--mine coco --weights other.pth", "other.pth is not a checkpoint"),
        ("--mine coco --weights other.pth --device cuda:9", "no device"),
        ("--mine coco --model R_50", "--detector detectron2"),
        ("--mine coco --mine-limit 0", "--mine-limit must be at least 1"),
        ("--coco coco --weights other.pth", "need --mine"),
    ],
)
def test_mining_rejects_invalid_options(project, arguments, message):
    torch.save({"model": Path("not a tensor")}, "pickled.pth")
    torch.save({"fc.weight": torch.zeros(1)}, "other.pth")
    assert message in project.expect_error(f"fcformer-oil build --force {arguments}")


def test_missing_detectron2_error_names_install_command(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "detectron2", None)
    monkeypatch.delitem(sys.modules, "oil.sources.mining.detectron2_detector", raising=False)
    assert "make detectron2" in project.expect_error("fcformer-oil build --mine coco --detector detectron2 --force")


def test_build_without_mining_does_not_import_torch(project):
    program = "import oil, sys; oil.build('coco', 'new.oil'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_epoch_planner_excludes_cutouts_of_same_identity(mined, duke):
    samples = Samples.from_datasets([find_data(duke)])
    planner = EpochPlanner(samples, mined.library, load_recipe("tiny", ["batch.people=3"]))
    choices = np.concatenate([planner.plan_epoch(epoch) for epoch in range(30)])
    cutout = len(AugmentParams._fields)
    pasted = [row for row in np.concatenate(choices) if row[cutout] >= 0]  # the other rows paste a bystander
    pairs = {(str(samples.ids[row[0]]), mined.library[row[cutout]].person) for row in pasted}
    assert len(pairs) >= 4
    assert all(target != occluder for target, occluder in pairs)


@pytest.fixture
def two_identity_export(tmp_path):
    """Return an export of two cut-outs: identity 1 in red, and identity Zoë in blue."""
    (tmp_path / "pedestrian").mkdir()
    files = {}
    for identity, color in (("1", (255, 0, 0, 255)), ("Zoë", (0, 0, 255, 255))):
        image = Image.new("RGBA", (60, 150), color)
        image.putpixel((0, 0), (0, 0, 0, 0))
        image.save(tmp_path / "pedestrian" / f"{identity}.png")
        files[f"pedestrian/{identity}.png"] = {
            "id": identity, "category": "pedestrian", "prior": "strong", "source": "", "license": "", "license_url": "",
            "person": identity, "quality": 1, "held_out": False,
        }  # fmt: skip
    (tmp_path / "cutouts.json").write_text(json.dumps({"format_version": 1, "files": files}))
    return tmp_path


def find_colors(images):
    return {name for name, channel in (("red", 0), ("blue", 2)) if images[..., channel, :, :].any()}


def test_occlude_excludes_cutouts_of_same_identity(two_identity_export):
    occlude = oia.Occlude(
        oil.build(output=two_identity_export / "two.oil", cutouts=two_identity_export).library, p=1, seed=0
    )
    green = torch.zeros(40, 3, 64, 32)
    green[:, 1] = 0.5  # a black image is grayscale, and gets gray pastes
    assert find_colors(occlude(green)) == {"red", "blue"}
    assert find_colors(occlude(green, people=torch.ones(40, dtype=torch.int64))) == {"blue"}
    assert find_colors(occlude.pair(green.bfloat16(), ["Zoë"] * 40)[0]) == {"red"}
    assert find_colors(occlude.pair(green[0], "0001")[0]) == {"blue"}


def test_occlude_rejects_identity_count_mismatch(library):
    with pytest.raises(InputError, match=r"`people`.*\b40\b.*\b2\b"):
        oia.Occlude(library).pair(torch.zeros(40, 3, 64, 32), [1, 2])


def test_occlude_rejects_library_with_only_target_identity(two_identity_export):
    library = oil.build(output=two_identity_export / "one.oil", cutouts=two_identity_export, size=1).library
    with pytest.raises(InputError, match=r"one\.oil.*identity"):
        oia.Occlude(library).pair(torch.zeros(3, 64, 32), library[0].person)


def test_build_combines_mined_and_annotated_sources(project, duke, weights):
    result = project.run_json(f"fcformer-oil build --coco coco --mine {duke} --weights {weights} --size 24 -o new.oil")
    assert result["classes"]["pedestrian"] == 3
    assert result["classes"]["car"] == 3


@pytest.mark.cuda
def test_mining_on_cuda_matches_cpu(duke, weights, tmp_path):
    class_counts = [
        oil.build(
            output=tmp_path / f"{device}.oil",
            mine=duke,
            keep_all=True,
            mining=oil.Mining(weights=weights, device=device),
            cache=tmp_path / device,
        ).library.summary()["classes"]
        for device in ("cpu", "cuda")
    ]
    assert class_counts[0] == class_counts[1]
