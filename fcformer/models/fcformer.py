"""FCFormer, from "Feature Completion Transformer for Occluded Person Re-identification". See docs/method.md."""

from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from fcformer.descriptors import Descriptors
from fcformer.models import losses
from fcformer.models.decoder import CompletionDecoder
from fcformer.models.heads import Features, Head, VisibilityProbe
from fcformer.models.network import Gather, ModelSpec, Network
from fcformer.models.part_pooling import compute_stripe_weights
from fcformer.models.trunks import VitTrunk, create_trunk
from fcformer.recipes.settings import LossSettings, ModelSettings
from fcformer_io.errors import InputError


class Outputs(NamedTuple):
    """The outputs of FCFormer's training pass on B crops, each seen unoccluded (holistic) and with a pasted occluder.

    A field is None if the model lacks its branch.
    """

    global_: Features
    """The global features of all views: B holistic, then B occluded."""
    holistic: Features | None = None
    """The part features of the holistic view or, with a single stream, of the only view."""
    occluded: Features | None = None
    completed: Features | None = None
    holistic_tokens: Tensor | None = None
    """[B, N, C]: the trunk's patch tokens of the holistic view."""
    completed_tokens: Tensor | None = None
    """[B, N, C]: the decoder's patch tokens of the occluded view."""
    occlusion_logits: Tensor | None = None
    """[2B]: the logit that each view is occluded."""
    visibility_logits: Tensor | None = None
    """[views x n, N]: the logit that each patch is visible, for the n crops of this process only."""


