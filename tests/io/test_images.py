import cv2
import numpy as np
import pytest
from PIL import Image

from fcformer_io import InputError
from fcformer_io.fragments import Box, ImageBox
from fcformer_io.images import decode_in_chunks, read_rgb, resize
from fcformer_io.reid import find_data


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "jpg"), ("CMYK", "jpg"), ("P", "png"), ("RGBA", "png"), ("RGB", "tiff"), ("RGB", "webp")]
)
def test_read_rgb_converts_any_mode_regardless_of_suffix(tmp_path, mode, suffix):
    Image.new("RGB", (8, 16), (102, 102, 102)).convert(mode).save(tmp_path / f"a.{suffix}")
    pixels = read_rgb((tmp_path / f"a.{suffix}").rename(tmp_path / "misnamed.bmp"))
    np.testing.assert_allclose(pixels, np.full((16, 8, 3), 102), atol=2)


def test_read_rgb_scales_16_bit_grayscale(tmp_path):
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save(tmp_path / "a.png")
    assert (read_rgb(tmp_path / "a.png") == 100).all()


def test_read_rgb_applies_exif_orientation(tmp_path):
    upright = np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8)
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_rgb(tmp_path / "a.png"), upright)


def test_resize_downsamples_without_aliasing():
    stripes = np.tile(np.array([0, 255, 0], np.uint8)[:, None, None], (20, 4, 3))
    assert (resize(stripes, 20, 8) == 85).all()


def test_decode_in_chunks_preserves_order(market):
    paths = find_data(market).train.paths
    decoded = np.concatenate(list(decode_in_chunks(paths, 128, 64)))
    np.testing.assert_array_equal(decoded, [read_rgb(path) for path in paths])


def test_decode_in_chunks_crops_image_box_and_its_text_in_worker_process(market):
    file = find_data(market).train.paths[0]
    crop = ImageBox(str(file), Box(3, 5, 16, 32))
    (decoded,) = decode_in_chunks([crop, f"{file}#xywh=3,5,16,32"], 32, 16, processes_after=0)
    np.testing.assert_array_equal(decoded, [read_rgb(file)[5:37, 3:19]] * 2)


def test_decode_in_chunks_reports_every_unreadable_file(market, tmp_path):
    paths = find_data(market).train.paths
    (tmp_path / "cut.jpg").write_bytes(paths[0].read_bytes()[:1500])
    with pytest.raises(InputError, match=r"(?s)cut\.jpg.*truncated.*missing\.jpg"):
        list(decode_in_chunks([tmp_path / "cut.jpg", *paths, tmp_path / "missing.jpg"], 8, 8))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("gray.png", np.arange(7000, 7512, dtype=np.uint16).reshape(32, 16)),
        ("color.png", np.arange(1536, dtype=np.uint16).reshape(32, 16, 3)),
        ("color.tif", np.arange(1536, dtype=np.uint16).reshape(32, 16, 3)),
        ("float.tif", np.linspace(0, 1, 512, dtype=np.float32).reshape(32, 16)),
    ],
)
def test_read_rgb_rejects_high_bit_depth_with_unusable_range(tmp_path, name, pixels):
    cv2.imwrite(str(tmp_path / name), pixels)
    with pytest.raises(InputError, match=rf"{name}\D+(16|32) bits\D+8 bits"):
        read_rgb(tmp_path / name)


def test_read_rgb_keeps_high_byte_of_16_bit_color(tmp_path):
    pixels = np.random.default_rng(0).integers(2**16, size=(8, 4, 3), dtype=np.uint16)
    cv2.imwrite(str(tmp_path / "a.png"), pixels[..., ::-1])
    np.testing.assert_array_equal(read_rgb(tmp_path / "a.png"), pixels >> 8)
