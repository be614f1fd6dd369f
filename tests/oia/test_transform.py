import multiprocessing
import pickle
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

import oia
from oil.blur import estimate_blur_variance, sample_rows

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 32, 3), np.uint8)
TENSOR = torch.from_numpy(IMAGE).permute(2, 0, 1).contiguous()


def to_uint8_range(image):
    """Convert `image`, of any supported type, to a channels-last array in [0, 255]."""
    if isinstance(image, torch.Tensor):
        image = image.detach().movedim(-3, -1).cpu().double() * (255 if image.is_floating_point() else 1)
    image = np.asarray(image).squeeze()
    return image * 255 if image.max() <= 1 else image


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(IMAGE),
        np.asfortranarray(IMAGE),
        IMAGE / 255,
        TENSOR,
        TENSOR[None] / 255,
        (TENSOR / 255).half(),
        (TENSOR / 255).bfloat16(),
        (TENSOR / 255).requires_grad_(),
        tv_tensors.Image(TENSOR),
    ],
)
def test_occlude_gives_same_result_for_all_input_types_without_mutating_input(library, image):
    expected = oia.Occlude(library, p=1, seed=3)(IMAGE)
    before = to_uint8_range(image).copy()
    result = oia.Occlude(library, p=1, seed=3)(image)
    assert type(result) is type(image)
    assert getattr(result, "dtype", None) == getattr(image, "dtype", None)
    assert np.shape(result) == np.shape(image)
    assert (expected != IMAGE).mean() > 0.08
    np.testing.assert_allclose(to_uint8_range(result).astype(float), expected, atol=9)
    np.testing.assert_array_equal(to_uint8_range(image), before)


@pytest.mark.parametrize(("realism", "has_identities"), [(True, True), (False, False)])
def test_stream_of_pil_crops_gets_the_same_pastes_as_arrays(library, realism, has_identities):
    on_pil, on_array = (oia.Occlude(library, p=0.7, seed=1, bystanders=0.5, realism=realism) for _ in range(2))
    crops = np.random.default_rng(0).integers(256, size=(110, 48, 24, 3), dtype=np.uint8)
    crops[::3] = crops[::3, ..., :1]  # grayscale
    for index, crop in enumerate(crops):  # the bystander buffer is ready after 64 calls
        identity = index if has_identities else None
        image = Image.fromarray(crop)
        result = on_pil(image, people=identity)
        assert result is not image
        np.testing.assert_array_equal(image, crop)
        np.testing.assert_allclose(np.asarray(result, int), on_array(crop, people=identity), atol=1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_pair_ignores_p_and_returns_independent_masks(library, device):
    images = TENSOR.expand(16, -1, -1, -1).to(device)
    occluded, mask = oia.Occlude(library, p=0, coverage=(0.3, 0.3), seed=0).pair(images)
    assert mask.shape == (16, 1, 64, 32)
    assert mask.dtype == torch.float32
    assert mask.device == images.device
    np.testing.assert_allclose(mask.mean(dim=(1, 2, 3)).cpu(), 0.3, atol=0.04)
    assert len(mask.unique(dim=0)) == 16
    assert torch.equal(occluded * (mask == 0), images * (mask == 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # one for result renderer
@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_occluded_fraction_of_batch_matches_p(library, p, dtype):
    images = torch.zeros(400, 3, 16, 8, dtype=dtype)
    changed = oia.Occlude(library, p=p, seed=0, bystanders=0)(images).flatten(1).any(dim=1).float().mean()
    assert changed == pytest.approx(p, abs=0.06 if p == 0.3 else 0)


def test_class_label_passes_through_compose(library):
    compose = v2.Compose([v2.Resize((32, 16)), oia.Occlude(library, p=1)])
    result = compose({"image": torch.zeros(3, 64, 32), "id": torch.tensor(7)})
    assert result["image"].any()
    assert result["id"] == 7


def test_class_label_passes_through_with_numpy_image(library):
    image, label = oia.Occlude(library, p=1)(IMAGE, "anna")
    assert (image != IMAGE).any()
    assert label == "anna"


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
@pytest.mark.slow
def test_dataloader_samples_differ_by_worker_and_epoch_and_are_reproducible(library, start_method):
    def run_two_epochs():
        occlude = oia.Occlude(library, p=1, seed=0)
        occlude(TENSOR)  # workers must not inherit the parent's unused plans
        options = {
            "num_workers": 2,
            "multiprocessing_context": start_method,
            "generator": torch.Generator().manual_seed(0),
        }
        loader = DataLoader([TENSOR] * 4, batch_size=None, collate_fn=occlude, **options)
        return torch.stack([*loader, *loader])

    first = run_two_epochs()
    assert len(first.unique(dim=0)) == 8
    assert torch.equal(first, run_two_epochs())


@pytest.mark.parametrize("image", [IMAGE, TENSOR, Image.fromarray(IMAGE)])
def test_list_images_get_independent_occluders(library, image):
    pasted = [to_uint8_range(result) for result in oia.Occlude(library, p=1, seed=0)([image] * 3)]
    assert len(np.unique([*pasted, IMAGE], axis=0)) == 4


def test_occluders_differ_between_ranks(library, monkeypatch):
    first = oia.Occlude(library, p=1, seed=0)(IMAGE)
    monkeypatch.setenv("RANK", "1")
    assert (oia.Occlude(library, p=1, seed=0)(IMAGE) != first).any()


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (TENSOR / 127.5 - 1, "normalized"),
        (TENSOR.float(), "max_value=255"),
        (TENSOR[:, :4], "height 4 .* 8 "),
        (np.zeros((8, 40_000, 3), np.uint8), "40000.*32,000"),
        (Image.new("L", (8, 8)), "mode L"),
        (TENSOR.long(), "int64"),
        (TENSOR[:1], "1 channels"),
        (torch.from_numpy(IMAGE), r"\[3, H, W\]"),
        (IMAGE[..., 0], r"shape \(64, 32\)"),
        (Image.new("RGBA", (8, 8)), "mode RGBA"),
        ("img.jpg", "'str'"),
        ({"image": IMAGE}, "'ndarray'.*tuple"),
    ],
)
def test_occlude_rejects_invalid_images_at_p_zero(library, image, message):
    with pytest.raises(oia.InputError, match=message):
        oia.Occlude(library, p=0)(image)


@pytest.mark.parametrize(
    "options",
    [
        {"p": 50},
        {"p": "0.5"},
        {"coverage": (0.7, 0.1)},
        {"coverage": "0.3"},
        {"coverage": 30},
        {"rule": "mask"},
        {"occluders": (3, 1)},
        {"occluders": 99},
        {"region": "nose"},
        {"region": "head"},
        {"max_value": 2},
        {"seed": -1},
        {"seed": 1.5},
        {"class_weights": {"car": -1}},
        {"classes": []},
    ],
)
def test_occlude_rejects_invalid_options(library, options):
    with pytest.raises(oia.InputError, match=next(iter(options))):
        oia.Occlude(library, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"classes": ["carr"]}, "carr.*'car'"), ({"class_weights": {"kite": 2}}, "kite")],
)
def test_occlude_rejects_unknown_and_absent_classes(library, options, message):
    with pytest.raises(oia.InputError, match=message):
        oia.Occlude(library, **options)


