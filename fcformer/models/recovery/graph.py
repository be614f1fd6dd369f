"""Visibility graph matching (G): scores a pair after passing messages from the parts visible in both images."""

import torch
from torch import Tensor, nn

from fcformer.descriptors import Descriptors
from fcformer.models.recovery.layers import Correction, normalize_parts

_EPSILON = 1e-6
_EMPHASIS_SCALE = 5


class GraphMatcher(nn.Module):
    """FRT's learned query-gallery similarity, which passes messages among the body parts visible in both images.

    Untrained, it gives cosine similarity. Features have `part_count` parts of `width` channels. A part counts as
    visible in both images above `shared_visibility`.
    """

    def __init__(self, part_count: int, width: int, shared_visibility: float) -> None:
        super().__init__()
        self._shared_visibility = shared_visibility
        self.message = nn.Linear(width, width, bias=False)
        # W_r, split into two halves because the first does not depend on the pair.
        self.from_own = Correction(width, width, bias=False)
        self.from_message = Correction(width, width, bias=False)
        self.emphasis = nn.Parameter(torch.zeros(2, part_count))

    def forward(self, queries: Descriptors[Tensor], gallery: Descriptors[Tensor], rows: Tensor) -> Tensor:
        """Return the similarities, float32 [B, n] in [-1, 1], of B `queries` to the `gallery` at `rows`, [B, n]."""
        query_parts, gallery_parts = self.update(queries, gallery, rows)
        return (query_parts * gallery_parts).sum(dim=(2, 3))

    def update(self, queries: Descriptors[Tensor], gallery: Descriptors[Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the query's and the gallery crop's part features after message passing, both [B, n, P, C], normalized.

        Each of the B `queries` is paired with n crops of `gallery`, whose indices are `rows`, int64 [B, n].
        """
        unique_rows, inverse_indices = rows.unique(return_inverse=True)
        query_parts = queries.parts
        unique_parts = gallery.parts[unique_rows]
        query_nodes = (query_parts + self.from_own(query_parts))[:, None]
        gallery_nodes = (unique_parts + self.from_own(unique_parts))[inverse_indices]
        query_parts = query_parts[:, None]
        gallery_parts = unique_parts[inverse_indices]
        joint_visibilities = queries.visibilities[:, None].minimum(gallery.visibilities[rows])
        weights = self.compute_affinities(query_parts, gallery_parts, joint_visibilities)[..., None, :]
        emphasis = (_EMPHASIS_SCALE * (self.emphasis[0] + self.emphasis[1] * joint_visibilities)).exp()[..., None]

        def apply_message(nodes: Tensor, parts: Tensor) -> Tensor:
            # A sender's weight is the same for every receiver, so all nodes of an image get the same message.
            message = self.from_message(self.message(weights @ parts).relu())
            return normalize_parts((nodes + message) * emphasis)

        return apply_message(query_nodes, query_parts), apply_message(gallery_nodes, gallery_parts)

    def compute_affinities(self, query: Tensor, gallery: Tensor, joint_visibilities: Tensor) -> Tensor:
        """Return each part's message weight, [B, n, P], normalized over parts; zeros if no part is visible in both.

        A weight is the part's joint visibility, plus its cosine distance if that visibility exceeds
        `shared_visibility`.

        Args:
            query: The query's parts, [B, 1, P, C].
            gallery: The gallery crops' parts, [B, n, P, C].
            joint_visibilities: [B, n, P], the lower of the two images' visibilities.
        """
        norms = query.norm(dim=-1) * gallery.norm(dim=-1)
        differences = 1 - (query * gallery).sum(dim=-1) / norms.clamp(min=_EPSILON)
        weights = joint_visibilities + (joint_visibilities > self._shared_visibility) * differences
        return weights / (weights.sum(dim=-1, keepdim=True) + _EPSILON)
