"""Adapters from ONNX files, torch modules and functions to `Model`. Only a module imports torch."""

import copy
import hashlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from fcformer.descriptors import Descriptors
from fcformer.inference.collapse import MAX_SAMPLE_SIZE, MIN_UNLABELED_SAMPLE_SIZE, detect_collapse
from fcformer.inference.inputs import iter_images
from fcformer.inference.model import DIGEST_LENGTH, Cameras, Images, Model
from fcformer.inference.onnx_metadata import decode_hashes, is_export, list_weight_files, validate_export
from fcformer_io.cache import compute_file_digest
from fcformer_io.errors import InputError, suggest_choice
from fcformer_io.fragments import ImagePath
from fcformer_io.images import IMAGENET_MEAN, IMAGENET_STD, check_max_value, read_rgb, resize, to_rgb
from fcformer_io.parallel import map_in_threads

type Embed = Callable[[list[np.ndarray]], Any]
"""A function from RGB images of any sizes, uint8 [H, W, 3], to features [N, D]."""

DEFAULT_SIZE = (256, 128)
MAX_SIDE = 2048
_BATCH_SIZE = 32
_DECODE_CHUNK_SIZE = 256
_DIGEST_BIT_COUNT = 32
_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
_COMMON_SCALES: dict[str, dict[str, Any]] = {
    "`max_value=1`": {"max_value": 1, "mean": None, "std": None},
    "`max_value=255`": {"max_value": 255, "mean": None, "std": None},
    "`mean` 0 0 0 and `std` 1 1 1": {"max_value": 1, "mean": (0, 0, 0), "std": (1, 1, 1)},
}


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The preprocessing for an ONNX model or a torch module, whose input is (pixel / 255 x max_value - mean) / std.

    Raises `InputError` if a value is out of range, or if `mean` and `std` are not on the scale of `max_value`.

    Attributes:
        size: Height and width. By default an ONNX graph's fixed size, or else 256 x 128.
        max_value: 1, or 255 for a model that takes 0..255.
        mean, std: In RGB order, on the scale of `max_value`. By default ImageNet's if `max_value` is 1, and no
            normalization if it is 255.
        bgr: Whether the model takes BGR channel order.
    """

    size: tuple[int, int] | None = None
    max_value: float = 1
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    bgr: bool = False

    def __post_init__(self) -> None:
        check_max_value(self.max_value)
        if self.size is not None and (len(self.size) != 2 or not 1 <= min(self.size) <= max(self.size) <= MAX_SIDE):
            raise InputError(f"`size` must be a height and a width from 1 to {MAX_SIDE:,}, not {self.size}.")
        mean, std = self.normalization
        values = f"`mean` ({_format_numbers(mean)}) and `std` ({_format_numbers(std)})"
        if mean.shape != (3,) or std.shape != (3,) or not (np.isfinite(mean + std).all() and std.min() > 0):
            raise InputError(f"{values} must each be three finite numbers, with std above 0.")
        if self.max_value == 1 and max(mean.max(), std.max()) > 2:
            raise InputError(f"{values} are for pixels in 0..255. Pass `max_value=255` with them.")
        if self.max_value == 255 and 0 < mean.max() < 1 and std.max() < 1:
            raise InputError(f"{values} are for pixels in 0..1. Omit `max_value=255`.")

    @property
    def normalization(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the std with their defaults applied, each float32 [3]."""
        mean, std = (IMAGENET_MEAN, IMAGENET_STD) if self.max_value == 1 else ((0, 0, 0), (1, 1, 1))
        mean_array = np.array(mean if self.mean is None else self.mean, np.float32)
        std_array = np.array(std if self.std is None else self.std, np.float32)
        return mean_array, std_array

    def format_settings(self, size: tuple[int, int]) -> str:
        """Return one line with `size` (height, width), the channel order, the pixel range, the mean and the std.

        Model digests hash this text, so its format must not change.
        """
        mean, std = map(_format_numbers, self.normalization)
        return f"{size[0]}x{size[1]} {'BGR' if self.bgr else 'RGB'} in 0..{self.max_value:g}, mean {mean}, std {std}"

    def prepare_batch(self, images: Sequence[np.ndarray], size: tuple[int, int]) -> np.ndarray:
        """Resize RGB `images`, uint8 [h, w, 3], to `size` (H, W) and normalize them. Returns float32 [N, H, W, 3].

        With `bgr`, the result's channels are reversed.
        """
        mean, std = self.normalization
        pixels = np.stack(list(map_in_threads(lambda image: resize(image, *size), images))).astype(np.float32)
        pixels *= self.max_value / 255 / std
        pixels -= mean / std
        return pixels[..., ::-1] if self.bgr else pixels


