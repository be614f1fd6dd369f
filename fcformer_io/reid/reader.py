"""Read any path as a list of crops: a data set or a part of one, a video, a track, a directory or one image.

The labels come from the same `ReidData` that `find_data` returns, so all commands agree on them.
"""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from fcformer_io import skip_reasons
from fcformer_io.errors import InputError
from fcformer_io.filenames import IMAGE_SUFFIXES
from fcformer_io.fragments import get_source_file, parse_image_path, parse_track_path
from fcformer_io.logs import logger
from fcformer_io.reid.crop_tree import CropTree, IndexCache
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.csv_layout import is_table_file
from fcformer_io.reid.discovery import find_video_layout
from fcformer_io.reid.split_roles import find_enclosing_split
from fcformer_io.reid.video_layout import VideoLayout, create_distinct_names, rename_sequence
from fcformer_io.tracks import FRAMES_DIRECTORY
from fcformer_io.video import VIDEO_SUFFIXES
from fcformer_io.video_crops import cache_crops


class CropReader:
    """Reads files, directories, CSV files and videos as labeled crops, caching each data set across calls.

    Args:
        needs_labels: If false, only the crops' paths are valid, which is faster.
    """

    def __init__(self, needs_labels: bool = True) -> None:
        self._cache = IndexCache(needs_labels)
        self._video_layouts: dict[Path, VideoLayout | None] = {}
        self._trees_by_parent: dict[Path, CropTree] = {}
        self._problems: list[str] = []

    def read_paths(self, paths: Sequence[Path]) -> list[Crop]:
        """Return the crops of the files, directories and data sets `paths`, in order. Warn about missing labels.

        Video crops are written to the disk cache, and equal sequence names are made distinct. A missing path, or a
        directory without images, raises `InputError`.
        """
        layouts = list(map(self._find_video_layout, paths))
        crops: list[Crop] = []
        for path, layout, names in zip(paths, layouts, create_distinct_names(layouts), strict=True):
            is_collection = layout is not None or path.is_dir() or is_table_file(path)
            path_crops = self.read_collection(path) if is_collection else self._read_file(path)
            crops += [rename_sequence(crop, names) for crop in path_crops] if names else path_crops
        for problem in dict.fromkeys(self._problems):
            logger.warning(f"{problem} Until then, those images have no labels.")
        unlabeled_paths = [crop.path for crop in crops if not crop.identity]
        if 0 < len(unlabeled_paths) < len(crops):
            logger.warning(skip_reasons.UNLABELED_IMAGE.describe(unlabeled_paths))
        cache_crops(paths)
        return crops

    def read_collection(self, path: Path) -> list[Crop]:
        """Return the crops of a directory, a CSV file, a video or a track. Raise `InputError` if there are none.

        A video's crops are written to the cache, and skipped files are logged.
        """
        crops = self.read_videos(path)
        if not crops:
            tree = CropTree(path, self._cache)
            crops = tree.list_crops(infer_identities=self._cache.needs_labels, report_videos=True)
            self._problems += tree.problems
        if not crops:
            raise InputError(f"There is no image in or below {path}. Images end in {', '.join(IMAGE_SUFFIXES)}.")
        return crops

    def read_videos(self, path: Path) -> list[Crop]:
        """Return the crops that tracks files locate in the videos at `path`, or [] if it has no video with tracks.

        `path` is a video, a tracks file, `video.mp4#track=7`, or a directory, whose other images follow the videos'
        crops. The crops are written to the disk cache, and warnings are logged. An unknown track raises `InputError`.
        """
        layout = self._find_video_layout(path)
        if layout is None:
            return []
        for warning in layout.list_warnings():
            logger.warning(warning)
        track = parse_track_path(path)[1]
        if track:
            return layout.select_track(track)
        images = CropTree(path, self._cache).list_crops() if path.is_dir() else []
        return layout.every_crop + [crop for crop in images if Path(crop.file).parent.name != FRAMES_DIRECTORY]

    def _find_video_layout(self, path: Path) -> VideoLayout | None:
        """Return the videos and tracks files at `path`, cached, or None if it has none. A `#track=7` is ignored."""
        source = parse_track_path(path)[0]
        if source not in self._video_layouts:
            self._video_layouts[source] = find_video_layout(source) if source.exists() else None
        return self._video_layouts[source]

    def _read_file(self, path: Path) -> list[Crop]:
        """Return the crops of the file or box `path`, with the labels of an enclosing data set or of its name.

        Without a match, it gives one unlabeled crop, regardless of its suffix. A missing file raises `InputError`.
        """
        file = get_source_file(path)
        if not file.exists():
            raise InputError(f"There is no image or directory {path}.")
        if file.parent not in self._trees_by_parent:
            self._trees_by_parent[file.parent] = CropTree(file, self._cache)
        tree = self._trees_by_parent[file.parent]
        self._problems += tree.problems
        unlabeled_crop = Crop(parse_image_path(path), identity="")
        crops = [crop for crop in tree.find_crops(file.parent, file.name) if unlabeled_crop.box in (None, crop.box)]
        return crops if crops else [unlabeled_crop]


def is_video_source_path(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is named like a video, a tracks file or a single track. It need not exist."""
    text = os.fspath(path)
    return text.lower().endswith((*VIDEO_SUFFIXES, ".txt")) or ("#" in text and bool(parse_track_path(text)[1]))


def find_training_images(root: Path) -> tuple[list[Crop], list[Path]]:
    """Return the crops below `root` that training may use, and the directories and files that are excluded.

    Test splits and crops of test identities are excluded. Raise `InputError` if `root` is itself a re-ID test split.
    """
    if find_enclosing_split(root).is_reid_test:
        raise InputError(
            f"{root} is for testing: pasting its identities during training would leak them into its scores. "
            "Pass the whole data set, of which only the training split is read, or copy the images elsewhere."
        )
    tree = CropTree(root, needs_splits=True)
    for problem in tree.problems:
        logger.warning(f"{problem} Until then, none of its identities is held out.")
    crops = tree.list_crops()
    training_crops = [crop for crop in crops if crop.is_trainable]
    used_directories = {*root.parents, root}
    for directory in map(Path, {crop.file.rpartition(os.sep)[0] for crop in training_crops}):
        used_directories |= {directory, *directory.parents}

    @cache
    def find_unused_ancestor(directory: str) -> Path | None:
        ancestors = (*reversed(Path(directory).parents), Path(directory))
        return next((ancestor for ancestor in ancestors if ancestor not in used_directories), None)

    # To keep the list short, each excluded file is represented by its outermost ancestor without training images.
    excluded_files = (crop.file for crop in crops if not crop.is_trainable)
    excluded_paths = (find_unused_ancestor(file.rpartition(os.sep)[0]) or Path(file) for file in excluded_files)
    return training_crops, list(dict.fromkeys(excluded_paths))
