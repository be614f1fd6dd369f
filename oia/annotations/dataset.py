"""The annotated images among a directory's files."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from fcformer_io.annotations.coco_writer import CocoLabels
from fcformer_io.annotations.label_maps import LabelMapMatches
from fcformer_io.annotations.voc import VocLabels, mark_class_present
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.reid.names import Role
from oia.annotations.annotated_image import AnnotatedImage, Subjects
from oia.annotations.class_mapping import get_default_height, match_subjects
from oia.annotations.discovery import LabelFiles
from oia.annotations.splits import iter_listed_splits, parse_split_name
from oia.frames.frame_paster import SubjectLabels, parse_subject_heights
from oia.planning.bystanders import BYSTANDER
from oia.rendering.crop_paster import CropPaster
from oil.classes import ClassTable
from oil.library import Library

_VOC_CLASS_LIST = re.compile(r"(.+)_(train|val|trainval|test)\.txt")


class AnnotatedDataset:
    """Reads the label files among `files`, which are below `root`, and groups their labels and `label_maps` by image.

    Raises `InputError` if `subjects`, the classes to occlude, is set but matches no labeled instance.

    Attributes:
        images: Each image that any label file or label map describes, by its path.
        label_files: The label files and label maps of those images.
        has_object_labels: Whether any image has instance labels, and not only label maps.
        splits: By image path: its splits, from COCO file names and image lists such as train.txt.
    """

    def __init__(
        self,
        root: Path,
        files: Collection[Path],
        images: Collection[Path],
        label_maps: LabelMapMatches,
        library: Library,
        subjects: SubjectLabels,
    ) -> None:
        self._table = ClassTable(known=library.classes)
        self._library_classes = {entry.category for entry in library.entries}
        label_files = LabelFiles(root, files, images, self._table)
        sources = label_files.sources
        self._coco_writers = label_files.coco_writers
        self._sources = [source for members in sources.values() for source in members]
        self._mappings = list({id(source.classes): source.classes for source in self._sources}.values())
        self._label_maps = [label_map for members in label_maps.by_image.values() for label_map in members]
        self.has_object_labels = bool(sources)
        if subjects is not None and not sources and not self._label_maps:
            raise InputError(
                f"`subjects` names classes, but {root} has no COCO, YOLO, VOC or labelme labels or label maps."
            )
        selection = self._select_subjects(subjects)
        self.images = {
            path: AnnotatedImage(path, sources.get(path, []), label_maps.by_image.get(path, []), selection)
            for path in (*sources, *label_maps.by_image)
        }
        self.label_files = {source.labels.file for source in self._sources} | {item.file for item in self._label_maps}
        self.splits: dict[Path, set[Role]] = defaultdict(set)
        coco_splits: dict[Path, Role] = {
            writer.file: parse_split_name(writer.file.stem) or "unsplit" for writer in self._coco_writers
        }
        for path, members in sources.items():
            self.splits[path] |= {coco_splits[item.labels.file] for item in members if item.labels.file in coco_splits}
        for path, role in iter_listed_splits(files, self.images) if self.images else ():
            self.splits[path] = self.splits[path] - {"unsplit"} | {role}
        has_voc = any(isinstance(source.labels, VocLabels) for source in self._sources)
        self._voc_lists = [file for file in files if file.parent.parts[-2:] == ("ImageSets", "Main")] if has_voc else []

    def check_pasteable(self, paster: CropPaster) -> None:
        """Raise `InputError` if the library of `paster` has only occluders that this data set cannot label correctly.

        Those are of a class for which it has only a subclass, such as "taxi" for "car".
        """
        for mapping in self._mappings:
            try:
                paster.planner.exclude_classes({BYSTANDER, *mapping.ambiguous})
            except InputError as error:
                if mapping.ambiguous:
                    raise InputError(
                        f"Nothing is left to paste: the data set labels only a subclass of "
                        f"{', '.join(sorted(mapping.ambiguous))}, so a pasted one could get no true label. "
                        "Use a library, or `classes`, with other classes too."
                    ) from error

    def describe(self, amodal: bool) -> str:
        """Return a log message: which pasted classes are labeled or excluded, and the label maps' fill values."""
        pairs = {
            (library_class, mapping.names[category_id])
            for mapping in self._mappings
            for library_class, category_id in mapping.category_ids.items()
            if library_class in self._library_classes
        }
        labeled = [name if name == category else f"{name} as {category}" for name, category in sorted(pairs)]
        ambiguous = {name for mapping in self._mappings for name in mapping.ambiguous} & self._library_classes
        fill_values = sorted({label_map.fill_value for label_map in self._label_maps})
        sentences = []
        if labeled:
            sentences.append(f"Pasted objects of these classes are labeled, and others are not: {', '.join(labeled)}.")
        elif self._sources:
            sentences.append("Pasted objects are unlabeled, since the data set names none of their classes.")
        if ambiguous:
            sentences.append(f"Not pasted, since the data set labels only a subclass: {', '.join(sorted(ambiguous))}.")
        if fill_values:
            values = " or ".join(map(str, fill_values))
            sentences.append("Label maps are amodal." if amodal else f"Occluded pixels are {values} in the label maps.")
        return " ".join(sentences)

    def iter_dataset_files(
        self, patches: Mapping[Path, Mapping[Path, bytes]], pasted_classes: Mapping[Path, set[str]]
    ) -> Iterator[tuple[Path, bytes]]:
        """Yield the path and new content of each changed file that labels many images: COCO files and VOC class lists.

        Args:
            patches: For each occluded image, the result of `CocoLabels.encode_edit` by COCO file.
            pasted_classes: For each occluded image, the classes of the occluders on it.
        """
        by_file: dict[Path, list[tuple[CocoLabels, bytes]]] = defaultdict(list)
        stems: dict[str, set[str]] = defaultdict(set)
        for path, contents in patches.items():
            for labels, classes, _ in self.images[path].sources:
                if isinstance(labels, CocoLabels):
                    by_file[labels.file].append((labels, contents[labels.file]))
                elif isinstance(labels, VocLabels):
                    for name in pasted_classes[path] & classes.category_ids.keys():
                        stems[str(classes.category_ids[name])].add(labels.file.stem)
        for writer in self._coco_writers:
            if writer.file in by_file:
                yield writer.file, writer.encode_file(by_file[writer.file])
        for file in self._voc_lists:
            match = _VOC_CLASS_LIST.fullmatch(file.name)
            if match and match[1] in stems:
                yield file, mark_class_present(file.read_bytes(), stems[match[1]])

    def _select_subjects(self, subjects: SubjectLabels) -> Subjects:
        """Resolve `subjects` to the data set's class names and their heights. None selects every class.

        Raises:
            InputError: A name matches no class, or the selected classes have no instance.
        """
        names = {name for mapping in self._mappings for name in mapping.names.values()}
        requested = parse_subject_heights(subjects, default=None)
        if requested is None:
            return Subjects({name: get_default_height(name, self._table) for name in names}, False)
        present = {
            classes.names.get(category_id, str(category_id))
            for labels, classes, _ in self._sources
            for category_id in labels.category_ids
        }
        if not self._sources:
            present = self._find_label_map_values([str(label) for label in requested])
        heights = match_subjects(requested, names | present, self._table)
        if present.isdisjoint(heights):
            raise InputError(
                f"`subjects` {list(requested)} matches no instance, so nothing would be pasted. "
                f"The annotations have instances of: {format_truncated_list(sorted(present), 60) or 'no class'}."
            )
        return Subjects(heights, True)

    def _find_label_map_values(self, labels: list[str]) -> set[str]:
        """Return the pixel values of the label maps, as strings. Reading stops once they include all `labels`."""
        values: set[str] = set()
        for label_map in self._label_maps:
            values |= set(map(str, label_map.find_values()))
            if values.issuperset(labels):
                break
        return values
