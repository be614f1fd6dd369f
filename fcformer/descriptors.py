"""The output of a network's inference pass, shared by embedding, recovery and search."""

from typing import Any, NamedTuple


class Descriptors[Array: Any](NamedTuple):
    """The features of a batch of images and the visibility of each of their P parts, as NumPy arrays or tensors."""

    features: Array
    """float32 [..., P x C], L2-normalized: the concatenated part features. An occluded part may be all zeros."""
    visibilities: Array
    """float32 [..., P] in [0, 1]. P is 0 for a third-party model, which has no parts."""

    @property
    def parts(self) -> Array:
        """A view of the features as [..., P, C]."""
        return self.features.reshape((*self.visibilities.shape, -1))

    def take(self, rows: Any) -> "Descriptors[Array]":
        """Return the descriptors at `rows`: a slice, or integer indices of any shape."""
        return Descriptors(self.features[rows], self.visibilities[rows])
