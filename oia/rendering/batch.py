"""The batch renderer, which composites planned occluders in torch on any device.

Shapes are fixed and no value is read back to the host, so that it can be captured in a CUDA graph.
"""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from oia.planning.bystanders import BYSTANDER_INDEX, evaluate_bystander_alpha
from oia.planning.planner import Plan
from oia.rendering.harmonization import (
    KERNEL_RADIUS_SIGMAS,
    LUMA_WEIGHTS,
    MAX_KERNEL_RADIUS,
    MIN_SIGMA,
    NOISE_PERIOD,
    SceneStatistics,
    compute_blur_sigma,
    generate_noise,
    measure_scene,
)
from oia.rendering.single_image import render_plan
from oil.library import Library


class BatchRenderer:
    """Composites planned occluders onto training batches.

    Args:
        library: The cut-outs that the plans index. Its pixels are copied to `device`.
        device: The device of the batches. On the CPU, images are rendered one by one, which is ten times faster there.
        realism: Whether to match each cut-out's blur, lighting and noise to its image.
    """

    def __init__(self, library: Library, device: torch.device, realism: bool) -> None:
        self._library = library
        self._pixels = torch.from_numpy(library.pixels).to(device)
        self._realism = realism
        self.renders_per_image = device.type == "cpu"

    def render(self, layers: Tensor, images: Tensor, bystander_images: Tensor | None) -> tuple[Tensor, Tensor]:
        """Render the plans `layers`, int64 [N, occluders, columns of `Plan`], on a copy of `images`.

        `images` and `bystander_images` are float32 [N, H, W, 3] in [0, 1], as in `paste_batch`.

        Returns:
            The occluded images, and their occlusion masks, float32 [N, H, W, 1] in [0, 1].
        """
        if not self.renders_per_image:
            scene = measure_scene(images, 1) if self._realism else None
            return paste_layers(self._pixels, layers, images, scene, bystander_images)[:2]
        occluded = images.numpy().copy()
        masks = np.zeros(occluded.shape[:3], np.float32)
        for index, (plans, image, mask) in enumerate(zip(layers.tolist(), occluded, masks, strict=True)):
            bystander_image = None if bystander_images is None else bystander_images[index].numpy()
            scene = measure_scene(image, 1) if self._realism else None
            for columns in plans:
                render_plan(self._library, Plan(*columns), image, mask, scene, bystander_image)
        return torch.from_numpy(occluded), torch.from_numpy(masks)[..., None]


