"""The `coco` input of a build: finds the annotation files under a path and dispatches each to its format's reader."""

from collections.abc import Callable, Sequence
from pathlib import Path

from fcformer_io.annotations.image_paths import ImageFinder, get_image_root
from fcformer_io.annotations.json_documents import read_document
from fcformer_io.annotations.other_formats import reject_other_formats
from fcformer_io.annotations.voc import is_voc_file
from fcformer_io.annotations.yolo_config import is_config_file
from fcformer_io.directories import MAX_SEARCH_DEPTH, walk, walk_files
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.tracks import find_recordings
from fcformer_io.video import is_video
from oil.source import Source
from oil.sources.coco import add_coco, add_results, create_no_masks_error
from oil.sources.crops import exclude_test_identities, is_reid_dataset, list_shuffled_training_images, read_crops
from oil.sources.label_files import add_labelme, add_voc, add_yolo

_NON_JSON_SUFFIXES = (".xml", ".txt", ".csv")
# The official COCO archive has these files next to the instance annotations.
_NON_INSTANCE_PREFIXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")


class _NotAnnotationsError(InputError):
    """A JSON file that holds no annotations. Tools often write such files next to the annotations."""


def find_json_files(path: Path) -> list[Path]:
    """Return the JSON files within `MAX_SEARCH_DEPTH` of the directory `path`, or `path` if it may be JSON.

    A YOLO, VOC, track or video file gives an empty list. COCO's caption, keypoint and similar files are omitted if
    there is an instances file. Raises `InputError` if `path` does not exist.
    """
    if path.is_file():
        return (
            [] if is_config_file(path.name) or path.suffix.lower() in _NON_JSON_SUFFIXES or is_video(path) else [path]
        )
    if not path.is_dir():
        raise InputError(f"{path} does not exist. Set `coco` to an annotation file or a directory that contains one.")
    files = [
        directory / name
        for directory, _, names in walk(path, MAX_SEARCH_DEPTH)
        for name in names
        if name[-5:].lower() == ".json"
    ]
    if any(file.name.startswith("instances") for file in files):
        return [file for file in files if not file.name.startswith(_NON_INSTANCE_PREFIXES)]
    return files


def read_annotated(
    source: Source, path: Path, files: list[Path], image_directory: Path | None, allow_empty: bool = False
) -> None:
    """Add the objects annotated under `path` to `source`.

    An invalid file is recorded as a problem. It raises `InputError` only if no file is valid.

    Args:
        source: Receives the images and candidates.
        path: An annotation file, or a directory of annotations or re-ID crops.
        files: The result of `find_json_files` for `path`.
        image_directory: The root of the images; None searches near each annotation file.
        allow_empty: Raise no error if `path` has no readable annotations.
    """
    finders: dict[Path, ImageFinder] = {}
    errors: list[InputError] = []

    def get_image_search(file: Path) -> tuple[Path, ImageFinder]:
        """Return the first directory to search for the images of `file`, and the finder for a recursive search."""
        image_root = image_directory.absolute() if image_directory else get_image_root(file.absolute())
        root = path.absolute() if image_directory is None and image_root.is_relative_to(path.absolute()) else image_root
        return image_root, finders.setdefault(root, ImageFinder(root))

    def read_files(paths: Sequence[Path], read: Callable[[Path], None]) -> bool:
        """Call `read` on each of `paths`, collecting errors. Return whether any call succeeded."""
        previous_count = len(errors)
        for file in paths:
            try:
                read(file)
            except InputError as error:
                errors.append(error)
        return len(errors) - previous_count < len(paths)

    has_annotations = read_files(files, lambda file: _read_json(source, file, *get_image_search(file)))
    if not has_annotations:
        has_annotations = add_yolo(source, path, image_directory)
    if source.has_segmenter or not has_annotations:
        candidates = walk_files(path, MAX_SEARCH_DEPTH) if path.is_dir() else [path]
        voc_files = list(filter(is_voc_file, candidates))
        has_annotations |= read_files(voc_files, lambda file: add_voc(source, file, *get_image_search(file)))
    invalid_file_errors = [error for error in errors if not isinstance(error, _NotAnnotationsError)]
    if has_annotations:
        exclude_test_identities(source, image_directory or path)
    elif not allow_empty and (invalid_file_errors or not _try_read_crops(source, path)):
        if find_recordings(path):
            raise InputError(f"{path} has tracks, which have boxes but no masks. Pass `segment=True` to predict masks.")
        reject_other_formats(walk_files(path, MAX_SEARCH_DEPTH) if path.is_dir() else [path])
        raise _create_no_annotations_error(path, invalid_file_errors or errors)
    if source.skipped_box_count and not source.candidates:
        raise create_no_masks_error(path, source.skipped_box_count)
    for invalid_file_error in invalid_file_errors:
        source.rejections.add_problem(str(invalid_file_error))


def _try_read_crops(source: Source, path: Path) -> bool:
    """Add the training images under `path` to `source` if they are re-ID crops and it has a segmenter.

    Return whether they were added.
    """
    crops = list_shuffled_training_images(path) if source.has_segmenter and path.is_dir() else []
    if not is_reid_dataset(crops):
        return False
    read_crops(source, crops)
    return True


def _create_no_annotations_error(path: Path, errors: list[InputError]) -> InputError:
    """Return an error that lists up to three of `errors` or, if there are none, says that `path` has no annotations."""
    if errors:
        return InputError(format_truncated_list(errors, max_items=3, separator="\n"))
    return InputError(
        f"Found no annotation file (.json, YOLO's labels/*.txt, VOC's .xml, or tracks beside a video) in {path}. "
        "Set `coco` to the file itself, add `segment=True` for a re-ID data set, or use `mine` for unlabeled images or "
        "video. Masks stored as image files are not supported."
    )


def _read_json(source: Source, file: Path, image_root: Path, finder: ImageFinder) -> None:
    """Add the objects of the JSON `file` to `source`, as a detector's results, labelme or COCO, by its structure.

    The image search starts at `image_root`. Raises `_NotAnnotationsError` for other JSON, and `InputError` if invalid.
    """
    document = read_document(file)
    if isinstance(document, list):
        if not any(result.image_id is not None for result in document):
            raise _NotAnnotationsError(
                f"{file} is not a COCO annotation file: it is a list whose entries have no image_id."
            )
        add_results(source, file, document, finder)
    elif document.shapes is not None:
        add_labelme(source, file, document, image_root, finder)
    elif document.annotations is not None:
        add_coco(source, file, document, image_root, finder)
    else:
        raise _NotAnnotationsError(f"{file} is not a COCO annotation file: it has no 'annotations' list.")
