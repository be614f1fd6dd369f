"""Reading the keypoints that another tool detected, in COCO's format."""

import os
import re
from pathlib import Path

import numpy as np

from fcformer.pose import JOINT_COUNT
from fcformer_io.annotations.coco import with_both_key_types
from fcformer_io.annotations.instance import EMPTY_LIST, Instance
from fcformer_io.annotations.json_documents import CocoResult, read_document
from fcformer_io.cache import compute_file_digest
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.filenames import IMAGE_SUFFIXES
from fcformer_io.fragments import ImageBox, format_image_path, get_source_file
from fcformer_io.images import ImageSource, read_header

_SKELETON_SIZES = (JOINT_COUNT, 26, 133, 136)  # Halpe's and COCO-WholeBody's begin with COCO's joints
_MAX_OUTSIDE_FRACTION = 0.25
_MIN_CONFIDENCE = 0.3


class KeypointResults:
    """The keypoints in a COCO results or annotation `file`, indexed by image name.

    An image matches the name that shares the longest path suffix with it, ignoring its extension and a number's leading
    zeros. Of several entries for one image, the one with the highest score is used. Raises `InputError` if `file` is
    not COCO keypoints.
    """

    def __init__(self, file: Path) -> None:
        document = read_document(file)
        instances = document if isinstance(document, list) else document.annotations
        records = [] if isinstance(document, list) else document.images or []
        # A list of boxes or masks is not a list of images in which no keypoint was detected.
        if instances is None or (instances and all(instance.keypoints is EMPTY_LIST for instance in instances)):
            raise InputError(f"{file} is not COCO keypoint results: it has no annotation with `keypoints`.")
        names = with_both_key_types({record.id: record.file_name or str(record.id) for record in records})
        self.identity = f"results {compute_file_digest(file)}"
        self.file = file
        self._matched_paths = dict[tuple[str, ...], Path]()
        by_name = dict.fromkeys(map(_split_name, names.values()), np.zeros((JOINT_COUNT, 3), np.float32))
        entries = [(instance, _read_keypoints(instance, file)) for instance in instances]
        # An image's most confident entry comes last. Annotations have no score, but some have no labeled keypoint.
        entries.sort(key=lambda entry: (1 if entry[0].score is None else entry[0].score, np.nansum(entry[1][:, 2])))
        for instance, keypoints in entries:
            file_name = instance.file_name if isinstance(instance, CocoResult) else None
            name = file_name or names.get(instance.image_id, str(instance.image_id))
            joints = keypoints[:JOINT_COUNT].astype(np.float32)
            by_name[_split_name(name)] = np.where(np.isfinite(joints).all(axis=1, keepdims=True), joints, 0)
        if set(np.unique([joints[:, 2] for joints in by_name.values()]).tolist()) in ({2}, {0, 2}, {1, 2}, {0, 1, 2}):
            for joints in by_name.values():  # annotations' flags, in which 1 is labeled but occluded
                joints[:, 2] = joints[:, 2] == 2
        self._names_by_suffix: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        for parts in by_name:
            for length in range(2, len(parts) + 1):  # a file of that name in another directory is another image
                self._names_by_suffix.setdefault(parts[-length:], []).append(parts)
        self._by_name = by_name

    def find_keypoints(self, image: ImageSource) -> np.ndarray | None:
        """Return the keypoints of the file `image`, as float32 [17, 3]: x and y normalized to [0, 1], and confidence.

        Return None if the keypoint file does not name `image`, or if its keypoints are not in that image's pixels.
        Raise `InputError` if `image` is in memory, or if its name is ambiguous.
        """
        if not isinstance(image, str | os.PathLike | ImageBox):
            raise InputError(
                f"{self.file} has keypoints only for unmodified files. Occluded or in-memory images need a pose "
                "model. Pass one with `pose`."
            )
        path = Path(format_image_path(image)).absolute()  # the keypoint file names a box by its fragment
        name = self._find_name(path)
        if name is None:
            return None
        matched_path = self._matched_paths.setdefault(name, path)
        if matched_path != path and get_source_file(matched_path).read_bytes() != get_source_file(path).read_bytes():
            raise InputError(
                f"{self.file} names {'/'.join(name)!r}, which could be {matched_path} or {path}. "
                "Give each image_id with its directory."
            )
        keypoints = self._by_name[name].copy()
        height, width = read_header(path).upright_size
        is_confident = keypoints[:, 2] >= _MIN_CONFIDENCE
        is_normalized = is_confident.any() and keypoints[:, :2].max() < 2
        keypoints[:, :2] /= width, height
        is_outside = (abs(keypoints[is_confident, :2] - 0.5) > 0.5 + _MAX_OUTSIDE_FRACTION).any(axis=1)
        return None if is_normalized or 2 * is_outside.sum() > is_confident.sum() else keypoints

    def create_missing_error(self, missing_images: list[ImageSource], count: int) -> InputError:
        """Return an `InputError` that says the keypoint file lacks `missing_images`, out of `count` looked up."""
        return InputError(
            f"{self.file} has no keypoints that fit {len(missing_images):,} of {count:,} images: "
            f"{format_truncated_list(missing_images, 3)}. "
            f"It names {format_truncated_list(['/'.join(name) for name in self._by_name], 3) or 'no image'}. "
            "Each image_id must be a file's name, and its keypoints in that file's pixels."
        )

    def _find_name(self, path: Path) -> tuple[str, ...] | None:
        """Return the keypoint file's image name, as path components, that matches the longest suffix of `path`.

        Returns None if none matches, and raises `InputError` if several do.
        """
        parts = _split_name(str(path))
        for suffix in (parts[-length:] for length in range(len(parts), 0, -1)):
            names = [suffix] if suffix in self._by_name else self._names_by_suffix.get(suffix, [])
            if len(names) > 1:
                choices = format_truncated_list(["/".join(name) for name in names], 3)
                raise InputError(
                    f"In {self.file}, {path} could be any of {choices}. Keep the names of its directories."
                )
            if names:
                return names[0]
        return None


def _read_keypoints(instance: Instance, file: Path) -> np.ndarray:
    """Return the keypoints of `instance`, float64 [K, 3]: x, y and confidence. An empty list gives zeros [17, 3].

    Raises `InputError` that names `file` if they are not numbers, or if K is not a supported skeleton size.
    """
    try:
        values = instance.decode_keypoints()
    except ValueError as error:
        raise InputError(
            f"In {file}, the keypoints of image {instance.image_id!r} are not numbers: {error}."
        ) from error
    if len(values) and len(values) / 3 not in _SKELETON_SIZES:
        raise InputError(
            f"In {file}, image {instance.image_id!r} has {len(values)} numbers. "
            f"COCO's {JOINT_COUNT} keypoints are {3 * JOINT_COUNT}: x, y and confidence for each."
        )
    return values.reshape(-1, 3) if len(values) else np.zeros((JOINT_COUNT, 3))


def _split_name(name: str) -> tuple[str, ...]:
    """Split a POSIX or Windows path into parts, without the image suffix or a number's leading zeros.

    Empty parts, "." and ".." are dropped.
    """
    *directories, file = re.split(r"[/\\]+", name)
    stem = file.rpartition(".")[0] if file.lower().endswith(IMAGE_SUFFIXES) else file
    kept_directories = [directory for directory in directories if directory not in ("", ".", "..")]
    return *kept_directories, stem.lstrip("0") if stem.isdigit() else stem
