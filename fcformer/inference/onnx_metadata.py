"""Identifying an ONNX file: an export's format version, training crop hashes and checksum, and any external data."""

import base64
import mmap
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fcformer_io.errors import InputError, check_format_version

FORMAT_VERSION = 1
TRAINED_CROPS_KEY = "trained_crops"
_CHECKSUM_KEY = "checksum"
_CHECKSUM_LENGTH = 8
# A serialized `external_data` entry of a `TensorProto`, up to the length of its file name.
_EXTERNAL_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")


def is_export(metadata: Mapping[str, str]) -> bool:
    """Return whether `fcformer export` wrote this ONNX metadata."""
    return metadata.get("format_version", "").isdecimal() and bool(metadata.get("model")) and "similarity" in metadata


def encode_hashes(hashes: np.ndarray) -> str:
    """Encode `hashes`, int64 [N], as base64 text of little-endian bytes, for an ONNX metadata entry."""
    return base64.b64encode(hashes.astype("<i8").tobytes()).decode()


def decode_hashes(metadata: Mapping[str, str], file: Path) -> np.ndarray:
    """Return the training image hashes, int64 [N], in the ONNX `metadata`. N is 0 if the entry is absent.

    Raises `InputError` that names `file` if the entry is malformed.
    """
    try:
        return np.frombuffer(base64.b64decode(metadata.get(TRAINED_CROPS_KEY, ""), validate=True), "<i8")
    except ValueError as error:
        raise InputError(f"{file} has invalid {TRAINED_CROPS_KEY!r} metadata ({error}). Export it again.") from error


def append_checksum(content: bytes) -> bytes:
    """Return the serialized model `content` with a checksum entry appended to its metadata.

    The entry's value ends the file, and is the CRC-32 of all preceding bytes.
    """
    import onnx

    # Protobuf merges concatenated messages.
    trailer = onnx.ModelProto()
    trailer.metadata_props.add(key=_CHECKSUM_KEY, value="0" * _CHECKSUM_LENGTH)
    entry_prefix = trailer.SerializeToString()[:-_CHECKSUM_LENGTH]
    checksum = zlib.crc32(entry_prefix, zlib.crc32(content))
    return b"".join([content, entry_prefix, b"%08x" % checksum])


def list_weight_files(file: Path) -> list[Path]:
    """Return the ONNX `file` and the existing external data files that it refers to, without importing `onnx`."""
    content = file.read_bytes()
    names = {content[match.end() : match.end() + ord(match[1])] for match in _EXTERNAL_LOCATION.finditer(content)}
    return [file, *filter(Path.is_file, (file.parent / os.fsdecode(name) for name in sorted(names)))]


def validate_export(metadata: Mapping[str, str], file: Path) -> None:
    """Raise `InputError` if the `metadata` of the ONNX `file` has a newer format version or a wrong CRC-32.

    `file` must be from `fcformer export`. If it has no checksum entry, only the version is checked.
    """
    check_format_version(int(metadata["format_version"]), FORMAT_VERSION, file)
    if _CHECKSUM_KEY not in metadata:
        return
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        actual = f"{zlib.crc32(memoryview(content)[:-_CHECKSUM_LENGTH]):08x}"
    if actual != metadata[_CHECKSUM_KEY]:
        raise InputError(
            f"{file} is damaged or was modified: its CRC-32 is {actual}, expected {metadata[_CHECKSUM_KEY]}. "
            f"Copy or export it again. After a deliberate edit, delete its metadata entry {_CHECKSUM_KEY!r}."
        )
