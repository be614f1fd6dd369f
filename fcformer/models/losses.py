"""Loss functions, which each network's `loss` combines. Equation numbers refer to the FCFormer paper.

Each loss is a mean over the batch and over parts, and expects float32. K is the number of training identities.

A negative mask, bool [B, K], marks the identities that are known to differ from each crop's, and only those are used as
its negatives. On video, an unmarked track may be the same person. None means that all other identities are negatives.
"""

import torch
from torch import Tensor
from torch.nn import functional

_LARGE_VALUE = 1e12
_TEACHER_SCALE = 8
"""The factor from a cosine to a logit. It is low, so that similar identities get some probability."""
_TEACHER_WEIGHT = 8


def identity_loss(
    logits: Tensor,
    labels: Tensor,
    smoothing: float = 0,
    valid_mask: Tensor | None = None,
    negative_mask: Tensor | None = None,
    margin: float = 0,
) -> Tensor:
    """Return the cross-entropy identity loss (Eqs. 5-7).

    Args:
        logits: [B, M, K], for B crops, M parts and K identities.
        labels: int64 [B].
        smoothing: The label smoothing, in [0, 1].
        valid_mask: bool [B, M], the parts to average over. Defaults to all.
        negative_mask: bool [B, K], the identities that may serve as each crop's negatives. Defaults to all others.
        margin: Subtracted from the target logit (Wang et al., CosFace, arXiv:1801.09414).
    """
    if margin:
        logits = logits - margin * _to_one_hot(labels, logits.shape[-1])[:, None]
    if negative_mask is None:
        labels = labels[:, None].expand(logits.shape[:2]).flatten()
        losses = functional.cross_entropy(logits.flatten(0, 1), labels, reduction="none", label_smoothing=smoothing)
    else:
        # Label smoothing covers only the unmasked identities, since the others have zero probability.
        is_target = _to_one_hot(labels, negative_mask.shape[1])
        is_candidate = is_target | negative_mask
        targets = (1 - smoothing) * is_target + smoothing * is_candidate / is_candidate.sum(dim=1, keepdim=True)
        losses = -(targets[:, None] * mask_ambiguous_logits(logits, labels, negative_mask).log_softmax(dim=-1)).sum(
            dim=-1
        )
    return _compute_masked_mean(losses.flatten(), None if valid_mask is None else valid_mask.flatten())


def mask_ambiguous_logits(logits: Tensor, labels: Tensor, negative_mask: Tensor | None) -> Tensor:
    """Return identity `logits`, [B, M, K], with -1e12 for each class that may be the same person as the crop.

    Those are the classes other than `labels`, int64 [B], where `negative_mask`, bool [B, K], is False. If it is None,
    `logits` is returned unchanged.
    """
    if negative_mask is None:
        return logits
    return logits.where((_to_one_hot(labels, negative_mask.shape[1]) | negative_mask)[:, None], -_LARGE_VALUE)


def _to_one_hot(labels: Tensor, identity_count: int) -> Tensor:
    """Return `labels`, int64 [B], as bool [B, identity_count]."""
    return labels[:, None] == torch.arange(identity_count, device=labels.device)


def get_negative_mask(labels: Tensor, other_labels: Tensor, negative_mask: Tensor | None) -> Tensor:
    """Return which of `other_labels`, int64 [n], are negatives for each of `labels`, int64 [B]: bool [B, n].

    `negative_mask`, bool [B, K], marks which of the K identities are known to be another person than each crop. If it
    is None, every different label is a negative.
    """
    return labels[:, None] != other_labels if negative_mask is None else negative_mask.index_select(1, other_labels)