class _PreprocessedModel(ABC):
    """The base of callables from RGB images to features that resize and normalize their input by `preprocessing`.

    None selects ImageNet normalization, and sets `is_preprocessing_assumed`.
    """

    name: str
    description: str
    size: tuple[int, int]

    def __init__(self, preprocessing: Preprocessing | None) -> None:
        self.is_preprocessing_assumed = preprocessing is None
        self._preprocessing = preprocessing or Preprocessing()

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash of the weights and the preprocessing."""

    def create_alternatives(self) -> dict[str, Self]:
        """Return copies of the model with the other common pixel normalizations, to diagnose a wrong one.

        Each key is the text that tells a user how to select that normalization, such as "`max_value=255`".
        """
        alternatives = {}
        for options, fields in _COMMON_SCALES.items():
            alternative = copy.copy(self)
            alternative._preprocessing = replace(self._preprocessing, **fields)
            if alternative._preprocessing != self._preprocessing:
                alternatives[options] = alternative
        return alternatives


class ThirdPartyModel(Model):
    """A `Model` around `embed`, a function from a list of RGB images to features [N, D].

    The features are scaled to unit length, and have no part visibilities.
    """

    def __init__(self, embed: Embed) -> None:
        self._embed = embed
        self._preprocessed = embed if isinstance(embed, _PreprocessedModel) else None
        self.description = f"given {self._preprocessed.description if self._preprocessed else 'lists of RGB arrays'}"
        self.input_size = self._preprocessed.size if self._preprocessed else None
        self._needs_labeled_check = True
        self._trained_crops = np.zeros(0, np.int64)
        if isinstance(embed, OnnxModel):
            self.directory = embed.file.parent
            if embed.is_export:
                self.fingerprints = tuple(embed.metadata.get("trained_on", "").split(","))
                self._trained_crops = decode_hashes(embed.metadata, embed.file)
                self._needs_labeled_check = not embed.is_preprocessing_assumed  # an export takes the default
        self._needs_unlabeled_check = self._needs_labeled_check and self._preprocessed is not None

    @property
    def trained_crops(self) -> np.ndarray:
        """The pixel hashes, int64 [N], of the training images. Empty unless the model is from `fcformer export`."""
        return self._trained_crops

    @cached_property
    def feature_size(self) -> int:  # type: ignore[override]
        """D, the length of a feature, which is measured by embedding a fixed test image."""
        return len(self._embed_probe_image())

    @property
    def digest(self) -> str:
        """A hash of the weights and preprocessing or, for a plain function, of its output on a fixed test image."""
        if self._preprocessed:
            return self._preprocessed.digest
        # A function's weights are inaccessible, so it is identified by its output. Unlike the output's bytes, the
        # signs of its random projections rarely change with rounding. RandomState's stream is frozen across versions.
        feature = self._embed_probe_image()
        projections = np.random.RandomState(0).standard_normal((_DIGEST_BIT_COUNT, len(feature)))
        return f"function-{np.packbits(projections @ feature > 0).tobytes().hex()}"

    def check_preprocessing(self, paths: Sequence[ImagePath], ids: Sequence[str] | np.ndarray) -> None:
        """Embed one of `paths` for each of up to 32 identities in `ids`, and warn if the features are nearly equal.

        Raise `InputError` instead if no preprocessing was specified and another pixel scale separates them. It does
        nothing after the first check, with under two identities, or for a file from `fcformer export` with the default
        preprocessing.
        """
        if not self._needs_labeled_check:
            return
        identities, rows = np.unique(ids, return_index=True)
        rows = np.random.default_rng(0).permutation(rows[identities != ""])[:MAX_SAMPLE_SIZE]
        if len(rows) >= 2:
            images = [read_rgb(paths[row], min_size=self.input_size) for row in rows.tolist()]
            self._check_collapse(images, _compute_features(self._embed, images), has_distinct_identities=True)
            self._needs_labeled_check = False

    def iter_descriptors(
        self, images: Images, cameras: Cameras = None, *, source: int | None = 0
    ) -> Iterator[Descriptors[np.ndarray]]:
        """Yield the features of `images` in batches, with empty visibilities. `cameras` and `source` are ignored.

        Logs a warning if the first batch of 8 images or more has nearly equal features that another pixel scale
        separates, unless the preprocessing was already checked.
        """

        def decode_chunk(chunk: Sequence[Any]) -> list[np.ndarray]:
            return [to_rgb(image, self.input_size).copy() for image in chunk]  # a copy is writable

        chunks = itertools.batched(iter_images(images), _DECODE_CHUNK_SIZE)
        for arrays in map_in_threads(decode_chunk, chunks, threads=2):
            features = _compute_features(self._embed, arrays)
            if self._needs_unlabeled_check and len(arrays) >= MIN_UNLABELED_SAMPLE_SIZE:
                sample = slice(None, None, -(-len(arrays) // MAX_SAMPLE_SIZE))
                self._check_collapse(arrays[sample], features[sample], has_distinct_identities=False)
            yield Descriptors(features, features[:, :0])

    def _check_collapse(self, images: list[np.ndarray], features: np.ndarray, *, has_distinct_identities: bool) -> None:
        """Set `has_collapsed_features` to whether the `features` of `images` are nearly equal, and warn if so.

        Raises `InputError` instead if the caller specified no preprocessing, each image shows another identity, and
        another pixel scale separates them. Later batches are not checked again.
        """
        model = self._preprocessed
        alternatives: dict[str, Any] = model.create_alternatives() if model else {}
        self.has_collapsed_features = detect_collapse(
            model.name if model else "the model",
            images,
            features,
            {options: partial(_try_features, embed) for options, embed in alternatives.items()},
            has_distinct_identities=has_distinct_identities,
            is_strict=has_distinct_identities and model is not None and model.is_preprocessing_assumed,
        )
        self._needs_unlabeled_check = False

    def _embed_probe_image(self) -> np.ndarray:
        """Return the feature, float32 [D], of a fixed image of random color blocks."""
        blocks = np.random.RandomState(0).randint(256, size=(8, 4, 3), dtype=np.uint8)
        # Two copies, because a model that squeezes its output drops the batch axis of a single image.
        return _compute_features(self._embed, [blocks.repeat(32, axis=0).repeat(32, axis=1) for _ in range(2)])[0]


class OnnxModel(_PreprocessedModel):
    """A callable from RGB images to features that runs an ONNX file, whose graph gives the input layout and dtype.

    Raises `InputError` if the file is not a valid model of one image batch, or conflicts with the other arguments.

    Args:
        output: The name of the output that holds the features. None if the graph has only one.
        device: "cpu", "cuda" or "cuda:N". None selects CUDA if ONNX Runtime has it.
    """

    def __init__(self, file: Path, preprocessing: Preprocessing | None, output: str | None, device: str | None) -> None:
        super().__init__(preprocessing)
        preprocessing = self._preprocessing
        self.name = str(file)
        self.file = file
        self._absolute_file = file.absolute()
        self._session = _create_session(file, device)
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.is_export = is_export(self.metadata)
        if self.is_export:
            validate_export(self.metadata, file)
        inputs = self._session.get_inputs()
        output_names = [node.name for node in self._session.get_outputs()]
        shape = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape] if inputs else []
        if len(inputs) != 1 or len(shape) != 4 or inputs[0].type not in _DTYPES or not {3, None} & {shape[1], shape[3]}:
            signature = "; ".join(f"{node.name} {node.type} {node.shape}" for node in inputs)
            raise InputError(
                f"{file} must take one batch of RGB images, [N, 3, H, W] or [N, H, W, 3]. It takes: {signature}."
            )
        if output is None and len(output_names) > 1:
            raise InputError(
                f"{file} has {len(output_names)} outputs. "
                f"Set `onnx_output` to the one that holds the features: {', '.join(output_names)}."
            )
        if output is not None and output not in output_names:
            raise InputError(f"{file} has no output {output!r}. {suggest_choice(output, output_names)}")
        self._input_name = inputs[0].name
        self._output_name = output or output_names[0]
        self._dtype = _DTYPES[inputs[0].type]
        self._is_channels_last = shape[3] == 3 and shape[1] != 3
        self._fixed_batch_size = shape[0]

        fixed_size = shape[1:3] if self._is_channels_last else shape[2:]
        requested_size = preprocessing.size or DEFAULT_SIZE
        height = fixed_size[0] or requested_size[0]
        width = fixed_size[1] or requested_size[1]
        if preprocessing.size and tuple(preprocessing.size) != (height, width):
            raise InputError(f"{file} takes only images of {height}x{width}, not {preprocessing.size}. Omit `size`.")
        if self._dtype == np.uint8:
            if preprocessing.mean is not None or preprocessing.std is not None:
                raise InputError(f"{file} takes uint8, so it normalizes its input itself. Omit `mean` and `std`.")
            preprocessing = Preprocessing(max_value=255, bgr=preprocessing.bgr)
        self._preprocessing = preprocessing
        self.size = (height, width)
        self.description = f"{preprocessing.format_settings(self.size)}, by {self._session.get_providers()[0]}"

    @cached_property
    def digest(self) -> str:
        """A hash of the model's files, output name and preprocessing.

        A file from `fcformer export` with the default preprocessing has the hash of the PyTorch model it came from, so
        that the two share embeddings files and calibrations.
        """
        settings = self._preprocessing.format_settings(self.size)
        if self.is_export and settings == Preprocessing().format_settings(self.size):
            return self.metadata["model"]
        parts = [*map(compute_file_digest, list_weight_files(self._absolute_file)), self._output_name, settings]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:DIGEST_LENGTH]

    def create_alternatives(self) -> dict[str, Self]:
        """Return copies with the other common pixel normalizations, keyed by a description; {} for a uint8 input."""
        return {} if self._dtype == np.uint8 else super().create_alternatives()

    def __call__(self, images: list[np.ndarray]) -> np.ndarray:
        """Return the unnormalized features, [N, D], of RGB `images`. Raise `InputError` if the graph fails on them."""
        batch_size = self._fixed_batch_size or _BATCH_SIZE
        features = []
        for chunk in itertools.batched(images, batch_size):
            batch = self._preprocessing.prepare_batch(chunk, self.size)
            if self._fixed_batch_size:
                batch = np.pad(batch, [(0, batch_size - len(chunk)), (0, 0), (0, 0), (0, 0)], mode="edge")
            feed = np.ascontiguousarray(batch if self._is_channels_last else batch.transpose(0, 3, 1, 2), self._dtype)
            try:
                (result,) = self._session.run([self._output_name], {self._input_name: feed})
                features.append(np.reshape(result, (len(feed), -1))[: len(chunk)])
            except Exception as error:  # ONNX Runtime's errors have no common base class
                raise InputError(
                    f"{self.file} failed on a batch of shape {feed.shape}: {error}. Check `size` and `onnx_output`."
                ) from error
        return np.concatenate(features)


class TorchModel(_PreprocessedModel):
    """A callable from RGB images to features that runs `module` in evaluation mode, on its own device and dtype.

    The module's training mode is restored after each call.
    """

    def __init__(self, module: Any, preprocessing: Preprocessing | None) -> None:
        super().__init__(preprocessing)
        self.name = type(module).__name__
        self._module = module
        self.size = self._preprocessing.size or DEFAULT_SIZE
        self.description = self._preprocessing.format_settings(self.size)

    @property
    def digest(self) -> str:
        """A hash of the module's layer types, weights and preprocessing. It is not cached, as training may continue."""
        import torch

        layer_types = [type(layer).__name__ for layer in self._module.modules()]
        digest = hashlib.sha256(" ".join([self.description, *layer_types]).encode())
        for tensor in self._list_tensors():
            dense_tensor = tensor.dequantize() if tensor.is_quantized else tensor
            digest.update(dense_tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:DIGEST_LENGTH]

    def __call__(self, images: list[np.ndarray]) -> Any:
        """Return the module's output for RGB `images`, uint8 [H, W, 3]. Raise `InputError` if it is not a tensor."""
        import torch

        reference = next(filter(torch.is_floating_point, self._list_tensors()), torch.empty(0))
        training_modes = {layer: layer.training for layer in self._module.modules()}
        pixels = np.ascontiguousarray(self._preprocessing.prepare_batch(images, self.size).transpose(0, 3, 1, 2))
        try:
            self._module.eval()
            with torch.inference_mode():
                outputs = [self._module(batch.to(reference)) for batch in torch.from_numpy(pixels).split(_BATCH_SIZE)]
        finally:
            for layer, is_training in training_modes.items():
                layer.training = is_training
        if not isinstance(outputs[0], torch.Tensor):
            raise InputError(f"{self.name} must return a tensor of features, not a {type(outputs[0]).__name__}.")
        return torch.cat(outputs)

    def _list_tensors(self) -> list[Any]:
        """Return the tensors of the module's state dict, which may also hold other objects."""
        import torch

        return list(filter(torch.is_tensor, self._module.state_dict().values()))


