"""List the images below a path, with the labels that the data sets in and around it give them."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fcformer_io import skip_reasons
from fcformer_io.directories import list_path_aliases, raise_listing_error, reject_mask_directory, walk
from fcformer_io.errors import InputError
from fcformer_io.exclusions import record_exclusions
from fcformer_io.filenames import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, is_named_as_label_map
from fcformer_io.fragments import Box, ImageBox
from fcformer_io.images import is_label_map
from fcformer_io.logs import logger
from fcformer_io.reid.crop_directories import CropDirectory, has_multiple_identities, list_crops
from fcformer_io.reid.crops import Crop, CropIndex, index_crops
from fcformer_io.reid.csv_layout import CsvLayout, CsvTable, is_table_file
from fcformer_io.reid.dataset import ReidData
from fcformer_io.reid.discovery import find_layouts_above, find_layouts_below
from fcformer_io.reid.label_checks import ImplausibleLabelsError, check_directory_labels
from fcformer_io.reid.layouts import Layout, SingleDirectory
from fcformer_io.reid.names import JUNK_IDENTITY, Role, parse_frame_metadata, parse_labels
from fcformer_io.reid.split_roles import find_enclosing_split, has_split_names, infer_role
from fcformer_io.video import VIDEO_SUFFIXES, exclude_videos

_MAX_NESTED_DATASET_DEPTH = 8


class IndexCache:
    """Caches the labels of each data set that a command reads, so that several `CropTree`s parse it only once.

    Args:
        needs_labels: If false, only CSV files are read, because only they can change the set of crops.
    """

    def __init__(self, needs_labels: bool = True) -> None:
        self.needs_labels = needs_labels
        self.find_layouts_above = cache(find_layouts_above)
        self._indexes_by_root: dict[Path, list[CropIndex] | InputError] = {}

    def read_indexes(self, layout: Layout) -> list[CropIndex] | InputError:
        """Return the crops of the data set `layout` as {directory: {file name: crops}}, once per evaluation protocol.

        The default protocol is first. An `InputError` from reading it is returned instead of raised. Both are cached.
        """
        root = layout.root.absolute()
        if root not in self._indexes_by_root:
            try:
                datasets = [ReidData(layout, protocol) for protocol in layout.protocols or [None]]
                self._indexes_by_root[root] = [index_crops(dataset.iterate_crops()) for dataset in datasets]
            except InputError as error:
                self._indexes_by_root[root] = error
        return self._indexes_by_root[root]


class _DirectoryRole(NamedTuple):
    """The split of a directory's images and whether training may use them, inferred from directory names only."""

    role: Role
    is_trainable: bool


_IN_NO_SPLIT = _DirectoryRole("unsplit", is_trainable=True)


