"""The base class of `Occlude` and the baselines: input conversion, sampling with probability `p`, and `pair`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from fcformer_io.errors import InputError
from fcformer_io.images import check_max_value, check_pixels
from fcformer_io.torch.devices import copy_to_device
from oia.frames.samples import contains_labels, is_label, is_list_of_images, is_single_image
from oia.frames.stale_labels import reject_stale_labels
from oia.planning.bystanders import to_array
from oia.planning.placement import check_probability
from oia.rendering.crop_paster import Paste, check_image_size
from oia.transforms.random_stream import RandomStream


@dataclass(slots=True)
class CallState:
    """The settings of one call of a transform, and the outputs that are recorded during it."""

    probability: float
    """The probability of augmenting each clip."""
    with_mask: bool = False
    with_pastes: bool = False
    identities: list[object] | None = None
    """The identity in each clip, if the caller specified them."""
    clip_length: int = 1
    """The number of images in each clip. A still image is a clip of length 1."""
    max_value: float = 255
    """The value of white in the images: 1 or 255."""
    selected_clips: list[int] = field(default_factory=list)
    """The indices of the clips that were sampled to be augmented."""
    mask: Tensor | None = None
    """float32 [N, 1, H, W] in [0, 1], where 1 is occluded. It is computed only if `with_mask` is true."""
    pastes: list[list[Paste]] = field(default_factory=list)
    """The records of each image's pastes, farthest first."""
    augment_override: Callable[[np.ndarray, "CallState"], None] | None = None
    """A function to call instead of the transform's `_augment_inplace`. It forces the CPU path."""

    def list_selected_images(self) -> list[int]:
        """Return the indices, in the flattened batch, of all the images of `selected_clips`."""
        return [clip * self.clip_length + frame for clip in self.selected_clips for frame in range(self.clip_length)]


