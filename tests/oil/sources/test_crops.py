"""A re-ID crop becomes a source image with the same pixels."""

import numpy as np
from PIL import Image

from oil.source_images import load_source_image
from oil.sources.crops import list_shuffled_training_images, to_source_image


def test_source_image_of_csv_box_has_box_pixels(tmp_path):
    frame = np.random.default_rng(0).integers(256, size=(50, 100, 3), dtype=np.uint8)
    Image.fromarray(frame).save(tmp_path / "a.png")
    (tmp_path / "train.csv").write_text("path,pid,x,y,w,h\na.png,7,10,4,16,32")
    (image,) = map(to_source_image, list_shuffled_training_images(tmp_path))
    image.height, image.width = 32, 16
    assert (image.name, image.identity) == ("a.png#xywh=10,4,16,32", "7")
    np.testing.assert_array_equal(load_source_image(image)[0], frame[4:36, 10:26])
