"""The directory layouts of re-ID data sets. Each lists the crops of one split without reading the others."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from fcformer_io import skip_reasons
from fcformer_io.directories import walk
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.exclusions import Exclusion
from fcformer_io.reid.crop_directories import CropDirectory, list_crops
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.label_checks import check_directory_labels
from fcformer_io.reid.names import (
    GALLERY_DIRECTORY,
    ROLES,
    TRAIN_DIRECTORY,
    Role,
    normalize_identity,
    parse_frame_metadata,
    parse_labels,
)

_FEW_IDENTITIES_THRESHOLD = 10
_MIXED_DIRECTORY_NAME = re.compile(r"unknown|unlabell?ed|unsorted|others?|misc|junk|distractors?", re.IGNORECASE)


class Layout(ABC):
    """The base class of the readers of a re-ID data set at `root`. A subclass knows one arrangement of files."""

    root: Path
    description: str
    protocols: tuple[str, ...] = ()
    """The names of the alternative query and gallery selections, the default first. Empty if there is only one."""
    is_published: bool = False
    """Whether only published data sets use this layout."""
    is_unsplit_video: bool = False
    """Whether the crops are from video and have no split, so that a model not trained on them can be scored on all."""
    label_files: Sequence[Path] = ()
    """The CSV, list or tracks files that contain the labels."""

    @abstractmethod
    def list_crops(self, role: Role, protocol: str) -> list[Crop]:
        """Return the crops of the split `role`, or [] if there are none. `protocol` is one of `protocols`, or ""."""

    def compute_video_digests(self) -> list[str]:
        """Return a hash of each video that may be trained on, independent of its name and its tracks."""
        return []

    def get_test_cameras(self) -> set[str]:
        """Return the names of the videos in a validation or test directory. A video's name is its crops' camera."""
        return set()

    def get_tracks_files(self) -> dict[str, Path]:
        """Return the tracks file of each sequence, by its name."""
        return {}

    def list_exclusions(self) -> list[Exclusion]:
        """Return the videos, and the rows of their tracks files, that give no crops."""
        return []

    def list_warnings(self) -> list[str]:
        """Return a warning, with its fix, for each input that is ignored or may be misinterpreted."""
        return []

    def iterate_files(self) -> Iterator[tuple[Path, list[str]]]:
        """Yield each directory that could contain crops, with its file names."""
        return ((directory, names) for directory, _, names in walk(self.root))

    def get_skip_reason(self, directory: Path) -> skip_reasons.SkipReason:
        """Return the reason to report for images in `directory` that the data set does not use.

        It is that no label file lists them, that they are outside the identity directories, or outside every split.
        """
        if self.label_files:
            return skip_reasons.UNLISTED
        is_split = directory == self.root or directory.name.lower() in ROLES
        has_identities = (
            is_split
            and CropDirectory(directory).identity_directories
            and not find_split_directories(CropDirectory(directory))
        )
        return skip_reasons.OUTSIDE_IDENTITY_DIRECTORY if has_identities else skip_reasons.OUTSIDE_SPLIT


class SingleDirectory(Layout):
    """A directory of unsplit crops, or a single split if it is named `train` or `test`."""

    def __init__(self, directory: CropDirectory) -> None:
        self.root = directory.path
        self._directory = directory
        self.description = "names as in Market-1501" if directory.is_flat else "a directory per identity"
        if directory.is_flat and parse_frame_metadata(directory.images[0]).frame:
            self.description = "crops named by BoT-SORT"
            self.is_unsplit_video = directory.name.lower() not in ROLES

    def list_crops(self, role: Role, protocol: str) -> list[Crop]:
        named_role = ROLES.get(self._directory.name.lower())
        directory_role = named_role if named_role in ("train", "test") else "unsplit"
        return _list_validated_crops(self._directory) if role == directory_role else []

    def list_warnings(self) -> list[str]:
        return _list_identity_warnings(self._directory) + _list_table_warnings(self._directory)


class SplitDirectories(Layout):
    """The layout with a directory per split. `query` and `gallery` may be inside `test`."""

    def __init__(self, directory: CropDirectory) -> None:
        self.root = directory.path
        self._directory = directory
        self.splits = find_split_directories(directory)
        test_splits = find_split_directories(self.splits["test"]) if "test" in self.splits else {}
        if "query" in test_splits and "gallery" in test_splits:
            del self.splits["test"]
            self.splits |= {"query": test_splits["query"], "gallery": test_splits["gallery"]}
        self.description = "the directories " + ", ".join(split.name for split in self.splits.values())

    def list_crops(self, role: Role, protocol: str) -> list[Crop]:
        # Only Partial-iLIDS numbers its files by identity. Elsewhere, equal numbers in two splits are unrelated.
        numbered = "query" in self.splits and self.splits["query"].name.lower() == "probe"
        return _list_validated_crops(self.splits[role], numbered) if role in self.splits else []

    def list_warnings(self) -> list[str]:
        warnings = [warning for split in self.splits.values() for warning in _list_identity_warnings(split)]
        return warnings + _list_table_warnings(self._directory)


class ListedDuke(SplitDirectories):
    """Occluded-Duke, defined by lists of file names in DukeMTMC-reID's directories."""

    protocols = ("occluded", "original")

    def __init__(self, directory: CropDirectory, lists: Path) -> None:
        super().__init__(directory)
        self._list_directory = lists
        files = [lists / f"{role}.list" for role in self.splits]
        self.label_files = [file for file in files if file.is_file()]
        self.description += " and their lists"

    @classmethod
    def find(cls, directory: CropDirectory) -> "ListedDuke | None":
        """Return the layout if lists in `directory` or in its parent name any of its crops; otherwise None."""
        splits = find_split_directories(directory)
        for list_directory in (directory.path, directory.path.absolute().parent, directory.path.resolve().parent):
            listed = ((split, _read_fields(list_directory / f"{role}.list")) for role, split in splits.items())
            if any(names and not set(names).isdisjoint(split.images) for split, names in listed):
                return cls(directory, list_directory)
        return None

    def list_crops(self, role: Role, protocol: str) -> list[Crop]:
        """Return the crops that `<role>.list` names. Raise `InputError` if one is missing.

        Without that list, or under the protocol "original", return all crops in the role's directory.
        """
        file = self._list_directory / f"{role}.list"
        names = _read_fields(file)
        if protocol == "original" or not names or role not in self.splits:
            return super().list_crops(role, protocol)
        # Most of Occluded-Duke's queries are in DukeMTMC-reID's gallery directory.
        sources = [
            self.splits[source] for source in ("gallery" if role == "query" else role, role) if source in self.splits
        ]
        directories_by_name = {name: source for source in sources for name in source.images}
        missing = [name for name in names if name not in directories_by_name]
        if missing:
            raise InputError(
                f"{file} names crops that are not in {self.root}: {format_truncated_list(missing)}. "
                "Unpack the data set again."
            )
        return [Crop(directories_by_name[name].get_file_path(name), *parse_labels(name)) for name in sorted(names)]


