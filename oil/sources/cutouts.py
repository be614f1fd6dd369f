"""The `cutouts` input of a build: one directory of transparent images per class, from a user or from `export`."""

from pathlib import Path
from urllib.parse import unquote

import msgspec

from fcformer_io.annotations.instance import Instance
from fcformer_io.directories import walk_files
from fcformer_io.errors import InputError, format_truncated_list, suggest_choice
from fcformer_io.filenames import IMAGE_SUFFIXES
from fcformer_io.images import read_header
from fcformer_io.records import Record, read_record
from oil.candidates import BAD_IMAGE, Candidate, CutoutImage, Rejection
from oil.choices import compute_cutout_id
from oil.classes import CLASS_FILE_HINT
from oil.library import CutoutMetadata
from oil.licenses import License
from oil.source import Source

CLASS_FILE = "classes.toml"
MANIFEST = "cutouts.json"
FORMAT_VERSION = 2


class ExportManifest(Record):
    """The content of an export's `cutouts.json`."""

    files: dict[str, CutoutMetadata]
    """Each image's metadata, by relative path. Moving an image to another class's directory relabels it."""
    checksums: dict[str, int] = msgspec.field(default_factory=dict)
    """The CRC-32 of each file as exported, with which a later export detects the user's edits."""


def find_export_root(directory: Path) -> Path:
    """Return the root of the export if `directory` is one of its class directories, else `directory`."""
    parent = directory.resolve().parent
    return parent if (parent / MANIFEST).is_file() and not (directory / MANIFEST).is_file() else directory


def read_cutouts(source: Source, root: Path) -> None:
    """Add each image under `root` to `source` as a candidate of the class that its directory names.

    `root` may itself be a class directory. Excluded classes are skipped; unreadable images and those outside a class
    directory are skipped and reported. Raises `InputError` if there is no image, or a directory is not a known class.
    """
    metadata_by_name = {
        Path(path).name: metadata for path, metadata in read_manifest(find_export_root(root)).files.items()
    }
    image_paths = [file for file in walk_files(root) if file.name.lower().endswith(IMAGE_SUFFIXES)]
    top_level_paths = [path for path in image_paths if path.parent == root]
    # `root` may itself be a class directory.
    root_label = root.resolve().name if len(top_level_paths) == len(image_paths) else None
    if not image_paths or (root_label and not source.classes.find_class_name(unquote(root_label))):
        raise InputError(
            f"Found no class directories with images in {root}. "
            f"Put transparent PNGs in one directory per class, such as {root / 'car' / '1.png'}."
        )
    if top_level_paths and not root_label:
        source.rejections.add_problem(
            f"Skipped images outside a class directory: {format_truncated_list(top_level_paths)}."
        )
        image_paths = [path for path in image_paths if path.parent != root]

    for path in image_paths:
        label = unquote(root_label or path.relative_to(root).parts[0])
        name = source.classes.find_class_name(label)
        if name is None:
            raise InputError(
                f"The directory {label!r} in {root} is not a known class. "
                f"{suggest_choice(label, source.classes.known)} "
                f"{CLASS_FILE_HINT} (or save that as {root / CLASS_FILE})."
            )
        if name in source.classes.selected_names:
            try:
                image = _read_cutout_image(path, metadata_by_name.get(path.name))
                image.may_be_opaque = path.name in metadata_by_name or source.classes.known[name].boxy
                source.candidates.append(Candidate(image, Instance(), name))
            except InputError as error:
                source.rejections.record(Rejection(BAD_IMAGE, str(error)))


def read_manifest(root: Path) -> ExportManifest:
    """Read the export manifest in `root`, or return an empty one if there is none. Raise `InputError` if invalid."""
    if not (root / MANIFEST).is_file():
        return ExportManifest(FORMAT_VERSION, {})
    return read_record(
        root / MANIFEST, ExportManifest, FORMAT_VERSION, "Export again, or delete it and lose the credits."
    )


def _read_cutout_image(path: Path, metadata: CutoutMetadata | None) -> CutoutImage:
    """Return the record of the cut-out file `path`, without decoding its pixels.

    Its ID, quality, split and attribution come from the exported `metadata`. Without that, its ID is a hash of the
    file's name and content.
    """
    height, width = read_header(path).upright_size
    image = CutoutImage(path.name, str(path), height, width, [])
    if metadata is None:
        image.id = compute_cutout_id(path.name, path.read_bytes())
    else:
        image.id = metadata.id
        image.quality = metadata.quality
        image.held_out = metadata.held_out
        image.identity = metadata.person
        image.url = metadata.source
        image.license = License(metadata.license, metadata.license_url)
    return image
