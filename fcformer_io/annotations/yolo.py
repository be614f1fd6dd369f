"""The format of Ultralytics and Darknet: a text file for each image, with a row for each object."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcformer_io.annotations.instance import ImageEdit, Instance, Key, RotatedInstance, encode_raw
from fcformer_io.annotations.polygons import join_rings
from fcformer_io.annotations.yolo_config import Task, YoloConfig, find_config, is_config_file
from fcformer_io.annotations.yolo_layout import BOX_COLUMNS, YoloLayout, infer_layout, is_normalized, summarize_row
from fcformer_io.errors import InputError

_IMAGE_DIRECTORY_NAMES = ("images", "JPEGImages")  # Ultralytics replaces the first with "labels", and Darknet both
# numpy.savetxt writes the class as 1.0e+01.
_ROW_START = re.compile(r"(\d{1,9}(\.0*)?|\d\.\d+e\+0\d)\s+([-+.\d]\S*|nan)(\s+\S+){3}")
_MAX_ADDITIONS_PER_ROW = 8


@dataclass(slots=True)
class YoloLabels:
    """One image's rows in a YOLO label file. It implements `ImageLabels`."""

    file: Path
    layout: YoloLayout
    lines: list[str]
    new_track_id: int = 0
    """The first of a range of track IDs that no other file uses."""

    @property
    def category_ids(self) -> list[Key]:
        return [_parse_class(line) for line in self.lines]

    @property
    def declared_size(self) -> None:
        return None

    def read_instances(self, height: int, width: int) -> list[Instance]:
        return [self.parse_row(line, height, width) for line in self.lines]

    def encode_edit(self, edit: ImageEdit) -> bytes:
        """Return the file's content after `edit`.

        A box stays a box and a polygon a polygon, with their trailing columns: Ultralytics skips a file that mixes
        them.
        """
        scale = np.array(edit.occlusion_mask.shape[::-1])
        lines = [
            self._update_row(line, after.instance, scale)
            for line, after in zip(self.lines, edit.edits, strict=True)
            if after
        ]
        layout = self.layout
        counts = [self._count_coordinates(line) for line in self.lines]
        is_box = layout.task == "pose" or BOX_COLUMNS in counts or (not counts and layout.task == "detect")
        is_tracked = any(_get_track_id(line, layout) for line in self.lines)
        for track_id, (instance, _) in enumerate(edit.additions, self.new_track_id):
            columns = [str(instance.category_id), *self._format_coordinates(instance, is_box, scale)]
            columns += ["0"] * (layout.keypoint_shape[0] * layout.keypoint_shape[1])
            columns += ["1"] * layout.has_confidence + [str(track_id)] * is_tracked
            lines.append(" ".join(columns))
        return "".join(f"{line}\n" for line in lines).encode()

    def _count_coordinates(self, line: str) -> int:
        """Count the shape and keypoint columns of the row `line`. Raise `InputError` if it does not fit `layout`."""
        count = self.layout.count_coordinates(summarize_row(line))
        if count is None:
            raise self._create_row_error(line)
        return count

    def _create_row_error(self, line: str) -> InputError:
        return InputError(
            f"{self.file} has the row {line[:60]!r}, but its data set's rows are {self.layout.describe()}."
        )

    def parse_row(self, line: str, height: int, width: int) -> Instance:
        """Return the object in `line`, scaled to `height` x `width`. Raise `InputError` if it does not fit `layout`."""
        layout = self.layout
        scale = np.array([width, height])
        count = self._count_coordinates(line)
        try:
            values = np.array(line.split()[1:], float)
        except ValueError as error:
            raise self._create_row_error(line) from error
        shape = values[: BOX_COLUMNS if layout.task == "pose" else count]
        if not is_normalized(shape):
            raise self._create_row_error(line)
        points = shape.reshape(-1, 2) * scale
        score = float(values[count]) if layout.has_confidence else None
        category_id = _parse_class(line)
        if len(shape) > BOX_COLUMNS:
            coordinates = points.ravel().tolist()
            if layout.task == "obb":
                return RotatedInstance(
                    None, category_id, encode_raw([coordinates]), score=score, corners=tuple(coordinates)
                )
            return Instance(None, category_id, encode_raw([coordinates]), score=score)
        center, size = points
        instance = Instance(None, category_id, bbox=(*(center - size / 2).tolist(), *size.tolist()), score=score)
        if layout.task == "pose":
            keypoints = values[BOX_COLUMNS:count].reshape(layout.keypoint_shape)
            if layout.keypoint_shape[1] == 2:  # Ultralytics takes (0, 0) and negative points for missing ones
                keypoints = np.column_stack([keypoints, 2 * ((keypoints >= 0).all(axis=1) & keypoints.any(axis=1))])
            instance.keypoints = encode_raw(np.multiply(keypoints, (*scale, 1)).ravel().tolist())
        return instance

    def _update_row(self, line: str, after: Instance, scale: np.ndarray) -> str:
        """Return `line` with the coordinates and keypoint flags of `after`. `scale` is the image's (width, height)."""
        before = self.parse_row(line, scale[1], scale[0])
        columns = line.split()
        if self.layout.keypoint_shape[1] == 3:
            flags = after.decode_keypoints()[2::3]
            for index in np.flatnonzero(flags < before.decode_keypoints()[2::3]).tolist():
                columns[1 + BOX_COLUMNS + 3 * index + 2] = f"{flags[index]:g}"
        is_box = not before.has_mask
        shape = self._format_coordinates(after, is_box, scale)
        if shape != self._format_coordinates(before, is_box, scale):
            columns[1 : 1 + (BOX_COLUMNS if is_box else self._count_coordinates(line))] = shape
        return line if columns == line.split() else " ".join(columns)

    def _format_coordinates(self, instance: Instance, is_box: bool, scale: np.ndarray) -> list[str]:
        """Return the normalized coordinates of `instance` as YOLO columns. `scale` is the image's (width, height).

        They are four corners in a data set of rotated boxes; otherwise center and size if `is_box`, or else a polygon.
        """
        if isinstance(instance, RotatedInstance):
            points = np.reshape(instance.corners, (4, 2))
        elif self.layout.task == "obb":
            points = instance.edges[[[0, 1], [2, 1], [2, 3], [0, 3]]]
        elif is_box:
            start, end = instance.edges.reshape(2, 2)
            points = np.stack([(start + end) / 2, end - start])
        else:
            points = join_rings(instance.decode_polygons())
        return [f"{value:.6f}" for value in (points / scale).ravel().tolist()]


