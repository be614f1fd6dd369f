"""Detecting collapsed features, which a third-party model returns if its input is on the wrong scale."""

from collections.abc import Callable, Mapping

import numpy as np

from fcformer_io.errors import InputError
from fcformer_io.logs import logger

type Embed = Callable[[list[np.ndarray]], np.ndarray]
"""A function from RGB images, uint8 [H, W, 3], to unit-length features [N, D]."""

MAX_SAMPLE_SIZE = 32
MIN_UNLABELED_SAMPLE_SIZE = 8
# Distances are mean cosine distances between identities. OSNet's on Market-1501 is 0.53 with the correct
# preprocessing, and 0.03 to 0.13 with a wrong scale. A correct model's can be as low, so a low distance is evidence
# only if other preprocessing multiplies it.
_SUSPICIOUS_DISTANCE = 0.2
_MIN_DISTANCE_RATIO = 3
_COLLAPSED_DISTANCE = 0.005


def detect_collapse(
    name: str,
    images: list[np.ndarray],
    features: np.ndarray,
    alternatives: Mapping[str, Embed],
    *,
    has_distinct_identities: bool,
    is_strict: bool = False,
) -> bool:
    """Return whether a model's features are nearly equal for different images, and log a warning if so.

    Args:
        name: The model's name, for messages.
        images: At least two RGB images, uint8 [H, W, 3].
        features: The model's features of `images`, float32 [N, D] of unit length.
        alternatives: The same model with other preprocessing, by the text that names that preprocessing in messages.
        has_distinct_identities: Each image shows another identity. Otherwise equal features may be correct, and are
            reported only if one of `alternatives` separates them.
        is_strict: Raise `InputError` instead of warning, if one of `alternatives` separates the images.
    """
    distance = _compute_mean_distance(features)
    if distance > _SUSPICIOUS_DISTANCE:
        return False
    distances = {options: _compute_mean_distance(embed(images)) for options, embed in alternatives.items()}
    best_options = max(distances, key=distances.__getitem__, default="")
    symptom = (
        f"The features of {name} are nearly identical for different "
        f"{'identities' if has_distinct_identities else 'images'} (mean cosine similarity {1 - distance:.3f})"
    )
    if distances.get(best_options, 0) > max(_MIN_DISTANCE_RATIO * distance, _SUSPICIOUS_DISTANCE):
        message = f"{symptom}: its preprocessing is wrong. With {best_options} it is {1 - distances[best_options]:.3f}."
        if is_strict:
            raise InputError(f"{message} Pass that, or the preprocessing that the model was trained with.")
        logger.warning(message)
        return True
    if has_distinct_identities and distance < _COLLAPSED_DISTANCE:
        hint = " Check `max_value`, `mean` and `std`." if alternatives else ""
        logger.warning(f"{symptom}: its preprocessing is wrong, or it is untrained.{hint}")
        return True
    return False


def _compute_mean_distance(features: np.ndarray) -> float:
    """Return the mean cosine distance, in 0..2, over all pairs of unit-length `features` [N, D]."""
    rows, columns = np.triu_indices(len(features), 1)
    differences = features[rows] - features[columns]
    squared_distances = np.square(differences).sum(axis=1)
    return float(squared_distances.mean() / 2)
