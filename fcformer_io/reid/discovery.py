"""Find the data sets in a directory tree, and detect their layouts."""

import os
from contextlib import suppress
from pathlib import Path

from fcformer_io import DATA_HOME, DEFAULT_LIBRARY
from fcformer_io.directories import MAX_SEARCH_DEPTH, reject_mask_directory, walk_files
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.filenames import UNSUPPORTED_SUFFIXES
from fcformer_io.images import read_header
from fcformer_io.reid.boxes import is_full_frame_size
from fcformer_io.reid.crop_directories import CropDirectory, has_multiple_identities
from fcformer_io.reid.csv_cells import is_label_table
from fcformer_io.reid.csv_layout import TABLE_SUFFIXES, CsvLayout
from fcformer_io.reid.dataset import ReidData
from fcformer_io.reid.layouts import (
    BodyImages,
    Layout,
    ListedDuke,
    Msmt17,
    SingleDirectory,
    SplitDirectories,
    find_split_directories,
    has_market_directories,
)
from fcformer_io.reid.names import ROLES, parse_camera
from fcformer_io.reid.video_layout import VideoLayout
from fcformer_io.skip_reasons import UNSUPPORTED_FORMAT
from fcformer_io.tracks import (
    FRAMES_DIRECTORY,
    create_visdrone_error,
    describe_missing_tracks,
    find_recordings,
    find_visdrone_root,
)
from fcformer_io.video import VIDEO_SUFFIXES, is_video

_LAYOUTS_HINT = (
    "a directory per identity (at least two), crops named like 0002_c1_anything.jpg, train, query and gallery "
    "directories of either, a CSV file with the columns path and id, or a video with its tracks"
)
_SAMPLE_IDENTITY_COUNT = 9
_MANY_IDENTITIES_THRESHOLD = 10


def find_data(path: Path | None = None, protocol: str | None = None) -> ReidData:
    """Return the data set at `path`. Raise `InputError` unless there is exactly one.

    Args:
        path: A CSV file, a video, a tracks file, or a directory at most three levels above the data set. The default is
            `data/`.
        protocol: The selection of queries and gallery, for a data set that has several, such as Partial-REID.
    """
    root = DATA_HOME if path is None else path
    if root.is_file():
        sequences = find_video_layout(root)
        if sequences:
            return ReidData(sequences, protocol)
        if root.suffix.lower() not in (*TABLE_SUFFIXES, ".txt"):
            raise InputError(f"{root} is not a directory or a CSV file. Unpack an archive; save a sheet as CSV UTF-8.")
        return ReidData(CsvLayout(root, [root]), protocol)
    if not root.is_dir():
        kind = "file" if root.suffix.lower() in TABLE_SUFFIXES else "directory"
        raise InputError(f"There is no {kind} {root}. Pass a re-ID data set: {_LAYOUTS_HINT}.")
    reject_mask_directory(root)
    directory = CropDirectory(root)
    _reject_test_split(directory)
    sequences = find_video_layout(root, directory)
    layouts = [sequences] if sequences else find_layouts_below(directory)
    if len(layouts) > 1:
        roots = format_truncated_list([layout.root for layout in layouts])
        raise InputError(f"{root} contains {len(layouts)} data sets: {roots}. Pass one of them.")
    if layouts:
        return ReidData(layouts[0], protocol)
    entry_names = format_truncated_list(sorted(entry.name for entry in root.iterdir())) or "nothing"
    raise InputError(
        f"Found no re-ID data set in {root}, which contains {entry_names}. "
        f"Unpack one there, or pass one: {_LAYOUTS_HINT}." + _format_layout_hints(directory)
    )


def _format_layout_hints(directory: CropDirectory) -> str:
    """Return hints, each with a leading space, about files in `directory` that resemble a data set."""
    hints = []
    videos = [name for name in directory.files if is_video(Path(name))]
    if videos or directory.find_child(FRAMES_DIRECTORY):
        hints.append(f" {describe_missing_tracks(directory.path / (videos[0] if videos else FRAMES_DIRECTORY))}")
    if directory.name == FRAMES_DIRECTORY:
        hints.append(" If these are a sequence's frames, pass the parent directory, which has their tracks.")
    tables = _list_table_files(directory)
    if tables:
        hints.append(f" To see why {tables[0].name} is not read, pass the file itself.")
    if directory.identity_directories and _has_full_frames(directory):
        hints.append(" Its images look like full frames: if they are crops, list them in a CSV file.")
    elif len(directory.identity_directories) > 1 and _has_only_singletons(directory.identity_directories):
        hints.append(" Each of its subdirectories has one image, but an identity needs at least two.")
    unsupported_files = [
        file for file in walk_files(directory.path, MAX_SEARCH_DEPTH) if file.suffix.lower() in UNSUPPORTED_SUFFIXES
    ]
    if unsupported_files:
        hints.append(f" {UNSUPPORTED_FORMAT.describe(unsupported_files)}")
    return "".join(hints)


