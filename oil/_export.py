"""Export of a library as transparent PNGs with credits, in the layout that `build` reads as `cutouts`."""

import os
import re
import zlib
from collections import Counter
from pathlib import Path

import msgspec
from PIL import Image

from fcformer_io.directories import walk_files
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.outputs import DirectoryKind, open_output_directory
from fcformer_io.parallel import map_in_threads
from fcformer_io.spreadsheets import write_csv
from oil.classes import CLASSES, encode_classes
from oil.library import CutoutMetadata, Library
from oil.licenses import License, Use, check_license_use, is_use_allowed
from oil.sources.cutouts import CLASS_FILE, FORMAT_VERSION, MANIFEST, ExportManifest, read_manifest

CREDITS_FILE = "credits.csv"
_MODIFICATION_NOTE = "Cut out of the source image, with a softened edge"
_UNSAFE_FILENAME_PATTERN = re.compile(r'[\x00-\x1f/\\:*?"<>|%.]|^_| $')


def export(
    library: Library, output: str | os.PathLike[str] | None = None, *, licenses: Use = "any", force: bool = False
) -> list[Path]:
    """Write the cut-outs of `library` as PNGs, in a subdirectory for each class, and return their paths.

    Args:
        library: The library to export.
        output: The directory to write; by default `cutouts`, or the next unused name.
        licenses: "redistributable" or "commercial" exports only cut-outs whose license is known to allow that use.
        force: Replace a previous export, unless its files were modified or moved. Files added to it are preserved.

    Raises:
        InputError: `licenses` allows no cut-out, or `output` cannot be replaced.
    """
    check_license_use(licenses)
    files = {}
    id_counts: Counter[str] = Counter()
    for index, entry in enumerate(library.entries):
        if is_use_allowed(License(entry.license, entry.license_url), licenses):
            id_counts[entry.id] += 1
            suffix = f"-{id_counts[entry.id]}" if id_counts[entry.id] > 1 else ""
            files[f"{_escape_filename(entry.category)}/{_escape_filename(entry.id)}{suffix}.png"] = index
    if not files:
        raise InputError(f"No cut-out in {library.path} is known to be {licenses}. See `fcformer-oil info`.")

    output_kind = DirectoryKind(MANIFEST, _list_exported_files)
    with open_output_directory(output, output_kind, default="cutouts", force=force) as (
        output_directory,
        staging_directory,
    ):

        def save_cutout(path: str) -> None:
            (staging_directory / path).parent.mkdir(exist_ok=True)
            Image.fromarray(library[files[path]].rgba).save(staging_directory / path, compress_level=1)

        list(map_in_threads(save_cutout, files))
        metadata = {path: CutoutMetadata(**library.entries[index].to_metadata_dict()) for path, index in files.items()}
        custom_classes = {name: entry for name, entry in library.classes.items() if entry != CLASSES.get(name)}
        (staging_directory / CLASS_FILE).write_bytes(encode_classes(custom_classes))
        _write_credits(staging_directory / CREDITS_FILE, metadata)
        checksums = {
            path: zlib.crc32((staging_directory / path).read_bytes()) for path in (*files, CLASS_FILE, CREDITS_FILE)
        }
        manifest = ExportManifest(FORMAT_VERSION, metadata, checksums)
        (staging_directory / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
    return [output_directory / path for path in files]


def _list_exported_files(directory: Path) -> set[str]:
    """Return the relative paths of the files in `directory` that its manifest lists and that still exist.

    Raises `InputError` if one was modified, or moved within `directory`.
    """
    checksums = read_manifest(directory).checksums
    exported_names = {Path(path).name for path in checksums}
    present_paths = {
        file.relative_to(directory).as_posix() for file in walk_files(directory) if file.name in exported_names
    }
    modified_paths = [
        path for path in sorted(present_paths) if checksums.get(path) != zlib.crc32((directory / path).read_bytes())
    ]
    if modified_paths:
        raise InputError(
            f"{directory} was modified after the export ({format_truncated_list(modified_paths)}), "
            "and that work would be lost. "
            "Pass another `output`, or delete the directory."
        )
    return present_paths


def _write_credits(file: Path, metadata: dict[str, CutoutMetadata]) -> None:
    """Write the CSV `file`: a row of class, source and license for each PNG in `metadata`, keyed by relative path."""
    rows = [("file", "class", "photograph", "license", "license_url", "changes")]
    for path, cutout in metadata.items():
        rows.append((path, cutout.category, cutout.source, cutout.license_name, cutout.license_url, _MODIFICATION_NOTE))
    with file.open("wb") as stream:
        write_csv(stream, rows)


def _escape_filename(name: str) -> str:
    """Percent-encode the characters of `name` that a file system may forbid."""
    return _UNSAFE_FILENAME_PATTERN.sub(lambda match: f"%{ord(match[0]):02X}", name)
