"""The `download` input of a build: downloads COCO and LVIS annotations, then only the images that curation selects."""

import re
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fcformer_io.annotations.json_documents import MAX_BYTES, Document, parse_document
from fcformer_io.cache import create_cache_directory
from fcformer_io.coco_classes import COCO_CLASS_NAMES
from fcformer_io.errors import InputError
from fcformer_io.images import read_rgb
from fcformer_io.logs import logger
from oil.candidates import MISSING_IMAGE, UnusableError
from oil.classes import ClassTable
from oil.source import Source
from oil.sources.coco import convert_document, require_masks
from oil.sources.fetching import DownloadError, Fetcher, UnavailableFileError


class AnnotationArchive(NamedTuple):
    """The location and size of a data set's official ZIP file of annotations."""

    name: str
    host: str
    path: str
    member: str
    """The path inside the archive of the one file that is read."""
    megabytes: int


# COCO's official URLs use HTTP, not HTTPS.
COCO = AnnotationArchive(
    "COCO",
    "http://images.cocodataset.org",
    "annotations/annotations_trainval2017.zip",
    "annotations/instances_train2017.json",
    253,
)
LVIS = AnnotationArchive(
    "LVIS", "https://dl.fbaipublicfiles.com", "LVIS/lvis_v1_train.json.zip", "lvis_v1_train.json", 350
)
_SPLIT = "train2017"  # LVIS uses COCO's training images
_IMAGE_NAME_PATTERN = re.compile(r"\d{12}\.jpg")
_MAX_ARCHIVE_BYTES = 2**30
_MAX_IMAGE_BYTES = 32 * 2**20
_MAX_MISSING_IMAGES = 50


def read_downloads(create_source: Callable[[str], Source], table: ClassTable, cache: Path, mirror: str | None) -> None:
    """Download the annotations that the selected classes need, and read them into new sources.

    LVIS supplies only what COCO lacks: billboards, street signs and user-defined classes.

    Args:
        create_source: Creates and registers a source with the specified name.
        table: The known and the selected classes.
        cache: The cache directory.
        mirror: A base URL that replaces the official hosts, or None.
    """
    if mirror is not None and not re.match(r"https?://[^/]", mirror):
        raise InputError(f"`mirror` must be a URL that starts with http:// or https://, but is {mirror!r}.")
    downloader = _Downloader(cache, mirror)
    coco_classes = {table.find_class_name(label) for label in COCO_CLASS_NAMES.values()}
    if coco_classes.intersection(table.selected_names):
        downloader.read(create_source(COCO.name), COCO, skipped_classes=set())
    if not (coco_classes - {"road sign"}).issuperset(table.selected_names):
        downloader.read(create_source(LVIS.name), LVIS, skipped_classes=coco_classes - {"road sign"})


class _Downloader:
    """Downloads annotations and images into the cache, from the official hosts or from one mirror."""

    def __init__(self, cache: Path, mirror: str | None) -> None:
        self._mirror = mirror.rstrip("/") if mirror else None
        self._fetcher = Fetcher()
        # Each mirror has a separate directory, so that its files are never mistaken for another host's.
        directory_name = f"mirror-{zlib.crc32(self._mirror.encode()):08x}" if self._mirror else "downloads"
        self._directory = create_cache_directory(directory_name, cache)
        self._missing_names: set[str] = set()

    def read(self, source: Source, archive: AnnotationArchive, skipped_classes: set[str | None]) -> None:
        """Add the objects of `archive`, downloaded if not cached, to `source`, except those of `skipped_classes`.

        Each image is downloaded only when its pixels are first read.
        """
        file = self._directory / archive.path
        document = self._load_annotations(archive, file)
        require_masks(source, file, document.annotations or [])
        images, labels = convert_document(file, document)
        for image in images:
            # Only official file names are accepted, so an annotation cannot control the URL or the local path.
            image.path = None
            image.is_remote = True
            image.fetch = partial(self._fetch_image, image.name) if _IMAGE_NAME_PATTERN.fullmatch(image.name) else None
        selected_labels = {
            key: label for key, label in labels.items() if source.classes.find_class_name(label) not in skipped_classes
        }
        source.is_downloaded = True
        source.add_images(images, selected_labels)
        source.other_labels.clear()  # the other classes of a public data set need no report

    def _load_annotations(self, archive: AnnotationArchive, file: Path) -> Document:
        """Parse the annotations of `archive`, downloading it to `file` if it is not cached.

        Raises `DownloadError` if the download fails, and `InputError` if `file` is damaged.
        """
        if not file.is_file():
            logger.info(f"Downloading {archive.name} annotations (about {archive.megabytes} MB) to {self._directory}.")
        url = f"{self._mirror or archive.host}/{archive.path}"
        validate = partial(_read_member, member=archive.member)
        try:
            # Validating a new download decompresses it, which takes seconds, so that result is reused.
            content = self._fetcher.fetch(url, file, _MAX_ARCHIVE_BYTES, validate, label=archive.name)
        except UnavailableFileError as error:
            raise DownloadError(url, str(error).replace(url, "it").rstrip(".")) from error
        try:
            if content is None:
                content = _read_member(file, archive.member)
            document = parse_document(content, file)
            if not isinstance(document, Document):
                raise ValueError("expected a JSON object with annotations")
        except ValueError as error:
            raise InputError(f"{file} is damaged: {error}. Delete it and build again.") from error
        return document

    def _fetch_image(self, name: str) -> bytes:
        """Return the encoded COCO image `name`, downloading it if it is not cached.

        Raises `UnusableError` if it is missing or damaged on the server, and `DownloadError` if over 50 images are or
        the transfer fails.
        """
        url = f"{self._mirror or COCO.host}/{_SPLIT}/{name}"
        file = self._directory / _SPLIT / name
        try:
            self._fetcher.fetch(url, file, _MAX_IMAGE_BYTES, validate=read_rgb)
        except UnavailableFileError as error:
            self._missing_names.add(name)
            if len(self._missing_names) > _MAX_MISSING_IMAGES:
                raise DownloadError(url, f"it and {_MAX_MISSING_IMAGES} other images are missing or damaged") from error
            raise UnusableError(MISSING_IMAGE, str(error)) from error
        return file.read_bytes()


def _read_member(file: Path, member: str) -> bytes:
    """Return the bytes of `member` in the ZIP `file`. Raise `ValueError` if it is missing, damaged or too large.

    Nothing is extracted, so paths in the archive are harmless.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            size = archive.getinfo(member).file_size
            if size > MAX_BYTES:
                raise ValueError(f"{member} exceeds the limit of {MAX_BYTES // 2**30} GiB")
            with archive.open(member) as stream:
                return stream.read(size + 1)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError, RuntimeError) as error:
        raise ValueError(str(error)) from error
