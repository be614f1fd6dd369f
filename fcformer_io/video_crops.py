"""Extract many boxes from frames into the user's cache, where `fcformer_io.images` reads them."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from fcformer_io.cache_eviction import mark_entries_in_use, prune_cache, read_size_limit
from fcformer_io.console import show_progress
from fcformer_io.crop_cache import DEFAULT_MIN_SIZE, extract_missing_crops, get_source_directory, list_missing_crops
from fcformer_io.fragments import ImageBox, ImagePath, parse_image_path
from fcformer_io.images import read_rgb
from fcformer_io.parallel import map_in_threads
from fcformer_io.video import is_video


def cache_crops(paths: Iterable[ImagePath]) -> None:
    """Cache each of `paths` that is a box in a frame at `DEFAULT_MIN_SIZE`, and retain it until this process ends.

    Each video is decoded once. Other paths, missing files and cached crops are skipped. After writing, it evicts older
    entries above the cache's size limit. A missing frame, or a box outside its frame, raises `InputError`.
    """
    crops_by_file = defaultdict(list)
    for crop in map(parse_image_path, paths):
        if isinstance(crop, ImageBox) and crop.frame:
            crops_by_file[crop.file].append(crop)
    directories = {file: get_source_directory(file) for file in crops_by_file if Path(file).is_file()}
    mark_entries_in_use(directories.values())
    missing_crops = {
        file: crops
        for file, directory in directories.items()
        if (crops := list_missing_crops(directory, dict.fromkeys(crops_by_file[file]), DEFAULT_MIN_SIZE))
    }
    if not missing_crops:
        return
    read_size_limit()  # an invalid limit is reported before the decoding
    with show_progress("Cutting crops", sum(map(len, missing_crops.values()))) as advance:

        def extract_crops(file: str) -> None:
            extract_missing_crops(file, missing_crops[file], DEFAULT_MIN_SIZE, read_rgb, advance)

        for file in missing_crops:
            if is_video(Path(file)):
                extract_crops(file)
        list(map_in_threads(extract_crops, [file for file in missing_crops if not is_video(Path(file))]))
    prune_cache()