def is_onnx(model: object) -> bool:
    """Return whether `model` is a path with the suffix `.onnx`."""
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx"


def _compute_features(embed: Embed, images: list[np.ndarray]) -> np.ndarray:
    """Call `embed` on `images`, and return its output as float32 [N, D] of unit length.

    Raises `InputError` unless the output is finite numbers with one row per image. Further axes are flattened.
    """
    output = embed(images)
    output = output.detach().float().cpu() if hasattr(output, "detach") else output
    try:
        features = np.asarray(output, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"The model must return an array of features, one row per image: {error}") from error
    if features.ndim < 2 or len(features) != len(images) or not features.size:
        raise InputError(f"The model returned shape {features.shape} for {len(images)} images. It must return [N, D].")
    if not np.isfinite(features).all():
        raise InputError("The model returned features that are not finite. Check its preprocessing.")
    features = features.reshape(len(images), -1)
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def _try_features(embed: Embed, images: list[np.ndarray]) -> np.ndarray:
    """Return the unit-length features of `images` from `embed`, float32 [N, D], or zeros [N, 1] if that fails.

    An fp16 model can overflow on pixels in 0..255.
    """
    try:
        return _compute_features(embed, images)
    except InputError:
        return np.zeros((len(images), 1), np.float32)


def _format_numbers(values: np.ndarray) -> str:
    """Join `values` with spaces, each to four significant digits."""
    return " ".join(f"{value:.4g}" for value in values.ravel())


def _create_session(file: Path, device: str | None) -> Any:
    """Return an ONNX Runtime `InferenceSession` for `file` on `device`.

    None selects CUDA if it is available. A missing runtime, file or device, or an invalid model, raises `InputError`.
    """
    try:
        import onnxruntime
    except ImportError as error:
        raise InputError("ONNX models need ONNX Runtime: pip install onnxruntime, or onnxruntime-gpu.") from error
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    device_type, _, index = (device or ("cuda" if has_cuda else "cpu")).partition(":")
    if device_type != "cpu" and not (device_type == "cuda" and has_cuda and (index or "0").isdecimal()):
        raise InputError(f"ONNX Runtime has no device {device!r} here. For cuda, install onnxruntime-gpu.")
    providers = [("CUDAExecutionProvider", {"device_id": int(index or 0)})] if device_type == "cuda" else []
    try:
        return onnxruntime.InferenceSession(str(file), providers=[*providers, "CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise InputError(f"{file} is not an ONNX model that ONNX Runtime can load: {error}") from error