parametrize_renderers = pytest.mark.parametrize("with_grad", [False, True])


def to_renderer_input(images, with_grad):
    """Scale uint8 `images` to [0, 1]. `with_grad` selects the batch renderer, which GPU tensors also use."""
    return (images / 255).requires_grad_(with_grad)


@parametrize_renderers
def test_max_value_255_accepts_unscaled_floats(library, with_grad):
    expected = oia.Occlude(library, p=1, seed=0)(TENSOR)
    occlude = oia.Occlude(library, p=1, seed=0, max_value=255)
    np.testing.assert_allclose(occlude(TENSOR.float().requires_grad_(with_grad)).detach(), expected, atol=9)


def test_max_value_255_rejects_other_float_ranges(library):
    occlude = oia.Occlude(library, p=1, seed=0, max_value=255)
    with pytest.raises(oia.InputError, match="`max_value=255`"):
        occlude(TENSOR / 255)
    with pytest.raises(oia.InputError, match="normalized"):
        occlude(v2.functional.normalize(TENSOR / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


@given(
    st.integers(0, 2**32),
    st.integers(8, 90),
    st.integers(8, 90),
    st.sampled_from([(0, 0.001), (0.1, 0.7), 1]),
    st.sampled_from(["hidden", "box"]),
    st.sampled_from([0, 128, 255]),
)
def test_p_one_changes_every_image_only_under_mask(library, seed, height, width, coverage, rule, gray):
    images = np.full((20, height, width, 3), gray, np.uint8)
    pasted, mask, _ = oia.Occlude(library, 1, coverage, seed, rule=rule, bystanders=0).record(images)
    changed = (pasted != images).any(axis=-1)
    assert changed.any(axis=(1, 2)).all()
    assert not changed[mask[:, 0] == 0].any()


@parametrize_renderers
@pytest.mark.parametrize("occluders", [1, (2, 4)])
def test_record_reports_class_box_and_coverage(library, with_grad, occluders):
    images = to_renderer_input(TENSOR.repeat(100, 1, 2, 2), with_grad)
    pasted, masks, pastes = oia.Occlude(library, p=0.8, seed=0, occluders=occluders).record(images)
    assert set(map(len, pastes)) == ({0, 1} if occluders == 1 else {0, 2, 3, 4})
    errors = []
    for image, before, (mask,), records in zip(pasted, images, masks, pastes, strict=True):
        assert torch.equal(image * (mask == 0), before * (mask == 0))
        in_boxes = torch.zeros_like(mask)
        for paste in records:
            left, top, right, bottom = paste.box
            in_boxes[top:bottom, left:right] = 1
            assert paste.category == ("bystander" if paste.cutout is None else library[paste.cutout].category)
        assert (mask * (1 - in_boxes)).sum() == 0  # the image is sharp, so no blur extends beyond a box
        if records:
            coverages = [paste.coverage for paste in records]
            assert max(coverages) - 1e-4 <= mask.mean() <= sum(coverages) + 1e-4
            errors.append(abs(mask.mean() - records[0].drawn_coverage))
    assert np.quantile(errors, 0.95) < 0.02


def test_class_weights_set_class_frequencies(library):
    weights = {"car": 3, "chair": 0}
    occlude = oia.Occlude(library, p=1, coverage=0.3, seed=0, classes=["Cars", "truck", "chair"], class_weights=weights)
    class_counts = Counter(paste.category for (paste,) in occlude.record(np.zeros((2000, 32, 16, 3), np.uint8)).pastes)
    assert class_counts.keys() == {"car", "truck"}
    assert class_counts["car"] / 2000 == pytest.approx(0.75, abs=0.06)


def create_blurred_frames(count):
    """Return uint8 [count, 3, 64, 32]: copies of `IMAGE` with increasing blur."""
    frames = [cv2.GaussianBlur(IMAGE, (0, 0), 0.3 + index / 2) for index in range(count)]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


@parametrize_renderers
def test_same_on_batch_uses_one_mask(library, with_grad):
    occlude = oia.Occlude(library, p=0.5, seed=0, same_on_batch=True)
    images = to_renderer_input(create_blurred_frames(20), with_grad)
    first = occlude.pair(images)[1]
    second = occlude.pair(images)[1]
    assert len(first.unique(dim=0)) == 1
    assert not torch.equal(first, second)
    assert len(occlude.record(images).mask.unique(dim=0)) == 2  # unselected images have an empty mask


@parametrize_renderers
def test_occluders_are_constant_within_clip_and_differ_between_clips(library, with_grad):
    clips = to_renderer_input(create_blurred_frames(4).repeat(30, 1, 1, 1, 1), with_grad)
    for options, wrap in (({"clip": True}, lambda clips: clips), ({}, tv_tensors.Video)):
        pasted, mask, _ = oia.Occlude(library, seed=0, **options).record(wrap(clips))
        assert type(pasted) is type(wrap(clips))
        assert pasted.shape == clips.shape
        mask = mask.view(30, 4, -1)
        assert (mask == mask[:, :1]).all()
        assert 8 < len(mask.unique(dim=0)) < 24


@pytest.mark.parametrize("frame", [IMAGE, TENSOR, tv_tensors.Image(TENSOR), Image.fromarray(IMAGE)])
def test_clip_frames_get_same_occluders_in_any_container(library, frame):
    occlude = oia.Occlude(library, p=1, seed=0, clip=True)
    labeled_frames, label = occlude([frame] * 3, "anna", people="anna")
    for frames in (labeled_frames, occlude([frame] * 3), occlude((frame,) * 3)):
        assert {type(result) for result in frames} == {type(frame)}
        assert len(np.unique([*map(to_uint8_range, frames), IMAGE], axis=0)) == 2
    assert label == "anna"


@pytest.mark.parametrize("frame", [IMAGE, TENSOR, tv_tensors.Image(TENSOR), Image.fromarray(IMAGE)])
def test_clip_rejects_frame_list_inside_dict(library, frame):
    with pytest.raises(oia.InputError):
        oia.Occlude(library, p=1, clip=True)({"frames": [frame] * 3})


def test_unpickled_transform_keeps_rank_without_process_group(library, monkeypatch):
    copies = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        copies.append(pickle.loads(pickle.dumps(oia.Occlude(library, p=1, seed=0))))
    monkeypatch.delenv("RANK")
    assert (copies[0](IMAGE) != copies[1](IMAGE)).any()


def test_transforms_with_same_seed_select_images_independently(library):
    images = torch.zeros(200, 3, 16, 8)
    pasted = oia.Occlude(library, seed=0)(images).flatten(1).any(dim=1)
    erased = oia.CutOut(seed=0)(images).flatten(1).any(dim=1)
    assert (pasted == erased).float().mean() == pytest.approx(0.5, abs=0.12)


def test_clip_accepts_list_of_pil_frames(library):
    frames = oia.Occlude(library, p=1, seed=0, clip=True)([Image.fromarray(IMAGE)] * 3)
    assert frames[0] != Image.fromarray(IMAGE)
    assert frames == [frames[0]] * 3


def test_clip_rejects_mixed_sizes(library):
    with pytest.raises(oia.InputError, match=r"`clip=True`.*size"):
        oia.Occlude(library, clip=True)([IMAGE, IMAGE[:32]])


def test_list_images_keep_their_sizes(library):
    assert [image.shape for image in oia.Occlude(library)([IMAGE, IMAGE[:32]])] == [(64, 32, 3), (32, 32, 3)]


@pytest.mark.parametrize("sigma", [1, 2, 3])
def test_realism_matches_image_blur(library, sigma):
    blocks = np.random.default_rng(0).integers(0, 256, (16, 8, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    images = np.stack([cv2.GaussianBlur(blocks, (0, 0), sigma)] * 40)

    def measure_blur_sigma(realism):
        occlude = oia.Occlude(library, coverage=0.45, seed=0, classes=["road sign"], realism=realism)
        return np.median(estimate_blur_variance(sample_rows(occlude.pair(images)[0])[..., 1] / 255)) ** 0.5

    assert measure_blur_sigma(realism=True) == pytest.approx(sigma, rel=0.25)
    assert measure_blur_sigma(realism=False) < 0.9 * measure_blur_sigma(realism=True)


def test_realism_matches_background_lighting_and_ignores_subject_color(library):
    def measure_occluder_color(background, subject_color=(128, 128, 128), **options):
        images = np.full((60, 64, 32, 3), background, np.uint8)
        images[:, :, 8:24] = subject_color
        pasted, mask = oia.Occlude(library, seed=0, bystanders=0, **options).pair(images)
        return pasted[mask[:, 0] > 0.999].mean(axis=0)

    unharmonized = measure_occluder_color(115, realism=False)
    night = measure_occluder_color(20)
    sunset = measure_occluder_color((170, 110, 60))
    assert 0.4 < night.mean() / unharmonized.mean() < 0.7
    assert 1.15 < (sunset / unharmonized)[0] / (sunset / unharmonized)[2] < 1.6
    np.testing.assert_allclose(
        measure_occluder_color((115, 115, 120), subject_color=(255, 0, 0)),
        measure_occluder_color((115, 115, 120)),
        atol=1,
    )


def paste_in_process_pool(occlude, start_method="fork"):
    with ProcessPoolExecutor(2, multiprocessing.get_context(start_method)) as pool:
        return [result.tobytes() for result in pool.map(occlude, [IMAGE] * 30)]


@pytest.mark.parametrize(("seed", "start_method"), [(None, "fork"), (0, "fork"), (None, "spawn")])
@pytest.mark.slow
def test_process_pool_tasks_get_independent_occluders(library, seed, start_method):
    occlude = oia.Occlude(library, p=1, seed=seed, occluders=3)  # makes a random collision improbable
    assert len({*paste_in_process_pool(occlude, start_method), *paste_in_process_pool(occlude)}) == 60


def test_seed_reproduces_process_pool_results(library):
    assert paste_in_process_pool(oia.Occlude(library, seed=0)) == paste_in_process_pool(oia.Occlude(library, seed=0))


def load_and_paste(pickled, image):
    return pickle.loads(pickled)(image)


def test_transform_pickled_once_is_reseeded_in_every_task(library):
    assert len(set(paste_in_process_pool(partial(load_and_paste, pickle.dumps(oia.Occlude(library, p=1)))))) == 30


@pytest.mark.parametrize("mode", ["L", "P", "1", "I"])
@pytest.mark.parametrize("image", [IMAGE, TENSOR, Image.fromarray(IMAGE)])
@pytest.mark.parametrize("clip", [False, True])
def test_pil_mask_passes_through_baseline(image, mode, clip):
    mask = Image.new(mode, IMAGE.shape[1::-1])
    pasted, output_mask = oia.CutOut(p=1, seed=0, clip=clip)(image, mask)
    assert output_mask is mask
    assert (np.asarray(pasted) != np.asarray(image)).any()
