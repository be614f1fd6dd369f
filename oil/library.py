"""The library file: a streaming writer and a memory-mapped reader. docs/formats.md gives the layout."""

import functools
import io
import os
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import cv2
import msgspec
import numpy as np

from fcformer_io import DEFAULT_LIBRARY
from fcformer_io.errors import InputError, check_format_version
from fcformer_io.logs import logger
from fcformer_io.output_kinds import LIBRARY_KIND
from fcformer_io.parallel import map_in_threads
from oil.blur import estimate_blur_variance, sample_rows
from oil.choices import ReviewChoice
from oil.classes import CLASSES, OccluderClass, Prior, create_class

FORMAT_VERSION = 2
MIPMAP_LEVEL_COUNT = 6
"""The number of mipmap levels of a cut-out.

Each is half the size of the previous, so a small paste needs no filtering.
"""
SILHOUETTE_SIDE = 32
HELD_OUT_FRACTION = 0.1
BUILTIN_LIBRARY = Path("builtin")
"""The name of the generated library, which is accepted wherever a library's path is."""

_MAX_BLUR_VARIANCE = 4
_MIN_BULK_APPROVAL_SIZE = 50
_BUILTIN_HELD_OUT_INTERVAL = 5
_HINT = "Build one with `fcformer-oil build --coco PATH`."
_HEADER = struct.Struct("<8sQ")  # magic, format version
_FOOTER = struct.Struct("<QQI")  # byte offsets of the silhouettes and the index; CRC-32 of both
_Side = Annotated[int, msgspec.Meta(ge=1, le=2**15)]


class CutoutMetadata(msgspec.Struct, eq=False, gc=False):
    """The attributes of a cut-out, without its pixels."""

    id: str
    """An ID that is stable across builds. Review choices refer to it."""
    category: str
    prior: Prior
    source: str
    """The source image's URL if the annotations give one, else its file name."""
    license: str
    """The source image's license; empty if unknown."""
    license_url: str
    person: str | None
    """The identity of the re-ID crop that it comes from, if any. It is not pasted on that identity."""
    quality: float
    """A score in [0, 1], higher for a larger, more complete and less occluded object."""
    held_out: bool
    """Whether it is excluded from training, so that a model can be evaluated on unseen occluders."""

    @property
    def license_name(self) -> str:
        """The license for display: "unknown" if it is empty."""
        return self.license if self.license else "unknown"

    def to_metadata_dict(self) -> dict[str, Any]:
        """Return the fields of `CutoutMetadata` by name, without those of a subclass."""
        return {name: getattr(self, name) for name in CutoutMetadata.__struct_fields__}


class Cutout(CutoutMetadata):
    """One occluder of a library: its pixels and its metadata."""

    rgba: np.ndarray
    """uint8 [H, W, 4], not premultiplied. A transparent pixel has the color of the nearest object pixel."""


class Entry(CutoutMetadata):
    """A cut-out's record in the index. `offset` is in RGBA pixels from the start of the pixel data."""

    offset: Annotated[int, msgspec.Meta(ge=0, le=2**48)]
    height: _Side
    width: _Side
    softness: Annotated[float, msgspec.Meta(ge=0, le=_MAX_BLUR_VARIANCE)]
    """The variance of the cut-out's blur, in square pixels."""
    checksum: int | None = None
    """The CRC-32 of the pixels of all the cut-out's levels."""


class _Index(msgspec.Struct, omit_defaults=True):
    """The JSON at the end of a library file."""

    classes: dict[str, Any]
    entries: list[Entry]
    choices: dict[str, ReviewChoice]
    choice_timestamps: dict[str, int] = msgspec.field(default_factory=dict)
    excess_count: int = 0

    def __post_init__(self) -> None:
        if not self.entries or not {entry.category for entry in self.entries} <= self.classes.keys():
            raise ValueError("its index is incomplete")


def is_held_out(image_digest: bytes) -> bool:
    """Return whether the cut-outs of the image with the SHA-256 `image_digest` are excluded from training (10% are)."""
    return int.from_bytes(image_digest[:4]) < HELD_OUT_FRACTION * 2**32


def compute_level_sides(side: Any) -> np.ndarray:
    """Return the pixel lengths `side`, int [...], halved and rounded up for each mipmap level: int [..., 6]."""
    return ((np.asarray(side)[..., None] - 1) >> np.arange(MIPMAP_LEVEL_COUNT)) + 1


