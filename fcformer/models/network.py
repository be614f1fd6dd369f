"""The base class of FCFormer and FRT, and the spec from which a network is built."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from fcformer.descriptors import Descriptors
from fcformer.models.backbone import create_backbone
from fcformer.models.heads import Head
from fcformer.recipes.settings import LossSettings, ModelSettings, RecoverySettings

type Gather = Callable[[Tensor], Tensor]
"""Concatenates a tensor's rows from all processes. With one process it is the identity function."""


class TrainingSource(msgspec.Struct, frozen=True):
    """A data set that a model was trained on: a hash of its image names and labels, and its camera names."""

    fingerprint: str | None
    cameras: tuple[str, ...]


class ModelSpec(msgspec.Struct, frozen=True):
    """The description from which a network is rebuilt. It is stored, by field name, with the weights."""

    settings: ModelSettings
    people: Annotated[int, msgspec.Meta(ge=1, le=10_000_000)]
    """The number of training identities."""
    sources: tuple[TrainingSource, ...]
    """The training datasets. Their cameras, in order, correspond to the rows of the camera embedding."""
    ibn_stem: bool = False
    recovery: RecoverySettings | None = None
    """The settings of the recovery stages, if any. The stages are specific to `settings.feature`."""

    def get_camera_indices(self, source: int) -> dict[str, int]:
        """Map each camera name of the training data set at index `source` to its row in the camera embedding table."""
        offset = sum(len(previous.cameras) for previous in self.sources[:source])
        return {camera: row for row, camera in enumerate(self.sources[source].cameras, offset)}


class Network(nn.Module):
    """A re-ID network with its losses: the interface that training and inference use.

    Images are float RGB [B, 3, H, W] in [0, 1]. Cameras are int64 [B], from `ModelSpec.get_camera_indices` or
    `UNKNOWN_CAMERA`. Keypoints are [B, 17, 3] as in `fcformer.pose`, or [B, 0, 3] for a network that uses none.
    """

    name: ClassVar[str]
    """The name used in its paper."""
    gpu_recipe: ClassVar[str]
    cpu_recipe: ClassVar[str]
    needs_keypoints: ClassVar[bool] = False
    recovers_by_default: ClassVar[bool] = False
    allows_vit_trunk: ClassVar[bool] = False

    mean: Tensor
    std: Tensor
    part_width: int
    recovery: Any
    """A `RecoveryStages`, or None."""

    @classmethod
    def create_backbone(cls, settings: ModelSettings, *, pretrained: bool = False, ibn_stem: bool = False) -> nn.Module:
        """Create the timm backbone that `settings` names, for its image size and patch stride.

        `pretrained` downloads timm's weights, and `ibn_stem` gives a plain ViT the convolutional stem of TransReID-SSL.
        Unsupported settings and a failed download raise `InputError`.
        """
        return create_backbone(settings, pretrained=pretrained, ibn_stem=ibn_stem, allow_vit_trunk=cls.allows_vit_trunk)

    def __init__(self, spec: ModelSpec, backbone: Any) -> None:
        super().__init__()
        self.spec = spec
        self.recovery = None
        self.trained_crops = np.zeros(0, np.int64)
        """The sorted hashes of its training crops, including those of its initial model and its teacher."""
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(backbone.pretrained_cfg[name]).view(3, 1, 1))

    @property
    def part_names(self) -> list[str]:
        """The name of each equal-width block of the inference feature, in order, such as "global" or "head"."""
        raise NotImplementedError

    @property
    def feature_size(self) -> int:
        return len(self.part_names) * self.part_width

    @property
    def has_sie(self) -> bool:
        """Whether the network has a camera embedding (TransReID's side information embedding, SIE)."""
        return False

    def choose_feature(self, feature: str) -> None:
        """Select the branches that form the inference feature, such as "global+occluded". All are still trained."""
        raise NotImplementedError

    def forward(self, images: Tensor, cameras: Tensor, keypoints: Tensor, gather: Gather) -> Any:
        """Run the training pass, and return the outputs that `loss` takes. Subclasses implement it.

        `images` is [B, 3, H, W] in [0, 1], `cameras` holds camera indices, and `keypoints` is [B, 17, 3] or empty.
        `gather` concatenates a tensor's rows from all distributed processes.
        """
        raise NotImplementedError

    def loss(
        self, outputs: Any, labels: Tensor, masks: Tensor, settings: LossSettings, negative_mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the loss terms by name. Training minimizes their sum.

        Args:
            outputs: The result of `forward`.
            labels: int64 [B], gathered from all processes.
            masks: float32 [n, 1, H, W] in [0, 1], where 1 is occluded, for this process's images only.
            settings: The recipe's loss settings.
            negative_mask: bool [B, identities], those that may serve as each crop's negatives. Defaults to all others.
        """
        raise NotImplementedError

    def compute_cosines(self, outputs: Any) -> Tensor:
        """Return the cosines, [B, views, identities], of the global features in `outputs` to the classifier's weights.

        `outputs` is from `forward`. The views are the unoccluded crop and, if there is one, its occluded copy.
        """
        raise NotImplementedError

    def freeze_unused(self, settings: LossSettings) -> None:
        """Freeze the parameters that get no gradient under `settings`, which DDP would otherwise wait for."""

    def extract_features(self, images: Tensor, cameras: Tensor, keypoints: Tensor) -> Descriptors[Tensor]:
        """Return the L2-normalized retrieval features, [B, D], and part visibilities, [B, P] in [0, 1], of `images`.

        Call `eval()` first. `cameras` of shape [1] is broadcast to all images.
        """
        raise NotImplementedError

    def count_block_activations(self) -> int:
        """Return the number of elements that transformer blocks output per training crop, for memory estimates."""
        return 0

    def run_convolutions(self, images: Tensor) -> None:
        """Run only the layers outside the transformer blocks on `images`, so that a caller can measure their memory."""
        raise NotImplementedError

    def get_part_heads(self) -> list[Head]:
        """Return the head that produces each part of the inference feature."""
        raise NotImplementedError

    def classify(self, parts: Tensor) -> Tensor:
        """Return identity logits, [B, P, identities], for `parts`, [B, P, C], each from its own head's classifier."""
        return torch.stack(
            [head.classifier(parts[:, index]) for index, head in enumerate(self.get_part_heads())], dim=1
        )
