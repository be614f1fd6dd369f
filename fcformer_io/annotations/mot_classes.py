"""Decide what the class column of a tracks file means."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcformer_io.annotations.mot_settings import SequenceSettings
from fcformer_io.annotations.mot_table import UNTRACKED, Table
from fcformer_io.coco_classes import COCO_CLASS_NAMES
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.text_files import parse_number

LABELS_FILE = "labels.txt"
MOT16 = "mot16"
VISDRONE = "visdrone"
UNLABELED = -1
_NO_CLASSES = "none"
_MOT16_NAMES = (
    "pedestrian,person on vehicle,car,bicycle,motorcycle,non-motorized vehicle,static person,distractor,occluder,"
    "occluder on the ground,full occluder,reflection,crowd"
)
_VISDRONE_NAMES = (
    "ignored region,pedestrian,people,bicycle,car,van,truck,tricycle,awning-tricycle,bus,motorcycle,others"
)
_NUMBERINGS: dict[str, dict[int, str]] = {
    "coco": dict(enumerate(COCO_CLASS_NAMES.values())),
    "boxmot": dict(enumerate(COCO_CLASS_NAMES.values(), start=1)),
    MOT16: dict(enumerate(_MOT16_NAMES.split(","), start=1)),
    VISDRONE: dict(enumerate(_VISDRONE_NAMES.split(","))),
}
_CHOICES = (
    "`coco` (0 is a person), `boxmot` (COCO from 1), `mot16`, `visdrone`, a list such as `0:person, 1:cart`, "
    "or `none` if the column is not a class"
)


class TrackClasses(NamedTuple):
    """The classes of the N rows of a tracks file."""

    ids: np.ndarray
    """int64 [N]: keys of `names`."""
    names: dict[int, str]
    """The name of each class that occurs."""
    numbering: str = ""
    """The source of `names`: a value of `classNames`, or the labels file. Empty if no numbers were translated."""
    ambiguity: str = ""
    """If the numbering is unknown, the error message for callers that need it. `names` are then placeholders."""

    def get_label(self, class_id: int) -> str:
        """Format the class `class_id` for a message, such as `'car' (3 in mot16)`, or `'car'` if the file has names."""
        name = repr(self.names[class_id])
        return f"{name} ({class_id} in {self.numbering})" if self.numbering and class_id != UNLABELED else name


def read_classes(
    table: Table, track_ids: np.ndarray, is_ground_truth: bool, file: Path, settings: SequenceSettings
) -> TrackClasses:
    """Return the classes of the rows of `table`. Without a class column, every row is a pedestrian.

    The column has names or numbers. Numbers are named by `settings.class_names`, else by a `labels.txt` next to `file`,
    else by an inferred numbering. If none applies, the result has placeholder names and its `ambiguity` is set.

    Args:
        track_ids: int64 [N]. A row without a class takes that of its track.
        is_ground_truth: Whether the rows have the columns of MOT16's ground truth.
    """
    setting = settings.class_names or ""
    cells = sorted(set(table.class_cells))
    cell_indices = {cell: index for index, cell in enumerate(cells)}
    row_indices = np.array([cell_indices[cell] for cell in table.class_cells])
    labels = [cell.strip() for cell in cells]
    numbers = np.array([parse_number(label) if label else UNLABELED for label in labels])
    pedestrians = TrackClasses(np.zeros(len(row_indices), np.int64), {0: "pedestrian"})
    if setting.lower() == _NO_CLASSES:
        return pedestrians

    # One malformed row must not change the meaning of the column, so only rows with a frame number decide it.
    is_used = np.bincount(row_indices, np.isfinite(table.get_column("frame")), len(cells)) > 0
    numbers[~is_used] = UNLABELED
    is_text = np.isnan(numbers)
    if is_text.any() and 2 * is_text[row_indices].sum() > (numbers != UNLABELED)[row_indices].sum():
        names, name_indices = np.unique(labels, return_inverse=True)
        class_ids = _fill_from_tracks(np.where(numbers == UNLABELED, UNLABELED, name_indices)[row_indices], track_ids)
        return TrackClasses(class_ids, _get_used_names(class_ids, dict(enumerate(names.tolist()))))
    numbers[is_text] = UNLABELED
    is_class_number = (numbers == numbers.round()) & (numbers >= UNLABELED) & (numbers < 2**31)
    # MOT15 has a world coordinate in the eighth column.
    if 2 * is_class_number[row_indices].sum() <= len(row_indices):
        return pedestrians
    class_ids = np.where(is_class_number, numbers, UNLABELED).astype(np.int64)[row_indices]
    if (class_ids == UNLABELED).all():
        return pedestrians

    class_ids = _fill_from_tracks(class_ids, track_ids)
    used_ids = set(np.unique(class_ids).tolist()) - {UNLABELED}
    if setting:
        numbering, names_by_id = _parse_class_names(setting, settings)
    elif file.with_name(LABELS_FILE).is_file():
        numbering, names_by_id = LABELS_FILE, _read_labels(file.with_name(LABELS_FILE), used_ids, is_ground_truth)
    else:
        numbering = _infer_numbering(table, class_ids, used_ids, is_ground_truth)
        names_by_id = _NUMBERINGS.get(numbering, {})
    if names_by_id:
        return TrackClasses(class_ids, _get_used_names(class_ids, names_by_id), numbering)
    ambiguity = (
        f"The class numbering of {file} is ambiguous: "
        f"it has the classes {format_truncated_list(sorted(used_ids), 12)}. "
        f"To specify it, {settings.format_hint('classNames=NUMBERING')}, where NUMBERING is {_CHOICES}."
    )
    return TrackClasses(class_ids, _get_used_names(class_ids, {}), ambiguity=ambiguity)


def _infer_numbering(table: Table, class_ids: np.ndarray, used_ids: set[int], is_ground_truth: bool) -> str:
    """Return "mot16" or "coco" if the class numbers of `table` clearly follow that data set's, and otherwise "".

    `class_ids` has each row's class, int64 [N], and `used_ids` their distinct values except -1. `is_ground_truth` says
    that the file has the columns of MOT16's ground truth, and so is not a tracker's output.
    """
    if is_ground_truth:
        return MOT16 if used_ids <= _NUMBERINGS[MOT16].keys() else ""
    if used_ids == {0}:
        return "coco"
    if used_ids == {1}:  # a person in every numbering that starts at 1
        return MOT16
    # VisDrone's tenth column is an occlusion level, and its class 0 an ignored region. Trackers write -1 there.
    has_occlusion_levels = (table.get_column("tenth") >= 0).any()
    is_mode_one = np.bincount(class_ids[class_ids != UNLABELED].clip(max=2)).argmax() == 1
    fits_coco = 0 in used_ids and used_ids <= _NUMBERINGS["coco"].keys()
    return "coco" if fits_coco and not has_occlusion_levels and not is_mode_one else ""


def _parse_class_names(setting: str, settings: SequenceSettings) -> tuple[str, dict[int, str]]:
    """Parse `setting`, the value of `classNames` in `seqinfo.ini`, to a label for messages and the names by class ID.

    It is a known numbering, such as `coco`, or a list, such as `0:person, 1:cart`. Anything else raises `InputError`.
    """
    if setting.lower() in _NUMBERINGS:
        return setting.lower(), _NUMBERINGS[setting.lower()]
    names = {}
    for entry in setting.strip(", ").split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*:\s*(\S.*?)\s*", entry)
        if not match:
            raise InputError(f"classNames for {settings.file.parent} is {setting!r}, expected {_CHOICES}.")
        names[int(match[1])] = match[2]
    return "classNames", names


def _read_labels(file: Path, used_ids: set[int], is_ground_truth: bool) -> dict[int, str]:
    """Return the class names in `file`, one per line, by ID; or {} if they could be numbered from either 0 or 1.

    They start at 0 if `used_ids` has 0, and at 1 if `is_ground_truth` or if the largest ID equals the line count.
    """
    labels = [line.strip() for line in file.read_text("utf-8-sig", "replace").rstrip().splitlines()]
    if 0 in used_ids:
        return dict(enumerate(labels))
    # CVAT writes ground truth, and numbers its labels from 1.
    is_numbered_from_one = is_ground_truth or max(used_ids) == len(labels)
    return dict(enumerate(labels, start=1)) if is_numbered_from_one else {}


def _fill_from_tracks(class_ids: np.ndarray, track_ids: np.ndarray) -> np.ndarray:
    """Return `class_ids` with each -1 replaced by the class of a row with the same track ID, if any. All int64 [N]."""
    is_unlabeled = class_ids == UNLABELED
    if not is_unlabeled.any():
        return class_ids
    unique_tracks, track_indices = np.unique(track_ids, return_inverse=True)
    track_classes = np.full(len(unique_tracks), UNLABELED)
    is_source = ~is_unlabeled & (track_ids != UNTRACKED)
    track_classes[track_indices[is_source]] = class_ids[is_source]
    return np.where(is_unlabeled, track_classes[track_indices], class_ids)


def _get_used_names(class_ids: np.ndarray, names: dict[int, str]) -> dict[int, str]:
    """Map each of `class_ids` to its entry in `names`, falling back to "class N". -1 is "unlabeled"."""
    all_names = names | {UNLABELED: "unlabeled"}
    return {class_id: all_names.get(class_id) or f"class {class_id}" for class_id in np.unique(class_ids).tolist()}
