"""`apply`, which writes an occluded copy of an image directory or a data set."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import joblib
import msgspec
import numpy as np
from PIL import Image

from fcformer_io.annotations.coco_writer import CocoLabels
from fcformer_io.console import show_progress
from fcformer_io.directories import COPY_MANIFEST
from fcformer_io.errors import InputError
from fcformer_io.filenames import JPEG_SUFFIXES
from fcformer_io.fragments import Box, ImageBox, ImagePath, get_source_file
from fcformer_io.images import create_unreadable_error, read_rgb
from fcformer_io.logs import logger
from fcformer_io.outputs import DirectoryKind, open_output_directory
from fcformer_io.records import Record, read_record
from fcformer_io.reid.names import ROLES
from fcformer_io.skip_reasons import SkipReason
from oia.commands.copy_plan import CopyOptions, CopyPlan, FileTask
from oia.frames.frame import MIN_OPAQUE_ALPHA
from oia.frames.frame_paster import SubjectLabels, is_whole_scene, parse_subject_heights
from oia.planning.bystanders import is_upright
from oia.planning.placement import Placement, check_probability
from oia.rendering.crop_paster import CropPaster, Paste, create_keyed_rng
from oil.library import Library, resolve_library

FORMAT_VERSION = 1
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    **{suffix: {"quality": 95, "subsampling": 0} for suffix in JPEG_SUFFIXES},
    ".avif": {"quality": 95, "subsampling": "4:4:4", "speed": 10},
    ".webp": {"lossless": True, "method": 0},
    ".png": {"compress_level": 1},
}
_UNANNOTATED_SCENES = SkipReason(
    "Scenes without annotations, each treated as one subject",
    "To occlude the objects in them, add COCO, YOLO, VOC or labelme labels to the directory.",
)
_MAX_BATCH_SIZE = 128
_MULTIPROCESSING_MIN_BYTES = 4 * 2**20
_FILE_OVERHEAD_BYTES = 4096  # planning one paste takes about as long as decoding and encoding this many bytes


class PasteRow(msgspec.Struct, omit_defaults=True):
    """One pasted object in the `manifest.json` that `apply` writes."""

    category: str = msgspec.field(name="class")
    box: tuple[int, int, int, int]
    """Left, top, right and bottom, in pixels, of the part of the object's box that is inside the image."""
    coverage: float
    """The fraction of the image that the object occludes, in [0, 1]."""
    cutout: str
    """The cut-out's ID in the library. It is empty for a bystander."""
    subject: str | None = None
    """In an annotated image, the class of the occluded instance. `coverage` is then a fraction of that instance."""
    drawn_coverage: float | None = None
    """The sampled target coverage of that instance, in [0, 1]."""


class ImageRow(msgspec.Struct):
    """One occluded image, or one occluded box in an image, in the `manifest.json` that `apply` writes."""

    path: str
    """The image's path relative to the copy's root."""
    mask: str | None
    """The mask's path relative to the copy's root. None if no masks were written."""
    coverage: float
    """The measured fraction of the image that is occluded, in [0, 1]."""
    drawn_coverage: float
    """The sampled target coverage, in [0, 1]. In an annotated image, the mean over its subjects."""
    held_out: bool
    """Whether the cut-outs came from the library's held-out split."""
    pastes: list[PasteRow]


class CopyManifest(Record):
    """The `manifest.json` that `apply` writes: its settings, each occluded image's pastes, and the other files."""

    settings: dict[str, Any]
    images: list[ImageRow]
    copied: list[str]
    """The relative paths of the files that were not occluded. Only paths and labels in them may change."""
    splits: dict[str, int] = msgspec.field(default_factory=dict)
    """The number of `images` in each split that has any."""
    excluded: list[str] = msgspec.field(default_factory=list)
    """The relative paths of the files that were not copied: the matches of `exclude`, and stale caches."""


