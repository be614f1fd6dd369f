"""The batches of a run. Each depends only on the data, the recipe and the step number, so a run resumes at any step."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fcformer.data.augment import (
    AugmentParams,
    EpochPlanner,
    apply_color_jitter,
    arrange_views,
    flip_and_shift,
    get_paste_plans,
    move_keypoints,
)
from fcformer.data.training_set import TrainingSet
from fcformer.models.factory import get_network_class
from fcformer.pose import FLIPPED_JOINT_INDICES
from fcformer.recipes.settings import Recipe
from fcformer_io.parallel import map_in_threads
from fcformer_io.torch.devices import copy_to_device
from oia.rendering.batch import BatchRenderer
from oia.transforms.baselines import CutMix, CutOut, MixUp, RandomErasing
from oil.library import Library

BASELINES = {"erasing": RandomErasing, "cutout": CutOut, "cutmix": CutMix, "mixup": MixUp}


class Batch(NamedTuple):
    """The input of one training step, on the device. With several GPUs, this process has n of the batch's B crops."""

    views: Tensor
    """float32 [views x n, 3, H, W] in 0..1."""
    cameras: Tensor
    """int64 [n]."""
    labels: Tensor
    """int64 [B], of every process's crops."""
    masks: Tensor
    """float32 [views x n, 1, H, W] in 0..1: the occluder's opacity at each pixel of `views`."""
    keypoints: Tensor
    """In `views`, as in `fcformer.pose`; [n, 0, 3] for a network that needs none."""
    negative_mask: Tensor = torch.zeros((0, 0), dtype=torch.bool)
    """bool [B, identities]: the known negatives of each crop. Empty if all other identities are negatives."""
    teacher_cosines: Tensor = torch.zeros((0, 0))
    """float32 [B, identities]: the teacher's cosine from each crop to each identity. Empty without a teacher."""