class Library:
    """Cut-outs in one memory-mapped file, which data loader workers share. Create one with `Library.open`.

    Opening reads only the index. A cut-out's checksum is verified when its pixels are first used.

    Attributes:
        path: The file's absolute path, or `Path("builtin")` for the built-in library, which is generated in memory.
        classes: Every class that the build knew, including user-defined ones.
        entries: The index record of each cut-out.
        choices: The review choices that the build applied, by cut-out ID.
        choice_timestamps: When each was made or reset to undecided, in milliseconds since the Unix epoch.
        excess_count: The number of cut-outs beyond the build's `size`, which undone drops added.
        levels: int64 [N, LEVELS, 3]; each mipmap level's offset into `pixels`, height and width.
        silhouettes: uint8 [N, 32, 32]; each cut-out's downscaled alpha, for planning without reading its pixels.
    """

    def __init__(self, path: Path, index: _Index, pixels: np.ndarray, silhouettes: np.ndarray, checksum: int):
        self.path = path
        self._pixels = pixels
        self.silhouettes = silhouettes
        self._is_verified = [False] * len(index.entries)
        self.classes: dict[str, OccluderClass] = index.classes
        self.entries = index.entries
        self.choices = index.choices
        self.choice_timestamps = index.choice_timestamps
        self.excess_count = index.excess_count
        self.checksum = checksum
        offsets, heights, widths = np.array(
            [(entry.offset, entry.height, entry.width) for entry in self.entries], np.int64
        ).T
        heights = compute_level_sides(heights)
        widths = compute_level_sides(widths)
        ends = offsets[:, None] + (heights * widths).cumsum(axis=1)
        if ends.max() > len(pixels):
            raise ValueError("its index points past its pixels")
        self.levels = np.stack([ends - heights * widths, heights, widths], axis=-1)

    @classmethod
    def open(cls, path: str | os.PathLike[str] | None = None) -> "Library":
        """Open the library at `path`, or the generated one if `path` is "builtin".

        The default is `data/library.oil` if that exists, and otherwise "builtin".

        Raises:
            InputError: The file is missing, damaged or of a newer format.
        """
        path = resolve_library_path(path)
        if path == BUILTIN_LIBRARY:
            return _generate_builtin_library()
        if not path.is_file():
            raise InputError(f"There is no occluder library at {path}. {_HINT}")
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(LIBRARY_KIND.signature):
                raise InputError(f"{path} is {'not an occluder library' if header else 'empty'}. {_HINT}")
            version = _HEADER.unpack(header)[1]
            check_format_version(version, FORMAT_VERSION, path)
            # Copy-on-write, because torch only wraps memory that is writable. Nothing writes to it.
            content = np.asarray(np.memmap(file, np.uint8, mode="c"))
        return cls._decode(path.absolute(), content, version)

    @classmethod
    def _decode(cls, path: Path, content: np.ndarray, version: int) -> "Library":
        """Create the library whose file has the bytes `content`, uint8 [size], and the format `version`.

        Its arrays are views of `content`. Raises `InputError`, naming `path`, if the index is damaged or truncated.
        """
        try:
            silhouettes_offset, index_offset, checksum = _FOOTER.unpack(content[-_FOOTER.size :].data)
            if zlib.crc32(content[silhouettes_offset : -_FOOTER.size].data) != checksum:
                raise ValueError("its checksum does not match")
            index = msgspec.json.decode(content[index_offset : -_FOOTER.size].data, type=_Index)
            index.classes = {name: _decode_class(name, fields, version) for name, fields in index.classes.items()}
            pixels = content[_HEADER.size : silhouettes_offset].reshape(-1, 4)
            silhouettes = content[silhouettes_offset:index_offset].reshape(
                len(index.entries), SILHOUETTE_SIDE, SILHOUETTE_SIDE
            )
            return cls(path, index, pixels, silhouettes, checksum)
        except (ValueError, struct.error, msgspec.DecodeError) as error:
            raise InputError(f"The library {path} is damaged or truncated: {error}. {_HINT}") from error

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Cutout:
        """Return the cut-out at `index`, with read-only pixels. Raise `InputError` if their checksum is wrong."""
        entry = self.entries[index]
        rgba = self.get_texture(index, entry.offset, entry.height, entry.width)
        rgba.flags.writeable = False
        return Cutout(**entry.to_metadata_dict(), rgba=rgba)

    def __iter__(self) -> Iterator[Cutout]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<Library of {len(self)} cut-outs at {self.path}>"

    def __reduce__(self) -> tuple[Callable[[Path, int], "Library"], tuple[Path, int]]:
        # Pickle only the path, so that a spawned worker maps the file and receives no copy of it.
        return _reopen_library, (self.path, self.checksum)

    @property
    def pixels(self) -> np.ndarray:
        """uint8 [P, 4]: every level of every cut-out, row by row. Raises `InputError` if any checksum is wrong."""
        self.verify_checksums()
        return self._pixels

    def get_texture(self, cutout: int, offset: int, height: int, width: int) -> np.ndarray:
        """Return one mipmap level of the cut-out with index `cutout`, as an RGBA view, uint8 [height, width, 4].

        `offset`, `height` and `width` are a row of `levels[cutout]`. The first access verifies the cut-out's checksum,
        and raises `InputError` on a mismatch.
        """
        if not self._is_verified[cutout]:
            self._verify_cutout(cutout)
        return self._pixels[offset : offset + height * width].reshape(height, width, 4)

    def verify_checksums(self) -> None:
        """Verify every cut-out's checksum, and raise `InputError` on a mismatch."""
        list(
            map_in_threads(
                self._verify_cutout, [index for index, is_verified in enumerate(self._is_verified) if not is_verified]
            )
        )

    def _verify_cutout(self, cutout: int) -> None:
        """Mark the cut-out with index `cutout` as verified, or raise `InputError` if it has a wrong checksum."""
        entry = self.entries[cutout]
        offset, height, width = self.levels[cutout, -1].tolist()
        if entry.checksum not in (None, zlib.crc32(self._pixels[entry.offset : offset + height * width].data)):
            raise InputError(
                f"The library {self.path} is damaged: wrong pixel checksum for the {entry.category} {entry.id}. "
                "Copy it again, or replace it with `fcformer-oil build --force`."
            )
        self._is_verified[cutout] = True

    def summary(self) -> dict[str, Any]:
        """Return the path and the cut-out counts (total, held out, by class, by license), as `info --json` does."""
        return {
            "count": len(self),
            "classes": dict(Counter(entry.category for entry in self.entries)),
            "held_out": sum(entry.held_out for entry in self.entries),
            "licenses": dict(Counter(entry.license_name for entry in self.entries).most_common()),
            "path": str(self.path),
        }