class _CopyContext(NamedTuple):
    """The settings and directories of one `apply` call, which its worker processes need for every file."""

    working_directory: Path
    source: Path
    staging_directory: Path
    pasters: dict[bool, CropPaster]
    """The key is whether the paster uses held-out cut-outs."""
    seed: int
    p: float
    amodal: bool


class _FileResult(NamedTuple):
    """The result of writing one file. `rows` is empty if the file was not occluded."""

    rows: list[ImageRow]
    patches: dict[Path, bytes] | None = None
    """For an occluded annotated image, its patch for each COCO file."""
    is_scene: bool = False
    """Whether the image appears to be a whole scene, but was treated as one subject."""


def apply(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    library: Library | str | os.PathLike[str] | None = None,
    *,
    p: float = 1.0,
    seed: int = 0,
    queries_only: bool = False,
    held_out: bool | None = None,
    masks: bool = True,
    realism: bool = True,
    subjects: SubjectLabels = None,
    amodal: bool = False,
    splits: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    ignore: int | None = None,
    force: bool = False,
    **placement: Any,
) -> CopyManifest:
    """Copy a data set with its images occluded, and return the manifest that is written to the copy.

    An image's pastes depend only on its path and `seed`, except that a bystander is another identity of its split.
    With COCO, YOLO, VOC or labelme labels or label maps, the labeled instances are occluded and the labels rewritten.
    Any other file that appears to label an occluded image is an error.

    Args:
        source: A directory of images, or a data set's directory or CSV file. It is never modified.
        target: The directory to write.
        library: The occluder library, its path, or "builtin". The default is as in `Occlude`.
        p: The probability of occluding each image or annotated instance. Images without a paste are copied.
        seed: The random seed.
        queries_only: Occlude only a re-ID data set's queries.
        held_out: Use the library's held-out cut-outs. By default, only a data set's test splits do.
        masks: Write each image's occlusion mask under `masks/`.
        realism: Match each occluder's blur, lighting, compression and noise to the image.
        subjects: The names of the annotated classes to occlude; by default all. A dict gives their heights in meters.
        amodal: Keep the boxes, masks and areas of whole objects.
        splits: Occlude only these splits, such as "train", and copy the others.
        exclude: Glob patterns for the names or relative paths of files and directories to leave out of the copy.
        ignore: The value of occluded pixels in label maps. By default 255 for class indices, and otherwise 0.
        force: Replace a previous copy at `target`.
        placement: `Occlude`'s coverage, rule, occluders, surfaces, bystanders, classes, class_weights, region and
            min_subject_area.
    """
    source = Path(source)
    target = Path(target)
    check_probability(p)
    library = resolve_library(library)
    settings = Placement(**placement)
    subjects = parse_subject_heights(subjects, default=None)
    if splits is not None:
        splits = [ROLES.get(name.lower(), name) for name in ([splits] if isinstance(splits, str) else splits)]
        if not splits:
            raise InputError("`splits` is empty, so nothing would be pasted. Name a split, such as train.")
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    if ignore is not None and not (isinstance(ignore, Integral) and ignore >= 0):
        raise InputError(f"`ignore` must be an integer of 0 or more, not {ignore!r}.")
    ignore = None if ignore is None else int(ignore)
    library.verify_checksums()
    if source.is_dir():
        _reject_overlap([source], target)
    kind = DirectoryKind(COPY_MANIFEST, _list_copy_files)
    with open_output_directory(target, kind, force=force, inputs=[source, library.path]) as (_, staging_directory):
        plan = CopyPlan(
            source, CopyOptions(p, seed, queries_only, held_out, masks, subjects, splits, exclude, ignore), library
        )
        files = (Path(task.source) for task in plan.tasks)
        _reject_overlap([*plan.source_directories, *plan.external_files, *filter(Path.is_symlink, files)], target)
        held_out_flags = {paste_target.held_out for task in plan.tasks for paste_target in task.targets}
        pasters = {flag: CropPaster(library, replace(settings, held_out=flag), realism) for flag in held_out_flags}
        for paster in pasters.values():
            plan.annotated.check_pasteable(paster)
        for directory in plan.directories:
            (staging_directory / directory).mkdir(parents=True, exist_ok=True)
        context = _CopyContext(Path.cwd(), source, staging_directory, pasters, seed, p, amodal)
        file_results = _write_files(plan.tasks, context)
        _write_label_files(plan, file_results, context)
        scene_files = [task.source for task, result in file_results if result.is_scene]
        if plan.annotated.images:
            logger.info(plan.annotated.describe(amodal))
        if scene_files:
            logger.warning(_UNANNOTATED_SCENES.describe(scene_files))
        for path, content in plan.rewritten.items():
            (staging_directory / path).write_bytes(content)
        recorded_settings = {
            "p": float(p),
            "seed": int(seed),
            "realism": bool(realism),
            "queries_only": bool(queries_only),  # `force` finds this key in the file's first bytes
            "library": library.checksum,
            **{name: value for name, value in vars(settings).items() if name != "held_out"},
        }
        if plan.annotated.images:
            recorded_settings |= {"subjects": subjects, "amodal": bool(amodal)}
        optional = {"splits": splits, "exclude": exclude or None, "ignore": ignore}
        recorded_settings |= {name: value for name, value in optional.items() if value is not None}
        rows = [row for _, result in file_results for row in result.rows]
        copied = [task.path for task, result in file_results if not result.rows]
        manifest = CopyManifest(
            FORMAT_VERSION, recorded_settings, rows, copied, _count_splits(file_results), plan.excluded
        )
        (staging_directory / COPY_MANIFEST).write_bytes(msgspec.json.encode(manifest))
    return manifest


