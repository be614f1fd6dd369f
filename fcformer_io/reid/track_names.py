"""Read `people.csv`, which maps tracks to identities, so that a person's separate tracks are merged."""

from collections.abc import Collection, Iterable
from pathlib import Path

from fcformer_io.directories import Directory
from fcformer_io.errors import InputError, suggest_choice
from fcformer_io.reid.csv_cells import CsvHeader, find_columns, find_header, read_lines, reject_line_breaks
from fcformer_io.reid.csv_layout import TABLE_SUFFIXES, parse_label
from fcformer_io.reid.names import normalize_identity
from fcformer_io.text_files import find_header_indices
from fcformer_io.video import is_video

IDENTITIES_FILE = "people.csv"
_SEQUENCE_HEADERS = ("sequence", "seq", "video", "camera", "cam")
_OTHER_TABLE_HEADERS = {"path", "frame", "frameid"}


def read_track_names(directory: Path, sequences: Collection[str], is_complete: bool) -> dict[tuple[str, str], str]:
    """Return the identity of each (sequence, track) that the CSV files in `directory` list.

    Rows without an identity are skipped. A track with two identities, or a missing sequence column where there are
    several videos, raises `InputError`.

    Args:
        sequences: The names of the selected sequences in or below `directory`.
        is_complete: Whether `sequences` are all that it contains, so that any other name is an error.
    """
    identities: dict[tuple[str, str], str] = {}
    for file, header in _find_tables(directory):
        columns = find_columns(header, file)
        sequence_index = next(iter(find_header_indices(header.names, _SEQUENCE_HEADERS)), None)
        if sequence_index is None and (
            len(sequences) > 1 or sum(is_video(Path(name)) for name in Directory(directory).files) > 1
        ):
            raise InputError(f"{file} does not say which video each track is in. Add a column `sequence`.")
        for line, cells in read_lines(file, header):
            sequence = (
                next(iter(sequences))
                if sequence_index is None
                else _parse_sequence_name(cells[sequence_index].strip(), sequences)
            )
            if is_complete and sequence not in sequences:
                raise InputError(
                    f"Line {line} of {file} names the sequence {sequence!r}. {suggest_choice(sequence, sequences)}"
                )
            labels = [cells[columns[name]].strip() for name in ("track", "id")]
            reject_line_breaks(labels, file, line)
            track, identity = (parse_label(label, file, line) for label in labels)
            if identity and identities.setdefault((sequence, track), identity) != identity:
                raise InputError(f"Line {line} of {file} gives track {track} a second identity. Keep one of them.")
    return identities


def _find_tables(directory: Path) -> Iterable[tuple[Path, CsvHeader]]:
    """Yield each CSV file in `directory` that has track and identity columns, with its header.

    Tables with a path or frame column are skipped. A `people.csv` that is not yielded raises `InputError`.
    """
    for name in Directory(directory).files:
        header = find_header(directory / name, ("track", "id")) if name.lower().endswith(TABLE_SUFFIXES) else None
        if header and _OTHER_TABLE_HEADERS.isdisjoint(header.names):
            yield directory / name, header
        elif name.lower() == IDENTITIES_FILE:
            raise InputError(f"{directory / name} must be text in UTF-8 whose first line is `track,person`.")


def _parse_sequence_name(cell: str, sequences: Collection[str]) -> str:
    """Return the normalized sequence name in `cell`, without its video suffix unless `sequences` has it with one."""
    name = normalize_identity(cell)
    return normalize_identity(cell.rpartition(".")[0]) if name not in sequences and is_video(Path(cell)) else name
