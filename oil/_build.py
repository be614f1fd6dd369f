"""The `build` function, which reads the sources, curates them together and writes a library."""

import copy
import gc
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from fcformer_io import DEFAULT_LIBRARY
from fcformer_io.cache import get_cache_directory
from fcformer_io.console import show_progress
from fcformer_io.errors import InputError, format_truncated_list, require
from fcformer_io.logs import logger
from fcformer_io.output_kinds import LIBRARY_KIND
from fcformer_io.outputs import open_output_file
from fcformer_io.tracks import find_recordings
from fcformer_io.video import is_video
from oil.advice import explain_empty_library
from oil.candidates import Rejections
from oil.choices import Review, ReviewChoice
from oil.classes import ClassTable
from oil.curation.backgrounds import generate_surfaces
from oil.curation.candidate_ranking import CandidateRanker
from oil.curation.rebuild import PreviousLibrary, Rebuild
from oil.curation.selection import MAX_SURFACE_FRACTION, Selector
from oil.library import BUILTIN_LIBRARY, Cutout, Library, LibraryWriter
from oil.licenses import Use, check_license_use
from oil.source import Source
from oil.sources.annotated import find_json_files, read_annotated
from oil.sources.custom_classes import add_custom_classes
from oil.sources.cutouts import CLASS_FILE, find_export_root, read_cutouts
from oil.sources.mining.miner import Mining, mine_sources
from oil.sources.mining.segmenter import open_segmenter
from oil.sources.mot import read_recordings, report_untracked_videos

AnyPath = str | os.PathLike[str]
Paths = AnyPath | Iterable[AnyPath]

_DOWNLOAD_THREADS = 8


class Build(NamedTuple):
    """The result of `build`: the library, and statistics on rejected objects and missing classes."""

    library: Library
    losses: Rejections
    """The rejected objects, and the problems with input files."""
    empty_classes: list[str]
    """The selected classes that have no cut-out."""
    short_classes: dict[str, int]
    """The number of cut-outs of each class that ran out of candidates below `class_quota`."""
    class_quota: int
    """The maximum number of cut-outs of one class."""
    other_labels: Counter[str]
    """The number of objects of no known class, by their label in the source."""
    new_classes: list[str]
    """The source labels that became classes. `library.classes` has their estimated attributes."""


