"""Planning and rendering occluders on numpy crops, with a record of each paste. This module does not import torch."""

import functools
import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from fcformer_io.errors import InputError
from oia.planning.bystanders import BYSTANDER_INDEX, sample_bystander_indices
from oia.planning.placement import Placement, get_categories
from oia.planning.planner import COVERAGE_UNIT, UNUSED, Plan, Planner
from oia.rendering.harmonization import SceneStatistics, has_obvious_color, measure_scene
from oia.rendering.single_image import render_plan
from oil.library import Library

MIN_IMAGE_SIDE = 8
MAX_IMAGE_SIDE = 32_000


class Paste(NamedTuple):
    """The record of one occluder that was pasted on an image."""

    category: str
    """The occluder's class name."""
    box: tuple[int, int, int, int]
    """The left, top, right and bottom of the occluder's box, in pixels, clipped to the image."""
    coverage: float
    """The fraction of the image that this occluder covers, including any part under a later occluder."""
    cutout: int | None
    """The cut-out's index in the library, or None for a bystander."""
    drawn_coverage: float
    """The sampled target coverage of all the image's occluders together."""
    subject: int | None = None
    """In a frame, the index of the occluded instance. Both coverages are then fractions of that instance."""


class OccludedImage(NamedTuple):
    """An occluded image, with its occlusion mask and the record of its pastes."""

    pixels: np.ndarray
    """uint8 [H, W, 3], RGB."""
    mask: np.ndarray
    """float32 [H, W] in [0, 1], where 1 is occluded."""
    pastes: list[Paste]


class Paster(Protocol):
    """Occludes the crops of an evaluation: with a library's occluders, or with a control such as rectangles."""

    @property
    def library(self) -> Library | None:
        """The library whose cut-outs are pasted, if any."""

    @property
    def cutout_count(self) -> int:
        """The number of cut-outs that can be pasted."""

    @property
    def has_bystanders(self) -> bool:
        """Whether a person from another crop can be pasted."""

    def occlude(
        self,
        images: Sequence[np.ndarray],
        rng: np.random.Generator,
        identities: Sequence[object] | None = None,
        bystander_images: Sequence[np.ndarray] | None = None,
    ) -> list[OccludedImage]:
        """Return an occluded copy of each of `images`, uint8 [H, W, 3]. See `CropPaster.occlude` for the arguments."""