def _write_label_files(plan: CopyPlan, file_results: list[tuple[FileTask, _FileResult]], context: _CopyContext) -> None:
    """Write the data set's changed COCO files and VOC class lists to the staging directory of `context`.

    `file_results` has each image's edits. Label files in `plan` that no paste changed are copied.
    """
    frames = {Path(task.source): result for task, result in file_results if result.patches is not None}
    patches = {path: result.patches or {} for path, result in frames.items()}
    pasted_classes = {path: {paste.category for paste in result.rows[0].pastes} for path, result in frames.items()}
    for file, content in plan.annotated.iter_dataset_files(patches, pasted_classes):
        _get_output_path(file, context).write_bytes(content)
    for task in plan.tasks:
        if task.is_label_file and not (context.staging_directory / task.path).exists():
            shutil.copyfile(task.source, context.staging_directory / task.path)


def _get_output_path(file: Path, context: _CopyContext) -> Path:
    """Return the path of the source's `file` in the staging directory."""
    return context.staging_directory / file.relative_to(context.source)


def _count_splits(file_results: list[tuple[FileTask, _FileResult]]) -> dict[str, int]:
    """Count the occluded images or boxes of each split. One that is in several splits counts in each."""
    counts: Counter[str] = Counter()
    for task, result in file_results:
        for target in task.targets if result.rows else ():
            counts.update([split for split in target.splits if split != "unsplit"] or target.splits)
    return dict(sorted(counts.items()))


def _reject_overlap(source_paths: list[Path], target: Path) -> None:
    """Raise `InputError` if `target` contains or lies in any of `source_paths`, after resolving symbolic links."""
    resolved_target = target.resolve()
    for path in source_paths:
        resolved_path = path.resolve()
        if resolved_path.is_relative_to(resolved_target) or resolved_target.is_relative_to(resolved_path):
            raise InputError(f"{target} and {path} overlap. Choose a directory outside the source.")