class FCFormer(Network):
    """The Feature Completion Transformer: a re-ID network that learns to restore the features of occluded regions.

    It has a shared encoder (trunk), a completion decoder, a global head, and part heads for holistic (unoccluded),
    occluded and completed tokens.
    """

    name = "FCFormer"
    gpu_recipe = "default"
    cpu_recipe = "cpu"
    allows_vit_trunk = True

    stripe_weights: Tensor

    def __init__(self, spec: ModelSpec, backbone: Any = None) -> None:
        """Build the network of `spec` on `backbone`, from `create_backbone`; by default one with random weights."""
        settings = spec.settings
        backbone = backbone or self.create_backbone(settings, ibn_stem=spec.ibn_stem)
        super().__init__(spec, backbone)
        camera_count = sum(len(source.cameras) for source in spec.sources)
        trunk = create_trunk(backbone, settings, camera_count if settings.camera_weight and camera_count > 1 else 0)
        self.trunk = trunk
        self.decoder = CompletionDecoder(trunk, settings) if settings.has_decoder else None

        def create_head(parts: int = settings.parts) -> Head:
            pooling = trunk.create_part_pooling(backbone, parts)
            return Head(pooling, trunk.part_width, parts, spec.people, settings.cosine_classifiers)

        self.global_head = create_head(1)
        self.holistic_head = create_head() if settings.parts else None
        self.occluded_head = create_head() if settings.streams == "dual" else None
        self.completed_head = create_head() if self.decoder else None
        self.occlusion_classifier = nn.Linear(trunk.part_width, 1) if settings.occlusion_classifier else None
        self.part_width = trunk.part_width
        self.visibility = VisibilityProbe(trunk.width)
        self.register_buffer("stripe_weights", compute_stripe_weights(trunk.patches, settings.parts), persistent=False)

    @property
    def part_names(self) -> list[str]:
        return [name if name == "global" else f"{name} {stripe + 1}" for name, stripe in self._list_parts()]

    @property
    def has_sie(self) -> bool:
        return getattr(self.trunk, "camera_embed", None) is not None

    def _list_parts(self) -> list[tuple[str, int]]:
        """Return (branch name, horizontal stripe index) for each equal-width block of the inference feature."""
        settings = self.spec.settings
        return [
            (name, stripe) for name in settings.branches for stripe in range(1 if name == "global" else settings.parts)
        ]

    def get_part_heads(self) -> list[Head]:
        return [self.get_head(name) for name, _ in self._list_parts()]

    def choose_feature(self, feature: str) -> None:
        """Select the branches that form the inference feature, such as "global+occluded" or "full", in place.

        Raises `InputError` if the model lacks one. If the branches change, the feature recovery modules are removed,
        because they were trained on the previous feature.
        """
        try:
            settings = msgspec.convert(msgspec.to_builtins(self.spec.settings) | {"feature": feature}, ModelSettings)
        except msgspec.ValidationError as error:
            raise InputError(f"`feature` {feature!r} is not valid for this model: {error}.") from error
        if settings.branches != self.spec.settings.branches:  # the recovery stages were trained on the old feature
            self.recovery = None
            self.spec = msgspec.structs.replace(self.spec, recovery=None)
        self.spec = msgspec.structs.replace(self.spec, settings=settings)

    def encode(self, images: Tensor, cameras: Tensor) -> Tensor:
        """Return the encoder's tokens, [B, T, C], of `images`, [B, 3, H, W] in [0, 1], with camera indices [B]."""
        return self.trunk((images - self.mean) / self.std, cameras)

    def forward(
        self, images: Tensor, cameras: Tensor, keypoints: Tensor | None = None, gather: Gather = lambda tensor: tensor
    ) -> Outputs:
        """Run the training pass, and return each branch's features.

        `images` is [2B, 3, H, W]: B unoccluded crops, then their occluded copies; or [B, 3, H, W] for a single-stream
        model. `cameras` is int64 [B], and `keypoints` is ignored. `gather` concatenates features, but not tokens, from
        all distributed processes.
        """
        tokens = self.encode(images, cameras.repeat(self.spec.settings.views))
        outputs = self._run_heads(tokens, len(cameras), gather)
        return outputs._replace(visibility_logits=self.visibility(tokens[:, self.trunk.prefix :]))

    def _run_heads(self, tokens: Tensor, crop_count: int, gather: Gather) -> Outputs:
        """Return each branch's features for the encoder's `tokens`, running the decoder on the occluded images.

        `tokens` is [2 x crop_count, T, C], unoccluded images first, or [crop_count, T, C] for a single-stream model.
        `gather` concatenates pooled features from all processes before the BNNeck. Absent branches and
        `visibility_logits` are None.
        """
        view_count = self.spec.settings.views
        prefix_count = self.trunk.prefix

        def pool(head: Head, tokens: Tensor) -> Tensor:
            return torch.cat([gather(view) for view in head.pool(tokens).split(crop_count)])

        def run_head(head: Head, tokens: Tensor) -> Features:
            return head.apply_bnneck(pool(head, tokens))

        global_ = run_head(self.global_head, tokens)
        if self.holistic_head is None:
            return Outputs(global_)
        if view_count == 1:
            return Outputs(global_, run_head(self.holistic_head, tokens))
        holistic_tokens, occluded_tokens = tokens.chunk(2)
        if self.occluded_head is None:
            both_views = run_head(self.holistic_head, tokens)
            holistic, occluded = both_views.split_views()
            occlusion_features = both_views.raw
        else:
            occlusion_features = pool(self.occluded_head, tokens if self.occlusion_classifier else occluded_tokens)
            holistic = run_head(self.holistic_head, holistic_tokens)
            occluded = self.occluded_head.apply_bnneck(occlusion_features[-len(holistic.raw) :])
        if self.decoder is None or self.completed_head is None:
            return Outputs(global_, holistic, occluded)
        completed = self.decoder(occluded_tokens)
        patches = holistic_tokens[:, prefix_count:], completed[:, prefix_count:]
        return Outputs(
            global_,
            holistic,
            occluded,
            run_head(self.completed_head, completed),
            *patches,
            self._classify_occlusion(occlusion_features),
        )

    def loss(
        self,
        outputs: Outputs,
        labels: Tensor,
        masks: Tensor,
        settings: LossSettings,
        negative_mask: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the paper's loss terms (Eq. 21) and a patch visibility loss, as scalars by name.

        `outputs` is from `forward`, `labels` is int64 [B], and `masks`, [n, 1, H, W], is 1 at occluded pixels.
        `negative_mask`, bool [B, identities], limits each crop's negatives; None allows all other identities.
        """
        assert outputs.visibility_logits is not None
        visibility = losses.visibility_loss(outputs.visibility_logits, masks, self.trunk.grid)
        return self.compute_paper_losses(outputs, labels, settings, negative_mask) | {"visibility": visibility}

    def compute_paper_losses(
        self, outputs: Outputs, labels: Tensor, settings: LossSettings, negative_mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the identity, triplet, completion, consistency and occlusion losses (Eq. 21) as scalars by name.

        Terms of absent branches are omitted. `outputs` is from `forward`, and `labels` is int64 [B]. `negative_mask`,
        bool [B, identities], limits each crop's negatives; None allows all other identities.
        """
        margin = settings.cosine_margin * self.global_head.classifier.scale

        def identity_loss(logits: Tensor) -> Tensor:
            view_labels, view_negative_mask = _repeat_per_view(logits, labels, negative_mask)
            return losses.identity_loss(
                logits, view_labels, settings.smoothing, negative_mask=view_negative_mask, margin=margin
            )

        global_features = outputs.global_.normalised
        if settings.global_identity == "product" and outputs.occluded:
            identity = identity_loss(self.global_head.classifier(torch.mul(*global_features.chunk(2))))
        else:
            identity = identity_loss(self.global_head.classifier(global_features))
        if outputs.holistic is None:
            return {"identity": identity, **_compute_triplet_losses(outputs, labels, negative_mask, settings)}
        holistic_logits = self.get_head("holistic").classifier(outputs.holistic.normalised)
        identity = identity + identity_loss(holistic_logits)
        if outputs.occluded:
            identity = identity + identity_loss(self.get_head("occluded").classifier(outputs.occluded.normalised))
        terms = {"identity": identity, **_compute_triplet_losses(outputs, labels, negative_mask, settings)}

        if outputs.completed_tokens is not None and outputs.holistic_tokens is not None:
            normalize = settings.completion_target == "normalised"
            terms["completion"] = losses.completion_loss(outputs.completed_tokens, outputs.holistic_tokens, normalize)
        if outputs.completed and self.completed_head:
            completed_logits = self.completed_head.classifier(outputs.completed.normalised)
            if settings.completed_identity:
                terms["identity"] = identity + identity_loss(completed_logits)
            if settings.consistency:
                terms["consistency"] = losses.consistency_loss(
                    losses.mask_ambiguous_logits(completed_logits, labels, negative_mask),
                    losses.mask_ambiguous_logits(holistic_logits, labels, negative_mask),
                )
        if outputs.occlusion_logits is not None:
            is_occluded = (torch.arange(2 * len(labels), device=labels.device) >= len(labels)).float()
            terms["occlusion"] = functional.binary_cross_entropy_with_logits(outputs.occlusion_logits, is_occluded)
        return terms

    def compute_cosines(self, outputs: Outputs) -> Tensor:
        views = outputs.global_.normalised.chunk(self.spec.settings.views)
        return self.global_head.classifier.compute_cosines(torch.cat(views, dim=1))

    def freeze_unused(self, settings: LossSettings) -> None:
        """Freeze the classifier and BNNeck scale of the head on the decoder's output, if no enabled loss uses them."""
        if self.completed_head and not (settings.completed_identity or settings.consistency):
            self.completed_head.classifier.requires_grad_(False)
            self.completed_head.neck_scale.requires_grad_(settings.triplet_on == "normalised")

    def count_block_activations(self) -> int:
        count = self.decoder.pos_embed.numel() * len(self.decoder.stack.blocks) if self.decoder else 0
        if isinstance(self.trunk, VitTrunk):
            count += self.spec.settings.views * self.trunk.pos_embed.numel() * len(self.trunk.stack.blocks)
        return count

    def run_convolutions(self, images: Tensor) -> None:
        if isinstance(self.trunk, VitTrunk):
            self.trunk.patch_embed(images)
            return
        tokens = self.trunk(images, None)
        for head in (self.global_head, self.holistic_head, self.occluded_head, self.completed_head):
            if head:
                head.pool(tokens)

    def extract_features(self, images: Tensor, cameras: Tensor, keypoints: Tensor | None = None) -> Descriptors[Tensor]:
        """Return the L2-normalized inference features, [B, P x C], and part visibilities, [B, P] in [0, 1].

        A feature concatenates the parts of the branches that `model.feature` selects, each divided by its branch's part
        count. `images` is [B, 3, H, W] in [0, 1], and `cameras` holds camera indices. `keypoints` is ignored.
        """
        tokens = self.encode(images, cameras)
        parts = []
        visibilities = []
        patch_visibilities = self.visibility(tokens[:, self.trunk.prefix :]).sigmoid()
        stripe_visibilities = (patch_visibilities[:, None] * self.stripe_weights).sum(dim=-1)
        for name in self.spec.settings.branches:
            features = self.get_head(name)(self.complete(tokens) if name == "completed" else tokens).normalised
            parts.append(features / features.shape[1])
            visibilities.append(
                patch_visibilities.mean(dim=1, keepdim=True) if name == "global" else stripe_visibilities
            )
        return Descriptors(functional.normalize(torch.cat(parts, dim=1).flatten(1)), torch.cat(visibilities, dim=1))

    def get_head(self, branch: str) -> Head:
        """Return the head of `branch`: "global", "holistic", "occluded" or "completed".

        An absent head falls back to the holistic one and, if that is absent too, to the global one.
        """
        return getattr(self, f"{branch}_head") or self.holistic_head or self.global_head

    def complete(self, tokens: Tensor) -> Tensor:
        """Return the encoder's `tokens`, [B, T, C], with the features of occluded regions restored by the decoder.

        With an occlusion classifier, images that it classifies as unoccluded keep their input tokens.
        """
        assert self.decoder is not None
        logits = self._classify_occlusion(self.get_head("occluded").pool(tokens)) if self.occlusion_classifier else None
        return self.decoder(tokens) if logits is None else self.decoder(tokens).where(logits[:, None, None] > 0, tokens)

    def _classify_occlusion(self, parts: Tensor) -> Tensor | None:
        """Return the logit that each image is occluded, [B], from raw `parts`, [B, M, C] (Table IX).

        Returns None if the model has no occlusion classifier.
        """
        return self.occlusion_classifier(parts.mean(dim=1))[:, 0].float() if self.occlusion_classifier else None


def _repeat_per_view(batch: Tensor, labels: Tensor, negative_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Tile `labels`, [B], and `negative_mask`, [B, K] or None, to the length of `batch`, a multiple of B.

    `batch` stacks views of the same B crops, such as unoccluded and occluded.
    """
    view_count = len(batch) // len(labels)
    return labels.repeat(view_count), None if negative_mask is None else negative_mask.repeat(view_count, 1)


def _compute_triplet_losses(
    outputs: Outputs, labels: Tensor, negative_mask: Tensor | None, settings: LossSettings
) -> dict[str, Tensor]:
    """Return the batch-hard triplet losses on the features in `outputs`, as scalars by name.

    "cross_triplet" (Eqs. 16-18) takes anchors from the unoccluded images' parts, and positives and negatives from the
    occluded and completed ones. With one branch, or without `settings.cross_triplet`, "triplet" is computed within each
    branch instead. `settings.global_triplet` adds "global_triplet". `negative_mask`, bool [B, identities] or None,
    limits each crop's negatives.
    """

    def triplet_loss(anchors: Tensor, others: Tensor) -> Tensor:
        view_labels, view_negative_mask = _repeat_per_view(anchors, labels, negative_mask)
        return losses.triplet_loss(
            anchors, others, view_labels, settings.triplet, settings.margin, negative_mask=view_negative_mask
        )

    branches = (outputs.holistic, outputs.occluded, outputs.completed)
    parts = [getattr(branch, settings.triplet_on) for branch in branches if branch]
    is_crossed = settings.cross_triplet and len(parts) > 1
    pairs = [(parts[0], other) for other in parts[1:]] if is_crossed else [(features, features) for features in parts]
    terms = {}
    if pairs:
        total = torch.stack([triplet_loss(anchors, others) for anchors, others in pairs]).sum()
        terms["cross_triplet" if is_crossed else "triplet"] = total
    if settings.global_triplet:
        features = getattr(outputs.global_, settings.triplet_on)
        terms["global_triplet"] = triplet_loss(features, features)
    return terms
