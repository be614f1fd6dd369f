"""Reading this package's small JSON files, each of which has a format version."""

from pathlib import Path

import msgspec

from fcformer_io.errors import InputError, check_format_version


class Record(msgspec.Struct):
    """The base class of every JSON file that this package writes."""

    format_version: int


class _VersionHeader(msgspec.Struct):
    """A file's format version alone, which decodes regardless of the other fields."""

    format_version: int = 0  # the full record's type decides whether the field is required


def decode_record[RecordType: msgspec.Struct](
    content: bytes | str, record_type: type[RecordType], max_version: int, file: Path
) -> RecordType:
    """Decode the JSON `content` of `file` as `record_type`.

    A format version above `max_version` raises `InputError` first, so that a newer file is not reported as damaged.
    Invalid content raises `msgspec.DecodeError`.
    """
    check_format_version(msgspec.json.decode(content, type=_VersionHeader).format_version, max_version, file)
    return msgspec.json.decode(content, type=record_type)


def read_record[RecordType: msgspec.Struct](
    file: Path, record_type: type[RecordType], max_version: int, hint: str
) -> RecordType:
    """Read the JSON `file` as `record_type`, in a format version up to `max_version`.

    Invalid content raises an `InputError` whose message ends with `hint`.
    """
    try:
        return decode_record(file.read_text("utf-8-sig"), record_type, max_version, file)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{file} is damaged, not in UTF-8, or another kind of file: {error}. {hint}") from error