def _list_copy_files(directory: Path) -> set[str]:
    """Return the relative paths that the manifest of the previous copy in `directory` lists.

    Raises `InputError` if the manifest is not one that `apply` wrote.
    """
    hint = "It is not a copy that this command wrote. Choose another directory."
    manifest = read_record(directory / COPY_MANIFEST, CopyManifest, FORMAT_VERSION, hint)
    images = {get_source_file(row.path).as_posix() for row in manifest.images}
    return {*manifest.copied, *images, *(row.mask for row in manifest.images if row.mask)}


def _write_files(tasks: list[FileTask], context: _CopyContext) -> list[tuple[FileTask, _FileResult]]:
    """Occlude or copy the file of each of `tasks` into the staging directory, and return each with its result.

    Failures are collected, and raised at the end as one `InputError`.
    """
    results: list[_FileResult] = []
    errors: list[str] = []
    with show_progress("Occluding", len(tasks)) as advance:
        for batch_results in _iter_batch_results(tasks, context):
            for result in batch_results:
                if isinstance(result, str):
                    errors.append(result)
                else:
                    results.append(result)
            advance(len(batch_results))
    if errors:
        raise create_unreadable_error(errors)
    return list(zip(tasks, results, strict=True))


def _iter_batch_results(tasks: list[FileTask], context: _CopyContext) -> Iterator[list[_FileResult | str]]:
    """Occlude or copy the files of `tasks` in batches, and yield each batch's results or error messages, in order.

    Above 4 MiB of images, it uses a process for each core.
    """
    total_bytes = sum(Path(task.source).stat().st_size + _FILE_OVERHEAD_BYTES for task in tasks if task.targets)
    worker_count = joblib.cpu_count() if total_bytes > _MULTIPROCESSING_MIN_BYTES else 1
    batch_size = max(1, min(_MAX_BATCH_SIZE, len(tasks) // (4 * worker_count)))
    write_batch = joblib.delayed(_write_batch)
    jobs = (write_batch(tasks[start : start + batch_size], context) for start in range(0, len(tasks), batch_size))
    # Processes rather than threads, because planning a small image's paste holds the GIL.
    return joblib.Parallel(worker_count, return_as="generator", max_nbytes=None)(jobs)


def _write_batch(tasks: list[FileTask], context: _CopyContext) -> list[_FileResult | str]:
    """Occlude or copy the file of each task, and return its result or, after an `InputError`, the message.

    Label files are not copied here. It changes the process's working directory to that of `context`.
    """
    results: list[_FileResult | str] = []
    os.chdir(context.working_directory)  # joblib reuses its processes, and the paths of label files may be relative
    for task in tasks:
        source = Path(task.source)
        result = _FileResult([])
        try:
            if task.targets and task.targets[0].is_frame:
                result = _write_occluded_frame(task, context)
            elif task.targets:
                result = _write_occluded_crops(task, context)
        except InputError as error:
            results.append(str(error) if source.name in str(error) else f"{source}: {error}")
            continue
        if not result.rows and not task.is_label_file:
            shutil.copyfile(source, context.staging_directory / task.path)
        results.append(result)
    return results


def _read_bystander_image(path: ImagePath) -> list[np.ndarray]:
    """Return [the crop at `path`], uint8 [H, W, 3], from which to cut a pedestrian to paste on another crop.

    Return [] if it is unreadable, or is not tall like a standing pedestrian.
    """
    with suppress(InputError):  # the file's own task reports the error
        crop = read_rgb(path)
        if is_upright(*crop.shape[:2]):
            return [crop]
    return []


def _write_occluded_crops(task: FileTask, context: _CopyContext) -> _FileResult:
    """Paste occluders on the whole image of `task`, or on each of its boxes, and write the image and its mask.

    They go to the staging directory of `context`. The result has a manifest row for each of `task.targets`.
    """
    pixels = read_rgb(task.source).copy()
    mask = np.zeros(pixels.shape[:2], np.float32)
    rows = []
    for box, identity, held_out, bystander_path, *_ in task.targets:
        name = str(ImageBox(task.path, box)) if box else task.path
        left, top, width, height = box or Box(0, 0, *pixels.shape[1::-1])
        window = np.s_[top : top + height, left : left + width]
        paster = context.pasters[held_out]
        bystander_images = (
            _read_bystander_image(bystander_path) if bystander_path and paster.planner.has_bystanders else []
        )
        (occluded,) = paster.occlude(
            [pixels[window]], create_keyed_rng(context.seed, name), [identity], bystander_images
        )
        pixels[window] = occluded.pixels
        np.maximum(mask[window], occluded.mask, out=mask[window])
        pastes = [_create_paste_row(paste, paster.library) for paste in occluded.pastes]
        coverage = round(float(occluded.mask.mean()), 4)
        rows.append(ImageRow(name, task.mask, coverage, occluded.pastes[0].drawn_coverage, held_out, pastes))
    _save_image(task, context, pixels, np.rint(mask * 255).astype(np.uint8))
    return _FileResult(rows, is_scene=task.targets[0].box is None and is_whole_scene(*pixels.shape[:2]))


def _write_occluded_frame(task: FileTask, context: _CopyContext) -> _FileResult:
    """Occlude the annotated instances of one image, and write it with its per-image label files.

    COCO edits are returned as patches. If nothing is pasted, nothing is written and the result has no rows.
    """
    (target,) = task.targets
    image = task.annotated
    assert image
    paster = context.pasters[target.held_out]
    loaded = image.load_frame(read_rgb(task.source).copy())
    frame = loaded.frame
    image.paste(frame, paster, create_keyed_rng(context.seed, task.path), context.p)
    if not frame.pastes:
        return _FileResult([])
    _save_image(task, context, frame.images[0], frame.alpha)
    pastes = []
    for paste in frame.pastes:
        row = _create_paste_row(paste, paster.library)
        row.subject = str(frame.original_objects[paste.subject or 0].instance.label)
        row.drawn_coverage = paste.drawn_coverage
        pastes.append(row)
    coverage = round(cv2.mean(frame.alpha)[0] / 255, 4)
    target_coverage = round(float(np.nanmean(frame.drawn_coverage)), 4)
    patches = {}
    for source, content in zip(
        image.sources, image.encode_edits(loaded, context.staging_directory / task.path, context.amodal), strict=True
    ):
        if isinstance(source.labels, CocoLabels):
            patches[source.labels.file] = content
        else:
            _get_output_path(source.labels.file, context).write_bytes(content)
    return _FileResult([ImageRow(task.path, task.mask, coverage, target_coverage, target.held_out, pastes)], patches)


def _create_paste_row(paste: Paste, library: Library) -> PasteRow:
    """Convert `paste` to a manifest entry, with its occluder's ID in `library`; "" if it was cut from another crop."""
    cutout = "" if paste.cutout is None else library.entries[paste.cutout].id
    return PasteRow(paste.category, paste.box, round(paste.coverage, 4), cutout)


def _save_image(task: FileTask, context: _CopyContext, pixels: np.ndarray, mask: np.ndarray) -> None:
    """Write the occluded `pixels` of `task` to the staging directory, with `mask` if the task has a path for it.

    `mask` is uint8 [H, W], 255 where opaque. Unless `context.amodal`, the image's label maps are written too, with
    their fill value under the mask.
    """
    path = context.staging_directory / task.path
    Image.fromarray(pixels).save(path, **_SAVE_OPTIONS.get(path.suffix.lower(), {}))
    if task.mask:
        (context.staging_directory / task.mask).write_bytes(cv2.imencode(".png", mask)[1].data)
    for label_map in task.annotated.label_maps if task.annotated and not context.amodal else ():
        _get_output_path(label_map.file, context).write_bytes(label_map.encode_edit(mask >= MIN_OPAQUE_ALPHA))
