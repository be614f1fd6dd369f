"""Tests of the detectron2 backend. `make test-detectron2` runs them in a separate environment."""

from pathlib import Path

import pytest
import torch
from support.fitted_detector import BLUE, assert_categories_match_colors, create_training_sample, save_figures

import oil
from fcformer_io.coco_classes import COCO_CLASS_NAMES

pytestmark = pytest.mark.detectron2

ZOO_NAME = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x"
PEDESTRIAN_CLASS_ID = 0
SUITCASE_CLASS_ID = 28
STEP_COUNT = 90
BUILD = "fcformer-oil build --mine crops --detector detectron2 --keep-all -o new.oil"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """Return a directory with the config and weights of the model zoo's architecture, briefly trained on BGR images."""
    from detectron2 import model_zoo
    from detectron2.modeling import build_model
    from detectron2.structures import BitMasks, Boxes, Instances
    from detectron2.utils.events import EventStorage

    torch.manual_seed(0)
    config = model_zoo.get_config(f"{ZOO_NAME}.yaml")
    config.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.BACKBONE.FREEZE_AT", 5])
    config.merge_from_list(["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 24, "MODEL.RPN.POST_NMS_TOPK_TRAIN", 100])
    model = build_model(config).train()
    assert config.INPUT.FORMAT == "BGR"
    # The config does not divide pixels by their standard deviation, so random weights would diverge.
    model.backbone.bottom_up.stem.conv1.weight.data /= 58
    for name, buffer in model.named_buffers():
        if name.endswith("conv3.norm.weight"):
            buffer.zero_()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-4, total_steps=STEP_COUNT, pct_start=0.15)
    with EventStorage():
        for step in range(STEP_COUNT):
            rgb, mask, box, is_red = create_training_sample(step)
            target = Instances(
                mask.shape,
                gt_boxes=Boxes(torch.tensor([box]).float()),
                gt_classes=torch.tensor([PEDESTRIAN_CLASS_ID if is_red else SUITCASE_CLASS_ID]),
                gt_masks=BitMasks(torch.from_numpy(mask)[None]),
            )
            image = torch.from_numpy(rgb[..., ::-1].copy()).permute(2, 0, 1).float()
            optimizer.zero_grad()
            sum(model([{"image": image, "instances": target}]).values()).backward()
            optimizer.step()
            schedule.step()
    directory = tmp_path_factory.mktemp("detectron2")
    torch.save({"model": model.state_dict()}, directory / "model_final.pth")
    config.MODEL.WEIGHTS = str(directory / "model_final.pth")
    (directory / "config.yaml").write_text(config.dump())
    return directory


@pytest.fixture
def crops(project):
    save_figures(Path("crops"), ["a.png", "b.png"])
    save_figures(Path("crops"), ["c.png", "d.png"], BLUE, seed=9)


def test_coco_class_names_match_detectron2():
    from detectron2.data import MetadataCatalog

    assert MetadataCatalog.get("coco_2017_train").thing_classes == list(COCO_CLASS_NAMES.values())


@pytest.mark.parametrize(
    "model",
    [
        "--weights {}/model_final.pth",
        f"--model {ZOO_NAME}.yaml --weights {{}}/model_final.pth",
        "--model {}/config.yaml",
    ],
)
def test_detectron2_detects_figures_from_zoo_name_or_config(project, crops, model_directory, model):
    assert project.run_json(f"{BUILD} {model.format(model_directory)}")["classes"] == {"pedestrian": 2, "suitcase": 2}
    assert_categories_match_colors(oil.Library.open("new.oil"))


def test_detectron2_follows_config_channel_order(project, crops, model_directory):
    Path("rgb.yaml").write_text((model_directory / "config.yaml").read_text().replace("FORMAT: BGR", "FORMAT: RGB"))
    project.run_json(f"{BUILD} --model rgb.yaml --classes pedestrian")
    assert {cutout.source for cutout in oil.Library.open("new.oil")} == {"c.png", "d.png"}


def test_detectron2_downloads_weights_of_zoo_name(project, crops, model_directory, monkeypatch):
    from iopath.common.file_io import HTTPURLHandler

    requested_urls = []

    def mock_download(self, path, **_):
        requested_urls.append(path)
        return str(model_directory / "model_final.pth")

    monkeypatch.setattr(HTTPURLHandler, "_get_local_path", mock_download)
    assert project.run_json(BUILD)["count"] == 4
    assert requested_urls[0].endswith(f"{ZOO_NAME}/137849600/model_final_f10217.pkl")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model mask_rcnn_nothing", "neither a YAML config nor a name"),
        ("--model img.jpg", "neither a YAML config nor a name"),
        ("--model COCO-Detection/faster_rcnn_R_50_FPN_3x --weights partial.pth", "predicts no masks"),
        ("--weights partial.pth", "wrong shape"),
        ("--weights img.jpg", "Cannot load the weights"),
        ("--weights partial.pth --labels a,b", "80 classes"),
    ],
)
def test_detectron2_rejects_invalid_options(project, crops, arguments, message):
    torch.save({"model": {"backbone.fpn_lateral2.bias": torch.zeros(256)}}, "partial.pth")
    assert message in project.expect_error(f"{BUILD} {arguments}")