class PairTransform(v2.Transform):
    """A transform that augments each image with probability `p`, and whose `pair` also returns the occlusion mask.

    Subclasses implement `_augment_batch`, and may override `_augment_inplace` with a faster version for the CPU.
    The arguments are as in `Occlude`.
    """

    _moves_pixels = False
    """Whether pixels outside the mask change too."""
    _updates_labels = False
    """Whether `_run_on_sample` updates boxes and masks. Otherwise they pass through unchanged."""

    def __init__(self, p: float, seed: int | None, max_value: float, clip: bool) -> None:
        super().__init__()
        check_probability(p)
        check_max_value(max_value)
        self.p = p
        self.max_value = max_value
        self.clip = clip
        self._random = RandomStream(seed, type(self).__name__)

    @property
    def rng(self) -> np.random.Generator:
        """The transform's random generator, which differs in each DataLoader worker, rank and epoch."""
        return self._random.rng

    def forward(self, *inputs: Any, people: Any = None) -> Any:
        """Return an augmented copy of `inputs`: images, or a sample that contains them, in the same structure.

        `people` is the identity in each image or clip. Each is augmented with probability `p`. `Occlude` also updates
        the sample's boxes, masks and keypoints, and raises `InputError` for spatial labels that it cannot update.
        """
        sample = inputs if len(inputs) > 1 else inputs[0]
        # These bypass torchvision's traversal of the sample, which takes as long as a paste, skips numpy arrays, and
        # transforms only the first of a list of plain tensors.
        if isinstance(sample, Image.Image | np.ndarray) or type(sample) is Tensor or is_list_of_images(sample):
            return self._run(sample, CallState(self.p), people)
        if self._updates_labels:
            has_target = contains_labels(sample)
            reject_stale_labels(sample, has_target)
            if has_target:
                return self._run_on_sample(sample, CallState(self.p), people)
        if isinstance(sample, tuple | list) and sample:
            first, *rest = sample
            if self.clip and is_list_of_images(list(sample)) and not any(map(is_label, rest)):
                return tuple(self._run(list(sample), CallState(self.p), people))
            if people is not None or isinstance(first, np.ndarray) or is_list_of_images(first):
                parts = [self._run(first, CallState(self.p), people), *rest]
                return tuple(parts) if isinstance(sample, tuple) else parts
        if people is None:
            return super().forward(*inputs)
        return self._run(sample, CallState(self.p), people)

    def check_inputs(self, flat_inputs: list[Any]) -> None:
        """Raise `InputError` if `flat_inputs`, the leaves of a sample, have no RGB image or have an unstacked clip."""
        name = type(self).__name__
        pil_images = [part for part in flat_inputs if isinstance(part, Image.Image)]
        has_tensor_image = any(
            isinstance(part, Tensor) and part.ndim > 2 and not is_label(part) for part in flat_inputs
        )
        if pil_images and all(map(is_label, pil_images)) and not has_tensor_image:
            raise create_mode_error(pil_images[0])
        if not any(isinstance(part, Image.Image | Tensor) and not is_label(part) for part in flat_inputs):
            type_names = sorted({type(part).__name__ for part in flat_inputs})
            raise InputError(
                f"{name} expected a PIL image or a tensor in its input, got the types {type_names}. "
                "Pass a numpy image alone, or first in a tuple."
            )
        if self.clip and sum(map(is_single_image, flat_inputs)) > 1:
            raise InputError(
                f"With `clip=True`, {name} needs the frames stacked, or in a list that is passed alone or first in "
                "a tuple."
            )

    def _needs_transform_list(self, flat_inputs: list[Any]) -> list[bool]:
        """Return whether to transform each of `flat_inputs`. Labels are never transformed.

        torchvision would treat a PIL mask as the image, and then skip a plain tensor.
        """
        return super()._needs_transform_list([None if is_label(part) else part for part in flat_inputs])

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        """Augment `inpt`, one image or video of a sample. torchvision calls this, and `params` is unused."""
        return self._run(inpt, CallState(self.p))

    def pair(self, images: Any, target: Any = None, *, people: Any = None) -> tuple[Any, ...]:
        """Augment every one of `images`, regardless of `p`, and also return the occlusion mask.

        Args:
            images: An RGB image, clip, batch or list, as for a call of the transform.
            target: Boxes or masks, which only `Occlude` accepts. It then occludes every subject.
            people: The identity in each image or clip.

        Returns:
            (images, mask), or (images, target, mask) with a `target`. The mask is float32 [N, 1, H, W] in [0, 1],
            where 1 is occluded.
        """
        call = CallState(1, with_mask=True)
        target, identities = self._resolve_target(images, target, people)
        if target is None:
            return self._run(images, call, identities), call.mask
        return *self._run_on_sample((images, target), call, identities), call.mask

    def _resolve_target(self, images: Any, target: Any, identities: Any) -> tuple[Any, Any]:
        """Decide whether `target`, the second argument of `pair` or `record`, has spatial labels or identities.

        A `target` that is no mapping and has no boxes or masks is the identities of `images`, passed positionally.

        Returns:
            The target and the identities. Either may be None.

        Raises:
            InputError: `target` is neither, or has labels that the transform cannot update.
        """
        if target is None:
            return None, identities
        has_labels = contains_labels(target)
        if self._updates_labels:
            reject_stale_labels((images, target), has_labels)
        if identities is None and not has_labels and not isinstance(target, Mapping):
            return None, target
        if not (self._updates_labels and has_labels):
            accepted = "a `target` only if it has boxes or masks" if self._updates_labels else "no `target`"
            raise InputError(f"{type(self).__name__} accepts {accepted}. Pass identities as `people`.")
        return target, identities

    def _run_on_sample(self, sample: Any, call: CallState, identities: Any) -> Any:
        """Return a copy of `sample`, a tuple, list or dict, with its images augmented and its spatial labels updated.

        `call` and `identities` are as in `_run`.
        """
        raise NotImplementedError

    def _augment_batch(self, images: Tensor, indices: Tensor, call: CallState) -> tuple[Tensor, Tensor]:
        """Augment the images at `indices`, int64 [n], of `images`, float32 [N, H, W, 3] in [0, 1], on their device.

        `call` has their identities and clip length. `images` is not modified.

        Returns:
            Those n images, and their occlusion masks, float32 [n, H, W, 1] in [0, 1].
        """
        raise NotImplementedError

    def _augment_inplace(self, images: np.ndarray, call: CallState) -> None:
        """Augment those of `images`, uint8 or float [N, H, W, 3], that `call` selects, and set `call.mask`."""
        images[...] = self._augment_copy(torch.from_numpy(images), call).numpy()

    def _augment_copy(self, images: Tensor, call: CallState) -> Tensor:
        """Return a copy of `images`, [N, H, W, 3], with those that `call` selects augmented, and set `call.mask`."""
        indices = copy_to_device(torch.tensor(call.list_selected_images(), dtype=torch.int64), images.device)
        if call.with_mask:
            call.mask = torch.zeros((len(images), 1, *images.shape[1:3]), device=images.device)
        if not call.selected_clips:
            return images.clone()
        augmented, mask = self._augment_batch(images.float() / call.max_value, indices, call)
        augmented = augmented * call.max_value
        if not images.is_floating_point():
            augmented = augmented.round()
        if call.mask is not None:
            call.mask = call.mask.index_copy(0, indices, mask.detach().movedim(-1, 1))
        augmented = augmented.to(images.dtype)
        if not self._moves_pixels:
            # Scaling to [0, 1] and back could add a rounding error to unoccluded pixels.
            augmented = augmented.where(mask > 0, images[indices])
        return images.index_copy(0, indices, augmented)

    def _run(self, images: Any, call: CallState, identities: Any = None) -> Any:
        """Return an augmented copy of `images`, of the same type.

        Args:
            images: An RGB PIL image, an array [..., H, W, 3], a tensor [..., 3, H, W], or a list of images. Anything
                else raises `InputError`.
            call: Has the probability of augmenting, and receives the mask and the pastes if it requests them.
            identities: The identity in each image or clip, or None to keep those of `call`.
        """
        if identities is not None:
            call.identities = to_identity_list(identities)
        if is_list_of_images(images):
            return self._run_on_list(images, call)
        if isinstance(images, Image.Image):
            return self._run_on_pil(images, call)
        if not isinstance(images, np.ndarray | Tensor) or images.ndim < 3:
            actual = f"shape {tuple(images.shape)}" if hasattr(images, "shape") else type(images).__name__
            raise InputError(
                f"Expected an RGB PIL image, an array [..., H, W, 3] or a tensor [..., 3, H, W], got {actual}."
            )
        if isinstance(images, np.ndarray):
            pixels = images.copy(order="C")
            self._run_inplace(pixels, call, self.clip)
            return pixels
        return self._run_on_tensor(images, call, self.clip or isinstance(images, tv_tensors.Video))

    def _run_on_pil(self, image: Image.Image, call: CallState) -> Image.Image:
        """Return an augmented copy of `image`. Raise `InputError` if it is not RGB, or its size is unsupported."""
        if image.mode != "RGB":
            raise create_mode_error(image)
        check_image_size(image.height, image.width)
        return self._augment_pil(image, call)

    def _augment_pil(self, image: Image.Image, call: CallState) -> Image.Image:
        """Return a copy of the validated RGB `image`, augmented with `call.probability`, by way of an array."""
        pixels = to_array(image)
        self._run_inplace(pixels, call, self.clip)
        return Image.frombytes("RGB", image.size, cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA).data, "raw", "RGBX")

    def _run_on_tensor(self, images: Tensor, call: CallState, is_clip: bool) -> Tensor:
        """Return an augmented copy of `images`, [..., 3, H, W], whose last leading axis is time if `is_clip`.

        A tensor that converts to numpy takes the faster in-place path. Any other stays in torch, on its device, unless
        `call` has an `augment_override`.
        """
        tensor = images if type(images) is Tensor else images.as_subclass(Tensor)
        if tensor.is_cpu and not tensor.requires_grad and tensor.dtype != torch.bfloat16:
            channels_first = tensor.numpy().copy(order="C")
            channels_last = channels_first.swapaxes(-3, -1).swapaxes(-3, -2)  # a view; faster than `np.moveaxis`
            self._run_inplace(channels_last, call, is_clip)
            result = torch.from_numpy(channels_first)
        elif call.augment_override:
            cpu_tensor = tensor.detach().to("cpu", torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype)
            result = self._run_on_tensor(cpu_tensor, call, is_clip).to(tensor)
        else:
            augmented = self._augment_copy(self._prepare_batch(tensor.movedim(-3, -1), call, is_clip), call)
            result = augmented.movedim(-1, -3).contiguous().view(tensor.shape)
        return tv_tensors.wrap(result, like=images) if isinstance(images, tv_tensors.TVTensor) else result

    def _run_on_list(self, images: list[Any], call: CallState) -> list[Any]:
        """Return augmented copies of `images`: as a batch or clip if their types and sizes match, or else singly.

        A mismatch raises `InputError` if `call` needs a mask or has a target, or if `clip` is set.
        """
        first = images[0]
        if len({(type(image), _get_image_format(image)) for image in images}) > 1:
            if call.with_mask or call.augment_override or self.clip:
                raise InputError(
                    "With `pair`, `record`, a target or `clip=True`, the images of a list must have the same type, "
                    "size, dtype and device. Convert and resize them first."
                )
            identities = [None] * len(images) if call.identities is None else call.identities
            _check_identity_count(identities, len(images))
            return [
                self._run(image, CallState(call.probability), identity)
                for image, identity in zip(images, identities, strict=True)
            ]
        if isinstance(first, Tensor):
            return [image.as_subclass(type(first)) for image in self._run(torch.stack(images), call).unbind()]
        if isinstance(first, Image.Image) and first.mode != "RGB":
            raise create_mode_error(first)
        augmented = self._run(np.stack(images), call)
        return [Image.fromarray(pixels) if isinstance(first, Image.Image) else pixels for pixels in augmented]

    def _run_inplace(self, pixels: np.ndarray, call: CallState, is_clip: bool) -> None:
        """Augment `pixels`, [..., H, W, 3], in place. The last leading axis is time if `is_clip`."""
        augment = call.augment_override if call.augment_override else self._augment_inplace
        augment(self._prepare_batch(pixels, call, is_clip), call)

    def _prepare_batch(self, images: Any, call: CallState, is_clip: bool) -> Any:
        """Validate `images`, an array or tensor [..., H, W, 3], and return them reshaped to [N, H, W, 3].

        The last leading axis is time if `is_clip`. It also sets `max_value` and `clip_length` of `call`, and samples
        its `selected_clips`.
        """
        is_float = images.dtype.kind == "f" if isinstance(images, np.ndarray) else images.is_floating_point()
        call.max_value = self.max_value if is_float else 255
        check_pixels(images, is_float=is_float, max_value=self.max_value, hint="pass `max_value=255`")
        *leading_shape, height, width, _ = images.shape
        check_image_size(height, width)
        call.clip_length = max(leading_shape[-1], 1) if is_clip and leading_shape else 1
        self._select_clips(call, math.prod(leading_shape) // call.clip_length)
        return images.reshape(-1, height, width, 3)

    def _select_clips(self, call: CallState, clip_count: int) -> None:
        """Select each of `clip_count` clips with `call.probability`, and store the indices in `call.selected_clips`.

        Raises `InputError` if `call` has identities, but not `clip_count` of them.
        """
        if call.identities is not None:
            _check_identity_count(call.identities, clip_count)
        random_values = self._random.rng.random(clip_count).tolist()
        call.selected_clips = [clip for clip, value in enumerate(random_values) if value < call.probability]


def to_identity_list(identities: Any) -> list[Any]:
    """Flatten `identities`, a scalar, sequence, array or tensor, to a list of Python values.

    Raises `InputError` if it contains boxes or masks.
    """
    values = identities if type(identities) is list else [identities]
    if len(values) == 1 and isinstance(values[0], int | str):  # the general case takes a tenth as long as a paste
        return list(values)
    if contains_labels(identities):
        raise InputError("`people` must be the identity in each image, got boxes or masks. Pass those as `target`.")
    return np.ravel(identities.cpu() if isinstance(identities, Tensor) else identities).tolist()


def _check_identity_count(identities: list[Any], clip_count: int) -> None:
    """Raise `InputError` unless there are `clip_count` `identities`."""
    if len(identities) != clip_count:
        raise InputError(
            f"`people` must have one identity for each of the {clip_count} images or clips, got {len(identities)}."
        )


def _get_image_format(image: Any) -> tuple[Any, ...]:
    """Return the properties of `image` that must match for stacking: size and mode, or shape, dtype and device."""
    if isinstance(image, Image.Image):
        return image.size, image.mode
    return tuple(image.shape), image.dtype, getattr(image, "device", None)


def create_mode_error(image: Image.Image) -> InputError:
    """Create the error for a PIL `image` whose mode is not RGB."""
    return InputError(
        f"Expected an RGB image, got mode {image.mode}. Convert it with image.convert('RGB') or, if it is a mask, "
        "pass it unconverted after its image in a tuple."
    )
