"""The `Model` for a network that `fcformer train` produced, computed with PyTorch."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from fcformer.descriptors import Descriptors
from fcformer.inference.inputs import iter_images
from fcformer.inference.model import DIGEST_LENGTH, Cameras, Images, Model
from fcformer.inference.recoverer import Recoverer
from fcformer.inference.third_party import is_onnx
from fcformer.metrics.matching import normalize_label
from fcformer.models.network import Network
from fcformer.models.trunks import UNKNOWN_CAMERA, VitTrunk
from fcformer.pose import RESULTS, Pose
from fcformer.pose.keypoints import KeypointFinder
from fcformer.runs.hub import resolve_run_path
from fcformer.runs.model_file import load_model
from fcformer.runs.record import read_training_paths, resolve_run_pose
from fcformer_io.errors import InputError
from fcformer_io.images import IMAGES_PER_CHUNK, ImageSource, decode_in_chunks
from fcformer_io.reid import ReidData, find_data
from fcformer_io.reid.near_identical import scan_frames
from fcformer_io.torch.devices import (
    copy_to_device,
    describe_device,
    explain_out_of_memory,
    pick_device,
    pick_precision,
    use_inference_mode,
)

OUT_OF_MEMORY_HINT = "Stop other programs that use it, or pass another `device`."
_BATCH_SIZE = {"cuda": 256, "mps": 64, "cpu": 32}
_MULTIPROCESS_THRESHOLD = 2048


class Embedder(Model):
    """A `Model` that runs a trained network with PyTorch. `network` is moved to `device`, in place.

    `directory` is the output directory of its training run. `pose` overrides the pose estimator that it was trained
    with, and raises `InputError` if the network needs no keypoints.

    Attributes:
        network: The `torch.nn.Module`, in evaluation mode on `device`.
        precision: "bf16", "fp16" or "fp32".
    """

    def __init__(
        self,
        network: Network,
        device: torch.device,
        precision: str,
        directory: Path | None = None,
        pose: Pose | None = None,
    ) -> None:
        self.network = network.to(device).eval()
        self.device = device
        self.precision = precision
        self.directory = directory
        self.feature_size = network.feature_size
        self.input_size = None if network.needs_keypoints else network.spec.settings.image_size
        self.part_names = tuple(network.part_names)
        self.cameras = network.spec.sources[0].cameras
        self.fingerprints = tuple(source.fingerprint for source in network.spec.sources)
        self._scoring_device = str(device) if device.type == "cuda" else None
        self._recovers_by_default = network.recovers_by_default and network.recovery is not None
        self.description = f"on {describe_device(device)} in {precision}"
        if pose is not None and not network.needs_keypoints:
            raise InputError(f"`pose` is for FRT. This model is an {network.name}, which needs no keypoints.")
        self._pose = pose

    @cached_property
    def keypoint_finder(self) -> KeypointFinder:
        """The pose estimator: the constructor's `pose`, or else the one that the network was trained with.

        Raises `InputError` if there is no `pose` and training read its keypoints from a file whose path is now unknown.
        """
        pose = self._pose or resolve_run_pose(self.directory, self.network.spec.settings.pose)
        if pose == RESULTS:
            raise InputError(
                "This model was trained on keypoints from a file. Pass `pose` with a file or a pose model."
            )
        return KeypointFinder(pose, self.device)

    @property
    def pose_kind(self) -> str:
        """The name of the pose estimator, such as "keypoint-rcnn". Empty if the network needs no keypoints."""
        return self.keypoint_finder.identity.partition(" ")[0] if self.network.needs_keypoints else ""

    @cached_property
    def recoverer(self) -> Recoverer:
        """The object that rebuilds occluded query features from a gallery (FRT's feature recovery).

        Raises `InputError` if the network has no trained recovery modules.
        """
        return Recoverer(self.network, self.device)

    @cached_property
    def digest(self) -> str:
        """A hash of the weights and settings that determine the features. FRT's recovery modules are excluded."""
        settings = self.network.spec.settings
        feature_settings = (
            settings.image_size,
            settings.stride,
            settings.camera_weight,
            settings.branches,
            settings.least_visibility,
            *({settings.pooling} - {"mean"}),  # models from before this setting keep their digests
        )
        digest = hashlib.sha256(msgspec.json.encode(feature_settings))
        for name, tensor in sorted(self.network.state_dict().items()):
            if not name.startswith("recovery."):
                digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()[:DIGEST_LENGTH]

    @cached_property
    def trained_crops(self) -> np.ndarray:
        """The pixel hashes, int64 [N], of the training images: from the model file, or else from the training data.

        Data sets that are unreadable or have changed since training are skipped, so N may be 0.
        """
        hashes = [self.network.trained_crops]
        for path in read_training_paths(self.directory) if self.directory and not hashes[0].size else ():
            with suppress(InputError):
                dataset = find_data(path)
                if self.is_trained_on(dataset):
                    hashes.append(scan_frames(dataset.train, group=False).hashes)
        return np.concatenate(hashes)

    def find_camera_source(self, dataset: ReidData) -> int | None:
        """Return the index of `dataset` among the training data sets, which `embed` takes as `source`.

        Return None if the network was not trained on `dataset`, or learned no camera embeddings for it.
        """
        index = self._find_dataset_index(dataset)
        has_cameras = index is not None and self.network.has_sie and self.network.spec.sources[index].cameras
        return index if has_cameras else None

    def iter_descriptors(
        self, images: Images, cameras: Cameras = None, *, source: int | None = 0
    ) -> Iterator[Descriptors[np.ndarray]]:
        """Yield the features and part visibilities of `images`, one batch at a time. The arguments are as for `embed`.

        Raises `InputError` if the camera and image counts differ, a feature is not finite, or device memory runs out.
        """
        indices = self._get_camera_indices(cameras, source)
        sources = iter_images(images)
        poses: Iterator[np.ndarray] = itertools.repeat(np.zeros((0, 3), np.float32))
        if self.network.needs_keypoints:
            sources, pose_sources = itertools.tee(sources)
            poses = self.keypoint_finder.iter_keypoints(pose_sources)
        pending: list[Callable[[], Descriptors[np.ndarray]]] = []
        image_count = 0
        with explain_out_of_memory(self.device, OUT_OF_MEMORY_HINT):
            for pixels in self._iter_batches(sources):
                batch_cameras = (
                    indices[image_count : image_count + len(pixels)]
                    if isinstance(indices, list)
                    else [indices] * len(pixels)
                )
                image_count += len(pixels)
                keypoints = np.stack(list(itertools.islice(poses, len(pixels))))
                if len(batch_cameras) == len(pixels):
                    pending.append(self._launch_batch(pixels, batch_cameras, keypoints))
                if len(pending) > 1:  # the device computes one batch while the caller consumes the previous one
                    yield pending.pop(0)()
            if isinstance(indices, Sized) and len(indices) != image_count:
                raise InputError(
                    f"There are {image_count} images and {len(indices)} cameras. Pass one per image, or none."
                )
            yield from (wait_for_result() for wait_for_result in pending)

    def to_input(self, pixels: np.ndarray) -> Tensor:
        """Convert resized `pixels`, uint8 [N, H, W, 3], to the network's input: float32 [N, 3, H, W] in 0..1."""
        return copy_to_device(torch.from_numpy(pixels), self.device).permute(0, 3, 1, 2) / 255

    def _launch_batch(
        self, pixels: np.ndarray, cameras: list[int], keypoints: np.ndarray
    ) -> Callable[[], Descriptors[np.ndarray]]:
        """Start the forward pass of one batch asynchronously, and return a function that waits for its result.

        `pixels` is uint8 [N, H, W, 3], `cameras` holds N camera embedding indices, and `keypoints` is [N, 17, 3], or
        [N, 0, 3] if the network needs none. The function raises `InputError` if a feature is not finite.
        """
        with use_inference_mode(self.device, self.precision):
            side_inputs = (
                copy_to_device(tensor, self.device) for tensor in (torch.tensor(cameras), torch.from_numpy(keypoints))
            )
            outputs = self.network.extract_features(self.to_input(pixels), *side_inputs)
        is_cuda = self.device.type == "cuda"
        features = outputs.features.to("cpu", non_blocking=is_cuda)
        visibilities = outputs.visibilities.to("cpu", non_blocking=is_cuda)
        copy_event = torch.cuda.current_stream(self.device).record_event() if is_cuda else None

        def wait_for_result() -> Descriptors[np.ndarray]:
            if copy_event:
                copy_event.synchronize()
            rows = features.numpy()
            if not np.isfinite(rows).all():
                raise InputError(
                    f'The model returned features that are not finite in {self.precision}. Try `precision="fp32"`.'
                )
            return Descriptors(rows, visibilities.numpy())

        return wait_for_result

    def _get_camera_indices(self, cameras: Any, source: int | None) -> int | list[int]:
        """Map a camera label, or each of several, to its row in the network's camera embedding table.

        `source` is the index of the training data set that the labels belong to; out of range, it raises `InputError`.
        A label that training never saw, or any label if `source` is None, maps to `UNKNOWN_CAMERA`.
        """
        spec = self.network.spec
        if source not in (None, *range(len(spec.sources))):
            raise InputError(f"`source` must be None or from 0 to {len(spec.sources) - 1}, not {source!r}.")
        index_by_label = {} if source is None else spec.get_camera_indices(source)

        def get_index(camera: Any) -> int:
            return index_by_label.get(
                normalize_label(camera.item() if isinstance(camera, Tensor) else camera), UNKNOWN_CAMERA
            )

        is_sequence = isinstance(cameras, Iterable) and not isinstance(cameras, str) and getattr(cameras, "ndim", 1) > 0
        return list(map(get_index, cameras)) if is_sequence else get_index(cameras)

    def _iter_batches(self, sources: Iterator[ImageSource]) -> Iterator[np.ndarray]:
        """Decode `sources`, resize them to the network's input size, and yield batches, uint8 [N, H, W, 3]."""
        # Threads share the interpreter lock, and cannot decode as fast as a GPU embeds.
        threshold = _MULTIPROCESS_THRESHOLD if self.device.type == "cuda" else None
        chunks = decode_in_chunks(sources, *self.network.spec.settings.image_size, processes_after=threshold)
        chunk_count = _BATCH_SIZE[self.device.type] // IMAGES_PER_CHUNK
        return map(np.concatenate, itertools.batched(chunks, chunk_count))


def select_default_precision(network: Network, device: torch.device) -> str:
    """Return "auto" (the device's fastest precision) on CUDA or for a ViT, and otherwise "fp32".

    bf16 on a CPU lowers a MobileNet's scores.
    """
    return "auto" if device.type == "cuda" or isinstance(network.trunk, VitTrunk) else "fp32"


def load_run(
    run: str | os.PathLike[str],
    device: str | None = None,
    precision: str | None = None,
    feature: str | None = None,
    pose: Pose | None = None,
) -> Embedder:
    """Load a trained network for inference. `run` is its directory, `model.safetensors` or `hf://owner/name`.

    The other arguments are as for `fcformer.load`. Raises `InputError` if `run` is an ONNX file.
    """
    if is_onnx(run):
        raise InputError(f"{run} is an ONNX file, but this needs the PyTorch network. Pass the run's directory.")
    torch_device = pick_device(device)
    path = resolve_run_path(run)
    network = load_model(path)
    precision = pick_precision(torch_device, precision or select_default_precision(network, torch_device))
    if feature is not None:
        network.choose_feature(feature)
    return Embedder(network, torch_device, precision, path if path.is_dir() else path.parent, pose)