def build(
    coco: Paths = (),
    output: AnyPath = DEFAULT_LIBRARY,
    *,
    images: AnyPath | None = None,
    download: bool = False,
    mine: Paths = (),
    segment: bool = False,
    cutouts: Paths = (),
    classes: Iterable[str] | None = None,
    class_file: Paths = (),
    size: int = 1000,
    keep_all: bool = False,
    licenses: Use = "any",
    choices: Paths = (),
    forget_choices: bool = False,
    mining: Mining | None = None,
    mirror: str | None = None,
    cache: AnyPath | None = None,
    force: bool = False,
) -> Build:
    """Build a library from any combination of sources. The same inputs give the same bytes.

    Args:
        coco: Annotation files, or directories of them: COCO, LVIS, labelme, YOLO, VOC, or tracks beside their video.
        output: The library file to write.
        images: The image directory of `coco`, if it is not near the annotations.
        download: Download the COCO and LVIS annotations, and only the selected images.
        mine: Videos, directories of unlabeled images or re-ID datasets, in which a detector finds the objects.
        segment: Segment boxes, tracks and re-ID crops with SAM 2, and create classes from custom labels.
        cutouts: Directories with a subdirectory of transparent PNGs for each class.
        classes: The classes to keep; by default all.
        class_file: TOML files that add classes or override built-in ones.
        size: The maximum number of cut-outs. Up to a quarter are surfaces, and each other class gets an equal quota.
        keep_all: Keep every single object that has a valid mask, with no curation or size limit. A public dataset is
            still curated if there are other sources.
        licenses: "redistributable" or "commercial" keeps only images whose license is known to allow that use.
        choices: Files saved by the review page. Of two choices for one cut-out, the newer applies.
        forget_choices: Ignore the choices stored in the library that is replaced.
        mining: The detector, the segmenter and their device.
        mirror: A base URL to download from, instead of the publishers' servers.
        cache: The directory for downloads, detections and masks; by default $FCFORMER_CACHE or the user's cache.
        force: Replace `output` if it is a library. A failed build leaves it unchanged.

    Returns:
        The opened library, with the counts of rejected objects and the classes that are empty or below their quota.

    Raises:
        InputError: An argument or input file is invalid, or the library would be empty.
    """
    coco = _to_path_list(coco)
    mine = _to_path_list(mine)
    cutouts = _to_path_list(cutouts)
    class_file = _to_path_list(class_file)
    choices = _to_path_list(choices)
    if not (coco or download or mine or cutouts):
        raise InputError(
            "No source is specified. Pass `coco`, `download=True` (if you have no COCO), `mine` or `cutouts`."
        )
    if Path(output) == BUILTIN_LIBRARY:
        raise InputError(f"`output` cannot be {BUILTIN_LIBRARY}, the name of the built-in library. Use another name.")
    if size < 1:
        raise InputError(f"`size` must be at least 1, got {size}.")
    if download and keep_all and not (coco or mine or cutouts):
        raise InputError(
            "`keep_all=True` with only `download=True` would request most of COCO's images individually. "
            "Increase `size` instead, or download COCO and pass it as `coco`."
        )
    if mirror and not download:
        raise InputError("`mirror` requires `download=True`.")
    check_license_use(licenses)
    _require_directories("images", [Path(images)] if images else [])
    _require_directories("mine", [path for path in mine if not (path.is_file() and is_video(path))])
    _require_directories("cutouts", cutouts)
    mining = mining or Mining()
    needs_segmenter = segment or (bool(mine) and mining.detector == "detr")  # DETR predicts only boxes
    if needs_segmenter:
        require("Making masks from boxes", "segment", "transformers")
    export_class_files = [find_export_root(directory) / CLASS_FILE for directory in cutouts]
    table = ClassTable([*filter(Path.is_file, export_class_files), *class_file], classes, allow_new_classes=segment)
    previous = _read_previous_library(Path(output)) if force and not forget_choices else PreviousLibrary()
    review = Review(dict(previous.choices), dict(previous.choice_timestamps))
    has_review = bool(choices or review.choices or review.timestamps)
    review.merge_files(choices)
    annotation_files = {path: find_json_files(path) for path in coco}
    inputs = [*class_file, *choices, *(file for files in annotation_files.values() for file in files)]
    cache = Path(cache) if cache else get_cache_directory()

    rejections = Rejections()
    sources: list[Source] = []

    def create_source(name: object, has_cutouts: bool = False, has_segmenter: bool = False) -> Source:
        """Append an empty `Source` with these attributes to `sources`, and return it."""
        sources.append(Source(str(name), table, rejections, has_cutouts, has_segmenter))
        return sources[-1]

    with open_output_file(output, LIBRARY_KIND, force=force, inputs=inputs) as (_, stream), ExitStack() as stack:
        # Fast sources are read first, so that an error in one is reported before hours of mining.
        for directory in cutouts:
            read_cutouts(create_source(directory, has_cutouts=True), directory)
        with _disable_garbage_collector():
            for path, files in annotation_files.items():
                source = create_source(path, has_segmenter=segment)
                recordings = find_recordings(path) if segment else []
                read_annotated(source, path, files, Path(images) if images else None, allow_empty=bool(recordings))
                if recordings:
                    # Manually annotated frames are curated less strictly than tracks, so they are separate sources.
                    video_source = create_source(path, has_segmenter=True) if source.images else source
                    read_recordings(video_source, recordings, cache)
                    if path.is_dir():
                        report_untracked_videos(video_source, recordings)
        new_classes = [name for source in sources for name in add_custom_classes(source)]
        table.validate_selection()
        review.choices = _resolve_categories(table, review.choices, previous.choices)
        if mine:
            mine_sources({path: create_source(path, has_segmenter=needs_segmenter) for path in mine}, mining, cache)
        make_mask = None
        if needs_segmenter:
            make_mask = stack.enter_context(open_segmenter(mining.segmenter, mining.device, cache)).segment
        with _disable_garbage_collector():
            if download:
                from oil.sources.download import read_downloads  # its dependencies are slow to import

                read_downloads(create_source, table, cache, mirror)
            uncurated = _select_uncurated_sources(sources) if keep_all else []
            ranker = CandidateRanker(licenses, make_mask, rejections)
            read_rejection_count = rejections.dropped.total()
            queues = ranker.rank(sources, uncurated)
            candidate_count = sum(len(source.candidates) for source in sources)
            thread_count = _DOWNLOAD_THREADS if download else None
            writer = LibraryWriter(stream)
            surfaces = generate_surfaces(sources, table, licenses, int(size * MAX_SURFACE_FRACTION), thread_count)
            selector = Selector(
                queues, stack.enter_context(closing(surfaces)), table.known, size, rejections, thread_count
            )
            counts: Counter[str] = Counter()
            with show_progress("Cutting out", None if keep_all else size) as advance:
                selected = _track_progress(
                    selector.select(sum(len(source.candidates) for source in uncurated)), advance
                )
                rebuild = None
                if has_review:
                    unfiltered = _read_unfiltered_cutouts(cutouts, table)
                    rebuild = Rebuild(
                        review, previous, sources, unfiltered, table, licenses, ranker, selector, rejections
                    )
                    selected = rebuild.select_cutouts(selected, Path(output).resolve().parent)
                for cutout in selected:
                    writer.add(cutout)
                    counts[cutout.category] += 1
                    if cutout.id in selector.defects:
                        rejections.let_in[selector.defects[cutout.id]] += 1
        has_object_classes = not all(table.known[name].surface for name in table.selected_names)
        has_objects = bool(selector.object_counts) or any(not table.known[name].surface for name in counts)
        if not counts or (has_object_classes and not has_objects):
            raise InputError(explain_empty_library(sources, table, rejections, keep_all))
        if rebuild:
            writer.finish(
                table.known, review.choices, rebuild.user_selected_ids, review.timestamps, rebuild.excess_count
            )
        else:
            writer.finish(table.known, {}, selector.user_selected_ids)

    unselected_count = (
        candidate_count + read_rejection_count - rejections.dropped.total() - selector.object_counts.total()
    )
    if unselected_count > 0:
        rejections.dropped["beyond their class's share"] = unselected_count
    library = Library.open(output)
    object_counts = selector.object_counts
    short_classes = {
        name: object_counts[name]
        for name in table.selected_names
        if 0 < object_counts[name] < selector.class_quota and selector.is_class_exhausted(name)
    }
    return Build(
        library,
        rejections,
        empty_classes=[name for name in table.selected_names if not counts[name]],
        short_classes={} if keep_all else short_classes,
        class_quota=selector.class_quota,
        other_labels=sum((source.other_labels for source in sources), Counter()),
        new_classes=[name for name in new_classes if object_counts[name]],
    )


