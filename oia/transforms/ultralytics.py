"""`UltralyticsOcclude`: `Occlude` as a training transform of Ultralytics YOLO. It does not import Ultralytics."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from fcformer_io.annotations.polygons import join_rings
from fcformer_io.errors import InputError
from oia.annotations.class_mapping import get_default_height, map_classes, match_subjects
from oia.annotations.contours import extract_polygons
from oia.frames.frame import Frame
from oia.frames.frame_paster import FramePaster
from oia.frames.labels import FrameObject, Instance, mark_occluded_keypoints, to_corners
from oia.transforms.occlude import Occlude
from oil.classes import ClassTable
from oil.region import Region

_TASKS = ("detect", "segment", "pose", "obb")
_PIPELINE_INDEX = 1
"""After the mosaic and the affine transform, which set the subjects' scale, and before color changes and flips."""
_PADDING_COLOR = np.full(3, 114)
_MIN_PADDING_KERNEL = np.ones((3, 3), np.uint8)


class UltralyticsOcclude:
    """Occlude the instances of Ultralytics' training samples, and update their boxes, polygons and keypoints.

    Every sample of every epoch gets new occluders. The `subjects` of `occlude` may be class names. Unless it has
    `class_ids`, a pasted object of a class that the data set labels becomes a new instance. For poses, such objects are
    not pasted, since they have no keypoints. Occluders are cut off at the gray padding of a letterbox or a mosaic.

    A subject or a label of `class_ids` that the data set lacks raises `InputError`: here if `names` is specified, and
    with `attach` before the first batch is loaded.

    Args:
        occlude: The library and the settings.
        names: The data set's class names, by index. `attach` takes them from the trainer instead.
        task: "detect", "segment", "pose" or "obb". `attach` takes it from the trainer instead.

    Example:
        >>> oia.UltralyticsOcclude(oia.Occlude(p=0.3, subjects=["person"])).attach(model)
        >>> model.train(data="coco8.yaml")
    """

    def __init__(self, occlude: Occlude, names: Mapping[int, str] | Sequence[str] = (), task: str = "detect") -> None:
        if task not in _TASKS:
            raise InputError(f"`task` must be one of {', '.join(_TASKS)}, got {task!r}.")
        self.occlude = occlude
        self.names = dict(names if isinstance(names, Mapping) else enumerate(names))
        self.task = task
        if self.names:
            _ = self._paster.planner  # validates the settings here instead of in a loader's worker

    def __repr__(self) -> str:
        return f"UltralyticsOcclude({self.occlude!r})"

    def attach(self, model: Any) -> None:
        """Make `train` of `model`, an `ultralytics.YOLO`, apply this transform. Validation images are not occluded."""
        model.add_callback("on_train_epoch_start", self._attach_to_trainer)

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        """Occlude `sample` and return it. As in Ultralytics' own transforms, its entries are replaced in place.

        It has "img", uint8 [H, W, 3] in BGR or [H, W, 1]; "cls", float32 [N, 1]; and "instances", an `Instances`.
        Another channel count raises `InputError`. Boxes are converted to XYXY pixels even if nothing is pasted.
        """
        height, width, channel_count = sample["img"].shape
        if channel_count not in (1, 3):
            raise InputError(f"UltralyticsOcclude expected an image with 1 or 3 channels, got {channel_count}.")
        instances = sample["instances"]
        instances.convert_bbox("xyxy")
        instances.denormalize(width, height)
        image = cv2.cvtColor(sample["img"], cv2.COLOR_BGR2RGB if channel_count == 3 else cv2.COLOR_GRAY2RGB)
        frame = Frame(image[None], self._read_instances(sample, height, width), content_mask=_find_content(image))
        self._paster.paste([frame], self.occlude.rng, self.occlude.p)
        if frame.pastes:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR if channel_count == 3 else cv2.COLOR_RGB2GRAY)
            sample["img"] = image.reshape(height, width, channel_count)
            self._update_labels(sample, frame)
        return sample

    @functools.cached_property
    def _paster(self) -> FramePaster:
        """The paster of `occlude`, with its subjects and the labels of pasted objects resolved by `names`.

        A subject without a height gets its class's default. For poses, the classes that the data set labels are not
        pasted. Raises `InputError` for a subject, or a label of `class_ids`, that is not in `names`.
        """
        table = ClassTable(known=self.occlude.library.classes)
        subjects = self.occlude.subjects
        heights: dict[Any, float | None] | None = None
        if self.names:
            heights = {index: get_default_height(name, table) for index, name in self.names.items()}
        if subjects is not None:
            heights = {}
            for label, meters in subjects.items():
                if isinstance(label, str):
                    matches = match_subjects({label: meters}, set(self.names.values()), table)
                    heights |= {index: matches[name] for index, name in self.names.items() if name in matches}
                elif self.names and label not in self.names:
                    raise InputError(f"`subjects` contains {label!r}, which is not among the classes {self.names}.")
                else:
                    heights[label] = meters or get_default_height(self.names.get(label, ""), table)
        names: dict[Any, str] = self.names
        mapping = map_classes(dict(names), table)
        class_ids = self.occlude.class_ids
        if class_ids is not None:
            if self.names and not set(class_ids.values()) <= self.names.keys():
                raise InputError(f"`class_ids` is {class_ids}, but its labels must be among the classes {self.names}.")
            mapping = mapping._replace(category_ids=class_ids, ambiguous=set())
        if self.task == "pose":
            labeled_classes = {table.find_class_name(name) or name for name in mapping.category_ids}
            return self.occlude.create_frame_paster(heights, {}, mapping.ambiguous | labeled_classes)
        return self.occlude.create_frame_paster(heights, mapping.category_ids, mapping.ambiguous)

    def _attach_to_trainer(self, trainer: Any) -> None:
        """Insert a transform for the classes and task of `trainer` into its training data set, unless it has one.

        This runs before each epoch, because the trainer replaces the data set after running out of memory. It restarts
        the loader's workers, and raises `InputError` for an unsupported task, or for `single_cls` without `class_ids`.
        """
        dataset = trainer.train_loader.dataset
        if "build_transforms" in vars(dataset):
            return
        if trainer.args.single_cls and self.occlude.class_ids is None:
            raise InputError(
                "With single_cls=True, the data set's class names are unknown. Pass `class_ids` to Occlude, with the "
                "label 0 for each class that the data set labels, as in `class_ids={'pedestrian': 0}`."
            )
        names = trainer.data["names"]
        if trainer.args.classes is not None and not trainer.args.single_cls:  # which relabels every class as 0
            names = {index: names[index] for index in np.ravel(trainer.args.classes).tolist()}
        transform = UltralyticsOcclude(self.occlude, names, trainer.args.task)
        # Closing the mosaic for the last epochs builds the transforms again.
        dataset.build_transforms = functools.partial(transform._build_transforms, dataset.build_transforms)
        dataset.transforms.insert(_PIPELINE_INDEX, transform)
        trainer.train_loader.reset()  # running workers have a copy of the previous transforms

    def _build_transforms(self, build_transforms: Callable[..., Any], hyp: Any) -> Any:
        """Call a data set's own `build_transforms` with the hyperparameters `hyp`, and insert this transform.

        Returns the resulting Ultralytics `Compose`.
        """
        transforms = build_transforms(hyp)
        transforms.insert(_PIPELINE_INDEX, self)
        return transforms

    def _read_instances(self, sample: dict[str, Any], height: int, width: int) -> list[Instance]:
        """Convert the labels of `sample`, which are in pixels of an image of `height` x `width`, to instances.

        Polygons become rotated boxes for "obb", and masks for the other tasks.
        """
        labels = sample["cls"].ravel().astype(int).tolist()
        boxes = sample["instances"].bboxes.astype(float)
        polygons = sample["instances"].segments
        if not len(polygons):
            return list(map(Instance, labels, boxes))
        if self.task == "obb":
            corners = (cv2.boxPoints(cv2.minAreaRect(polygon)).astype(float) for polygon in polygons.astype(np.float32))
            return list(map(Instance, labels, corners))
        return list(map(Instance, labels, boxes, (_fill_polygon(polygon, height, width) for polygon in polygons)))

    def _update_labels(self, sample: dict[str, Any], frame: Frame) -> None:
        """Replace the labels of `sample` with those after the pastes on `frame`, followed by the new instances'.

        Unless `amodal` is set, boxes and polygons shrink to their visible parts, and a fully occluded instance is
        removed. Occluded keypoints get the flag 1.
        """
        instances = sample["instances"]
        added_objects = frame.added_objects
        amodal = self.occlude.label_options.amodal

        def append_rows(values: np.ndarray) -> np.ndarray:
            return np.concatenate([values, np.zeros((len(added_objects), *values.shape[1:]), values.dtype)])

        labels = append_rows(sample["cls"])
        boxes = append_rows(instances.bboxes)
        polygons = append_rows(instances.segments) if len(instances.segments) else None
        is_kept = np.ones(len(labels), bool)
        for row, obj in enumerate(frame.original_objects + added_objects):
            if row < len(frame.original_objects) and (amodal or not obj.is_occluded):
                continue
            if not obj.visible_area:
                is_kept[row] = False
                continue
            corners = to_corners(obj.instance.box if amodal else obj.compute_visible_box())
            labels[row] = obj.instance.label
            boxes[row] = np.concatenate([corners.min(axis=0), corners.max(axis=0)])
            if polygons is not None:
                contour = _extract_contour(obj, amodal) if obj.instance.mask else corners
                # All polygons have one vertex count. Repeated vertices do not change a polygon's area.
                polygons[row] = contour[np.linspace(0, len(contour) - 1, polygons.shape[1]).round().astype(int)]
        keypoints = instances.keypoints
        if keypoints is not None:
            keypoints = append_rows(mark_occluded_keypoints(keypoints, frame.is_occluded_at(keypoints)))[is_kept]
        sample["cls"] = labels[is_kept]
        instances.update(boxes[is_kept], None if polygons is None else polygons[is_kept], keypoints)


