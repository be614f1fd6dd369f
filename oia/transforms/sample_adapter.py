"""The adapter between a torchvision sample with labels and `FramePaster`, for one call of `Occlude`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors

from fcformer_io.errors import InputError
from oia.frames.frame import Frame
from oia.frames.frame_paster import FramePaster
from oia.frames.samples import SamplePath, contains_labels, find_image_paths, get_part, iter_parts, replace_parts
from oia.frames.targets import Target
from oia.rendering.crop_paster import Paste
from oia.transforms.base import CallState, create_mode_error


class LabelOptions(NamedTuple):
    """The arguments of `Occlude` that control how labels are updated."""

    amodal: bool
    """Whether boxes, masks and areas keep their occluded parts."""
    ignore: int
    """The value of occluded pixels in a semantic mask."""


class RecordedFrame(NamedTuple):
    """The result of `Occlude.record` with a target. With a target for each image, the last three fields are lists."""

    images: Any
    """The occluded images, in the input's type."""
    target: Any
    """The updated target."""
    mask: Tensor
    """float32 [N, 1, H, W] in [0, 1], on the CPU. The labels count a pixel as occluded at 0.5 and above."""
    pastes: list[list[Paste]]
    """Each image's pastes, in the order that they were made."""
    visible: Any
    """float32 [instances] in [0, 1]: the unoccluded fraction of each instance of the updated target."""
    drawn_coverage: Any
    """float32 [instances]: the sampled target coverage of each subject, and NaN for other instances."""
    hidden_keypoints: Any
    """bool [instances, K]: whether each keypoint is labeled and occluded. None if the target has no keypoints."""


class SamplePaster:
    """Splits one sample into images and targets, occludes its instances, and builds the updated sample.

    Args:
        sample: Nested tuples, lists and dicts with spatial labels and exactly one image, clip or batch. Another number
            raises `InputError`.
        paster: Samples and composites the occluders.
        options: How the labels are updated.
        rng: The source of every random choice.
        identities: The normalized identities whose mined cut-outs must not be pasted, if any.

    Attributes:
        images: The sample's unmodified image, clip or batch.
    """

    def __init__(
        self,
        sample: Any,
        paster: FramePaster,
        options: LabelOptions,
        rng: np.random.Generator,
        identities: set[str] | None,
    ) -> None:
        image_paths = find_image_paths(sample)
        pil_images = [part for _, part in iter_parts(sample) if isinstance(part, Image.Image)]
        if not image_paths and pil_images:
            raise create_mode_error(pil_images[0])
        if len(image_paths) != 1:
            raise InputError(
                f"A sample with labels must contain exactly one image, clip or batch, got {len(image_paths)}."
            )
        self._image_path = image_paths[0]
        self.images = get_part(sample, self._image_path)
        self._labels = replace_parts(sample, {self._image_path: None})
        self._paster = paster
        self._options = options
        self._rng = rng
        self._identities = identities
        self._target_list_path: SamplePath | None = None
        """The path of the sample's list of targets, or stack of masks, with one for each image."""
        self._raw_targets: list[Any] = [self._labels]
        self._targets: list[Target] = []
        self._frames: list[Frame] = []

    def paste(self, images: np.ndarray, call: CallState) -> None:
        """Occlude the instances of `images`, [N, H, W, 3], in place. If `call.with_mask`, set its mask and pastes.

        Raises `InputError` if a target is invalid, or lacks the labels that `subjects` or `class_ids` refer to.
        """
        self._split_targets(len(images), is_single_clip=call.clip_length == len(images))
        height_by_label = self._paster.height_by_label
        subject_labels = None if height_by_label is None else list(height_by_label)
        size = (images.shape[1], images.shape[2])
        self._targets = [Target(target, size, self._options.ignore, subject_labels) for target in self._raw_targets]
        needs_labels = subject_labels is not None or self._paster.label_by_class
        if needs_labels and any(target.is_missing_labels for target in self._targets):
            raise InputError("`subjects` and `class_ids` refer to instance labels. Add 'labels' to the target.")
        image_groups = np.split(images, len(self._targets))
        self._frames = [
            Frame(group, target.instances, call.max_value)
            for group, target in zip(image_groups, self._targets, strict=True)
        ]
        for start in range(0, len(self._frames), call.clip_length):
            clip = self._frames[start : start + call.clip_length]
            self._paster.paste(clip, self._rng, call.probability, self._identities)
        if call.with_mask:
            image_frames = [frame for frame in self._frames for _ in frame.images]
            call.mask = torch.from_numpy(np.stack([frame.alpha for frame in image_frames])[:, None] / np.float32(255))
            call.pastes = [frame.pastes for frame in image_frames]

    def build_sample(self, images: Any) -> Any:
        """Return a copy of the sample with the occluded `images`, and with its labels updated after `paste`."""
        targets = [
            replace_parts(raw_target, target.compute_updates(frame, self._options.amodal))
            for raw_target, target, frame in zip(self._raw_targets, self._targets, self._frames, strict=True)
        ]
        if self._target_list_path is None:
            return replace_parts(targets[0], {self._image_path: images})
        original = get_part(self._labels, self._target_list_path)
        if isinstance(original, Tensor):
            collated = tv_tensors.wrap(torch.stack(targets), like=original)
        else:
            collated = type(original)(targets)
        return replace_parts(self._labels, {self._image_path: images, self._target_list_path: collated})

    def build_record(self, images: Any, call: Any) -> RecordedFrame:
        """Return the occluded `images` with the updated target and the records in `call`, after `paste`.

        The sample must be an (images, target) tuple.
        """
        rows = []
        for target, frame in zip(self._targets, self._frames, strict=True):
            visible_fractions = torch.tensor(
                [obj.visible_fraction for obj in frame.original_objects + frame.added_objects], dtype=torch.float32
            )
            coverages = torch.tensor([*frame.drawn_coverage, *[np.nan] * len(frame.added_objects)], dtype=torch.float32)
            rows.append((visible_fractions, coverages, target.find_occluded_keypoints(frame)))
        columns = rows[0] if self._target_list_path is None else map(list, zip(*rows, strict=True))
        images, target = self.build_sample(images)
        return RecordedFrame(images, target, call.mask, call.pastes, *columns)

    def _split_targets(self, image_count: int, is_single_clip: bool) -> None:
        """Set `_raw_targets` to one target for each of `image_count` images, if the sample has such a list or stack.

        Otherwise the labels stay one target if `is_single_clip`, which includes a single image, or it raises
        `InputError`.
        """
        keys = self._labels if isinstance(self._labels, dict) else range(len(self._labels))
        label_keys = [key for key in keys if contains_labels(self._labels[key])]
        part = self._labels[label_keys[0]] if len(label_keys) == 1 else None
        is_stack = isinstance(part, tv_tensors.Mask) and part.ndim > 2 and image_count > 1 and label_keys != ["masks"]
        is_list = isinstance(part, list | tuple) and all(map(contains_labels, part)) and label_keys != ["masks"]
        if part is not None and (is_stack or is_list) and len(part) == image_count:
            self._target_list_path = (label_keys[0],)
            self._raw_targets = [tv_tensors.wrap(mask, like=part) for mask in part] if is_stack else list(part)
        elif not is_single_clip:
            raise InputError(
                f"A batch of {image_count} images needs a list of {image_count} targets. "
                "If the images are the frames of a clip, pass `clip=True`."
            )
