"""Training augmentation. The host samples the parameters of a whole epoch, and the device applies them.

The parameters of one step are an int64 array [B, columns]: the fields of `AugmentParams`, then a `Plan` for each paste.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fcformer.data.sampler import PKSampler
from fcformer.data.training_set import Samples
from fcformer.models.trunks import UNKNOWN_CAMERA
from fcformer.recipes.settings import AugmentSettings, Recipe
from oia.planning.bystanders import sample_bystander_indices
from oia.planning.coverage import interpolate_linear
from oia.planning.placement import Placement
from oia.planning.planner import UNUSED, Plan, Planner, move_unused_offscreen
from oil.library import Library

_MIN_SIDE_BOX_WIDTH = 0.55
_MIN_SIDE_BOX_HEIGHT = 0.7
_MIN_TOP_BOX_WIDTH = 0.8
_COLOR_CAST_RATIO = 0.25
"""The range of each channel's gain relative to the others, as a fraction of `augment.colour`."""
_MID_GRAY = 0.42


class AugmentParams(NamedTuple):
    """The augmentation parameters of the crops in a batch, each int64 [B]."""

    image: Tensor
    """The crop's index in the training set."""
    label: Tensor
    camera: Tensor
    flip: Tensor
    shift_y: Tensor
    shift_x: Tensor
    is_cropped: Tensor
    """Whether the occluded view is a crop of the visible part, as from a detector, instead of a paste."""
    kept_rows: Tensor
    """The number of top rows in the occluded view, which are stretched to the full height."""
    first_column: Tensor
    kept_columns: Tensor
    """The number of columns from `first_column` in the occluded view, which are stretched to the full width."""
    is_occluded: Tensor
    """Whether a single-stream model gets the occluded view, and not the holistic one."""
    bystander_image: Tensor
    """The row of a crop of another identity in the batch, from which a planned bystander is cut."""
    saturation: Tensor
    """The relative change of both views, in thousandths. The next four fields use the same unit."""
    contrast: Tensor
    red: Tensor
    green: Tensor
    blue: Tensor

    @classmethod
    def from_batch(cls, params: Tensor) -> "AugmentParams":
        """Split one step's parameter matrix `params`, int64 [B, columns], into named columns, without copying.

        Trailing columns, which describe the pasted occluders, are ignored.
        """
        return cls(*params[:, : len(cls._fields)].unbind(dim=1))


def count_total_steps(samples: Samples, recipe: Recipe) -> int:
    """Return the number of optimizer steps that the settings `recipe` give for the training crops `samples`.

    It is `optim.epochs` times the steps per epoch, capped at `optim.most_steps` unless that is 0. FRT's recovery
    stages, which are trained afterward, are not counted.
    """
    return min(
        recipe.optim.epochs * recipe.batch.count_epoch_steps(len(samples.rows)), recipe.optim.most_steps or 2**63
    )


def _create_placement(augment: AugmentSettings) -> Placement:
    """Copy the settings for how many occluders to paste, where and how large from `augment` into a `Placement`."""
    return Placement(
        coverage=augment.coverage,
        rule=augment.rule,
        occluders=augment.occluders,
        surfaces=augment.surfaces,
        bystanders=augment.bystanders,
    )