def triplet_loss(
    anchors: Tensor,
    others: Tensor,
    labels: Tensor,
    kind: str,
    margin: float,
    valid_mask: tuple[Tensor, Tensor] | None = None,
    negative_mask: Tensor | None = None,
) -> Tensor:
    """Return the batch-hard triplet loss of `anchors` against `others`, mined separately for each part (Eqs. 16-18).

    Args:
        anchors: [B, M, C], the features of M parts of B crops.
        others: [B, M, C], with the same labels. Pass `anchors` itself for the standard batch-hard loss.
        labels: int64 [B].
        kind: "hinge" for a hinge on squared distances of L2-normalized features (it diverges on raw features), "plain"
            for a hinge on Euclidean distances, or "soft" for a soft margin on Euclidean distances.
        margin: The hinge's margin; unused by "soft".
        valid_mask: Two bool [B, M] masks, for `anchors` and `others`. An anchor without a valid positive and a valid
            negative is ignored.
        negative_mask: bool [B, K], the identities that may serve as each crop's negatives. Defaults to all others.
    """
    includes_anchor = anchors is others
    anchors = anchors.transpose(0, 1)
    others = others.transpose(0, 1)
    if kind == "hinge":
        anchors = functional.normalize(anchors, dim=-1)
        others = functional.normalize(others, dim=-1)
    squared_distances = (
        anchors.square().sum(-1)[:, :, None] + others.square().sum(-1)[:, None] - 2 * anchors @ others.mT
    )
    is_positive = labels[:, None] == labels
    is_negative = get_negative_mask(labels, labels, negative_mask)
    is_valid_anchor = None if negative_mask is None else is_negative.any(dim=-1).expand(squared_distances.shape[:2])
    if valid_mask:
        is_positive = is_positive & valid_mask[1].T[:, None]
        is_negative = is_negative & valid_mask[1].T[:, None]
        is_valid_anchor = valid_mask[0].T & (is_positive.sum(dim=-1) > includes_anchor) & is_negative.any(dim=-1)
    positive = squared_distances.where(is_positive, 0).amax(dim=-1)
    negative = squared_distances.where(is_negative, _LARGE_VALUE).amin(dim=-1)
    if kind != "hinge":  # the clamp keeps the gradient of sqrt finite at zero distance
        positive = positive.clamp(min=1e-6).sqrt()
        negative = negative.clamp(min=1e-6).sqrt()
    gap = positive - negative
    return _compute_masked_mean(
        functional.softplus(gap) if kind == "soft" else functional.relu(gap + margin), is_valid_anchor
    )


def _compute_masked_mean(losses: Tensor, valid_mask: Tensor | None) -> Tensor:
    """Return the mean of `losses` where `valid_mask` is true: of all if it is None, and 0 if it is all false."""
    return losses.mean() if valid_mask is None else (losses * valid_mask).sum() / valid_mask.sum().clamp(min=1)


def visibility_loss(logits: Tensor, masks: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return the binary cross-entropy of patch `logits`, [B, N], against each patch's visible fraction.

    Args:
        masks: [B, 1, H, W] in [0, 1], where 1 is occluded.
        grid: The (rows, columns) of patches.
    """
    patch_size = masks.shape[2] // grid[0], masks.shape[3] // grid[1]
    occlusion_ratios = functional.avg_pool2d(masks, patch_size)[..., : grid[0], : grid[1]].flatten(1)
    return functional.binary_cross_entropy_with_logits(logits, 1 - occlusion_ratios)


def completion_loss(completed: Tensor, holistic: Tensor, normalize: bool) -> Tensor:
    """Return the MSE (Eq. 15) of the decoder's `completed` tokens against the unoccluded image's, both [B, N, C].

    The target `holistic` is detached. With `normalize`, both are layer-normalized first.
    """
    if normalize:
        completed = functional.layer_norm(completed, completed.shape[-1:])
        holistic = functional.layer_norm(holistic, holistic.shape[-1:])
    return functional.mse_loss(completed, holistic.detach())


def consistency_loss(completed_logits: Tensor, holistic_logits: Tensor) -> Tensor:
    """Return KL(completed || holistic) between two sets of identity logits, [B, M, K] (Eq. 19).

    They come from an occluded image's completed features and from its unoccluded copy, which is detached.
    """
    completed = completed_logits.log_softmax(dim=-1)
    holistic = holistic_logits.detach().log_softmax(dim=-1)
    return _compute_kl_divergence(completed, holistic)


def distillation_loss(student: Tensor, teacher: Tensor, labels: Tensor, negative_mask: Tensor | None = None) -> Tensor:
    """Return KL(teacher || student) over identities (Hinton et al., arXiv:1503.02531), scaled to match the other terms.

    Args:
        student: Cosine similarities to each identity, [B, views, K].
        teacher: The same for the unoccluded image only, [B, K], which is the target for every view.
        labels: int64 [B].
        negative_mask: bool [B, K]. If given, both softmaxes cover only the label and the known negatives.
    """
    student_log_probabilities, teacher_log_probabilities = (
        mask_ambiguous_logits(_TEACHER_SCALE * cosines, labels, negative_mask).log_softmax(dim=-1)
        for cosines in (student, teacher[:, None])
    )
    return _TEACHER_WEIGHT * _compute_kl_divergence(teacher_log_probabilities, student_log_probabilities)


def _compute_kl_divergence(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean KL(`first` || `second`) for log probabilities [..., K]."""
    return (first.exp() * (first - second)).sum(dim=-1).mean()
