"""`Occlude`: occlusion augmentation by copy-paste, as a torchvision v2 transform."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fcformer_io.errors import InputError
from fcformer_io.logs import logger
from fcformer_io.reid import normalize_identity
from fcformer_io.torch.devices import copy_to_device
from oia.frames.frame_paster import FramePaster, SubjectLabels, is_whole_scene, parse_subject_heights
from oia.frames.samples import find_image_paths
from oia.planning.bystanders import BYSTANDER_INDEX, BystanderBuffer, sample_bystander_indices
from oia.planning.placement import DEFAULT_BYSTANDERS, DEFAULT_MIN_SUBJECT_AREA, DEFAULT_SURFACES, Placement, Rule
from oia.planning.planner import UNUSED, Plan, move_unused_offscreen
from oia.rendering.batch import paste_layers
from oia.rendering.crop_paster import CropPaster, Paste
from oia.rendering.harmonization import measure_scene
from oia.transforms.base import CallState, PairTransform, to_identity_list
from oia.transforms.sample_adapter import LabelOptions, RecordedFrame, SamplePaster
from oil.library import Library, resolve_library


class RecordedPastes(NamedTuple):
    """The result of `Occlude.record` without a target."""

    images: Any
    """The occluded images, in the input's type."""
    mask: Tensor
    """float32 [N, 1, H, W] in [0, 1], where 1 is occluded."""
    pastes: list[list[Paste]]
    """Each image's pastes, farthest first. The list is empty for an image that was not selected."""


_MISSING_TARGET_WARNING = (
    "The image looks like a whole scene, but Occlude treats an image without a target as one subject. To occlude its "
    "instances, pass their boxes: occlude(image, {'boxes': tv_tensors.BoundingBoxes(...)})."
)
_MISSING_CLASS_IDS_WARNING = (
    "`class_ids` is not set, so Occlude leaves pasted objects unlabeled and pastes no pedestrians. Map the classes "
    "that your data set labels, as in `class_ids={'pedestrian': 1, 'car': 3}`, or pass `class_ids={}` if it has none."
)