class BodyImages(Layout):
    """Occluded-REID, Partial-REID and P-DukeMTMC: occluded or partial queries, and a holistic gallery."""

    is_published = True
    description = "directories of occluded and whole body images"

    def __init__(self, directory: CropDirectory) -> None:
        self.root = directory.path
        self._train = directory.find_child("train")
        test = directory.find_child("test")
        self._test = test if test else directory
        kinds = [kind for kind in ("occluded", "partial") if self._test.find_child(f"{kind}_body_images")]
        halves = ("", "-1-30", "-31-60") if "partial" in kinds else ("",)
        self.protocols = tuple(kind + half for half in halves for kind in kinds)

    @staticmethod
    def is_in(directory: CropDirectory) -> bool:
        """Return whether `directory`, its `train` or its `test` has a subdirectory `whole_body_images`."""
        candidates = filter(None, (directory, directory.find_child("train"), directory.find_child("test")))
        return any(candidate.find_child("whole_body_images") for candidate in candidates)

    def list_crops(self, role: Role, protocol: str) -> list[Crop]:
        """Return the crops of `role`: occluded and whole for training, whole for the gallery, and [] for other splits.

        `protocol` selects the queries, "occluded" or "partial". A suffix such as "-1-30" keeps only those identities.
        """
        kind, *id_range = protocol.split("-")
        kinds = {"train": ("occluded", "whole"), "query": (kind,), "gallery": ("whole",)}.get(role, ())
        split_directory = self._train if role == "train" else self._test
        directories = (
            filter(None, (split_directory.find_child(f"{kind}_body_images") for kind in kinds))
            if split_directory
            else ()
        )
        crops = [crop for directory in directories for crop in list_crops(directory, numbered=True)]
        if not id_range:
            return crops
        selected_identities = {"", *map(str, range(int(id_range[0]), int(id_range[1]) + 1))}
        return [crop for crop in crops if crop.identity in selected_identities]


