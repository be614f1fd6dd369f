import json

import pytest

from fcformer.demo.pedestrians import draw_market
from fcformer.demo.scenes import draw_coco


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


@pytest.mark.parametrize(("draw", "counts"), [(draw_coco, [3]), (draw_market, [1, 1, 2])])
def test_seed_reproduces_synthetic_data(tmp_path, draw, counts):
    assert read_files(draw(tmp_path / "first", *counts)) == read_files(draw(tmp_path / "second", *counts))


def test_every_class_has_all_three_mask_encodings(coco):
    def get_encoding(mask):
        return "polygon" if isinstance(mask, list) else type(mask["counts"])

    annotations = json.loads((coco / "annotations" / "instances.json").read_text())["annotations"]
    assert (
        len({(annotation["category_id"], get_encoding(annotation["segmentation"])) for annotation in annotations})
        == 7 * 3
    )
