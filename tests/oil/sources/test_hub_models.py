"""Tests of SAM 2 and DETR with their published weights."""

import json
import subprocess
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.boxes import create_background, draw_pedestrian, save_boxes

import oil
from fcformer_io import InputError

pytestmark = pytest.mark.hub


def test_sam_segments_boxed_figure(tmp_path, cache):
    scene = create_background()
    box = draw_pedestrian(scene, 100, 80, 0)
    built = oil.build(
        save_boxes(tmp_path / "set", "voc", [(scene, [("person", box)])]), tmp_path / "a.oil", segment=True
    )
    cutout = next(cutout for cutout in built.library if cutout.category == "pedestrian")
    is_saturated = np.ptp(cutout.rgba[cutout.rgba[..., 3] > 127][:, :3], axis=1) > 60
    assert is_saturated.mean() > 0.95
    assert is_saturated.sum() > 0.75 * (np.ptp(scene, axis=2) > 60).sum()


def test_detr_and_sam_mine_real_image(project):
    Path("images").mkdir()
    portrait = resources.files("matplotlib") / "mpl-data" / "sample_data" / "grace_hopper.jpg"
    Image.open(portrait).save("images/a.png")
    result = project.run_json("fcformer-oil build --mine images --detector detr --classes person --keep-all --force")
    assert result["classes"] == {"pedestrian": 1}
    assert 0.4 < (oil.Library.open()[0].rgba[..., 3] > 127).mean() < 0.8


def test_segmenter_rejects_other_architecture(tmp_path, cache):
    scene = create_background()
    source = save_boxes(tmp_path / "set", "voc", [(scene, [("person", draw_pedestrian(scene, 100, 80, 0))])])
    with pytest.raises(InputError, match="`segmenter`"):
        oil.build(source, tmp_path / "a.oil", segment=True, mining=oil.Mining(segmenter="facebook/detr-resnet-50"))


def test_offline_segmenter_error_suggests_download_command(tmp_path, cache, offline_environment):
    scene = create_background()
    source = save_boxes(tmp_path / "set", "voc", [(scene, [("person", draw_pedestrian(scene, 100, 80, 0))])])
    program = f"import oil; oil.build({json.dumps(str(source))}, 'a.oil', segment=True)"
    environment = offline_environment | {"HF_HUB_CACHE": str(tmp_path / "hub"), "FCFORMER_CACHE": str(cache)}
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert "hf download" in result.stderr.splitlines()[-1]