def _find_content(image: np.ndarray) -> np.ndarray | None:
    """Return bool [H, W], false on the padding of `image`, uint8 [H, W, 3]; or None if it has no padding.

    A sample does not record where its padding is. It is taken to be the areas of the padding's gray that are at least
    3 x 3 pixels and reach the image's border.
    """
    is_gray = cv2.inRange(image, _PADDING_COLOR, _PADDING_COLOR)
    # The added border joins all such areas, so that one flood fill finds them, and keeps thin strips along the edge.
    bordered = cv2.copyMakeBorder(is_gray, 2, 2, 2, 2, cv2.BORDER_CONSTANT, value=(255,))
    bordered = cv2.morphologyEx(bordered, cv2.MORPH_OPEN, _MIN_PADDING_KERNEL)
    filled_area = cv2.floodFill(bordered, None, (0, 0), (1,))[0]
    return None if filled_area == bordered.size - is_gray.size else bordered[2:-2, 2:-2] != 1


def _fill_polygon(polygon: np.ndarray, height: int, width: int) -> Region:
    """Rasterize `polygon`, float [n, 2] as x and y, within an image of `height` x `width`, as Ultralytics does."""
    vertices = polygon.clip(0, (width - 1, height - 1)).astype(np.int32)
    left, top, box_width, box_height = cv2.boundingRect(vertices)
    mask = np.zeros((box_height, box_width), np.uint8)
    cv2.fillPoly(mask, [vertices], (1,), offset=(-left, -top))
    return Region(mask, top, left)


def _extract_contour(obj: FrameObject, amodal: bool) -> np.ndarray:
    """Return one polygon, int [n, 2], around all visible components of `obj`, or the whole object if `amodal`."""
    return join_rings(extract_polygons(obj.get_label_region(amodal)))