def _decode_class(name: str, fields: dict[str, Any], version: int) -> OccluderClass:
    """Decode a class's stored `fields`. A built-in class gets its defaults for those that format 1 lacks."""
    missing_fields = ("size", "elevation", "nearness") if version == 1 and name in CLASSES else ()
    return create_class(name, fields, {field: getattr(CLASSES[name], field) for field in missing_fields})


def resolve_library(library: Library | str | os.PathLike[str] | None) -> Library:
    """Return `library`, opened first with `Library.open` unless it is a `Library`."""
    return library if isinstance(library, Library) else Library.open(library)


def resolve_library_path(path: str | os.PathLike[str] | None) -> Path:
    """Return `path` if it is not None, else `data/library.oil` if that exists, else `BUILTIN_LIBRARY` (logged)."""
    if path is not None:
        return Path(path)
    if os.path.lexists(DEFAULT_LIBRARY):  # a broken link is an error, like a damaged file
        return DEFAULT_LIBRARY
    logger.info(
        f"Using the built-in occluder library, since {DEFAULT_LIBRARY} does not exist. "
        "For real objects, build one with `fcformer-oil build --download`."
    )
    return BUILTIN_LIBRARY


@functools.cache
def _generate_builtin_library() -> Library:
    """Return the procedural built-in library, with every fifth cut-out of each class held out.

    It is generated in memory on the first call, and later calls return the same object.
    """
    from oil.builtin.catalog import BUILTIN_CLASSES, generate_cutouts

    file = io.BytesIO()
    writer = LibraryWriter(file, _average_blocks)
    for category, index, rgba in generate_cutouts():
        cutout = Cutout(
            id=f"builtin-{category.replace(' ', '-')}-{index}",
            category=category,
            prior=BUILTIN_CLASSES[category].prior,
            source=BUILTIN_LIBRARY.name,
            license="Generated; no known copyright restrictions",
            license_url="",
            person=None,
            quality=1.0,
            held_out=index % _BUILTIN_HELD_OUT_INTERVAL == _BUILTIN_HELD_OUT_INTERVAL - 1,
            rgba=rgba,
        )
        writer.add(cutout)
    writer.finish(BUILTIN_CLASSES, {})
    return Library._decode(BUILTIN_LIBRARY, np.frombuffer(file.getbuffer(), np.uint8), FORMAT_VERSION)


