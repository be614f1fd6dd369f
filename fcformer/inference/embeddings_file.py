"""Reading embeddings files from any program: `.npz` archives of `features` with their labels."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fcformer.inference.npz import NpzReader
from fcformer.metrics.cmc import Labelled
from fcformer.metrics.matching import normalize_label
from fcformer.metrics.similarity import compute_row_norms
from fcformer_io.errors import InputError, check_format_version, format_truncated_list
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.frame_metadata import FRAME_METADATA_DTYPE
from fcformer_io.reid.names import JUNK_IDENTITY

FORMAT_VERSION = 1
_UNTRACKED = "-1"
_FRAME_FIELDS = {"frames": "frame", "seconds": "seconds", "hidden": "occlusion_ratio", "named": "is_named"}
COLUMNS = ("paths", "ids", "cameras", "tracks")
"""The names of the string arrays, in the order of a `Crop`'s fields."""


def read_embeddings(path: str | os.PathLike[str]) -> Labelled:
    """Read the features, float32 [N, D] and not normalized, and the string labels [N] of the file at `path`.

    Rows with id -1, Market-1501's junk, are dropped. Track -1 means no track. Camera -1 is an ordinary camera, as in
    torchreid, whose zero-based numbering turns camera 0 into it: treating it as unknown would let same-camera matches
    raise the score. Raises `InputError` if every row is junk, or if a kept row has no id or a zero or non-finite
    feature.
    """
    archive = open_embeddings(Path(path))
    names = [name for name in COLUMNS if name in archive.names or name == "ids"]
    labels = {name: convert_labels(archive.read_array(name), name) for name in names}
    features = archive.read_array("features")
    keep_mask = labels["ids"] != JUNK_IDENTITY
    if not keep_mask.any():
        raise InputError(f"Every id in {path} is -1, which marks junk. Save each crop's identity in 'ids'.")

    with np.errstate(over="ignore"):
        features = features.astype(np.float32, copy=False)
    lengths = compute_row_norms(features)
    for invalid_mask, defect, hint in (
        (labels["ids"] == "", "no id", "Give each crop its identity, or -1 to drop it."),
        (~np.isfinite(lengths), "features that are not finite or too large", "Embed them again, in float32."),
        (lengths == 0, "features that are all zero", "Embed them again, or give them id -1 to drop them."),
    ):
        rows = np.flatnonzero(invalid_mask & keep_mask).tolist()
        if rows:
            raise InputError(f"In {path}, these rows (0-based) have {defect}: {format_truncated_list(rows)}. {hint}")
    frame_metadata = read_frame_metadata(archive)
    return Labelled(
        features if keep_mask.all() else features[keep_mask],
        frame_metadata=None if frame_metadata is None else frame_metadata[keep_mask],
        **{name: text[keep_mask] for name, text in labels.items()},
    )


def create_frame_arrays(crops: Sequence[Crop]) -> dict[str, np.ndarray]:
    """Return the video metadata of `crops` as arrays [N] for an embeddings file; {} if no crop is from video.

    The keys are `frames` (frame number), `seconds` (timestamp), `hidden` (occluded fraction) and `named` (whether the
    track has an identity label).
    """
    if not any(crop.sighting.frame for crop in crops):
        return {}
    frame_metadata = np.array([crop.sighting for crop in crops], FRAME_METADATA_DTYPE)
    return {name: frame_metadata[field] for name, field in _FRAME_FIELDS.items()}


def read_frame_metadata(archive: NpzReader) -> np.ndarray | None:
    """Read each crop's frame number, timestamp, occluded fraction and is-labeled flag from an embeddings file.

    Returns a structured array [N] of `FRAME_METADATA_DTYPE`, or None if any of the four arrays is absent. Raises
    `InputError` if one is not N finite numbers.
    """
    if not _FRAME_FIELDS.keys() <= set(archive.names):
        return None
    frame_metadata = np.zeros(archive.read_layout("features")[0][0], FRAME_METADATA_DTYPE)
    for name, field in _FRAME_FIELDS.items():
        values = archive.read_array(name)
        if values.shape != frame_metadata.shape or values.dtype.kind not in "fiub" or not np.isfinite(values).all():
            raise InputError(f"{name!r} in {archive.path} must be {len(frame_metadata):,} numbers, one for each crop.")
        frame_metadata[field] = values
    return frame_metadata


def open_embeddings(path: Path) -> NpzReader:
    """Open the embeddings file at `path`, without reading its features or labels.

    Raises `InputError` if it is missing, corrupt or of a newer format, or if an array has the wrong shape or dtype.
    """
    archive = NpzReader(path)
    version = archive.read_array("format_version") if "format_version" in archive.names else np.array(FORMAT_VERSION)
    if version.size != 1 or version.dtype.kind not in "fiu":
        raise InputError(f"'format_version' in {path} is not one number. Save it as {FORMAT_VERSION}, or omit it.")
    check_format_version(version.item(), FORMAT_VERSION, path)
    shape, dtype = archive.read_layout("features")
    if len(shape) != 2 or not all(shape) or dtype.kind not in "fiu":
        raise InputError(f"'features' in {path} is {dtype} of shape {shape}. Save numbers [N, D], one row per crop.")
    for name in (name for name in COLUMNS if name in archive.names):
        kinds, expected = ("US", "text") if name == "paths" else ("USfiu", "text or numbers")
        column_shape, dtype = archive.read_layout(name)
        if column_shape != shape[:1] or dtype.kind not in kinds:
            raise InputError(
                f"{name!r} in {path} is {dtype} of shape {column_shape}. "
                f"Save {expected} of shape ({shape[0]},), one for each row of 'features'."
            )
    return archive


def read_model_digest(archive: NpzReader) -> str | None:
    """Return the hash that identifies the model behind the features of `archive`; None if none is stored."""
    return str(archive.read_array("model")) if "model" in archive.names else None


def convert_labels(labels: np.ndarray, name: str) -> np.ndarray:
    """Convert `labels` [N] to strings, with "" for unknown. `name` is "paths", "ids", "cameras" or "tracks".

    Labels other than paths are canonicalized, so that 7 and 7.0 are equal. Track -1 counts as unknown.
    """
    text = np.array(
        [os.fsdecode(label) if name == "paths" else normalize_label(label) for label in labels.tolist()], str
    )
    return np.where(text == _UNTRACKED, "", text) if name == "tracks" else text