def find_video_layout(path: Path, directory: CropDirectory | None = None) -> VideoLayout | None:
    """Return the `VideoLayout` of a directory, a video or a tracks file.

    Return None if `path` has no video with tracks, or has a data set of crops, which has priority. A video `path`
    without tracks, or VisDrone's layout, raises `InputError`.

    Args:
        directory: The listing of `path`, if the caller already has one.
    """
    if not path.is_dir():
        is_crop_table = path.suffix.lower() in TABLE_SUFFIXES and is_label_table(path)
        recordings = [] if is_crop_table else find_recordings(path)
        if not recordings and is_video(path):
            raise InputError(describe_missing_tracks(path))
        return VideoLayout(path, recordings) if recordings else None
    directory = directory or CropDirectory(path)
    if not _has_frame_source(directory, MAX_SEARCH_DEPTH):
        visdrone_root = find_visdrone_root(path)
        # A CSV file in it, or another data set beside it, is still read.
        if visdrone_root and all(layout.root.name == "sequences" for layout in find_layouts_below(directory)):
            raise create_visdrone_error(visdrone_root)
        return None
    # Sequence directories with frames have the same tree shape as identity directories with crops.
    for layout in find_layouts_below(directory):
        root = directory if layout.root == path else CropDirectory(layout.root)
        if isinstance(layout, CsvLayout) or not _has_frame_source(root, MAX_SEARCH_DEPTH, include_videos=False):
            return None
    recordings = find_recordings(path)
    return VideoLayout(path, recordings) if recordings else None


def _has_frame_source(directory: CropDirectory, depth: int, include_videos: bool = True) -> bool:
    """Return whether `directory` has a MOTChallenge `img1` directory, or a video, within `depth` levels.

    Videos count only if `include_videos` is true.
    """
    if not directory.is_readable:
        return False
    if FRAMES_DIRECTORY in directory.subdirectory_names:
        return True
    if include_videos and any(name.lower().endswith(VIDEO_SUFFIXES) for name in directory.files):
        return True
    return depth > 0 and any(_has_frame_source(child, depth - 1, include_videos) for child in directory.children)


def find_layouts_below(directory: CropDirectory, depth: int = MAX_SEARCH_DEPTH) -> list[Layout]:
    """Return the layout of every data set in `directory` or at most `depth` levels below it.

    The search does not descend into a data set, and skips unreadable directories.
    """
    if not directory.is_readable:
        return []
    declared = _find_declared_layouts(directory)
    if declared:
        # A CSV file directly in data/ must not hide the data sets in its subdirectories.
        may_have_siblings = _is_data_root(directory) and isinstance(declared[0], CsvLayout)
        return declared + (_find_declared_layouts_below(directory, depth) if may_have_siblings else [])
    if _has_unsplit_identities(directory):
        return [SingleDirectory(directory)]
    if depth == 0:
        return []
    return [layout for child in directory.children for layout in find_layouts_below(child, depth - 1)]


def find_layouts_above(parent: Path) -> list[Layout]:
    """Return the layouts of the data sets that may enclose an entry of the absolute directory `parent`.

    It checks `parent` and two ancestors, nearest first, and stops at the first with splits, lists or CSV files.
    """
    layouts: list[Layout] = []
    for level, directory in enumerate(map(CropDirectory, [parent, *parent.parents][:MAX_SEARCH_DEPTH])):
        with suppress(OSError):  # an ancestor may be unreadable
            declared = _find_declared_layouts(directory)
            if declared:
                return layouts + declared
            # A small number of sibling directories could also be dates or locations.
            if level < 2 and _has_many_image_directories(directory, level) and _has_unsplit_identities(directory):
                layouts.append(SingleDirectory(directory))
    return layouts


def _has_many_image_directories(directory: CropDirectory, depth: int) -> bool:
    """Return whether `directory` has at least ten subdirectories, and the first ten have an image within `depth`."""
    sample = directory.children[:_MANY_IDENTITIES_THRESHOLD]
    return len(sample) == _MANY_IDENTITIES_THRESHOLD and all(child.find_first_image(depth) for child in sample)