class Loader:
    """Yields training batches of `data`, which it augments on `device`. It takes the place of a `DataLoader`.

    `recipe` has the settings, and `library` the occluders to paste, if any. `local_rows` selects this process's part of
    each batch in distributed training.
    """

    def __init__(
        self, data: TrainingSet, library: Library | None, recipe: Recipe, device: torch.device, local_rows: slice
    ) -> None:
        self.planner = EpochPlanner(data.samples, library, recipe)
        self._crops = data.crops
        self._recipe = recipe
        self._device = device
        self._local_rows = local_rows
        self._renderer = None if library is None else BatchRenderer(library, device, recipe.augment.realism)
        self.keypoints = torch.from_numpy(data.keypoints).to(device)
        self._mirrored = torch.tensor(FLIPPED_JOINT_INDICES).to(device)
        self._needs_keypoints = get_network_class(recipe.model).needs_keypoints
        self._make_views: Any = self.make_views
        self._empty_negative_mask = torch.zeros((0, 0), dtype=torch.bool, device=device)

    def compile(self, compiler: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """Compile the image augmentation with `compiler`, such as `torch.compile`, for all later batches.

        It does nothing if occlusion is by random erasing, CutOut, CutMix or MixUp, or is rendered with OpenCV.
        """
        # Neither can be traced: a baseline samples its boxes on the host, and the CPU renderer calls OpenCV.
        uses_opencv = self._renderer is not None and self._renderer.renders_per_image
        if self._recipe.occluder not in BASELINES and not uses_opencv:
            self._make_views = compiler(self.make_views)

    def iter_batches(
        self, first_step: int, teacher: Callable[[np.ndarray], Tensor] | None = None
    ) -> Generator[Batch, None, None]:
        """Yield the augmented `Batch` of each training step, from the zero-based `first_step` to the end of training.

        For distillation, `teacher` maps crop indices, int64 [B], to the teacher model's cosine similarities between
        those crops and each identity, float32 [B, identities].
        """
        steps = self.planner.steps
        epochs = range(first_step // steps, -(-self.planner.total_steps // steps))
        # Later epochs are planned while this one runs, so that a fast device does not wait for them.
        for epoch, planned in zip(epochs, map_in_threads(self.planner.plan_epoch, epochs, threads=1), strict=True):
            start = max(first_step, epoch * steps)
            for step, (crops, params, labels) in enumerate(self.read(planned[start % steps :]), start):
                batch = self.augment(crops, params, labels, step)
                if teacher:
                    batch = batch._replace(teacher_cosines=teacher(planned[step % steps, :, 0]))
                yield batch._replace(negative_mask=self._get_negative_mask(planned[step % steps]))

    def _get_negative_mask(self, params: np.ndarray) -> Tensor:
        """Return bool [B, identities] on the device: whether each identity is known to differ from each crop's.

        `params`, int64 [B, columns], has the crops' labels. The result is [0, 0] if all identities are known to be
        distinct, which is so unless some are unlabeled video tracks.
        """
        if self.planner.negatives is None:
            return self._empty_negative_mask
        labels = params[:, AugmentParams._fields.index("label")]
        return copy_to_device(torch.from_numpy(self.planner.negatives.get_negative_mask(labels)), self._device)

    def read(self, planned: np.ndarray) -> Iterator[tuple[Tensor, Tensor, list[int]]]:
        """Yield the unaugmented input of each step of `planned`, int64 [steps, B, columns] from `plan_epoch`.

        Each item has this process's n crops, uint8 [n, H, W, 3], followed by n more if other people are to be pasted on
        them; the step's row of `planned` on the device; and the n identity labels.
        """
        rows = planned[:, self._local_rows, 0]
        if self.planner.has_bystanders:
            rows = np.hstack([rows, planned[:, self._local_rows, AugmentParams._fields.index("bystander_image")]])
        labels = planned[:, self._local_rows, AugmentParams._fields.index("label")].tolist()
        return zip(self._crops.iter_batches(rows), torch.from_numpy(planned).to(self._device), labels, strict=True)

    def augment(self, crops: Tensor, params: Tensor, labels: list[int], step: int) -> Batch:
        """Augment `crops` and their keypoints by `params`, and return them as the `Batch` of training step `step`.

        `crops`, `params` and `labels` are one item of `read`. `negative_mask` and `teacher_cosines` are left empty.
        """
        local_params = params[self._local_rows]
        if self._recipe.occluder in BASELINES:
            views, masks = self._make_views(crops, local_params, step, labels)
        else:
            views, masks = self._make_views(crops, local_params)
        keypoints = self.keypoints[AugmentParams.from_batch(local_params).image]
        if self._needs_keypoints:
            keypoints = move_keypoints(keypoints, local_params, masks, self._mirrored)
        return Batch(
            views,
            AugmentParams.from_batch(local_params).camera,
            AugmentParams.from_batch(params).label,
            masks,
            keypoints,
        )

    def make_views(
        self, crops: Tensor, params: Tensor, step: int = 0, labels: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Flip, shift, occlude and color-jitter n `crops`, uint8 [n, H, W, 3], by `params`, int64 [n, columns].

        Returns V (1 or 2) views of each, float32 [V * n, 3, H, W], and their occlusion masks [V * n, 1, H, W], in 0..1.
        `crops` has n more rows if other people are to be pasted. `step` seeds random erasing, CutOut, CutMix and MixUp,
        which also get the identity `labels`.
        """
        recipe = self._recipe
        # Flipping and shifting precede occlusion, so that the two views stay aligned.
        holistic = flip_and_shift(crops[: len(params)], params)
        empty_masks = torch.zeros_like(holistic[..., :1])
        occluded = holistic
        masks = empty_masks
        if self._renderer:
            bystander_images = crops[len(params) :] / 255 if self.planner.has_bystanders else None
            occluded, masks = self._renderer.render(get_paste_plans(params), holistic, bystander_images)
        elif recipe.occluder:
            baseline = BASELINES[recipe.occluder](seed=recipe.optim.seed << 32 | step)
            occluded, masks = baseline.augment_batch(holistic, labels)
        views = arrange_views(holistic, occluded, params, recipe.model.views)
        if recipe.augment.colour:
            views = apply_color_jitter(views, params)
        return views, arrange_views(empty_masks, masks, params, recipe.model.views)
