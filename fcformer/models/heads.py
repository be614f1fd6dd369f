"""The re-ID head (part pooling, a BNNeck and a classifier) and the visibility probe."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_COSINE_SCALE = 3


class Features(NamedTuple):
    """A re-ID head's float32 features of B images and M parts, before and after its batch norm (BNNeck).

    The field names are the values of the recipe key `loss.triplet_on`.
    """

    raw: Tensor
    """[B, M, C], before the BNNeck."""
    normalised: Tensor
    """[B, M, C], after the BNNeck: the input of the classifier, and the feature used for retrieval."""

    def split_views(self) -> tuple["Features", "Features"]:
        """Split the batch into its first half, the unoccluded images, and its second half, their occluded copies."""
        first, second = map(Features, self.raw.chunk(2), self.normalised.chunk(2))
        return first, second


class Classifier(nn.Linear):
    """An identity classifier, linear or cosine, from features [..., width] to logits [..., identity_count]."""

    def __init__(self, width: int, identity_count: int, is_cosine: bool) -> None:
        super().__init__(width, identity_count, bias=False)
        # The target logit must grow with log(identity_count) to outweigh all the others.
        self.scale = _COSINE_SCALE * math.log(identity_count) if is_cosine else 0.0
        """The factor from a cosine to a logit; 0 for a linear classifier."""
        nn.init.normal_(self.weight, std=0.02 if is_cosine else 0.001)

    def forward(self, features: Tensor) -> Tensor:
        if not self.scale:
            return super().forward(features)
        return self.scale * self.compute_cosines(features)

    def compute_cosines(self, features: Tensor) -> Tensor:
        """Return the cosine similarity of `features`, [..., C], to each identity's weights: [..., identity_count]."""
        return functional.linear(functional.normalize(features, dim=-1), functional.normalize(self.weight))


class Head(nn.Module):
    """A re-ID head: `pooling` from tokens to [B, part_count, width], a BNNeck, and an identity classifier.

    `forward` returns the features before and after the BNNeck, and does not apply the classifier, which is a cosine
    classifier if `is_cosine` and otherwise linear.
    """

    def __init__(self, pooling: nn.Module, width: int, part_count: int, identity_count: int, is_cosine: bool) -> None:
        super().__init__()
        self.reader = pooling  # "reader" is its state-dict key
        # A BNNeck has a scale but no bias, so that features stay centered on the origin.
        self.neck = nn.BatchNorm1d(part_count * width, affine=False)
        self.neck_scale = nn.Parameter(torch.ones(part_count * width))
        self.classifier = Classifier(width, identity_count, is_cosine)

    def forward(self, tokens: Tensor) -> Features:
        return self.apply_bnneck(self.pool(tokens))

    def pool(self, tokens: Tensor) -> Tensor:
        """Pool the trunk's `tokens`, [B, T, C], into raw part features, float32 [B, M, width]."""
        return self.reader(tokens).float()

    def apply_bnneck(self, raw: Tensor) -> Features:
        """Return `raw`, [B, M, C], together with its batch-normalized version."""
        return Features(raw, (self.neck(raw.flatten(1)) * self.neck_scale).view_as(raw))


class VisibilityProbe(nn.Module):
    """A linear layer that predicts from each patch token whether it is unoccluded. Its input is detached."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(width, 1)
        nn.init.zeros_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, patches: Tensor) -> Tensor:
        """Return the logit that each of `patches`, [B, N, C], is visible: float32 [B, N]."""
        return self.classifier(functional.layer_norm(patches.detach(), patches.shape[-1:]))[..., 0].float()
