"""The inputs common to all figures: a model, its dataset, and sampled crops with and without occlusion."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fcformer.evaluation.evaluator import Evaluator
from fcformer.inference.embedder import Embedder
from fcformer.metrics.cmc import Labelled, find_unmatched_queries
from fcformer.models.fcformer import FCFormer
from fcformer.models.trunks import UNKNOWN_CAMERA
from fcformer_io.images import read_rgb, resize
from fcformer_io.reid import ReidData, Split
from oia.planning.placement import Placement
from oia.rendering.crop_paster import CropPaster, create_keyed_rng
from oil.library import Library

_COVERAGE_RANGE = (0.2, 0.45)
_BATCH_SIZE = 32


class Views(NamedTuple):
    """N crops without and with a pasted occluder, at the model's input size."""

    holistic: np.ndarray
    """uint8 [N, H, W, 3]."""
    occluded: np.ndarray
    """uint8 [N, H, W, 3]."""
    masks: np.ndarray
    """float32 [N, H, W] in [0, 1], where 1 is occluded."""


@dataclass
class FigureContext:
    """The input of every figure: a model and its data set (`evaluator`), and the occluder `library` to paste from.

    Its methods sample crops reproducibly: each seeds a generator with `seed` and a text `key`.
    """

    evaluator: Evaluator[Embedder]
    library: Library
    seed: int = 0

    @property
    def model(self) -> Embedder:
        return self.evaluator.model

    @property
    def data(self) -> ReidData:
        return self.evaluator.dataset

    @property
    def fcformer(self) -> FCFormer:
        """The model's network, which must be an `FCFormer`."""
        assert isinstance(self.model.network, FCFormer)
        return self.model.network

    @property
    def gallery(self) -> Labelled:
        """The features and labels of the gallery split, embedded without camera labels and cached."""
        return self.evaluator.embed_gallery(use_cameras=False)

    @cached_property
    def classifier_split(self) -> Split:
        """The crops whose identities the model's classifier knows (the training split); on other data, the gallery."""
        return self.data.train if self.model.is_trained_on(self.data) else self.data.load_test_splits()[1]

    def sample_crops(self, split: Split, count: int, key: str) -> Split:
        """Sample up to `count` crops from `split`, covering as many identities as possible. `key` seeds the choice."""
        order = create_keyed_rng(self.seed, key).permutation(len(split))
        first_per_identity = np.sort(np.unique(split.ids[order], return_index=True)[1])
        return split.take(np.concatenate([order[first_per_identity], np.delete(order, first_per_identity)])[:count])

    def sample_queries(self, count: int, key: str) -> Split:
        """Sample up to `count` of the queries that have a match in the gallery. `key` seeds the choice."""
        query, gallery = self.data.load_test_splits()
        return self.sample_crops(query.take(np.flatnonzero(~find_unmatched_queries(query, gallery))), count, key)

    def create_views(self, split: Split, key: str, *, held_out: bool = True) -> Views:
        """Load the crops of `split` at the model's input size, and return them without and with 20-45% occlusion.

        `key` seeds the pastes. The occluders are those held out of training if `held_out`, and otherwise the others.
        """
        paster = CropPaster(self.library, Placement(coverage=_COVERAGE_RANGE, held_out=held_out))
        image_size = self.model.network.spec.settings.image_size
        crops = [resize(read_rgb(path, min_size=image_size), *image_size) for path in split.paths]
        results = paster.occlude(crops, create_keyed_rng(self.seed, f"{key} pastes"), split.ids.tolist())
        occluded = np.stack([result.pixels for result in results])
        masks = np.stack([result.mask for result in results])
        return Views(np.stack(crops), occluded, masks)

    @torch.no_grad()
    def encode_images(self, pixels: np.ndarray) -> Tensor:
        """Return the backbone's tokens, [N, T, C], for `pixels`, uint8 [N, H, W, 3] at the model's input size."""
        camera = torch.tensor([UNKNOWN_CAMERA], device=self.model.device)
        batches = np.array_split(pixels, math.ceil(len(pixels) / _BATCH_SIZE))
        return torch.cat([self.fcformer.encode(self.model.to_input(batch), camera) for batch in batches])