def _to_path_list(paths: Paths) -> list[Path]:
    """Return one path or several as a list without duplicates."""
    if isinstance(paths, str | os.PathLike):
        return [Path(paths)]
    return list(dict.fromkeys(map(Path, paths)))


def _read_previous_library(path: Path) -> PreviousLibrary:
    """Return the entries and review choices of the library at `path`, and log the number of choices.

    The result is empty if the file is missing or, with a warning, unreadable.
    """
    if not path.is_file():
        return PreviousLibrary()
    try:
        library = Library.open(path)
    except InputError:
        logger.warning(f"Cannot read {path}, so any review choices in it are not applied. Pass them as `choices`.")
        return PreviousLibrary()
    if library.choices:
        logger.info(
            f"Applying the {len(library.choices):,} review choices of {path}. `forget_choices=True` ignores them."
        )
    entries = {entry.id: entry for entry in library.entries}
    return PreviousLibrary(entries, library.choices, library.choice_timestamps, library.excess_count)


def _read_unfiltered_cutouts(directories: list[Path], table: ClassTable) -> Iterator[Source]:
    """Yield a source for each of the cut-out `directories`, including the classes that `table` excludes."""
    unfiltered_table = copy.copy(table)
    unfiltered_table.selected_names = list(table.known)
    for directory in directories:
        source = Source(str(directory), unfiltered_table, Rejections(), has_cutouts=True)
        read_cutouts(source, directory)
        yield source


def _track_progress(cutouts: Iterable[Cutout], advance: Callable[[int], object]) -> Iterator[Cutout]:
    """Yield `cutouts` unchanged, calling `advance(1)` before each."""
    for cutout in cutouts:
        advance(1)
        yield cutout


def _resolve_categories(
    table: ClassTable, choices: dict[str, ReviewChoice], previous_choices: dict[str, ReviewChoice]
) -> dict[str, ReviewChoice]:
    """Return `choices` with the class of each kept cut-out resolved to its name in `table`.

    An unknown class raises `InputError`, unless the same choice is in `previous_choices`; that one is left as it is.
    """
    return {
        key: choice
        if choice == previous_choices.get(key) and not table.find_class_name(choice.category)
        else choice.resolve_category(table)
        for key, choice in choices.items()
    }


def _select_uncurated_sources(sources: list[Source]) -> list[Source]:
    """Return the sources that `keep_all` applies to, and log the names of the others.

    These are the sources that are not public datasets or, if there is none, all that are not downloaded.
    """
    user_sources = [source for source in sources if not source.is_public_dataset]
    uncurated = user_sources or [source for source in sources if not source.is_downloaded]
    curated = [source.name for source in sources if source not in uncurated]
    if curated:
        logger.info(f"`keep_all=True` does not apply to these public datasets: {format_truncated_list(curated)}.")
    return uncurated


def _require_directories(parameter: str, directories: list[Path]) -> None:
    """Raise `InputError`, naming `parameter`, if one of `directories` is not a directory."""
    for directory in directories:
        if not directory.is_dir():
            or_video = " or a video" if parameter == "mine" else ""
            raise InputError(
                f"There is no directory {directory}. `{parameter}` must be a directory of images{or_video}."
            )


@contextmanager
def _disable_garbage_collector() -> Iterator[None]:
    """Disable garbage collection inside the block, and restore its previous state afterward.

    Annotations form no cycles, and scanning a million repeatedly takes seconds.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
