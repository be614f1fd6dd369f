"""Selection of a search's threshold from a calibration, with validation against the gallery that is searched."""

from pathlib import Path

import numpy as np

from fcformer._search.calibration_file import (
    Calibration,
    compute_source_digests,
    list_calibration_paths,
    read_calibration,
)
from fcformer._search.error_rates import STEPS_PER_UNIT, THRESHOLDS, ErrorRates, pool_tracks
from fcformer._search.gallery import Gallery
from fcformer.inference.model import Model
from fcformer.metrics.cmc import Labelled
from fcformer_io.errors import InputError
from fcformer_io.logs import logger
from fcformer_io.reid.frame_metadata import MAX_OCCLUSION_RATIO
from fcformer_io.reid.names import JUNK_IDENTITY

FALSE_ALARM_TOLERANCE = 2
"""The largest accepted ratio of the false-alarm rate on the gallery to the rate requested at calibration."""
_MAX_SAMPLED_CROPS = 4000
_MAX_PROBES = 1000
_MIN_SAMPLED_CROPS = 5


def resolve_threshold(model: Model, file: Path | None, gallery: Gallery, for_tracks: bool = False) -> float | None:
    """Return the similarity threshold for searching `gallery` with `model`, or None if no calibration applies.

    A threshold that was calibrated on other data is tested on a sample of `gallery`. If it fails, a warning is logged
    and the result is a higher threshold or None.

    Args:
        file: The calibration file. None selects the model's default calibration, if it has one.
        for_tracks: Whether any query is a pooled track.

    Raises:
        InputError: If `file` is for another model, gallery size or kind of query. A default one only logs a warning.
    """
    path = file or next(filter(Path.is_file, list_calibration_paths(model)), None)
    if not path:
        return None
    calibration = read_calibration(path)
    threshold = calibration.get_search_threshold(gallery.size, for_tracks)
    if calibration.model != model.digest:
        problem = f"{path} is for another model or another `feature`. Run `fcformer calibrate` again."
    elif threshold is None:
        problem = (
            f"{path} has too little data to set a threshold for a gallery of {gallery.size:,}. "
            "Calibrate on more crops or for a higher false-alarm rate, or pass `threshold`."
        )
    elif for_tracks and not (calibration.searches[0].track_threshold or gallery.frame_metadata["frame"].any()):
        problem = f"{path} has no threshold for track queries, which score higher on impostors. Calibrate on a video."
    else:
        sample_size = min(gallery.size, _MAX_SAMPLED_CROPS)
        rows = np.sort(np.random.default_rng(0).choice(gallery.size, sample_size, replace=False))
        paths = gallery.read_column("paths", rows).tolist()
        if all(paths) and compute_source_digests(paths) <= set(calibration.places):
            return threshold
        return _validate_threshold(calibration, threshold, gallery, rows, for_tracks)
    if file:
        raise InputError(problem)
    logger.warning(f"The gallery is only ranked, and no match is declared: {problem}")
    return None


def _validate_threshold(
    calibration: Calibration, threshold: float, gallery: Gallery, rows: np.ndarray, for_tracks: bool
) -> float | None:
    """Check on the sample `rows` of `gallery` that a `threshold` from other data does not cause too many false alarms.

    Impostors score higher in an unseen domain. Return `threshold` if its false-alarm rate is at most twice the target
    in `calibration`. Otherwise log a warning, and return a higher threshold if the sample has enough identity labels to
    estimate one, or else None. `for_tracks` also tests queries that average a whole track.
    """
    ids, cameras = (gallery.read_column(name, rows) for name in ("ids", "cameras"))
    sample = Labelled(gallery.read_features(rows), ids, cameras, frame_metadata=gallery.frame_metadata[rows])
    labeled = sample.take(
        np.flatnonzero(
            ~np.isin(ids, ("", JUNK_IDENTITY))
            & (gallery.frame_metadata["occlusion_ratio"][rows] <= MAX_OCCLUSION_RATIO)
        )
    )
    rate = calibration.false_alarm_rate
    conditions = []
    if len(labeled.ids) >= _MIN_SAMPLED_CROPS:
        probes = labeled.take(np.arange(0, len(labeled.ids), len(labeled.ids) // _MAX_PROBES + 1))
        conditions.append(ErrorRates(probes, labeled))
        track_queries = pool_tracks(labeled) if for_tracks else None
        if track_queries is not None:
            conditions.append(ErrorRates(track_queries, labeled))
    if conditions and conditions[0].impostor_pair_count:
        threshold_index = round(threshold * STEPS_PER_UNIT) + STEPS_PER_UNIT
        false_alarms = max(rates.compute_false_alarm_rate(threshold_index, gallery.size) for rates in conditions)
        if false_alarms <= FALSE_ALARM_TOLERANCE * rate:
            return threshold
        reason = f"its false-alarm rate on this gallery is about {min(false_alarms, 1):.0%}"
        if conditions[0].compute_max_gallery_size(rate) >= gallery.size:
            raised_index = max(rates.find_search_threshold_index(rate, gallery.size) for rates in conditions)
            raised_threshold = float(THRESHOLDS[raised_index])
            logger.warning(
                f"The calibration is from other data, and {reason}. "
                f"The threshold is raised to {raised_threshold}, based on this gallery's impostor pairs."
            )
            return raised_threshold
    elif len(rows) < _MIN_SAMPLED_CROPS:
        reason = f"validating it needs at least {_MIN_SAMPLED_CROPS} gallery crops, not {len(rows)}"
    elif _is_false_alarm_bound_met(sample.features, calibration):
        return threshold
    else:
        reason = "the gallery crops are more similar to each other than its impostor pairs were"
    logger.warning(
        f"The gallery is only ranked, and no match is declared: the calibration is from other data, and {reason}. "
        f"Calibrate on crops from these cameras, or pass `threshold={threshold}` to use it anyway."
    )
    return None


def _is_false_alarm_bound_met(features: np.ndarray, calibration: Calibration) -> bool:
    """Return whether few enough pairs of the unlabeled `features`, float32 [N, D], match each other.

    The fraction that reach the threshold of `calibration` for a one-crop gallery may be up to twice its target
    false-alarm rate. Pairs of one identity count too, so the test is conservative.
    """
    single_crop_threshold = calibration.get_search_threshold(1)
    probes = features[:_MAX_PROBES]
    similarities = (probes @ features.T)[np.triu_indices(len(probes), 1, len(features))]
    return bool(np.mean(similarities >= single_crop_threshold) <= FALSE_ALARM_TOLERANCE * calibration.false_alarm_rate)