class CropPaster:
    """Plans occluders for person crops, and composites them on the CPU.

    Args:
        library: The cut-outs to paste.
        placement: The settings that select the occluders and their sizes and positions.
        realism: Whether to match each cut-out's blur, lighting and noise to its crop.
    """

    def __init__(self, library: Library, placement: Placement, realism: bool = True) -> None:
        self.library = library
        self.planner = Planner(library, placement)
        self.realism = realism
        self._categories = get_categories(library).tolist()

    @property
    def cutout_count(self) -> int:
        """The number of the library's cut-outs that the placement allows."""
        return int(np.count_nonzero(self.planner.weights[:-1]))

    @property
    def has_bystanders(self) -> bool:
        """Whether the placement allows a person from another crop as an occluder."""
        return self.planner.has_bystanders

    def get_planner(self, has_bystander_images: bool) -> Planner:
        """Return the planner, which excludes bystanders unless `has_bystander_images` is true."""
        return self.planner if has_bystander_images else self._cutout_planner

    @functools.cached_property
    def _cutout_planner(self) -> Planner:
        return self.planner.exclude_bystanders()

    def occlude(
        self,
        images: Sequence[np.ndarray],
        rng: np.random.Generator,
        identities: Sequence[object] | None = None,
        bystander_images: Sequence[np.ndarray] | None = None,
    ) -> list[OccludedImage]:
        """Return an occluded copy of each of `images`, uint8 [H, W, 3], with its mask and the record of its pastes.

        Images of one size are planned together. Raises `InputError` for a size that `check_image_size` rejects.

        Args:
            identities: The identity in each image, so that none is occluded by a part of its own crops.
            bystander_images: The crop from which each image's bystander is cut. None samples them from `images`, and
                an empty sequence disables bystanders.
        """
        if bystander_images is None and self.planner.has_bystanders:
            sampled_indices = sample_bystander_indices(rng, range(len(images)) if identities is None else identities)
            bystander_images = None if sampled_indices is None else [images[index] for index in sampled_indices]
        planner = self.get_planner(bool(bystander_images))
        indices_by_size = defaultdict(list)
        results = {}
        for index, image in enumerate(images):
            indices_by_size[image.shape[:2]].append(index)
        for size, indices in indices_by_size.items():
            check_image_size(*size)
            plans = planner.plan(rng, len(indices), *size)
            if identities is not None:
                plans = planner.resample_self_occlusions(rng, plans, [identities[index] for index in indices], *size)
            for index, layers in zip(indices, plans.tolist(), strict=True):
                pixels = images[index].copy()
                mask = np.zeros(size, np.float32)
                scene = self.measure_scene_if_needed(layers, pixels, 255)
                pastes = self.render_layers(
                    layers, pixels, mask, scene, bystander_images[index] if bystander_images else None
                )
                results[index] = OccludedImage(pixels, mask, pastes)
        return [results[index] for index in range(len(images))]

    def measure_scene_if_needed(
        self, layers: list[list[int]], image: np.ndarray | Image.Image, max_value: float
    ) -> SceneStatistics | None:
        """Measure the blur, lighting and noise of `image`, unless rendering its occluders does not need them.

        Args:
            layers: A row of `Plan` columns for each of the image's occluders.
            image: An RGB PIL image, or an array [H, W, 3].
            max_value: The value of white in `image`.

        Returns:
            None if `realism` is false, or for only bystanders on a color image, since they are pasted unchanged.
        """
        if self.realism and (any(columns[0] >= 0 for columns in layers) or not has_obvious_color(image, max_value)):
            return measure_scene(image, max_value)
        return None

    def render_layers(
        self,
        layers: list[list[int]],
        image: np.ndarray | Image.Image,
        mask: np.ndarray | None,
        scene: SceneStatistics | None,
        bystander_image: np.ndarray | None = None,
        max_value: float = 1,
    ) -> list[Paste]:
        """Render `layers`, one row of `Plan` columns for each occluder, on `image` and `mask` in place.

        The other arguments are as in `render_plan`. Returns a record of each paste, or an empty list if `mask` is None.
        `UNUSED` rows are skipped.
        """
        pastes = []
        for columns in layers:
            plan = Plan(*columns)
            if plan.cutout == UNUSED:
                continue
            coverage = render_plan(self.library, plan, image, mask, scene, bystander_image, max_value)
            if mask is not None:
                pastes.append(self.describe_paste(plan, coverage, *mask.shape))
        return pastes

    def describe_paste(self, plan: Plan[int], coverage: float, height: int, width: int) -> Paste:
        """Create the record of the occluder that `plan` put on an image of `height` x `width` pixels.

        `coverage` is the measured fraction, in [0, 1], of the subject that it covers.
        """
        box = (
            max(plan.left, 0),
            max(plan.top, 0),
            min(plan.left + plan.width, width),
            min(plan.top + plan.height, height),
        )
        cutout = None if plan.cutout == BYSTANDER_INDEX else plan.cutout
        return Paste(self._categories[plan.cutout], box, coverage, cutout, plan.coverage / COVERAGE_UNIT)


def check_image_size(height: int, width: int) -> None:
    """Raise `InputError` unless `height` and `width` are each from 8 to 32,000 pixels."""
    if not MIN_IMAGE_SIDE <= min(height, width) <= max(height, width) <= MAX_IMAGE_SIDE:
        raise InputError(
            f"The image has height {height} and width {width}, but each side must be from {MIN_IMAGE_SIDE} to "
            f"{MAX_IMAGE_SIDE:,} pixels. Resize it first."
        )


def create_keyed_rng(seed: int, key: str) -> np.random.Generator:
    """Create a generator whose state depends only on a non-negative `seed` and on `key`, such as an image's name."""
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"`seed` must be an integer >= 0, got {seed!r}.")
    return np.random.default_rng([seed, int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()[:16])])
