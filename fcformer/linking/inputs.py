"""Find and validate all inputs of `link`, before any slow work starts."""

from pathlib import Path

from fcformer.linking.sequence import InputSequence
from fcformer_io.directories import make_absolute
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.exclusions import record_exclusions
from fcformer_io.logs import logger
from fcformer_io.reid.sequences import NoTracksError
from fcformer_io.reid.split_roles import find_test_recordings
from fcformer_io.reid.video_layout import create_sequence_names, exclude_sequence, read_identity_tables
from fcformer_io.tracks import Recording, describe_missing_tracks, find_recordings, find_truth_file, find_unpaired_files
from fcformer_io.video import is_video
from fcformer_io.video_sequence import NoSelectedRowsError


def read_sequences(data: Path, truth: Path | None) -> list[InputSequence]:
    """Read the videos and tracks at `data`, each with its ground truth if it has any. Log what is not linked.

    Raise `InputError` if no video has tracks, if one is invalid, or if `truth` is given for several videos.
    """
    if not data.exists():
        raise InputError(f"There is no file or directory {data}.")
    recordings = find_recordings(data, prefer_truth=False)
    if truth and len(recordings) > 1:
        raise InputError(f"`truth` is for one video, but {data} has {len(recordings)}. Give each its own gt/gt.txt.")
    truth_files = [truth or find_truth_file(recording) for recording in recordings]
    scored = [Recording(data, file) for file in truth_files if file]
    exclusions = list(find_unpaired_files(data, recordings + scored))
    table_names = create_sequence_names(recordings, data)
    identities = read_identity_tables(data, dict(zip(table_names, recordings, strict=True)))
    stems = _create_file_stems(recordings, data)
    sequences = []
    reasons = [exclusion.message.removesuffix(" It is skipped.") for exclusion in exclusions]
    for name, table_name, recording, truth_file in zip(stems, table_names, recordings, truth_files, strict=True):
        if name.encode(errors="replace").decode() != name:
            raise InputError(f"The name of {recording.frames} is not valid UTF-8. Rename it, and its tracks file.")
        try:
            sequences.append(InputSequence(name, recording, truth_file, identities, table_name))
        except (NoTracksError, NoSelectedRowsError) as error:
            exclusions.append(exclude_sequence(recording, error))
            reasons.append(str(error))
    if not sequences:
        if is_video(data) and not reasons:
            reasons = [describe_missing_tracks(data)]
        expected = "Expected a video beside a tracks file of the same name, as docs/video.md shows."
        raise InputError(f"{data} has no tracks to link. {format_truncated_list(reasons, 3, ' ') or expected}")

    messages = [exclusion.message for exclusion in exclusions]
    for sequence in sequences:
        exclusions += sequence.exclusions
        messages += [f"{exclusion.message} The output still has these rows." for exclusion in sequence.exclusions]
        messages += sequence.warnings
    for message in dict.fromkeys(messages):
        logger.warning(message)
    record_exclusions(exclusions)
    return sequences


def _create_file_stems(recordings: list[Recording], data: Path) -> list[str]:
    """Return a distinct relative POSIX path without a suffix for each of `recordings`, which are below `data`.

    It is the video's stem, or its path if two stems are equal or if directories mark a test split. Unlike a
    sequence name it keeps leading zeros, which TrackEval needs, and is distinct on a case-insensitive file system.
    """
    sources = [recording.source for recording in recordings]
    paths = [source if source.is_dir() else source.with_suffix("") for source in sources]
    stems = [path.name for path in paths]
    root = make_absolute(data)
    has_test_split = len(paths) > 1 and bool(find_test_recordings(data, recordings))
    if len({stem.casefold() for stem in stems}) == len(stems) and not has_test_split:
        return stems
    paths = paths if len(set(paths)) == len(paths) else sources
    return [path.relative_to(root.parent if root in paths else root).as_posix() for path in paths]