def _resize_area(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Downscale uint8 `image` to `size`, a width and a height, by area averaging."""
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _average_blocks(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Downscale uint8 `image` to `size`, a width and a height that divide its own, by averaging integer blocks.

    Unlike OpenCV, it rounds equally on every CPU. At the same size, it returns `image` itself.
    """
    block_width = image.shape[1] // size[0]
    block_height = image.shape[0] // size[1]
    block_area = block_width * block_height
    if block_area == 1:
        return image
    row_sums = image.reshape(size[1], block_height, *image.shape[1:]).sum(axis=1, dtype=np.uint16)
    columns = np.arange(0, image.shape[1], block_width)
    sums = np.sum([row_sums.take(columns + offset, axis=1) for offset in range(block_width)], axis=0, dtype=np.uint16)
    return ((sums + block_area // 2) // block_area).astype(np.uint8)


class LibraryWriter:
    """A writer that streams cut-outs into an open file, and keeps only the index in memory.

    `downscale(image, (width, height))` resizes a uint8 image, for the mipmap levels and the silhouettes.
    """

    def __init__(
        self, file: BinaryIO, downscale: Callable[[np.ndarray, tuple[int, int]], np.ndarray] = _resize_area
    ) -> None:
        self._file = file
        self._downscale = downscale
        self._written: list[tuple[Entry, bytes]] = []
        file.write(_HEADER.pack(LIBRARY_KIND.signature, FORMAT_VERSION))

    def add(self, cutout: Cutout) -> None:
        """Write the mipmap levels of `cutout`, and record its entry and silhouette."""
        height, width = cutout.rgba.shape[:2]
        offset = (self._file.tell() - _HEADER.size) // 4
        level = cutout.rgba
        checksum = 0
        for size in zip(compute_level_sides(width).tolist(), compute_level_sides(height).tolist(), strict=True):
            level = self._downscale(level, size)
            self._file.write(level.data)
            checksum = zlib.crc32(level.data, checksum)
        silhouette = self._downscale(cutout.rgba[..., 3], (SILHOUETTE_SIDE, SILHOUETTE_SIDE))
        blur_variance = float(
            np.clip(estimate_blur_variance(sample_rows(cutout.rgba)[..., 1] / 255), 0, _MAX_BLUR_VARIANCE)
        )
        entry = Entry(
            **cutout.to_metadata_dict(),
            offset=offset,
            height=height,
            width=width,
            softness=round(blur_variance, 3),
            checksum=checksum,
        )
        self._written.append((entry, silhouette.tobytes()))

    def finish(
        self,
        classes: dict[str, OccluderClass],
        choices: dict[str, ReviewChoice],
        user_selected_ids: Set[str] = frozenset(),
        choice_timestamps: Mapping[str, int] | None = None,
        excess_count: int = 0,
    ) -> None:
        """Write the silhouettes, the index and the footer. Entries are sorted by class, then by descending quality.

        `user_selected_ids` are the cut-outs that a user supplied or kept, which `release_for_training` may stop holding
        out. The other arguments become the attributes of `Library` with the same names.
        """
        class_indices = {name: index for index, name in enumerate(classes)}
        self._written.sort(key=lambda pair: (class_indices[pair[0].category], -pair[0].quality))
        entries = [entry for entry, _ in self._written]
        release_for_training(entries, user_selected_ids)
        silhouettes = b"".join(silhouette for _, silhouette in self._written)
        index = _Index(classes, entries, choices, dict(choice_timestamps or {}), excess_count)
        tail = silhouettes + msgspec.json.encode(index)
        start = self._file.tell()
        self._file.write(tail + _FOOTER.pack(start, start + len(silhouettes), zlib.crc32(tail)))


def release_for_training(entries: Sequence[CutoutMetadata], user_selected_ids: Set[str]) -> None:
    """Clear `held_out` in `entries`, in place, for `user_selected_ids` and for each class that is entirely held out.

    `user_selected_ids`, the cut-outs that a user supplied or kept, is ignored if it has over half of the held-out
    entries in a library of 50 or more.
    """
    held_out = [entry for entry in entries if entry.held_out]
    user_selected = [entry for entry in held_out if entry.id in user_selected_ids]
    # Keeping most of a large library is a bulk approval, after which `stress` still needs held-out cut-outs.
    if len(entries) < _MIN_BULK_APPROVAL_SIZE or 2 * len(user_selected) <= len(held_out):
        for entry in user_selected:
            entry.held_out = False
    training_classes = {entry.category for entry in entries if not entry.held_out}
    for entry in held_out:
        entry.held_out &= entry.category in training_classes


def _reopen_library(path: Path, checksum: int) -> Library:
    """Open the library at `path` when unpickling. Raise `InputError` if its checksum is no longer `checksum`."""
    library = Library.open(path)
    if library.checksum != checksum:
        raise InputError(f"The library {path} was rebuilt while in use. Restart the program.")
    return library
