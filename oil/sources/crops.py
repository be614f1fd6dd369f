"""Reads a re-ID data set as a source of pedestrians. Each crop is already a person's box, so no detector is needed."""

import os
import statistics
import zlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from fcformer_io.annotations.instance import Instance
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.images import read_header
from fcformer_io.logs import logger
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.reader import find_training_images
from fcformer_io.reid.split_roles import find_enclosing_split
from oil.candidates import IN_TEST_SPLIT, Rejection, SourceImage
from oil.source import Source

MAX_CROPS = 5000
_SAMPLE_SIZE = 20
_MIN_ASPECT = 1.5
_MAX_WIDTH = 400


def list_shuffled_training_images(directory: Path) -> list[Crop]:
    """Return the training images in `directory`, ordered by a hash of the name to mix identities and cameras.

    Test identities and images outside a training split are skipped with a warning.
    """
    images, skipped = find_training_images(directory)
    if skipped:
        logger.warning(f"Skipped as test identities or outside a training split: {format_truncated_list(skipped)}.")
    return sorted(images, key=lambda image: zlib.crc32(os.fsencode(image.name)))


def is_reid_dataset(images: list[Crop]) -> bool:
    """Return whether a sample of `images` looks like re-ID crops: labeled with identities, narrow and tall.

    Labels alone are not enough, because any images that are sorted into directories have them.
    """
    sizes = []
    for crop in images[:_SAMPLE_SIZE]:
        with suppress(InputError):
            sizes.append(read_header(crop.path).upright_size if crop.identity else (1, 1))
    if not sizes:
        return False
    aspect = statistics.median(height / width for height, width in sizes)
    return aspect >= _MIN_ASPECT and statistics.median(width for _, width in sizes) <= _MAX_WIDTH


def exclude_test_identities(source: Source, root: Path) -> None:
    """Remove the images of a re-ID test split from `source`, and count their candidates as rejections.

    If the images are re-ID crops under `root`, it also sets their identities and, if that data set has skipped images,
    removes every image that is not a training image.
    """
    images_by_directory = defaultdict(list)
    for image in source.images:
        if image.path:
            images_by_directory[image.path.rpartition(os.sep)[0]].append(image)
    test_directories = [
        directory for directory in images_by_directory if find_enclosing_split(Path(directory)).is_reid_test
    ]
    excluded = {image for directory in test_directories for image in images_by_directory.pop(directory)}
    sample = [Crop(image.path, "anyone") for image in source.images[:_SAMPLE_SIZE] if image.path]
    if root.is_dir() and images_by_directory and is_reid_dataset(sample):
        images, skipped = find_training_images(root)
        identities = {Path(crop.file).absolute(): crop.identity or None for crop in images if not crop.box}
        for image in source.images:
            path = Path(image.path or "").absolute()
            image.identity = identities.get(path)
            if skipped and image.path and path not in identities:
                excluded.add(image)
    if excluded:
        source.rejections.dropped[IN_TEST_SPLIT] += sum(item.image in excluded for item in source.candidates)
        source.images = [image for image in source.images if image not in excluded]
        source.candidates = [item for item in source.candidates if item.image not in excluded]
        source.unknown_objects = [item for item in source.unknown_objects if item.image not in excluded]


def read_crops(source: Source, images: list[Crop]) -> None:
    """Add up to `MAX_CROPS` of `images` to `source`, each as one pedestrian whose box is the whole image.

    An unreadable image is recorded as a rejection.
    """
    for crop in images[:MAX_CROPS]:
        try:
            height, width = read_header(crop.path).upright_size
        except InputError as error:
            source.rejections.record(Rejection("unreadable images", str(error)))
            continue
        instance = Instance(None, "pedestrian", bbox=(0, 0, width, height))
        image = to_source_image(crop)
        source.add_image(replace(image, height=height, width=width, annotations=[instance], is_crop=True))


def to_source_image(crop: Crop) -> SourceImage:
    """Return an upright `SourceImage` with the name, file, box and identity of `crop`, and no size or annotations."""
    return SourceImage(crop.name, crop.file, 0, 0, [], identity=crop.identity or None, orientation=1, box=crop.box)