def _find_declared_layouts(directory: CropDirectory) -> list[Layout]:
    """Return the layouts of the data sets rooted at `directory` that have explicit structure, or [].

    That means list files, CSV label files or split directories. A plain directory per identity does not count.
    """
    if Msmt17.is_in(directory):
        return [Msmt17(directory)]
    if BodyImages.is_in(directory):
        return [BodyImages(directory)]
    if has_market_directories(directory):
        duke_layout = ListedDuke.find(directory)
        return [duke_layout if duke_layout else SplitDirectories(directory)]
    tables = list(filter(is_label_table, _list_table_files(directory)))
    if tables:
        if len(tables) == 1 or all(table.stem.lower() in ROLES for table in tables):
            return [CsvLayout(directory.path if len(tables) > 1 else tables[0], tables)]
        return [CsvLayout(table, [table]) for table in tables]
    if not find_split_directories(directory):
        return []
    layout = SplitDirectories(directory)
    train = layout.splits.get("train")
    has_training = train and (train.is_flat or (train.identity_directories and not _has_full_frames(train)))
    return [layout] if has_training or {"query", "gallery"} <= layout.splits.keys() else []


def _has_unsplit_identities(directory: CropDirectory) -> bool:
    """Return whether `directory` is one unsplit data set: file names or subdirectories of at least two identities.

    It is not if it has full frames, cutouts, one image per subdirectory, or subdirectories that are data sets.
    """
    if directory.is_flat:
        return has_multiple_identities(directory)
    identity_directories = directory.identity_directories
    non_split_directories = [child for child in identity_directories if child.name.lower() not in ROLES]
    if len(non_split_directories) < 2 or "cutouts.json" in directory.files or _has_full_frames(directory):
        return False
    if _has_only_singletons(identity_directories):
        return False
    if all(parse_camera(child.name) for child in identity_directories):
        return True
    if _is_data_root(directory):
        return not any(child.children or has_multiple_identities(child) for child in identity_directories)
    # The file names of one identity may have several track IDs, if the tracker lost and reacquired it.
    are_flat_sets = len(identity_directories) < _MANY_IDENTITIES_THRESHOLD and all(
        map(has_multiple_identities, identity_directories)
    )
    return not are_flat_sets and not _find_declared_layouts_below(directory, MAX_SEARCH_DEPTH)


def _has_only_singletons(identity_directories: list[CropDirectory]) -> bool:
    """Return whether each of `identity_directories` has at most one image and no subdirectory."""
    return all(len(child.images) < 2 and not child.children for child in identity_directories)


def _is_data_root(directory: CropDirectory) -> bool:
    """Return whether `directory` is the project's `data/`, which has a library and any number of data sets."""
    return DEFAULT_LIBRARY.name in directory.files or directory.path.resolve() == DATA_HOME.resolve()


def _find_declared_layouts_below(directory: CropDirectory, depth: int) -> list[Layout]:
    """Return the layouts of data sets with lists, CSV files or split directories, 1 to `depth` levels down."""
    if depth == 0:
        return []
    layouts = []
    for child in directory.children:
        if child.is_readable and (child.children or _list_table_files(child)):
            declared = _find_declared_layouts(child)
            layouts += declared if declared else _find_declared_layouts_below(child, depth - 1)
    return layouts


def _has_full_frames(directory: CropDirectory) -> bool:
    """Return whether the first image of most sampled identity directories is a full frame instead of a crop."""
    sample = directory.identity_directories[:: max(1, len(directory.identity_directories) // _SAMPLE_IDENTITY_COUNT)]
    images = [child.find_first_image() for child in sample]
    return 2 * sum(_is_full_frame(image) for image in images if image) > len(sample)


def _is_full_frame(file: Path) -> bool:
    """Return whether the image `file` has the size of a full frame instead of a crop. False if it is unreadable."""
    try:
        return is_full_frame_size(*read_header(file).upright_size)
    except InputError:
        return False  # reported when the image is decoded


def _list_table_files(directory: CropDirectory) -> list[Path]:
    """Return the paths of the CSV and TSV files directly in `directory`."""
    return [directory.path / name for name in directory.files if name.lower().endswith(TABLE_SUFFIXES)]


def _reject_test_split(directory: CropDirectory) -> None:
    """Raise `InputError` if `directory` is the query, gallery or validation split of its parent.

    It would otherwise be split again, and its identities used for training.
    """
    if ROLES.get(directory.name.lower()) in ("query", "gallery", "val"):
        parent = CropDirectory(Path(os.path.normpath(directory.path / "..")))
        if len(find_split_directories(parent)) > 1:
            raise InputError(f"{directory.path} is only one split of a data set. Pass its root: {parent.path}.")
