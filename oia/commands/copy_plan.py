"""Planning an occluded copy: which files are occluded, with which split of the library, and which are copied."""

import fnmatch
import hashlib
import heapq
import os
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fcformer_io.annotations.label_maps import detect_label_map, has_label_map_name, match_label_maps, match_to_images
from fcformer_io.annotations.other_formats import find_depth_maps, find_label_files, is_derived_cache
from fcformer_io.directories import COPY_MANIFEST, COPY_MASK_DIRECTORIES, make_absolute
from fcformer_io.errors import InputError, format_truncated_list, suggest_choice
from fcformer_io.filenames import (
    IMAGE_SUFFIXES,
    LOSSLESS_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    is_named_as_label_map,
)
from fcformer_io.fragments import Box, ImageBox
from fcformer_io.images import is_label_map, read_header
from fcformer_io.logs import logger
from fcformer_io.reid.crop_tree import CropTree
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.csv_cells import is_label_table
from fcformer_io.reid.csv_layout import is_table_file
from fcformer_io.reid.names import JUNK_IDENTITY, ROLES, TEST_ROLES, Role
from fcformer_io.skip_reasons import UNSUPPORTED_FORMAT, SkipReason
from oia.annotations.annotated_image import AnnotatedImage
from oia.annotations.dataset import AnnotatedDataset
from oia.annotations.splits import parse_split_name
from oia.commands.yolo_settings import YoloSettings
from oia.frames.frame_paster import SubjectLabels, is_whole_scene
from oia.rendering.crop_paster import MIN_IMAGE_SIDE, create_keyed_rng
from oil.library import Library

_EXTERNAL_DIRECTORY = "external"
_UNSUPPORTED_FORMAT = UNSUPPORTED_FORMAT._replace(hint="They are copied unchanged.")
_LABEL_MAPS = SkipReason("Label maps without a matching image, which are copied unchanged", "")
_CACHES = SkipReason("Caches of the unoccluded images or labels, which are left out", "")
_UNUSABLE_BOXES = SkipReason("Boxes that have no identity, or are too small to paste on", "They are not occluded.")
_ABSOLUTE_PATHS = SkipReason("Files that contain the source's absolute path", "Correct that path in the copy.")
_UNANNOTATED = SkipReason("Images with no annotated instance, which are copied unchanged", "")
_AMBIGUOUS_ORIENTATION = SkipReason(
    "Images that EXIF rotates, perhaps without their labels", "They are copied unchanged."
)
_LIST_SUFFIXES = (".txt", ".list", ".csv", ".tsv", ".json", ".yaml", ".yml", ".data")
_HEADER_BYTES = 2**16
_SAMPLED_IMAGE_COUNT = 8
_MAX_BYSTANDER_CANDIDATES = 8
_QUERIES_IN_GALLERY = SkipReason("Queries that are gallery crops too", "They are occluded in both roles.")


class CopyOptions(NamedTuple):
    """The arguments of `oia.apply` that determine which files it occludes, copies or omits. It documents each one."""

    p: float
    seed: int
    queries_only: bool
    held_out: bool | None
    masks: bool
    subjects: SubjectLabels
    splits: list[str] | None
    exclude: list[str]
    ignore: int | None


class PasteTarget(NamedTuple):
    """An image, or a box in one, that is to be occluded."""

    box: Box | None
    identity: str | None
    held_out: bool
    bystander_path: str | ImageBox | None
    """The path of a crop of another identity in the same split, from which a bystander may be cut."""
    splits: list[Role]
    is_frame: bool = False
    """Whether the subjects are the image's annotated instances, rather than the whole image or `box`."""


class FileTask(NamedTuple):
    """One file that `oia.apply` writes: its source, its output paths, and the regions to occlude, if any."""

    source: str
    path: str
    """The file's POSIX path relative to the copy's root."""
    mask: str | None
    """The mask's POSIX path relative to the copy's root. None if no mask is written."""
    targets: list[PasteTarget]
    """The regions to occlude. Empty for a file that is only copied."""
    annotated: AnnotatedImage | None
    """The labels of an image that has `targets`."""
    is_label_file: bool
    """Whether occluding an image may rewrite this file, which is then not copied."""


