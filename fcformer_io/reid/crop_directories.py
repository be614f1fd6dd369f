"""List the crops of one directory, which has either Market-1501 file names or a subdirectory per identity."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from fcformer_io.directories import Directory
from fcformer_io.errors import format_truncated_list
from fcformer_io.filenames import IMAGE_SUFFIXES, is_named_as_label_map
from fcformer_io.images import is_label_map
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.label_checks import ImplausibleLabelsError
from fcformer_io.reid.names import normalize_identity, parse_camera, parse_frame_metadata, parse_identity, parse_labels

_RESERVED_DIRECTORY_NAME = re.compile(
    r"images|masks|annotations|labels|(train|val|test|unlabeled)20\d\d", re.IGNORECASE
)
_LEADING_NUMBER = re.compile(r"(\d+)[_.]")


class CropDirectory(Directory):
    """A directory that may contain crops or identity directories. Its listing is shared by all candidate layouts."""

    @cached_property
    def images(self) -> list[str]:
        """The image file names. Label maps such as `1_mask.png` are omitted, unless there is nothing else."""
        names = [name for name in self.files if name.lower().endswith(IMAGE_SUFFIXES)]
        image_names = [name for name in names if not self.has_label_map(name)]
        return image_names if image_names else names

    @cached_property
    def identity_directories(self) -> list["CropDirectory"]:
        """The candidate identity subdirectories: those with an image, except `images`, `masks` and the like."""
        return [
            child
            for child in self.children
            if not _RESERVED_DIRECTORY_NAME.fullmatch(child.name) and child.find_first_image()
        ]

    @cached_property
    def is_flat(self) -> bool:
        """Whether its crops are files named like `0002_c1_x.jpg`, instead of being in a subdirectory per identity.

        If it has both, the more numerous kind decides.
        """
        labels = (name for name in self.images if parse_identity(name) is not None)
        return len(list(islice(labels, len(self.identity_directories) + 1))) > len(self.identity_directories)

    def get_file_path(self, name: str) -> str:
        """Return the path of the file `name` in this directory, as a string."""
        return f"{self.path}{os.sep}{name}"

    def has_label_map(self, name: str, parent_names: Sequence[str] = ()) -> bool:
        """Return whether the file `name` is a segmentation mask, judged by its name, `parent_names` and its pixels."""
        # The name is insufficient: a directory `with_mask` may contain faces with masks.
        return is_named_as_label_map(name, parent_names) and is_label_map(self.path / name, has_label_name=True)

    def find_first_image(self, depth: int = 3) -> Path | None:
        """Return the first image at most `depth` levels below this directory, or None."""
        if self.images:
            return self.path / self.images[0]
        if depth == 0:
            return None
        readable = (child for child in self.children if child.is_readable)
        return next(filter(None, (child.find_first_image(depth - 1) for child in readable)), None)


def list_crops(directory: CropDirectory, numbered: bool = False) -> list[Crop]:
    """Return the crops of `directory`, labeled by their file names or by their identity subdirectories.

    If `numbered`, the leading number of `089.jpg` or `089_001.jpg` is the identity. An unrecognized name gives an empty
    one. Subdirectories per camera raise `ImplausibleLabelsError` unless their file names have identities.
    """
    if directory.is_flat or not directory.identity_directories:
        return [_create_crop(directory, name, numbered) for name in directory.images]
    if all(parse_camera(child.name) for child in directory.identity_directories) and _has_camera_directories(
        directory.identity_directories
    ):
        if not all(child.is_flat for child in directory.identity_directories):
            camera_names = format_truncated_list([child.name for child in directory.identity_directories])
            raise ImplausibleLabelsError(
                f"{directory.path} has a directory for each camera ({camera_names}), and "
                "one name under two cameras need not be one identity. Arrange it as identity/camera/crop.jpg, or list "
                "the crops in a CSV file with the columns path, id and camera."
            )
        return [crop for child in directory.identity_directories for crop in list_crops(child)]
    return [
        crop
        for child in directory.identity_directories
        for crop in _iterate_identity_crops(child, normalize_identity(child.name))
    ]


def _extend_view(view: tuple[str, str], directory_name: str) -> tuple[str, str]:
    """Return the (camera, track) of the subdirectory `directory_name`, whose parent has the labels `view`.

    A camera name replaces the camera. Any other name is appended to the track, after a slash.
    """
    camera, track = view
    parsed_camera = parse_camera(directory_name)
    return (parsed_camera, track) if parsed_camera else (camera, f"{track}/{directory_name}".lstrip("/"))


def _has_camera_directories(directories: list[CropDirectory]) -> bool:
    """Return whether `directories`, named like `c1` or `cam1`, are cameras and not identities.

    They are if any name starts with "cam", or if any has file names of several identities.
    """
    return any(
        directory.name.lower().startswith("cam") or has_multiple_identities(directory) for directory in directories
    )


def has_multiple_identities(directory: CropDirectory) -> bool:
    """Return whether the images directly in `directory` are named like `0002_c1_x.jpg`, with several identities."""
    labels = filter(None, map(parse_identity, directory.images))
    first_identity = next(labels, None)
    return any(identity != first_identity for identity in labels) and directory.is_flat


def _create_crop(directory: CropDirectory, name: str, numbered: bool) -> Crop:
    """Return the crop of the file `name` in `directory`, with the labels in that name.

    If `numbered`, a leading number is the fallback identity. Unknown labels are empty.
    """
    identity, camera = parse_labels(name)
    if numbered and not identity:
        number = _LEADING_NUMBER.match(name)
        if number:
            identity = normalize_identity(number[1])
    metadata = parse_frame_metadata(name)
    return Crop(directory.get_file_path(name), identity, camera, identity if metadata.frame else "", metadata)


def _iterate_identity_crops(
    directory: CropDirectory, identity: str, camera: str = "", track: str = ""
) -> Iterator[Crop]:
    """Yield the crops below the `directory` of one `identity`. Subdirectory names give cameras and tracks.

    Subdirectories that have only label maps are skipped.
    """
    for name in directory.images:
        yield Crop(directory.get_file_path(name), identity, camera or parse_labels(name)[1], track)
    for child in directory.children:
        has_only_label_maps = child.images and all(child.has_label_map(name, [child.name]) for name in child.images)
        if not has_only_label_maps:
            yield from _iterate_identity_crops(child, identity, *_extend_view((camera, track), child.name))