class Occlude(PairTransform):
    """Occlude part of an image with an object, a surface or a bystander, at realistic scale and in perspective.

    The input is an RGB image, batch or list: PIL, numpy [..., H, W, 3], or a tensor [..., 3, H, W] on any device; uint8
    or float in [0, 1]. The result is a copy of the same type, with occluders sampled independently for each image.
    Pass the identity in each image as `people`, so that none is occluded by a part of its own crops.

    An image without a target is treated as one subject's crop. With a target that has `tv_tensors.BoundingBoxes` or
    masks, each instance is a subject, and the returned boxes, masks, keypoints and areas are updated.

    Args:
        library: An `oil.Library`, its path, or "builtin" for the generated one. The default is `data/library.oil` if
            that exists, and otherwise "builtin".
        p: The probability of occluding each image or, with a target, each instance.
        coverage: The fraction of the subject to occlude, or a range. It is sampled from the part of the range that the
            occluder can reach. The default is (0.05, 0.7), or (0.1, 0.7) with `rule="box"`.
        seed: The random seed. By default it comes from torch's generator.
        rule: With "hidden", `coverage` is the fraction of occluded pixels. "box" is the FCFormer paper's rule: only
            objects are pasted, and `coverage` is the area of the object's box.
        occluders: The number of occluders that together make up the coverage, or a range.
        surfaces: The fraction of the pastes other than bystanders that are surfaces, such as walls, pillars and hedges.
        bystanders: The fraction of the pastes that are the person in another upright crop. That crop is from the batch
            or, for a single image on the CPU, from a previous call.
        classes: The only classes to paste. "bystander" is one of the names.
        class_weights: A multiplier of the sampling probability, by class name.
        region: The part of the subject to occlude, regardless of the class's placement prior: "head", "torso", "legs",
            "left" or "right".
        realism: Whether to harmonize the occluder's blur, edge and lighting with the image.
        same_on_batch: Whether a call's pastes all use the same occluders at the same position (the paper's Table VI).
        clip: Whether a list, or the last axis before an image's own, is time. A clip's frames get the same occluders.
            A `tv_tensors.Video` is always a clip.
        max_value: The value of white in float images: 1 or 255.
        held_out: Whether to paste only the cut-outs that are held out from training.
        subjects: The labels of the instances that may be occluded; by default all. A dict also gives each label's
            height in meters, which is otherwise that of a standing person.
        min_subject_area: The area in pixels below which an instance is never occluded.
        class_ids: The label that a pasted object gets as a new instance, by class name.
        amodal: Whether boxes, masks and areas keep their occluded parts.
        ignore: The value of occluded pixels in a semantic mask.

    Example:
        >>> augment = v2.Compose([v2.Resize((256, 128)), oia.Occlude(), v2.ToImage()])
    """

    _updates_labels = True

    def __init__(
        self,
        library: Library | str | os.PathLike[str] | None = None,
        p: float = 0.5,
        coverage: float | tuple[float, float] | None = None,
        seed: int | None = None,
        *,
        rule: Rule = "hidden",
        occluders: int | tuple[int, int] = 1,
        surfaces: float = DEFAULT_SURFACES,
        bystanders: float = DEFAULT_BYSTANDERS,
        classes: Iterable[str] | None = None,
        class_weights: Mapping[str, float] | None = None,
        region: str | None = None,
        realism: bool = True,
        same_on_batch: bool = False,
        clip: bool = False,
        max_value: float = 1,
        held_out: bool = False,
        subjects: SubjectLabels = None,
        min_subject_area: int = DEFAULT_MIN_SUBJECT_AREA,
        class_ids: Mapping[str, Any] | None = None,
        amodal: bool = False,
        ignore: int = 255,
    ) -> None:
        super().__init__(p, seed, max_value, clip)
        placement = Placement(
            coverage=coverage,
            rule=rule,
            occluders=occluders,
            surfaces=surfaces,
            bystanders=bystanders,
            classes=classes,
            class_weights=class_weights or {},
            region=region,
            held_out=held_out,
            min_subject_area=min_subject_area,
        )
        self.subjects = parse_subject_heights(subjects, default=None)
        self.class_ids = None if class_ids is None else dict(class_ids)
        self.library = resolve_library(library)
        self.same_on_batch = same_on_batch
        self._paster = CropPaster(self.library, placement, realism)
        self._bystander_buffer = BystanderBuffer()
        self._library_pixels_by_device: dict[torch.device, Tensor] = {}
        self._frame_paster = self.create_frame_paster(self.subjects, class_ids or {})
        if self.subjects == {}:
            raise InputError("`subjects` is empty, so no instance would be occluded. Omit it to select all labels.")
        self.label_options = LabelOptions(amodal, operator.index(ignore))
        self._unlogged_warnings = {_MISSING_TARGET_WARNING}
        if class_ids is None:
            self._unlogged_warnings.add(_MISSING_CLASS_IDS_WARNING)

    @property
    def settings(self) -> dict[str, Any]:
        """The validated keyword arguments, other than `library` and `p`."""
        return {
            **vars(self._paster.planner.placement),
            "seed": self._random.specified_seed,
            "realism": self._paster.realism,
            "same_on_batch": self.same_on_batch,
            "clip": self.clip,
            "max_value": self.max_value,
            "subjects": self.subjects,
            "class_ids": self.class_ids,
            **self.label_options._asdict(),
        }

    def extra_repr(self) -> str:
        """Format every argument for `repr`."""
        arguments = {"library": str(self.library.path), "p": self.p} | self.settings
        return ", ".join(f"{name}={value!r}" for name, value in arguments.items())

    def create_frame_paster(
        self, subjects: SubjectLabels, class_ids: Mapping[str, Any], excluded_classes: Iterable[str] = ()
    ) -> FramePaster:
        """Create a paster for whole frames with this transform's library and placement, but other label settings.

        Args:
            subjects: The labels of the instances to occlude, or a mapping from each to its height in meters. None
                selects all.
            class_ids: The label that a pasted object gets as a new instance, by class name.
            excluded_classes: The names of classes that must not be pasted.
        """
        return FramePaster(self._paster, subjects, class_ids, excluded_classes)

    @overload
    def record(self, images: Any, *, people: Any = None) -> RecordedPastes: ...
    @overload
    def record(self, images: Any, target: Any, *, people: Any = None) -> RecordedFrame: ...
    def record(self, images: Any, target: Any = None, *, people: Any = None) -> RecordedPastes | RecordedFrame:
        """Occlude `images` with probability `p`, and also return the mask and each paste's class, box and coverage.

        Args:
            images: An RGB image, clip, batch or list, as for a call of the transform.
            target: Boxes or masks. The result then also has the updated target, each instance's visible fraction, and
                the occluded keypoints.
            people: The identity in each image or clip.
        """
        call: Any = CallState(self.p, with_mask=True, with_pastes=True)
        target, identities = self._resolve_target(images, target, people)
        if target is None:
            occluded = self._run(images, call, identities)
            return RecordedPastes(occluded, call.mask, call.pastes)
        sample_paster = self._attach_sample_paster((images, target), call, identities)
        return sample_paster.build_record(self._run(sample_paster.images, call), call)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the cached copies of the library's pixels on each device."""
        state: Any = super().__getstate__()
        return state | {"_library_pixels_by_device": {}}

    def _run_on_sample(self, sample: Any, call: CallState, identities: Any) -> Any:
        """Return a copy of `sample` with its instances occluded, and its boxes, masks and keypoints updated."""
        sample_paster = self._attach_sample_paster(sample, call, identities)
        return sample_paster.build_sample(self._run(sample_paster.images, call))

    def _attach_sample_paster(self, sample: Any, call: CallState, identities: Any) -> SamplePaster:
        """Return a paster for `sample`, which has spatial labels, and make `call` paste with it instead of on crops.

        No cut-out that was mined from one of `identities` is pasted. Warns once if `class_ids` is unset. Raises
        `InputError` with `same_on_batch`, or for a clip whose frames are separate parts of `sample`.
        """
        if self.same_on_batch:
            raise InputError(
                "`same_on_batch=True` is not supported with a target, since each instance gets its own occluders. "
                "Omit it."
            )
        if self.clip and len(find_image_paths(sample, include_all_arrays=True)) > 1:
            raise InputError("With `clip=True` and a target, Occlude needs the frames stacked, or in a list.")
        self._warn_once(_MISSING_CLASS_IDS_WARNING)
        keys = None if identities is None else set(map(normalize_identity, to_identity_list(identities)))
        sample_paster = SamplePaster(sample, self._frame_paster, self.label_options, self._random.rng, keys)
        call.augment_override = sample_paster.paste
        return sample_paster

    def _warn_once(self, message: str) -> None:
        """Log `message` if it is in `_unlogged_warnings`, and remove it. Of `DataLoader` workers, only 0 logs."""
        if message in self._unlogged_warnings:
            self._unlogged_warnings.remove(message)
            worker = torch.utils.data.get_worker_info()
            if worker is None or worker.id == 0:
                logger.warning(message)

    def _augment_pil(self, image: Image.Image, call: CallState) -> Image.Image:
        """Return a copy of the validated RGB `image`, occluded with `call.probability`.

        It samples what `_augment_inplace` would for a batch of one, but pastes on the PIL copy itself. Only the rows
        that harmonization measures, and the crops that the bystander buffer stores, are converted to arrays.
        """
        if call.with_mask or call.augment_override:
            return super()._augment_pil(image, call)
        width, height = image.size
        if is_whole_scene(height, width):
            self._warn_once(_MISSING_TARGET_WARNING)
        self._select_clips(call, 1)
        identity = call.identities[0] if call.identities else None
        if self._paster.planner.has_bystanders:
            self._bystander_buffer.add_crop(image, identity, 255)
        occluded = image.copy()
        if not call.selected_clips:
            return occluded
        (layers,) = self._sample_plans(call, self._bystander_buffer.is_ready, height, width).tolist()
        bystander_image = None
        if any(columns[0] == BYSTANDER_INDEX for columns in layers):
            bystander_image = self._bystander_buffer.sample_bystander(image, identity, self._random.rng)
        scene = self._paster.measure_scene_if_needed(layers, image, 255)
        self._paster.render_layers(layers, occluded, None, scene, bystander_image)
        return occluded

    def _augment_inplace(self, images: np.ndarray, call: CallState) -> None:
        """Paste on those of `images`, [N, H, W, 3], that `call` selects, in place, and set its `mask` and `pastes`.

        Bystanders are cut from other identities in the batch or, if it has only one, from a buffer of previous calls'
        crops, which this call updates. Warns once if the images look like whole scenes.
        """
        size = images.shape[1:3]
        if is_whole_scene(*size):
            self._warn_once(_MISSING_TARGET_WARNING)
        masks = np.zeros((len(images), 1, *size), np.float32) if call.with_mask else None
        call.mask = None if masks is None else torch.from_numpy(masks)
        call.pastes = [[] for _ in images]
        bystander_indices = self._sample_bystander_sources(call, len(images))
        uses_buffer = bystander_indices is None and self._paster.planner.has_bystanders and len(images) > 0
        identity = call.identities[0] if call.identities else None
        if uses_buffer:
            self._bystander_buffer.add_crop(images[0], identity, call.max_value)
        if not call.selected_clips:
            return
        image_indices = call.list_selected_images()
        has_bystander_images = bystander_indices is not None or self._bystander_buffer.is_ready
        plans = self._sample_plans(call, has_bystander_images, *size).tolist()
        # Bystander images are copied before any paste modifies them.
        bystander_images: dict[int, np.ndarray] = {}
        for row, layers in enumerate(plans):
            if not any(columns[0] == BYSTANDER_INDEX for columns in layers):
                continue
            if bystander_indices is not None:
                bystander_images[row] = images[bystander_indices[image_indices[row]]].copy(order="K")
            elif row % call.clip_length:
                bystander_images[row] = bystander_images[row - 1]
            else:
                bystander_images[row] = self._bystander_buffer.sample_bystander(images[0], identity, self._random.rng)
        scenes = [
            self._paster.measure_scene_if_needed(layers, images[index], call.max_value)
            for index, layers in zip(image_indices, plans, strict=True)
        ]
        # Images with the same plan use their first image's blur, so that their masks are identical.
        group_size = len(image_indices) if self.same_on_batch else call.clip_length
        for row, index in enumerate(image_indices):
            scene = scenes[row]
            first_scene = scenes[row - row % group_size]
            if scene and first_scene and scene is not first_scene:
                scene = scene._replace(blur_variance=first_scene.blur_variance)
            mask = None if masks is None else masks[index, 0]
            call.pastes[index] = self._paster.render_layers(
                plans[row], images[index], mask, scene, bystander_images.get(row), call.max_value
            )

    def _augment_batch(self, images: Tensor, indices: Tensor, call: CallState) -> tuple[Tensor, Tensor]:
        """Paste on `images`, float32 [N, H, W, 3], at `indices`, on their device. Return those images and their masks.

        Bystanders are cut only from other identities in the batch. It fills `call.pastes` if `call.with_pastes`.
        """
        device = images.device
        size = images.shape[1:3]
        if device not in self._library_pixels_by_device:
            self._library_pixels_by_device[device] = torch.from_numpy(self.library.pixels).to(device)
        library_pixels = self._library_pixels_by_device[device]
        call.pastes = [[] for _ in range(len(images))]
        image_indices = call.list_selected_images()  # `indices` as a list, without a device synchronization
        bystander_indices = self._sample_bystander_sources(call, len(images))
        bystander_images = None
        if bystander_indices is not None:
            bystander_images = images[copy_to_device(torch.from_numpy(bystander_indices[image_indices]), device)]
        images = images[indices]
        scene = None
        group_size = len(images) if self.same_on_batch else call.clip_length
        if self._paster.realism:
            scene = measure_scene(images.detach(), 1)
            scene = scene._replace(blur_variance=scene.blur_variance[::group_size].repeat_interleave(group_size))
        plans = self._sample_plans(call, bystander_indices is not None, *size)
        layers = copy_to_device(torch.from_numpy(move_unused_offscreen(plans, size[0])), device)
        images, occlusion_mask, layer_masks = paste_layers(library_pixels, layers, images, scene, bystander_images)
        for layer, mask in zip(plans.swapaxes(0, 1), layer_masks if call.with_pastes else (), strict=False):
            coverages = mask.mean((1, 2, 3)).tolist()
            for index, columns, coverage in zip(image_indices, layer.tolist(), coverages, strict=True):
                if columns[0] != UNUSED:
                    call.pastes[index].append(self._paster.describe_paste(Plan(*columns), coverage, *size))
        return images, occlusion_mask

    def _sample_bystander_sources(self, call: CallState, image_count: int) -> np.ndarray | None:
        """Sample, for each of a batch's `image_count` images, the image from which its bystander would be cut.

        Returns:
            int [image_count]: indices into the batch, each of another identity of `call` and, in clips, of the same
            time step. None if bystanders are disabled or the batch has only one identity.
        """
        clip_count = image_count // call.clip_length
        if clip_count < 2 or not self._paster.planner.has_bystanders:
            return None
        clip_indices = sample_bystander_indices(
            self._random.rng, call.identities if call.identities else range(clip_count)
        )
        if clip_indices is None:
            return None
        return (clip_indices[:, None] * call.clip_length + np.arange(call.clip_length)).ravel()

    def _sample_plans(self, call: CallState, has_bystander_images: bool, height: int, width: int) -> np.ndarray:
        """Plan the occluders of the images that `call` selects, which have `height` x `width` pixels.

        Returns int64 [images, occluders, columns of `Plan`], with bystanders only if `has_bystander_images`. A clip's
        frames have one plan, as do all images with `same_on_batch`. No image gets a cut-out that was mined from its own
        identity.
        """
        planner = self._paster.get_planner(has_bystander_images)
        identities = None if call.identities is None else [call.identities[clip] for clip in call.selected_clips]
        if self.same_on_batch:
            if identities:
                plans = planner.exclude_identities(set(map(normalize_identity, identities))).plan(
                    self._random.rng, 1, height, width
                )
            else:
                plans = self._random.take_plans(planner, 1, height, width)
            return plans.repeat(len(call.selected_clips) * call.clip_length, axis=0)
        plans = self._random.take_plans(planner, len(call.selected_clips), height, width)
        if identities:
            plans = planner.resample_self_occlusions(self._random.rng, plans, identities, height, width)
        return plans if call.clip_length == 1 else plans.repeat(call.clip_length, axis=0)