def paste_layers(
    pixels: Tensor, layers: Tensor, images: Tensor, scene: SceneStatistics | None, bystander_images: Tensor | None
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Composite several occluders onto each image, in the order of `layers`, int64 [N, occluders, columns of `Plan`].

    The other arguments are as in `paste_batch`.

    Returns:
        The occluded images; the combined occlusion mask, float32 [N, H, W, 1] in [0, 1]; and each layer's mask.
    """
    combined_mask = torch.zeros_like(images[..., :1])
    layer_masks = []
    for plans in layers.unbind(dim=1):
        images, mask = paste_batch(pixels, plans, images, scene, bystander_images)
        combined_mask = combined_mask + (1 - combined_mask) * mask
        layer_masks.append(mask)
    return images, combined_mask, layer_masks


def paste_batch(
    pixels: Tensor,
    plans: Tensor,
    images: Tensor,
    scene: SceneStatistics | None = None,
    bystander_images: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Composite one occluder onto each image.

    Args:
        pixels: uint8 [P, 4]: `Library.pixels` on the images' device.
        plans: int64 [N, columns of `Plan`].
        images: float32 [N, H, W, 3] in [0, 1]. They are not modified.
        scene: The images' statistics, to which the cut-outs are harmonized. None skips harmonization.
        bystander_images: Like `images`: the crop from which each image's bystander is cut. Required if `plans` has any.

    Returns:
        The occluded images, and their occlusion masks, float32 [N, H, W, 1] in [0, 1].
    """
    plan = Plan(*plans[..., None].unbind(dim=1))
    y = _compute_box_coordinates(images.shape[1], plan.top, plan.height)
    x = _compute_box_coordinates(images.shape[2], plan.left, plan.width)
    is_in_box = ((y > 0) & (y < 1))[:, :, None] & ((x > 0) & (x < 1))[:, None, :]
    x = torch.where(plan.flip == 1, 1 - x, x)
    rgba = _sample_textures(pixels, plan.offset, y, x, plan.texture_height, plan.texture_width) / 255
    is_bystander = (plan.cutout == BYSTANDER_INDEX)[..., None, None]
    if bystander_images is not None:
        rgba = _sample_bystander_textures(bystander_images, y, x).where(is_bystander, rgba)
    color = rgba[..., :3]
    mask = rgba[..., 3:] * is_in_box[..., None]
    if scene is not None:
        sigma = compute_blur_sigma(scene, plan.blur_variance[:, 0])
        radius = torch.where(sigma >= MIN_SIGMA, (KERNEL_RADIUS_SIGMAS * sigma).ceil(), 0)
        color, mask = _blur_batch(torch.cat([color, mask], dim=-1), sigma, radius).split(3, dim=-1)
        red, green, blue = color.split(1, dim=-1)
        luma = red * LUMA_WEIGHTS[0] + green * LUMA_WEIGHTS[1] + blue * LUMA_WEIGHTS[2]
        color = torch.where(scene.is_grayscale[:, None, None, None], luma, color)
        color = color.where(is_bystander, _harmonize_colors(color, luma, scene, plan))
        mask = mask.clamp(max=1)
    return images.lerp(color, mask), mask


def _harmonize_colors(color: Tensor, luma: Tensor, scene: SceneStatistics, plan: Plan[Tensor]) -> Tensor:
    """Return `color`, float32 [N, H, W, 3] in [0, 1], with the chroma blur, lighting and noise of `scene`.

    `luma` is that of `color`, [N, H, W, 1]. The noise pattern starts at the top left of each box of `plan`.
    """
    _, height, width, _ = color.shape
    device = color.device
    box_filter_sigma = torch.full_like(scene.chroma_radius, torch.inf)
    color = luma + _blur_batch(color - luma, box_filter_sigma, scene.chroma_radius)
    color = (color * scene.gain[:, None, None] + scene.bias[:, None, None]).clamp(0, 1)
    tile = generate_noise(torch.arange(3 * NOISE_PERIOD**2, device=device)).view(NOISE_PERIOD, NOISE_PERIOD, 3)
    rows = (torch.arange(height, device=device) - plan.top) % NOISE_PERIOD
    columns = (torch.arange(width, device=device) - plan.left) % NOISE_PERIOD
    noise = tile[rows[:, :, None], columns[:, None]]
    noise = torch.where(scene.is_grayscale[:, None, None, None], noise[..., :1], noise)
    return (color + noise * scene.noise_std[:, None, None, None]).clamp(0, 1)


def _sample_textures(
    pixels: Tensor, offset: Tensor, y: Tensor, x: Tensor, height: Tensor | int, width: Tensor | int
) -> Tensor:
    """Sample N RGBA textures bilinearly, each on a grid of positions.

    Args:
        pixels: [P, 4]: all textures, flattened in row-major order.
        offset: int64 [N, 1]: the index in `pixels` at which each texture starts.
        y: float32 [N, H]: the rows to sample, from 0 at the texture's top edge to 1 at its bottom edge.
        x: float32 [N, W]: the columns to sample, likewise. Positions outside [0, 1] get the border's value.
        height: Each texture's height in pixels, as an int or int64 [N, 1].
        width: Its width, likewise.

    Returns:
        float32 [N, H, W, 4], in the range of `pixels`.
    """
    rows_above, rows_below, row_weight = _find_neighbors(y, height)
    left_columns, right_columns, column_weight = _find_neighbors(x, width)

    def sample_rows(rows: Tensor) -> Tensor:
        starts = (offset + rows * width)[:, :, None]
        left = pixels[starts + left_columns[:, None]].float()
        right = pixels[starts + right_columns[:, None]].float()
        return left.lerp(right, column_weight[:, None, :, None])

    return sample_rows(rows_above).lerp(sample_rows(rows_below), row_weight[:, :, None, None])


def _sample_bystander_textures(crops: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Add the bystander's alpha to `crops`, float32 [N, H, W, 3], and sample them at normalized `y` and `x`.

    `y` is [N, H], `x` is [N, W], and the result is RGBA, float32 [N, H, W, 4].
    """
    count, height, width, _ = crops.shape
    rows = (torch.arange(height, device=crops.device) + 0.5) / height
    columns = (torch.arange(width, device=crops.device) + 0.5) / width
    alpha = evaluate_bystander_alpha(rows[:, None], columns)[..., None].expand(count, -1, -1, -1)
    offsets = torch.arange(count, device=crops.device)[:, None] * (height * width)
    return _sample_textures(torch.cat([crops, alpha], dim=-1).flatten(0, 2), offsets, y, x, height, width)


def crop_and_resize_rows(images: Tensor, row_count: Tensor) -> Tensor:
    """Crop the top `row_count` rows, int64 [N], and resize them bilinearly to the full height.

    `images` and the result are float [N, H, W, C].
    """
    count, height = images.shape[:2]
    y = (torch.arange(height, device=images.device) + 0.5) / height
    rows_above, rows_below, weight = _find_neighbors(y, row_count[:, None])
    batch_index = torch.arange(count, device=images.device)[:, None]
    above = images[batch_index, rows_above]
    below = images[batch_index, rows_below]
    return above.lerp(below, weight[:, :, None, None])


def _find_neighbors(coordinates: Tensor, length: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
    """Find the two pixels between which to interpolate each of `coordinates`, in [0, 1] on an axis of `length` pixels.

    Returns:
        The lower index, the upper index, and the upper pixel's weight in [0, 1), each in the shape of `coordinates`.
    """
    position = (coordinates * length - 0.5).clamp(min=0).clamp(max=length - 1)
    lower = position.floor()
    return lower.long(), position.ceil().long(), position - lower


def _blur_batch(images: Tensor, sigma: Tensor, radius: Tensor) -> Tensor:
    """Return `images`, float32 [N, H, W, C], with a Gaussian blur of per-image `sigma` and kernel `radius`.

    Both are [N], in pixels. An infinite `sigma` gives a box filter, and a `radius` of 0 no blur. It is two matrix
    products, whose shapes depend on neither argument.
    """
    count, height, width, channels = images.shape
    # A caller's autocast would quantize the mask to a few bits.
    device_type = images.device.type
    full_precision = nullcontext() if device_type == "meta" else torch.autocast(device_type, enabled=False)
    with full_precision:
        images = (_build_blur_matrix(height, sigma, radius) @ images.flatten(2)).view(count, height, width, channels)
        transposed = _build_blur_matrix(width, sigma, radius) @ images.transpose(1, 2).flatten(2)
    return transposed.view(count, width, height, channels).transpose(1, 2)


def _build_blur_matrix(length: int, sigma: Tensor, radius: Tensor) -> Tensor:
    """Build matrices, float32 [N, length, length], that blur an axis of `length` pixels when multiplied from the left.

    Each is a Gaussian with replicated borders. `sigma` and the kernel's `radius` are [N], in pixels.
    """
    span = length + MAX_KERNEL_RADIUS
    offsets = torch.arange(-span, span + 1, device=sigma.device)
    exponent = -0.5 * (offsets / sigma.clamp(min=MIN_SIGMA)[:, None]) ** 2
    kernel = exponent.clamp(min=-30).exp() * (offsets.abs() <= radius[:, None])
    kernel = kernel / kernel.sum(dim=1, keepdim=True)
    indices = torch.arange(length, device=sigma.device)
    border_weight = kernel.cumsum(dim=1)[:, span - 1 - indices, None]
    interior = kernel[:, span + indices - indices[:, None]]
    return interior + border_weight * (indices == 0) + border_weight.flip(1) * (indices == length - 1)


def _compute_box_coordinates(pixel_count: int, start: Tensor, length: Tensor) -> Tensor:
    """Return the position of each of an axis's `pixel_count` pixel centers within N boxes: float32 [N, pixel_count].

    The boxes have `start` and `length`, [N, 1] in pixels. A position is 0 at a box's start and 1 at its end.
    """
    return (torch.arange(pixel_count, device=start.device) - start + 0.5) / length
