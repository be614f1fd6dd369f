"""Find sequences: videos or `img1` directories of frames, each paired with its tracks file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fcformer_io.annotations.mot_table import has_track_ids, is_tracks_file
from fcformer_io.directories import MAX_SEARCH_DEPTH, Directory, make_absolute, walk
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.exclusions import Exclusion
from fcformer_io.filenames import IMAGE_SUFFIXES
from fcformer_io.video import is_video

FRAMES_DIRECTORY = "img1"
LINK_MANIFEST = "link.json"
"""The manifest of an output of `fcformer link`."""
OVERLAY_DIRECTORY = "overlays"
"""The subdirectory of such an output with the videos that have IDs drawn."""
_TRUTH_FILES = ("gt/gt.txt", "gt.txt")


class Recording(NamedTuple):
    """The paths of a video or a directory of frames, and of the text file with its tracked boxes."""

    frames: Path
    """A video, or a directory of numbered images."""
    tracks: Path

    @property
    def source(self) -> Path:
        """The absolute path that names the sequence: the video, or the parent of the directory of images."""
        return make_absolute(self.frames.parent if self.frames.is_dir() else self.frames)


def find_recordings(path: Path, prefer_truth: bool = True) -> list[Recording]:
    """Return each video or `img1` directory at `path` paired with its tracks file, or [] if there are none.

    `path` is a video, a tracks file, or a directory that is searched down to `MAX_SEARCH_DEPTH`. Videos without tracks
    are omitted. An ambiguous pairing, or a tracks file `path` without frames, raises `InputError`. Where there
    is both a `gt.txt` and another tracks file, `prefer_truth` selects which of them is used.
    """
    if path.is_dir():
        directories = (directory for directory, _, _ in walk(path, MAX_SEARCH_DEPTH))
        recordings = (match for directory in directories for match in _match_tracks_files(directory, prefer_truth))
        return [recording for recording in recordings if not _is_linked_copy(recording.frames, path)]
    if is_video(path):
        return _match_tracks_files(path.parent, prefer_truth, selected_video=path)
    if not is_tracks_file(path):
        return []
    directory = path.absolute().parent
    if (directory / path.stem / FRAMES_DIRECTORY).is_dir():
        return [Recording(directory / path.stem / FRAMES_DIRECTORY, path)]
    sources = _list_frame_sources(directory) or _list_frame_sources(directory.parent)
    sources = [source for source in sources if source.stem == path.stem] or sources
    if len(sources) != 1:
        visdrone_root = find_visdrone_root(path)
        if visdrone_root:
            raise create_visdrone_error(visdrone_root)
        raise InputError(f"{path} has tracks. Put their video beside it, under the same name, or their img1 directory.")
    return [Recording(sources[0], path)]


def find_truth_file(recording: Recording) -> Path | None:
    """Return the `gt/gt.txt` or `gt.txt` of a directory's only video, unless that is the recording's tracks file."""
    directory = recording.frames.parent
    files = (directory / name for name in _TRUTH_FILES if len(_list_frame_sources(directory)) == 1)
    truth_file = next(filter(has_track_ids, files), None)
    return None if truth_file is None or truth_file.samefile(recording.tracks) else truth_file


def find_visdrone_root(path: Path) -> Path | None:
    """Return the root of a VisDrone data set (`sequences/NAME/`, `annotations/NAME.txt`) at or near `path`, or None."""
    absolute_path = make_absolute(path)
    roots = [absolute_path.parent] if absolute_path.name in ("sequences", "annotations") else []
    if path.is_dir():
        directory = Directory(path)
        child_names = directory.subdirectory_names if directory.is_readable else []
        roots += [path, *(path / name for name in child_names if name.lower().startswith("visdrone"))]
    elif absolute_path.parent.name == "annotations":
        roots.append(absolute_path.parent.parent)
    for root in roots:
        sequences = Directory(root / "sequences")
        names = sequences.subdirectory_names if sequences.is_readable and sequences.path.is_dir() else []
        if any(is_tracks_file(root / "annotations" / f"{name}.txt") for name in names):
            return root
    return None


def create_visdrone_error(root: Path) -> InputError:
    """Create the error that says that the VisDrone data set at `root` is unsupported, and how to rearrange it."""
    return InputError(
        f"{root} has VisDrone's layout, which is not supported. In a new directory, copy or link each "
        "sequences/NAME to NAME/img1 and annotations/NAME.txt to NAME/gt.txt, and write "
        "`classNames=visdrone` under `[Sequence]` in its seqinfo.ini."
    )


def find_unpaired_files(root: Path, recordings: list[Recording]) -> Iterator[Exclusion]:
    """Yield an `Exclusion` for each video, `img1` directory and tracks file below `root` that `recordings` omit.

    Beyond `MAX_SEARCH_DEPTH`, tracks files are ignored. Nothing is yielded if `root` is not a directory.
    """
    paired_paths = {make_absolute(path) for recording in recordings for path in recording}
    for directory, _, names in walk(root) if root.is_dir() else ():
        if directory.name == OVERLAY_DIRECTORY and (directory.parent / LINK_MANIFEST).is_file():
            continue
        is_too_deep = len(directory.relative_to(root).parts) - (directory.name == FRAMES_DIRECTORY) > MAX_SEARCH_DEPTH
        if directory.name == FRAMES_DIRECTORY:
            candidates = [directory]
        else:
            candidates = [directory / name for name in names if not name.lower().endswith(IMAGE_SUFFIXES)]
        for path in (candidate for candidate in candidates if make_absolute(candidate) not in paired_paths):
            is_frame_source = path == directory or is_video(path)
            if is_frame_source and is_too_deep:
                reason = f"it is over {MAX_SEARCH_DEPTH} levels below {root}. Pass a directory that is nearer to it"
                yield Exclusion(path, "too_deep", None, f"{path} is skipped: {reason}.")
            elif is_frame_source and _is_linked_copy(path, root):
                reason = "it is a second copy of a video, in an output of `link`. To read it, pass that output"
                yield Exclusion(path, "duplicate_video", None, f"{path} is skipped: {reason}.")
            elif is_frame_source:
                yield Exclusion(path, "no_tracks", None, f"{describe_missing_tracks(path)} It is skipped.")
            elif not is_too_deep and has_track_ids(path):
                reason = "no video has its name, or the video has another tracks file. To read it, pass the file itself"
                yield Exclusion(path, "unpaired_tracks", None, f"{path} is skipped: {reason}.")


def describe_missing_tracks(frame_source: Path) -> str:
    """Format the message that says that the video or frame directory `frame_source` needs a tracks file."""
    return (
        f"{frame_source} needs its tracks: a text file beside it, under the same name, with the rows "
        "`frame,track,left,top,width,height` in pixels. docs/video.md shows how to get one."
    )


def list_frame_files(directory: Path) -> dict[int, Path]:
    """Return the image files of `directory` by frame number, from 1. Raise `InputError` if there are none.

    If all stems are numbers, they give the frames, shifted by 1 if they start at 0. Otherwise the files are numbered in
    natural sort order.
    """
    files = [directory / name for name in Directory(directory).files if name.lower().endswith(IMAGE_SUFFIXES)]
    if not files:
        raise InputError(f"{directory} has no frames. Put the sequence's images in it.")
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))  # frame2 before frame10
    numbers = list(range(1, len(files) + 1))
    if all(file.stem.isdecimal() and int(file.stem) < 2**31 for file in files):
        numbers = [int(file.stem) for file in files]
    shift = 0 in numbers
    return {number + shift: file for number, file in zip(numbers, files, strict=True)}


def _is_linked_copy(frames: Path, root: Path) -> bool:
    """Return whether `frames` is a symlink in an output of `link` whose target is itself below `root`."""
    if not (frames.is_symlink() and frames.resolve().is_relative_to(root.resolve())):
        return False
    return any((parent / LINK_MANIFEST).is_file() for parent in frames.parents)


def _list_frame_sources(directory: Path) -> list[Path]:
    """Return the `img1` subdirectory of `directory` if it has one, and otherwise its videos."""
    if (directory / FRAMES_DIRECTORY).is_dir():
        return [directory / FRAMES_DIRECTORY]
    return [directory / name for name in Directory(directory).files if is_video(Path(name))]


def _match_tracks_files(directory: Path, prefer_truth: bool, selected_video: Path | None = None) -> list[Recording]:
    """Pair each frame source in `directory`, or only `selected_video`, with its tracks file. Omit those without one.

    The file with the same stem has priority. A single source falls back to `gt/gt.txt`, `gt.txt`, any other tracks
    file, then `det/det.txt`; without `prefer_truth`, the other file precedes the two. `NAME/img1` also matches a
    `NAME.txt` beside `NAME`. Files with track IDs precede plain detections, and a tie raises `InputError`.
    """
    sources = _list_frame_sources(directory)
    if not sources:
        return []
    siblings = list(filter(is_tracks_file, (directory / name for name in Directory(directory).files)))
    recordings = []
    for source in [selected_video] if selected_video else sources:
        tiers = [[file for file in siblings if file.stem == source.stem]]
        if len(sources) == 1:
            truth_tiers = [[directory / name] for name in _TRUTH_FILES]
            other_tiers = [[file for file in siblings if file.name not in _TRUTH_FILES]]
            if source.is_dir():
                other_tiers.append([Path(f"{make_absolute(directory)}.txt")])
            tiers += truth_tiers + other_tiers if prefer_truth else other_tiers + truth_tiers
            tiers.append([directory / "det" / "det.txt"])
        # Detections are used only where there are no tracks.
        candidates = (list(filter(test, files)) for test in (has_track_ids, is_tracks_file) for files in tiers)
        matches = next(filter(None, candidates), [])
        if len(matches) > 1:
            raise InputError(
                f"{source} has several tracks files: {format_truncated_list(matches)}. Pass the file to read."
            )
        recordings += [Recording(source, file) for file in matches]
    return recordings