class CopyPlan:
    """Decides which files of `source`, a directory or a data set's CSV file, `oia.apply` occludes, copies or omits.

    It writes nothing. It logs the files that are skipped, and raises `InputError` if `source` has no images, or has
    labels that occlusion would make wrong.

    Attributes:
        source_directories: Every directory of the source.
        external_files: The images that the source's CSV files name outside its directories.
        directories: Every directory of the copy, relative to its root.
        tasks: Every file of the copy.
        annotated: The source's annotations, if it has any.
        excluded: The files that the copy leaves out, by their path relative to the source.
        rewritten: The content of the CSV and YAML files whose paths had to change, by their path in the copy.
    """

    def __init__(self, source: Path, options: CopyOptions, library: Library) -> None:
        if not (source.is_dir() or is_table_file(source)):
            raise InputError(f"There is no directory {source}. Pass a directory of images, or a data set's CSV file.")
        self._source = source
        self._root = source if source.is_dir() else source.parent
        self._options = options
        self._tree = CropTree(source, needs_splits=True, keep_tables=True)
        self._files: dict[str, tuple[str, list[Crop]]] = {}
        """By its path in the copy: each file's source and its crops."""
        self.source_directories: list[Path] = []
        for directory, files in self._tree.iterate_directories(aliases=True):
            self.source_directories.append(directory)
            prefix = "".join(f"{part}/" for part in directory.relative_to(source).parts)
            self._files |= {prefix + name: (f"{directory}{os.sep}{name}", crops) for name, crops in files.items()}
        self.excluded = self._exclude_files()
        self._map_files = {path: Path(file) for path, (file, _) in self._files.items() if self._is_label_map(path)}
        self._images = [
            Path(file)
            for path, (file, _) in self._files.items()
            if path.lower().endswith(IMAGE_SUFFIXES) and path not in self._map_files
        ]
        self._label_maps = match_label_maps(self._map_files.values(), self._images, options.ignore)
        # Queries are crops, so labels of objects in them cannot be rewritten, and `_check_label_files` rejects them.
        candidates = [] if options.queries_only else [Path(file) for file, _ in self._files.values()]
        self.annotated = AnnotatedDataset(source, candidates, self._images, self._label_maps, library, options.subjects)
        self._add_external_files()
        self.rewritten = dict(self._rewrite_tables())
        self._yolo_splits: dict[str, set[Role]] = defaultdict(set)
        for path in [path for path in self._files if path.lower().endswith((".yaml", ".yml"))]:
            settings = YoloSettings(source, path)
            self.rewritten |= {name: content for name, content in settings.rewritten.items() if name in self._files}
            for image, splits in settings.splits.items():
                self._yolo_splits[image] |= splits
        self._bystander_rings: dict[tuple[str, bool], list[tuple[bytes, Crop]]] = defaultdict(list)
        for path, (_, crops) in self._files.items():
            for crop in crops:
                if crop.identity and crop.identity != JUNK_IDENTITY:
                    self._bystander_rings[crop.role, crop.is_trainable].append(
                        (self._compute_ring_key(crop, path), crop)
                    )
        for ring in self._bystander_rings.values():
            ring.sort()
        self.tasks = self._list_tasks()
        self._check_label_files()
        file_directories = {path.rpartition("/")[0] for task in self.tasks for path in (task.path, task.mask) if path}
        directories = {directory.relative_to(source).as_posix() for directory in self.source_directories}
        self.directories = file_directories | (directories - {path.rpartition("/")[0] for path in self.excluded})

    def _exclude_files(self) -> list[str]:
        """Remove the files that match `exclude`, and derived caches, from `_files`. Return their sorted paths.

        A pattern matches a file's or a parent's name or relative path. One that matches nothing raises `InputError`.
        """
        excluded = []
        for pattern in self._options.exclude:
            expression = re.compile(fnmatch.translate(pattern.strip("/").removeprefix("./")))
            matches = [
                path
                for path in self._files
                if any(map(expression.match, (path, *path.split("/"), *map(str, PurePosixPath(path).parents[:-1]))))
            ]
            if not matches:
                raise InputError(f"The `exclude` pattern {pattern!r} matches no file or directory in {self._source}.")
            excluded += matches
        other_files = [path for path in self._files if not path.lower().endswith(IMAGE_SUFFIXES)]
        has_arrays = any(path.endswith(".npy") for path in other_files)
        images = [file for file, _ in self._files.values() if has_arrays and file.lower().endswith(IMAGE_SUFFIXES)]
        image_stems = {Path(file).with_suffix("") for file in images}
        caches = [path for path in other_files if is_derived_cache(Path(self._files[path][0]), image_stems)]
        if caches:
            logger.info(_CACHES.describe([self._files[path][0] for path in caches]))
        excluded = sorted({*excluded, *caches})
        for path in excluded:
            del self._files[path]
        return excluded

    def _check_label_files(self) -> None:
        """Raise `InputError` if a file that cannot be rewritten appears to label an image that may be occluded."""
        modified = {Path(task.source) for task in self.tasks if task.targets}
        layouts = self._tree.layouts  # the rows of their lists are the subjects themselves
        crop_lists = {file.resolve() for layout in layouts for file in layout.label_files}
        other_files = [Path(task.source) for task in self.tasks if not task.path.lower().endswith(IMAGE_SUFFIXES)]
        other_files = [file for file in other_files if file not in self.annotated.label_files]
        targets = (target for task in self.tasks for target in task.targets)
        only_crops = bool(layouts) and all(target.identity and target.box is None for target in targets)
        only_crops = only_crops and not any(map(_is_scene, heapq.nsmallest(_SAMPLED_IMAGE_COUNT, modified)))
        label_files = find_label_files(other_files, self._images, modified, only_crops)
        stale = [file for file in label_files if file.resolve() not in crop_lists]
        if self._source.is_dir() and modified:
            stale += self._find_unsupported_maps(other_files, modified)
            stale += find_depth_maps(self._images, modified)
        if stale:
            raise InputError(
                f"Files that appear to label images, and cannot be rewritten "
                f"({len(stale):,}): {format_truncated_list(stale)}. They would be wrong in the copy. "
                "Convert them to COCO, YOLO, VOC, labelme or lossless label maps "
                "named after their images, or leave them out with `exclude`."
            )

    def _find_unsupported_maps(self, other_files: list[Path], modified: set[Path]) -> list[Path]:
        """Return the label maps that cannot be rewritten for the `modified` images.

        These are their maps in a lossy or unsupported format and, if any of them has no map, the files that are named
        like a mask but match no image.
        """
        candidates = [file for file in other_files if file.name.lower().endswith(UNSUPPORTED_SUFFIXES)]
        candidates += [file for file in self._images if not file.name.lower().endswith(LOSSLESS_SUFFIXES)]
        directories = {file.parent for file in candidates}
        is_named = {path: has_label_map_name(path / "a", self._source) for path in directories}
        masks = {file for file in candidates if is_named[file.parent] or is_named_as_label_map(f"{file.stem}.png")}
        pairs = match_to_images(sorted(masks), (image for image in self._images if image not in masks))
        stale = [file for file, image in pairs.items() if image in modified and is_label_map(file, True)]
        if not modified <= self._label_maps.by_image.keys():
            stale += [file for file in self._label_maps.unmatched if has_label_map_name(file, self._source)]
        return stale

    def _add_external_files(self) -> None:
        """Add the data set's label tables, and the images that they name outside the source, to `_files`.

        Set `external_files` to those images. Any that is outside the source's root is copied below `external/`. Raises
        `InputError` if any is missing.
        """
        for layout in self._tree.layouts:
            table_directory = layout.root if layout.root.is_dir() else layout.root.parent
            for file in layout.label_files:
                self._files.setdefault(
                    (table_directory / file.name).relative_to(self._root).as_posix(), (str(file), [])
                )
        external_crops = defaultdict(list)
        for crop in self._tree.list_external_crops():
            external_crops[_resolve_parent(Path(crop.file))].append(crop)
        missing = [file for file in external_crops if not file.is_file()]
        if missing:
            raise InputError(
                f"{len(missing):,} listed crops do not exist: {format_truncated_list(missing)}. Restore them, "
                "or remove their rows."
            )
        self.external_files = list(external_crops)
        root = self._root.resolve()
        external_directories = {file.parent for file in external_crops if not file.is_relative_to(root)}
        # Directory names are kept, since they may determine a crop's split.
        common_parent = Path(os.path.commonpath(external_directories)).parent if external_directories else root
        external_name = _EXTERNAL_DIRECTORY
        while (self._root / external_name).exists():
            external_name += "_"
        for file, crops in external_crops.items():
            path = (
                Path(external_name, file.relative_to(common_parent))
                if file.parent in external_directories
                else file.relative_to(root)
            )
            self._files[path.as_posix()] = (str(file), crops)

    def _rewrite_tables(self) -> Iterator[tuple[str, bytes]]:
        """Yield the relative path and new bytes of each CSV file whose image paths must change to suit the output.

        An image that is not copied gets its absolute path. A file that cannot be parsed is skipped.
        """
        tables = [path for path, (file, _) in self._files.items() if is_table_file(file) and is_label_table(Path(file))]
        if not tables:
            return
        # Reversed, so that a file with several paths maps to its first.
        output_paths = {_resolve_parent(Path(file)): path for path, (file, _) in reversed(self._files.items())}
        for path in tables:

            def get_output_path(image: Path, table: str = path) -> str:
                output_path = output_paths.get(_resolve_parent(image))
                return (
                    Path(os.path.relpath(output_path, Path(table).parent)).as_posix()
                    if output_path
                    else str(image.absolute())
                )

            with suppress(InputError):  # the data set's own tables have been read already
                content = self._tree.take_table(Path(self._files[path][0])).rewrite_paths(get_output_path)
                if content:
                    yield path, content

    def _find_lists_with_source_path(self) -> list[str]:
        """Return the text files, other than `rewritten`, whose first 64 KiB contain the source's absolute path."""
        roots = {os.fsencode(root) + b"/" for root in (self._root.absolute(), self._root.resolve())}
        matches = []
        for path, (file, _) in self._files.items():
            if path.lower().endswith(_LIST_SUFFIXES) and path not in self.rewritten:
                with Path(file).open("rb") as stream:
                    header = stream.read(_HEADER_BYTES)
                if any(root in header for root in roots):
                    matches.append(file)
        return matches

    def _list_tasks(self) -> list[FileTask]:
        """Return a task for each file, and log the images that are not occluded, by reason.

        Raises `InputError` if the source has no images or lacks a requested split, if a name is not UTF-8, or if the
        name of the manifest or of the mask directory is taken.
        """
        options = self._options
        if COPY_MANIFEST in self._files:
            raise InputError(
                f"{self._source} has a file {COPY_MANIFEST}, which the copy's manifest would replace. "
                "Pass the directory of its images."
            )
        mask_directory = next((name for name in COPY_MASK_DIRECTORIES if not (self._root / name).exists()), None)
        if options.masks and not mask_directory:
            raise InputError(
                f"{self._source} already has {COPY_MASK_DIRECTORIES[-1]}, the directory for masks. Pass `masks=False`."
            )
        tasks = []
        mask_names: set[str] = set()
        skipped: dict[SkipReason, list[str]] = defaultdict(list)
        has_images = False
        present_splits: set[str] = set()
        label_files = set(map(str, self.annotated.label_files))
        for path, (file, crops) in self._files.items():
            if path != path.encode(errors="replace").decode():
                raise InputError(f"The name of {file} is not valid UTF-8, so the manifest cannot list it. Rename it.")
            candidates = self._filter_crops(path, file, crops, skipped)
            if candidates:
                has_images = True
            image = self.annotated.images.get(Path(file)) if self.annotated.images else None
            crop_splits = [(crop, self._get_splits(crop, path, image)) for crop in candidates]
            present_splits.update(split for _, splits in crop_splits for split in splits)
            selected = [pair for pair in crop_splits if options.splits is None or set(options.splits) & set(pair[1])]
            targets = self._create_targets(selected, path, image, skipped) if selected else []
            mask = None
            if targets and options.masks:
                mask = f"{mask_directory}/{path.rpartition('.')[0]}.png"
                while mask.casefold() in mask_names:  # a.jpg and a.png
                    mask += ".png"
                mask_names.add(mask.casefold())
            is_label_file = bool(label_files) and str(Path(file)) in label_files
            tasks.append(FileTask(file, path, mask, targets, image if targets else None, is_label_file))
        for split in (options.splits or []) if has_images else []:
            if split not in present_splits:
                raise InputError(
                    f"{self._source} has no split {split!r}. {suggest_choice(split, sorted(present_splits))}"
                )
        if self._label_maps.unmatched:
            skipped[_LABEL_MAPS] = list(map(str, self._label_maps.unmatched))
        shared_queries = self._tree.list_shared_queries() if options.queries_only else []
        if shared_queries:
            skipped[_QUERIES_IN_GALLERY] = [str(crop.path) for crop in shared_queries]
        absolute_lists = self._find_lists_with_source_path()
        if absolute_lists:
            skipped[_ABSOLUTE_PATHS] = absolute_lists
        if has_images:
            for problem in self._tree.problems:
                logger.warning(f"{problem} Until then, only directories such as test/ get held-out cut-outs.")
        for skip_reason, files in skipped.items():
            logger.warning(skip_reason.describe(files))
        if not has_images:
            scope = "a data set's queries, or a directory named query or probe, in " if options.queries_only else ""
            problems = " ".join(self._tree.problems)
            raise InputError(
                f"Found no images ({', '.join(IMAGE_SUFFIXES)}) in {scope}{self._source}. {problems}".strip()
            )
        return tasks

    def _filter_crops(
        self, path: str, file: str, crops: list[Crop], skipped: dict[SkipReason, list[str]]
    ) -> list[Crop]:
        """Return those `crops` of `file`, at `path` in the copy, that can be occluded.

        A label map has none, and `queries_only` keeps only queries. Files of an unsupported format and unusable boxes
        are dropped and added to `skipped`, under the reason.
        """
        if path.lower().endswith(UNSUPPORTED_SUFFIXES):
            skipped[_UNSUPPORTED_FORMAT].append(file)
            return []
        candidates = [crop for crop in crops if not self._options.queries_only or self._is_query(crop, path)]
        if path in self._map_files:
            return []
        unusable = list(filter(_is_unusable_box, candidates))
        if unusable:
            skipped[_UNUSABLE_BOXES] += [str(crop.path) for crop in unusable]
        return [crop for crop in candidates if crop not in unusable]

    def _is_query(self, crop: Crop, path: str) -> bool:
        """Return whether `crop` is a re-ID query or, outside a data set, its `path` is below `query` or `probe`."""
        if crop.role != "unsplit" or self._tree.layouts:
            return crop.role == "query"
        directory_names = (make_absolute(self._root).name, *path.split("/")[:-1])
        return any(ROLES.get(name.lower()) == "query" for name in directory_names)

    def _is_label_map(self, path: str) -> bool:
        """Return whether the relative `path` is a segmentation mask. A re-ID crop is one only if it is so named."""
        if not path.lower().endswith(LOSSLESS_SUFFIXES):
            return False
        file = Path(self._files[path][0])
        is_crop = not has_label_map_name(file, self._source) and self._tree.is_labeled(file.parent, file.name)
        return not is_crop and detect_label_map(file, self._source)

    def _is_sampled(self, crop: Crop, path: str) -> bool:
        """Whether `crop` is occluded, with probability `p`. This depends only on the seed and the crop's name."""
        p = self._options.p
        name = ImageBox(path, crop.box) if crop.box else path
        return p == 1 or create_keyed_rng(self._options.seed, f"chance {name}").random() < p

    def _get_splits(self, crop: Crop, path: str, image: AnnotatedImage | None) -> list[Role]:
        """Return the splits of `crop`, such as ["train"]. Its file is at the relative `path`, with the labels `image`.

        Those that YOLO, COCO or list files declare have priority over the crop's `role` and its directory names. With
        `queries_only`, the fallback is "query".
        """
        declared = self._yolo_splits.get(path, set()) | (
            self.annotated.splits.get(image.path, set()) if image else set()
        )
        if declared - {"unsplit"}:
            return sorted(declared)
        if image and image.sources and crop.role == "unsplit":
            named = filter(None, map(parse_split_name, reversed(path.split("/")[:-1])))
            return [next(named, crop.role)]
        return ["query" if self._options.queries_only else crop.role]

    def _create_targets(
        self,
        crops: list[tuple[Crop, list[Role]]],
        path: str,
        image: AnnotatedImage | None,
        skipped: dict[SkipReason, list[str]],
    ) -> list[PasteTarget]:
        """Return the regions to occlude in the file `path`, given its `crops`, each paired with its splits.

        An annotated scene is one target. Otherwise each crop is a target with probability `p`. A file with no instance
        or an ambiguous orientation has none, and is added to `skipped`.
        """
        file = self._files[path][0]
        crop, splits = crops[0]
        # A re-ID crop is one subject, even if it has a label map. Scenes in train/<city>/ have the same layout.
        has_identity = bool(crop.identity and self._tree.layouts) and not (image and _is_scene(image.path))
        is_crop = self._options.subjects is None and (self._options.queries_only or has_identity)
        is_frame = self.annotated.has_object_labels or (bool(self.annotated.images) and not is_crop)
        if is_frame and not (image and image.has_instances):
            skipped[_UNANNOTATED].append(file)
            return []
        if image and image.has_ambiguous_orientation():
            skipped[_AMBIGUOUS_ORIENTATION].append(file)
            return []
        if is_frame:  # `p` is applied later, to each instance
            return [PasteTarget(None, None, self._is_held_out(crop, splits), None, splits, is_frame)]
        return [
            PasteTarget(
                crop.box,
                crop.identity or None,
                self._is_held_out(crop, splits),
                self._select_bystander_path(crop, path),
                splits,
            )
            for crop, splits in crops
            if self._is_sampled(crop, path)
        ]

    def _is_held_out(self, crop: Crop, splits: list[Role]) -> bool:
        """Return whether `crop`, which is in `splits`, gets the occluders that the library withholds from training.

        The option `held_out` decides if it is set. Otherwise test data gets them.
        """
        if self._options.held_out is not None:
            return self._options.held_out
        return crop.role in TEST_ROLES or all(split in TEST_ROLES for split in splits)

    def _select_bystander_path(self, crop: Crop, path: str) -> str | ImageBox | None:
        """Return the path of another identity's crop in the same split, from which to paste a pedestrian on `crop`.

        It is the next one in a ring ordered by a hash of the seed and each relative `path`, so adding a file changes
        few choices. Returns None if `crop` has no identity, or the next 8 crops all have its identity.
        """
        ring = self._bystander_rings[crop.role, crop.is_trainable] if crop.identity else []
        start = bisect(ring, self._compute_ring_key(crop, path), key=itemgetter(0))
        following = (ring[(start + step) % len(ring)][1] for step in range(min(len(ring), _MAX_BYSTANDER_CANDIDATES)))
        return next((candidate.path for candidate in following if candidate.identity != crop.identity), None)

    def _compute_ring_key(self, crop: Crop, path: str) -> bytes:
        """Return a pseudo-random sort key for `crop`: the SHA-256 of the seed, the relative `path` and its box."""
        return hashlib.sha256(os.fsencode(f"{self._options.seed} {path} {crop.box}")).digest()


def _is_scene(file: Path) -> bool:
    """Return whether the image `file` has the size of a whole scene rather than a crop; False if it is unreadable."""
    with suppress(InputError):  # the file's own task reports the error
        return is_whole_scene(*read_header(file).upright_size)
    return False


def _is_unusable_box(crop: Crop) -> bool:
    """Whether `crop` is a box that has the junk identity, is too small to occlude, or lies outside its image.

    A whole image is never unusable. Raises `InputError` if the box's file is unreadable.
    """
    if crop.box is None:
        return False
    try:
        return crop.identity == JUNK_IDENTITY or min(read_header(crop.path).upright_size) < MIN_IMAGE_SIDE
    except InputError:
        read_header(crop.file)  # a file that cannot be read still stops the copy
        return True


def _resolve_parent(file: Path) -> Path:
    """Resolve the symbolic links in the directory of `file`. A link to a file keeps its own name."""
    return file.parent.resolve() / file.name