class Msmt17(Layout):
    """MSMT17, whose lists have lines such as `0000/0000_045_12_0303morning_0006_2.jpg 0`.

    The file name starts with the identity, an index and the camera. The second field repeats the identity.
    """

    is_published = True
    description = "MSMT17's lists"

    def __init__(self, directory: CropDirectory) -> None:
        self.root = directory.path
        self._directory = directory

    @staticmethod
    def is_in(directory: CropDirectory) -> bool:
        """Return whether `directory` has `list_train.txt` or `list_query.txt`, and a split subdirectory."""
        return not {"list_train.txt", "list_query.txt"}.isdisjoint(directory.files) and bool(
            find_split_directories(directory)
        )

    @cached_property
    def _split_directories(self) -> dict[Role, CropDirectory]:
        return find_split_directories(self._directory)

    def list_crops(self, role: Role, protocol: str) -> list[Crop]:
        """Return the listed crops of `role`, or [].

        Training includes `list_val.txt`, and test identities have the prefix "test-".
        """
        if role == "train" and "train" in self._split_directories:
            return [
                crop
                for name in ("train", "val")
                for crop in self._read_list(name, self._split_directories["train"], "")
            ]
        if role in ("query", "gallery") and "test" in self._split_directories:
            # Test identities are also numbered from 0, so they need a prefix.
            return self._read_list(role, self._split_directories["test"], "test-")
        return []

    def _read_list(self, name: str, split_directory: CropDirectory, prefix: str) -> list[Crop]:
        """Return the crops in `list_<name>.txt`, relative to `split_directory`, with `prefix` before each identity.

        A missing list gives [], and a malformed one raises `InputError`.
        """
        file = self.root / f"list_{name}.txt"
        fields = _read_fields(file)
        try:
            return [
                Crop(
                    str(split_directory.path / path),
                    f"{prefix}{int(identity)}",
                    normalize_identity(int(path.split("_")[2])),
                )
                for path, identity in zip(fields[::2], fields[1::2], strict=True)
            ]
        except (ValueError, IndexError) as error:
            raise InputError(
                f"{file} is not one of MSMT17's lists, whose lines are like `0000/0000_045_12_0303morning_0006_2.jpg "
                "0`. Unpack the data set again, or list your own crops in a CSV file with the columns path and id."
            ) from error


def find_split_directories(directory: CropDirectory) -> dict[Role, CropDirectory]:
    """Return the subdirectories of `directory` that are named like splits, as {"train": ..., "query": ...}.

    Aliases count, such as `bounding_box_test` for "gallery". Of several, the first in `ROLES` is used.
    """
    children = {child.name.lower(): child for child in directory.children}
    splits: dict[Role, CropDirectory] = {}
    for name, role in ROLES.items():
        if name in children:
            splits.setdefault(role, children[name])
    return splits


def has_market_directories(directory: CropDirectory) -> bool:
    """Return whether `directory` has Market-1501's training or gallery subdirectory."""
    return bool(directory.find_child(TRAIN_DIRECTORY) or directory.find_child(GALLERY_DIRECTORY))


def _read_fields(file: Path) -> list[str]:
    """Return the whitespace-separated fields of the text `file`, or [] if it does not exist."""
    return file.read_text("utf-8-sig", "replace").split() if file.is_file() else []


def _list_validated_crops(directory: CropDirectory, numbered: bool = False) -> list[Crop]:
    """Return the labeled crops of `directory`. If `numbered`, a name such as `089_001.jpg` has the identity 89.

    Raise `ImplausibleLabelsError` if the identities look like classes, cameras, dates or outfits.
    """
    crops = list_crops(directory, numbered)
    check_directory_labels(crops, directory.path)
    return crops


def _list_identity_warnings(directory: CropDirectory) -> list[str]:
    """Return a warning for subdirectories of `directory` that are read as one identity but may contain several."""
    children = [] if directory.is_flat else directory.identity_directories
    mixed_paths = [child.path for child in children if _MIXED_DIRECTORY_NAME.fullmatch(child.name)]
    warnings = [
        f"{path} is read as one identity. If it contains several, sort them or move it out." for path in mixed_paths
    ]
    if len(children) < _FEW_IDENTITIES_THRESHOLD and any(
        len(child.identity_directories) > len(children) > 1 for child in children
    ):
        warnings.append(
            f"{format_truncated_list([child.name for child in children])} are read as identities, "
            "and their subdirectories as "
            f"tracks. If those are the identities, move them up into {directory.path}, or list the crops in a CSV file."
        )
    return warnings


def _list_table_warnings(directory: CropDirectory) -> list[str]:
    """Return a warning for each CSV, TSV or XLSX file in `directory`, which says that its labels are not read."""
    tables = [directory.path / name for name in directory.files if name.lower().endswith((".csv", ".tsv", ".xlsx"))]
    return [f"{table} is not read. If it contains the labels, pass it instead of the directory." for table in tables]