class EpochPlanner:
    """Samples each epoch's batches from `samples`, and every crop's augmentation parameters, without reading pixels.

    The result depends only on `recipe`, with its seed, and the epoch number. Occluders to paste are sampled from
    `library`, unless it is None.
    """

    def __init__(self, samples: Samples, library: Library | None, recipe: Recipe) -> None:
        self._samples = samples
        self._recipe = recipe
        augment = recipe.augment
        self.negatives = samples.find_negatives()
        cameras = samples.cameras if recipe.batch.mixed_cameras else None
        self._sampler = PKSampler(samples.labels, recipe.batch, self.negatives, cameras)
        self._planner = None if library is None else Planner(library, _create_placement(augment))
        self.has_bystanders = self._planner is not None and self._planner.has_bystanders
        self.steps = self._sampler.steps
        """The number of steps in an epoch."""
        self.total_steps = count_total_steps(samples, recipe)

    def plan_epoch(self, epoch: int) -> np.ndarray:
        """Sample the B crops of each step of `epoch`, and their augmentation. The same `epoch` gives the same result.

        Returns int64 [steps, B, columns]: the fields of `AugmentParams`, then those of a `Plan` for each occluder.
        """
        rng = np.random.default_rng([self._recipe.optim.seed, epoch])
        return self.sample_params(self._sampler.sample_epoch(rng).ravel(), rng)

    def sample_params(self, indices: np.ndarray, rng: np.random.Generator, occlude_all: bool = False) -> np.ndarray:
        """Sample a flip, shift, color jitter and occlusion for each training crop in `indices`, int [steps * B].

        Returns int64 [steps, B, columns]: the fields of `AugmentParams`, then those of a `Plan` for each occluder. A
        model that takes one view per crop gets the occluded one with probability `augment.p`, or always with
        `occlude_all`.
        """
        samples = self._samples
        augment = self._recipe.augment
        height = self._recipe.model.image_size[0]
        batch_size = self._recipe.batch.size
        flips, crops, camera_dropouts, occlusions = rng.random((4, len(indices)))
        shifts = rng.integers(-augment.pad, augment.pad + 1, (len(indices), 2))
        is_cropped = crops < augment.crop
        is_occluded = (occlusions < augment.p) | occlude_all
        is_camera_dropped = camera_dropouts < self._recipe.model.camera_dropout
        true_cameras = samples.cameras[indices]
        cameras = np.where(is_camera_dropped, UNKNOWN_CAMERA, true_cameras)
        columns = [
            samples.rows[indices],
            samples.labels[indices],
            cameras,
            flips < augment.flip,
            shifts,
            is_cropped,
            _sample_boxes(rng, is_cropped, augment, self._recipe.model.image_size),
            is_occluded,
        ]
        bystander_indices = []
        for step in indices.reshape(-1, batch_size):
            others = sample_bystander_indices(rng, samples.labels[step].tolist())
            bystander_indices.append(step if others is None else step[others])
        columns.append(samples.rows[np.concatenate(bystander_indices)])
        columns.append(_sample_color_jitter(rng, len(indices), augment.colour))
        if self._planner:
            plans = self._plan_pastes(self._planner, rng, samples.ids[indices])
            is_unused = ~is_occluded & (self._recipe.model.views == 1)
            plans[is_cropped | is_unused, :, 0] = UNUSED
            columns.append(move_unused_offscreen(plans, height).reshape(len(indices), -1))
        return np.column_stack(columns).astype(np.int64).reshape(len(indices) // batch_size, batch_size, -1)

    def _plan_pastes(self, planner: Planner, rng: np.random.Generator, identities: np.ndarray) -> np.ndarray:
        """Sample which occluders to paste, and where, on n crops of `identities`: int64 [n, occluders, `Plan` fields].

        No occluder is one that was cut from the crop's own identity. With `augment.same_on_batch`, all crops of a batch
        get the same occluders, which are from none of its identities.
        """
        size = self._recipe.model.image_size
        batch_size = self._recipe.batch.size
        if not self._recipe.augment.same_on_batch:
            return planner.resample_self_occlusions(
                rng, planner.plan(rng, len(identities), *size), identities.tolist(), *size
            )
        plans = [
            planner.exclude_identities(set(batch_identities)).plan(rng, 1, *size)
            for batch_identities in identities.reshape(-1, batch_size).tolist()
        ]
        return np.concatenate(plans).repeat(batch_size, axis=0)


def _sample_boxes(
    rng: np.random.Generator, is_cropped: np.ndarray, augment: AugmentSettings, size: tuple[int, int]
) -> np.ndarray:
    """Sample n boxes that simulate a detector's crop of a partly occluded person, in an image of `size` (H, W).

    Returns [n, 3] in pixels: each box's height from the top edge, its left edge, and its width. It keeps the top of the
    person, as behind a wall, or one side, as at a door. Where `is_cropped`, bool [n], is false, it is the whole image.
    """
    height, width = size
    height_quantiles, width_quantiles, offset_quantiles, side_quantiles = rng.random((4, len(is_cropped)))
    is_side = side_quantiles < augment.crop_sides
    min_height = np.where(is_side, max(_MIN_SIDE_BOX_HEIGHT, augment.crop_keeps), augment.crop_keeps)
    min_width = np.where(is_side, _MIN_SIDE_BOX_WIDTH, _MIN_TOP_BOX_WIDTH if augment.crop_sides else 1)
    rows = np.ceil(height * interpolate_linear(min_height, 1, height_quantiles))
    columns = np.ceil(width * interpolate_linear(min_width, 1, width_quantiles))
    first_column = np.rint((width - columns) * np.where(is_side, offset_quantiles < 0.5, offset_quantiles))
    return np.where(is_cropped[:, None], np.column_stack([rows, first_column, columns]), (height, 0, width))


def _sample_color_jitter(rng: np.random.Generator, count: int, max_change: float) -> np.ndarray:
    """Sample relative changes of saturation, contrast, and red, green and blue gain: [count, 5], in thousandths.

    Saturation, contrast and brightness change by up to the fraction `max_change`. Each gain is the brightness change
    plus a smaller color cast.
    """
    saturation, contrast, brightness, *casts = rng.uniform(-max_change, max_change, (6, count))
    gains = [brightness + _COLOR_CAST_RATIO * cast for cast in casts]
    return np.rint(1000 * np.column_stack([saturation, contrast, *gains]))


def apply_color_jitter(views: Tensor, params: Tensor) -> Tensor:
    """Return `views`, float32 [V * B, 3, H, W] in 0..1, with their saturation, contrast and RGB gains changed.

    `params`, int64 [B, columns], has each crop's changes (see `AugmentParams`), which apply to all V views of it.
    """
    fields = AugmentParams.from_batch(params)
    changes = torch.stack([fields.saturation, fields.contrast, fields.red, fields.green, fields.blue], dim=1)
    factors = 1 + changes.repeat(len(views) // len(params), 1)[..., None, None] / 1000
    saturation, contrast, gains = factors.split([1, 1, 3], dim=1)
    gray = views.mean(dim=1, keepdim=True)
    return (((gray.lerp(views, saturation) - _MID_GRAY) * contrast + _MID_GRAY) * gains).clamp(0, 1)


def flip_and_shift(crops: Tensor, params: Tensor) -> Tensor:
    """Flip horizontally and translate `crops`, uint8 [B, H, W, 3]. Returns float32 [B, H, W, 3] in 0..1.

    `params`, int64 [B, columns], has each crop's flip and shift (see `AugmentParams`). Uncovered pixels are black.
    """
    fields = AugmentParams.from_batch(params)
    count, height, width, _ = crops.shape
    rows = torch.arange(height, device=crops.device) - fields.shift_y[:, None]
    columns = torch.arange(width, device=crops.device) - fields.shift_x[:, None]
    columns = torch.where(fields.flip[:, None] == 1, width - 1 - columns, columns)
    nearest_rows = rows.clamp(0, height - 1)
    nearest_columns = columns.clamp(0, width - 1)
    inside = (rows == nearest_rows)[:, :, None] & (columns == nearest_columns)[:, None]
    crop_indices = torch.arange(count, device=crops.device)[:, None, None]
    sources = ((crop_indices * height + nearest_rows[:, :, None]) * width + nearest_columns[:, None]).flatten()
    return crops.flatten(0, 2).index_select(0, sources).view_as(crops) * inside[..., None] / 255


def get_paste_plans(params: Tensor) -> Tensor:
    """Return the columns of a batch's augmentation `params`, int64 [B, columns], that say what to paste and where.

    The result is int64 [B, occluders, fields of `Plan`].
    """
    return params[:, len(AugmentParams._fields) :].unflatten(1, (-1, len(Plan._fields)))


def arrange_views(holistic: Tensor, occluded: Tensor, params: Tensor, views: int) -> Tensor:
    """Combine the unoccluded `holistic` crops and their `occluded` copies, each [B, H, W, C], into network input.

    Returns [views * B, C, H, W]. If `views` is 2, it has all of `holistic` and then all of `occluded`. If 1, each
    crop's `is_occluded` in `params` (see `AugmentParams`) selects one. Where its `is_cropped` is set, the occluded copy
    is replaced by a sub-box of the holistic crop, stretched to the full size.
    """
    fields = AugmentParams.from_batch(params)
    # A CPU vectorizes per-channel arithmetic only if the channels are not the innermost dimension.
    holistic = holistic.permute(0, 3, 1, 2).contiguous()
    occluded = occluded.permute(0, 3, 1, 2).contiguous()
    occluded = occluded.where(fields.is_cropped[:, None, None, None] == 0, _crop_and_resize(holistic, fields))
    if views == 1:
        return occluded.where(fields.is_occluded[:, None, None, None] == 1, holistic)
    return torch.cat([holistic, occluded])


def _crop_and_resize(images: Tensor, fields: AugmentParams) -> Tensor:
    """Resize the box in `fields` of each of `images`, float32 [B, C, H, W], bilinearly to the full size."""

    def compute_coordinates(start: Tensor | int, length: Tensor, size: int) -> Tensor:
        """Return the coordinates, [B, size] in -1..1, that stretch `length` pixels from `start`, [B, 1], to `size`."""
        centers = (torch.arange(size, device=images.device) + 0.5) * length / size
        return (start + centers.clamp(min=0.5).minimum(length - 0.5)) * 2 / size - 1

    y = compute_coordinates(0, fields.kept_rows[:, None], images.shape[2])
    x = compute_coordinates(fields.first_column[:, None], fields.kept_columns[:, None], images.shape[3])
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), dim=-1)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def move_keypoints(keypoints: Tensor, params: Tensor, masks: Tensor, mirrored: Tensor) -> Tensor:
    """Apply each crop's flip, shift and cropping in `params` (see `AugmentParams`) to its COCO `keypoints`.

    They and the result are [B, 17, 3]: normalized x and y, and confidence. A keypoint outside the view, or under an
    occluder in `masks` [B, 1, H, W], gets confidence 0. `mirrored`, int64 [17], swaps left and right joints.
    """
    fields = AugmentParams.from_batch(params[..., None])
    height, width = masks.shape[2:]
    x, y, confidence = keypoints.index_select(1, mirrored).where(fields.flip[..., None] == 1, keypoints).unbind(dim=-1)
    x = torch.where(fields.flip == 1, 1 - x, x) + fields.shift_x / width
    y = y + fields.shift_y / height
    x = torch.where(fields.is_occluded == 1, (x * width - fields.first_column) / fields.kept_columns, x)
    y = torch.where(fields.is_occluded == 1, y * height / fields.kept_rows, y)
    pixels = (y * height).long().clamp(0, height - 1) * width + (x * width).long().clamp(0, width - 1)
    is_visible = (masks.flatten(1).gather(1, pixels) < 0.5) & (x >= 0) & (x <= 1) & (y >= 0) & (y <= 1)
    return torch.stack([x, y, confidence * is_visible], dim=-1)
