"""Layers and functions for both recovery stages. Parts are [..., P, C], L2-normalized jointly over P and C."""

from torch import Tensor, nn
from torch.nn import functional

_REFERENCE_WIDTH = 128


def normalize_parts(parts: Tensor) -> Tensor:
    """L2-normalize `parts`, [..., P, C], jointly over the last two dimensions."""
    return functional.normalize(parts.flatten(-2), dim=-1).view_as(parts)


def compute_cosines(queries: Tensor, others: Tensor) -> Tensor:
    """Return the cosine similarities, [B, n], of normalized `queries`, [B, P, C], and `others`, [B, n, P, C]."""
    return (others.flatten(2) @ queries.flatten(1)[..., None])[..., 0]


def get_unit_variance_scale(parts: Tensor) -> float:
    """Return sqrt(P x C), the factor that gives L2-normalized `parts`, [..., P, C], a mean square of 1."""
    return (parts.shape[-2] * parts.shape[-1]) ** 0.5


class Correction(nn.Linear):
    """A zero-initialized linear layer, scaled by 1 / in_features so that its Adam step is independent of its width."""

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values) * (_REFERENCE_WIDTH / self.in_features)
