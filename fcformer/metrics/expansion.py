"""Alpha query expansion (Radenovic et al., https://arxiv.org/abs/1711.02512), by fast-reid's conventions."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import scipy  # `scipy.sparse` is slow to import, and this loads it on first use

from fcformer.metrics.similarity import SimilarityBackend, normalize_rows
from fcformer_io.errors import InputError


@dataclass(frozen=True)
class Expansion:
    """Query expansion: replaces each query and gallery feature with a weighted sum of its nearest neighbors in both."""

    k: int = 5
    """The number of neighbors summed, including the feature itself."""
    alpha: float = 3
    """The exponent applied to a neighbor's cosine similarity to get its weight."""

    def __post_init__(self) -> None:
        if not (isinstance(self.k, Integral) and self.k >= 1):
            raise InputError(f"`k` of Expansion must be an integer of at least 1, not {self.k!r}.")
        if not (isinstance(self.alpha, Real) and 0 <= self.alpha < math.inf):
            raise InputError(f"`alpha` of Expansion must be a finite number of at least 0, not {self.alpha!r}.")

    def apply(self, features: np.ndarray, backend: SimilarityBackend) -> np.ndarray:
        """Return the expanded `features`, float32 [N, D], using `backend` for the neighbor search.

        As in fast-reid, features are summed without normalization, so one with a larger norm contributes more.
        """
        indices, similarities, _ = backend.find_neighbors(normalize_rows(features), self.k)
        weights = similarities.clip(min=0) ** np.float32(self.alpha)
        starts = np.arange(len(features) + 1) * indices.shape[1]
        return scipy.sparse.csr_array((weights.ravel(), indices.ravel(), starts), (len(features),) * 2) @ features