class CropTree:
    """Lists the images of a directory, a CSV file or one file, labeled by any re-ID data set in or above `path`.

    Args:
        index_cache: The cache that the trees of one command share.
        needs_splits: Raise `InputError` for an unreadable data set, instead of listing its images without labels.
        keep_tables: Retain the parsed CSV files for `take_table`.

    Attributes:
        layouts: The layouts of the data sets within `path`.
        problems: An error message for each data set whose labels could not be read.
    """

    def __init__(
        self,
        path: Path,
        index_cache: IndexCache | None = None,
        needs_splits: bool = False,
        keep_tables: bool = False,
    ) -> None:
        reject_mask_directory(path)
        if index_cache is None:
            index_cache = IndexCache()
        self._path = path
        self.layouts: list[Layout] = []
        self.problems: list[str] = []
        self._indexes: list[CropIndex] = []
        """In order of priority: a directory's labels come from the first index that has crops in it."""
        self._default_indexes: list[CropIndex] = []
        self._table_indexes: list[CropIndex] = []
        self._parsed_tables: dict[Path, CsvTable] = {}
        self._visited_directories: set[Path] = set()
        self._resolve = cache(Path.resolve)

        is_table = is_table_file(path)
        inner_layouts: list[Layout] = [CsvLayout(path, [path])] if is_table else []
        if path.is_dir():
            inner_layouts = find_layouts_below(CropDirectory(path), _MAX_NESTED_DATASET_DEPTH)
        parents = [] if is_table else [alias.parent for alias in list_path_aliases(path)]
        outer_layouts = [layout for parent in parents for layout in index_cache.find_layouts_above(parent)]
        inferred_layouts = [layout for layout in outer_layouts if isinstance(layout, SingleDirectory)]
        declared_layouts = [layout for layout in outer_layouts if layout not in inferred_layouts]
        for layout in (*declared_layouts, *inner_layouts, *inferred_layouts):  # in order of priority
            if not index_cache.needs_labels and not isinstance(layout, CsvLayout):
                continue
            if keep_tables and isinstance(layout, CsvLayout) and layout in inner_layouts:
                layout.store_tables_in(self._parsed_tables)
            indexes = index_cache.read_indexes(layout)
            if not isinstance(indexes, InputError):
                self._add_layout(layout, indexes, layout in inner_layouts)
            elif is_table or (
                layout in inner_layouts and needs_splits and not isinstance(indexes, ImplausibleLabelsError)
            ):
                raise indexes
            elif layout in inner_layouts or (not inner_layouts and isinstance(layout, CsvLayout)):
                self.problems.append(str(indexes))
        self._has_data_set = bool(inner_layouts or self.problems)

    def list_crops(self, infer_identities: bool = False, report_videos: bool = False) -> list[Crop]:
        """Return the crops of all supported images, by directory and name, then those that CSV files list elsewhere.

        Label maps and unsupported formats are skipped with a warning.

        Args:
            infer_identities: If there is no data set, still read subdirectories as identities, as in a watch list with
                one image per identity.
            report_videos: Also warn about videos, for a caller that does not read them.
        """
        if infer_identities and not self._has_data_set and self._path.is_dir():
            self._infer_identities()
        crops: list[Crop] = []
        skipped_paths: dict[skip_reasons.SkipReason, list[str | ImageBox]] = defaultdict(list)
        for directory, files in self.iterate_directories():
            relative_parts = directory.relative_to(self._path).parts
            for name, file_crops in files.items():
                if name.lower().endswith(UNSUPPORTED_SUFFIXES) and not file_crops:
                    skipped_paths[skip_reasons.UNSUPPORTED_FORMAT].append(f"{directory}{os.sep}{name}")
                elif report_videos and not file_crops and name.lower().endswith(VIDEO_SUFFIXES):
                    skipped_paths[skip_reasons.SKIPPED_VIDEO].append(f"{directory}{os.sep}{name}")
                    record_exclusions(exclude_videos([directory / name]))
                elif (
                    file_crops and is_named_as_label_map(name, relative_parts) and is_label_map(directory / name, True)
                ):
                    skipped_paths[skip_reasons.LABEL_MAP].append(file_crops[0].path)
                else:
                    crops += file_crops
        for reason, paths in skipped_paths.items():
            logger.warning(reason.describe(paths))
        return crops + self.list_external_crops()

    def iterate_directories(self, aliases: bool = False) -> Iterator[tuple[Path, dict[str, list[Crop]]]]:
        """Yield each directory with a mapping from its file names to their crops, which is empty for a non-image.

        Nothing is yielded if the tree's path is a file. A directory that cannot be listed raises `InputError`.

        Args:
            aliases: Visit a directory once for each path that leads to it through symlinks.
        """
        if not self._path.is_dir():
            return
        split = find_enclosing_split(self._path)
        directory_roles = {self._path: _DirectoryRole(split.role, not split.is_reid_test)}
        for directory, children, names in walk(self._path, aliases=aliases, on_error=raise_listing_error):
            directory_role = directory_roles.pop(directory)
            has_splits = directory_role.role == "unsplit" and has_split_names(children)
            for child in children:
                child_path = directory / child
                directory_roles[child_path] = _infer_directory_role(child_path, directory_role, has_splits)
            self._visited_directories.add(self._resolve(directory))
            yield directory, {name: self.find_crops(directory, name, directory_role) for name in names}

    def list_external_crops(self) -> list[Crop]:
        """Return the crops that CSV files list, but whose files are outside the visited directories, hidden or missing.

        Call it after exhausting `iterate_directories`.
        """
        crops = []
        for index in self._table_indexes:
            for resolved_directory, files in index.items():
                is_visited = resolved_directory in self._visited_directories
                for name, (first_crop, *_) in files.items():
                    if not is_visited or name.startswith(".") or not os.path.lexists(first_crop.file):
                        crops += self.find_crops(Path(first_crop.file).parent, name)
        return [crop for crop in crops if crop.identity != JUNK_IDENTITY or Path(crop.file).is_file()]

    def find_crops(self, directory: Path, name: str, directory_role: _DirectoryRole = _IN_NO_SPLIT) -> list[Crop]:
        """Return the labeled crops of the file `name` in `directory`: one per listed box, or one for the whole image.

        A file that is not an image gives []. An image that no data set lists gets the labels in its file name, if any,
        and the split in `directory_role`. `is_trainable` is false if any data set or protocol withholds a crop of the
        file from training.
        """
        file = f"{directory}{os.sep}{name}"
        role, is_trainable = directory_role
        listings = self._find_listings(directory, name)
        for listing in listings:
            is_trainable = is_trainable and bool(listing) and all(crop.is_trainable for crop in listing)
        metadata = parse_frame_metadata(name)
        crops_by_box: dict[Box | None, Crop] = {}  # a query may be in the gallery too
        for crop in listings[0] if listings else ():
            box = crop.box
            path = ImageBox(file, box) if box else file
            crops_by_box.setdefault(
                box, Crop(path, crop.identity, crop.camera, crop.track, metadata, crop.role, is_trainable)
            )
        if crops_by_box or not name.lower().endswith(IMAGE_SUFFIXES):
            return list(crops_by_box.values())
        identity, camera = ("", "") if self.problems else parse_labels(name)
        return [Crop(file, identity, camera, identity if metadata.frame else "", metadata, role, is_trainable)]

    def is_labeled(self, directory: Path, name: str) -> bool:
        """Return whether a data set lists the file `name` in `directory` as a crop."""
        return any(self._find_listings(directory, name)[:1])

    def list_shared_queries(self) -> list[Crop]:
        """Return the gallery crops that are also queries, as in Occluded-Duke."""
        listings = (crops for index in self._default_indexes for files in index.values() for crops in files.values())
        shared_queries = []
        for crops in listings:
            query_boxes = {crop.box for crop in crops if crop.role == "query"}
            shared_queries += [crop for crop in crops if crop.role == "gallery" and crop.box in query_boxes]
        return shared_queries

    def take_table(self, file: Path) -> CsvTable:
        """Return the parsed CSV `file`: the one that `keep_tables` retained, which is then released, or a new parse."""
        if file in self._parsed_tables:
            return self._parsed_tables.pop(file)
        return CsvTable(file)

    def _find_listings(self, directory: Path, name: str) -> list[list[Crop]]:
        """Return a list for each data set that has crops in `directory`, by priority: its crops of the file `name`."""
        resolved_directory = self._resolve(directory)
        return [index[resolved_directory].get(name, []) for index in self._indexes if resolved_directory in index]

    def _add_layout(self, layout: Layout, indexes: list[CropIndex], is_within: bool) -> None:
        """Register the data set `layout` as the label source of lowest priority. `indexes` are its crops per protocol.

        `is_within` says that it is below the tree's path and not above it. It is then appended to `layouts` too.
        """
        self._indexes += indexes
        if is_within:
            self.layouts.append(layout)
            self._default_indexes.append(indexes[0])
            if isinstance(layout, CsvLayout):
                self._table_indexes += indexes

    def _infer_identities(self) -> None:
        """Label each image with the name of its top-level subdirectory, for later calls of `find_crops`.

        Do nothing if there are fewer than two, if they are splits, if each has several identities, or if their names
        are implausible as identities.
        """
        directory = CropDirectory(self._path)
        children = directory.identity_directories
        if (
            len(children) < 2
            or has_split_names([child.name for child in children])
            or all(map(has_multiple_identities, children))
        ):
            return
        with suppress(ImplausibleLabelsError):  # the directories were only assumed to be identities
            crops = list_crops(directory)
            check_directory_labels(crops, self._path)
            self._indexes.append(index_crops(crops))


def _infer_directory_role(directory: Path, parent: _DirectoryRole, is_among_splits: bool) -> _DirectoryRole:
    """Return the split of `directory`, and whether training may use its images. By default both are its `parent`'s.

    If `is_among_splits` (it and its siblings are named like `train` and `val`), its name decides, and only training
    splits are trainable. A symlink from outside any split into a re-ID test split has that split.
    """
    if is_among_splits:
        role = infer_role(directory.name)
        return _DirectoryRole(role, parent.is_trainable and role == "train")
    if parent.role == "unsplit" and directory.is_symlink():
        split = find_enclosing_split(directory)
        if split.is_reid_test:
            return _DirectoryRole(split.role, False)
    return parent
