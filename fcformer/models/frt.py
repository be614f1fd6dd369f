"""FRT, from "Learning Feature Recovery Transformer for Occluded Person Re-identification". See docs/frt.md.

This module is its feature extractor (E). Graph matching (G) and the recovery transformer (T) are in `recovery/`.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcformer.descriptors import Descriptors
from fcformer.models.feature_extractor import FeatureExtractor
from fcformer.models.heads import Features, Head
from fcformer.models.losses import identity_loss, triplet_loss
from fcformer.models.network import Gather, ModelSpec, Network
from fcformer.pose import JOINT_COUNT, REGIONS
from fcformer.recipes.settings import LossSettings
from fcformer_io.errors import InputError

_JOINT_SIGMA = (1.5 / 8, 1.5 / 24)  # (x, y) of a joint's Gaussian: 1.5 cells of the paper's 8 x 24 feature map
_SOFTMAX_SCALE = 10


class Regions(NamedTuple):
    """The outputs of a training pass on B crops: features of the whole body and of three body regions."""

    features: Features
    """[B, 4, C], in the order of `REGIONS`. Occluded regions are not zeroed."""
    visibilities: Tensor
    """float32 [B, 4] in [0, 1]: the mean confidence of each region's joints."""


def get_visible_mask(visibilities: Tensor, threshold: float) -> Tensor:
    """Return bool [..., P]: which parts' `visibilities` reach `threshold`. Part 0, the whole body, is always True."""
    return (visibilities >= threshold) | (torch.arange(visibilities.shape[-1], device=visibilities.device) == 0)


class FRT(Network):
    """FRT's pose-guided feature extractor: a backbone pooled globally and around head, torso and leg keypoints."""

    name = "FRT"
    gpu_recipe = "frt"
    cpu_recipe = "frt-cpu"
    needs_keypoints = True
    recovers_by_default = True

    members: Tensor

    def __init__(self, spec: ModelSpec, backbone: Any = None) -> None:
        backbone = backbone or self.create_backbone(spec.settings)
        super().__init__(spec, backbone)
        width = spec.settings.region_width
        self.part_width = width
        self.trunk = FeatureExtractor(backbone, spec.settings)
        self.heads = nn.ModuleList(
            Head(
                nn.Linear(self.trunk.width, width, bias=False),
                width,
                1,
                spec.people,
                spec.settings.cosine_classifiers,
            )
            for _ in REGIONS
        )
        members = [[joint in joints for joint in range(JOINT_COUNT)] for joints in REGIONS.values()]
        self.register_buffer("members", torch.tensor(members).float(), persistent=False)

    @property
    def part_names(self) -> list[str]:
        return list(REGIONS)

    def choose_feature(self, feature: str) -> None:
        """Raise `InputError` for any `feature`, since FRT has only one."""
        raise InputError(
            f"FRT has only one feature, made of all its regions, so {feature!r} is invalid. Omit `feature`."
        )

    def forward(
        self, images: Tensor, cameras: Tensor, keypoints: Tensor, gather: Gather = lambda tensor: tensor
    ) -> Regions:
        """Return the features [B, 4, C] and visibilities [B, 4] of the whole body, head, torso and legs.

        `images` is [B, 3, H, W] in [0, 1], and `keypoints` is [B, 17, 3]: normalized x and y, and confidence. `gather`
        concatenates rows from all distributed processes. `cameras` is ignored.
        """
        maps = self.trunk((images - self.mean) / self.std)
        cells = maps.flatten(2).mT
        parts = self.compute_pooling_weights(keypoints, *maps.shape[2:]) @ cells
        pooled = [cells.mean(dim=1) + cells.amax(dim=1), *parts.unbind(dim=1)]
        regions = [
            head.apply_bnneck(gather(head.pool(region[:, None])))
            for head, region in zip(self.get_part_heads(), pooled, strict=True)
        ]
        raw = torch.cat([region.raw for region in regions], dim=1)
        normalized = torch.cat([region.normalised for region in regions], dim=1)
        visibilities = (keypoints[:, None, :, 2] * self.members).sum(dim=-1) / self.members.sum(dim=-1)
        return Regions(Features(raw, normalized), gather(visibilities))

    def loss(
        self,
        outputs: Regions,
        labels: Tensor,
        masks: Tensor,
        settings: LossSettings,
        negative_mask: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the "identity" and "triplet" losses, averaged over the global feature and the visible body regions.

        A region is visible if its mean keypoint confidence reaches `model.least_visibility`. `labels` is int64 [B].
        `negative_mask`, bool [B, identities] or None, limits each crop's negatives. `masks` is ignored.
        """
        is_visible = get_visible_mask(outputs.visibilities, self.spec.settings.least_visibility)
        logits = self.classify(outputs.features.normalised)
        triplet_features = getattr(outputs.features, settings.triplet_on)
        margin = settings.cosine_margin * self.get_part_heads()[0].classifier.scale
        return {
            "identity": identity_loss(logits, labels, settings.smoothing, is_visible, negative_mask, margin),
            "triplet": triplet_loss(
                triplet_features,
                triplet_features,
                labels,
                settings.triplet,
                settings.margin,
                (is_visible, is_visible),
                negative_mask,
            ),
        }

    def compute_cosines(self, outputs: Regions) -> Tensor:
        return self.get_part_heads()[0].classifier.compute_cosines(outputs.features.normalised[:, :1])

    def compute_pooling_weights(self, keypoints: Tensor, rows: int, columns: int) -> Tensor:
        """Return weights that pool a `rows` x `columns` feature map around the head, torso and leg joints.

        `keypoints` is [B, 17, 3]: normalized x and y, and confidence.

        Returns:
            float32 [B, 3, rows x columns]. Each region's weights sum to 1, and are uniform if it has no detected joint.
        """

        def compute_gaussian(axis: int, cell_count: int) -> Tensor:
            centers = (torch.arange(cell_count, device=keypoints.device) + 0.5) / cell_count
            return (-0.5 * ((centers - keypoints[..., axis, None]) / _JOINT_SIGMA[axis]) ** 2).exp()

        heatmaps = (keypoints[..., 2, None] * compute_gaussian(1, rows))[..., None] * compute_gaussian(0, columns)[
            ..., None, :
        ]
        return (_SOFTMAX_SCALE * (self.members[1:, :, None] * heatmaps.flatten(2)[:, None]).sum(dim=2)).softmax(dim=-1)

    def extract_features(self, images: Tensor, cameras: Tensor, keypoints: Tensor) -> Descriptors[Tensor]:
        """Return the L2-normalized features, [B, 4 x C], and visibilities, [B, 4], of body, head, torso and legs.

        A region whose mean keypoint confidence is below `model.least_visibility` is zeroed.
        """
        features, visibilities = self(images, cameras, keypoints)
        is_visible = get_visible_mask(visibilities, self.spec.settings.least_visibility)
        parts = functional.normalize(features.normalised, dim=-1) * is_visible[..., None]
        return Descriptors(functional.normalize(parts.flatten(1)), visibilities)

    def run_convolutions(self, images: Tensor) -> None:
        self.trunk(images)

    def get_part_heads(self) -> list[Head]:
        return cast("list[Head]", list(self.heads))