class YoloDataset(NamedTuple):
    """The YOLO label files that share one `data.yaml` or class list, with its settings."""

    config: YoloConfig
    labels: list[YoloLabels]


def is_in_label_directory(file: Path, root: Path) -> bool:
    """Return whether `root`, or a directory between it and `file`, is named `labels`."""
    return "labels" in (root.name, *file.relative_to(root).parts[:-1])


def read_lines(file: Path) -> list[str]:
    """Return the non-empty rows of the YOLO `file`. Raise `InputError` unless each is a class and 4 or more columns."""
    try:
        lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read the YOLO labels in {file}: {error}. Save it in UTF-8.") from error
    for line in lines:
        if not _ROW_START.match(line):
            raise InputError(
                f"{file} has the row {line[:60]!r}. Expected a class index and four or more space-separated numbers."
            )
    return lines


def match_images(
    text_files: Iterable[Path], images: Iterable[Path], root: Path, image_root: Path
) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each of `text_files` that may be a label file, with the `images` that match it.

    A file below `labels` matches by stem, in the corresponding image directory below `image_root` if there is one. It
    has no match if its image is missing, and several if it is ambiguous. Any other file is yielded only if its own
    directory has an image with its stem.
    """
    by_stem = defaultdict(list)
    for image in images:
        by_stem[image.stem].append(image)
    image_directories: dict[Path, list[Path]] = {}
    for file in text_files:
        if file.suffix.lower() != ".txt" or is_config_file(file.name):
            continue
        matches = by_stem.get(file.stem, [])
        siblings = [image for image in matches if image.parent == file.parent]
        if not is_in_label_directory(file, root):
            if siblings:
                yield file, siblings
            continue
        if file.parent not in image_directories:
            image_directories[file.parent] = _find_image_directories(file.parent.relative_to(root).parts, image_root)
        # If the mirrored directory exists, an image of the same name elsewhere belongs to another split.
        if image_directories[file.parent]:
            matches = [image for image in matches if image.parent in image_directories[file.parent]] or siblings
        yield file, matches


def read_datasets(
    lines: dict[Path, list[str]], root: Path, config_file: Path | None = None, quadrilateral_task: Task | None = None
) -> list[YoloDataset]:
    """Group label files by the configuration that applies to them, and infer the column layout of each group.

    Args:
        lines: The result of `read_lines` for each label file.
        root: The highest directory that is searched for a configuration file.
        config_file: A YAML file or class list to use for all label files, instead of searching.
        quadrilateral_task: As for `infer_layout`.

    Raises:
        InputError: A configuration file is invalid, or a layout is ambiguous.
    """
    configs: dict[Path, YoloConfig] = {}
    groups: dict[str, list[Path]] = defaultdict(list)
    config_keys: dict[Path, str] = {}
    for file in lines:
        if file.parent not in configs:
            directories = [directory for directory in file.parents if directory.is_relative_to(root)]
            configs[file.parent] = find_config(directories, config_file)
            config_keys[file.parent] = repr(configs[file.parent])
        groups[config_keys[file.parent]].append(file)
    datasets = []
    for files in groups.values():
        config = configs[files[0].parent]
        rows = [line for file in files for line in lines[file]]
        layout = infer_layout(config, rows, quadrilateral_task)
        track_id = 1 + max((_get_track_id(line, layout) for line in rows), default=0)
        labels = []
        for file in files:
            labels.append(YoloLabels(file, layout, lines[file], track_id))
            track_id += _MAX_ADDITIONS_PER_ROW * (len(lines[file]) + 1)
        datasets.append(YoloDataset(config, labels))
    return datasets


def _find_image_directories(parts: tuple[str, ...], image_root: Path) -> list[Path]:
    """Return the existing directories `image_root / parts` in which one `labels` is replaced, as by `images`."""
    candidates = [
        image_root.joinpath(*parts[:index], name, *parts[index + 1 :])
        for index, part in enumerate(parts)
        if part == "labels"
        for name in _IMAGE_DIRECTORY_NAMES
    ]
    return [directory for directory in candidates if directory.is_dir()]


def _parse_class(line: str) -> int:
    return int(float(line.split(maxsplit=1)[0]))


def _get_track_id(line: str, layout: YoloLayout) -> int:
    """Return the track ID in the last column of the YOLO row `line`, or 0 if `layout` leaves no column for one."""
    last = line.rsplit(maxsplit=1)[-1]
    if not last.isdecimal() or len(last) > 18:
        return 0
    summary = summarize_row(line)
    return int(last) if layout.count_coordinates(summary) == summary.value_count - layout.has_confidence - 1 else 0
