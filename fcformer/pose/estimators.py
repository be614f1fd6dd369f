"""Single-person pose estimators: Keypoint R-CNN, MediaPipe's BlazePose, and a wrapper for a user's function."""

import sys
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from scipy.special import expit

from fcformer.pose import JOINT_COUNT
from fcformer_io.cache import compute_file_digest
from fcformer_io.errors import InputError, require
from fcformer_io.images import compute_scaled_size, resize
from fcformer_io.parallel import map_in_threads
from fcformer_io.torch.rcnn import InvalidWeightsError, prepare_for_inference, read_rcnn_weights
from fcformer_io.torch.weights import KEYPOINT_RCNN_SHA256, download_state_dict

_WEIGHTS_HINT = "`pose` or, in training, the recipe key model.pose. docs/frt.md has other pose models"


class Estimator(Protocol):
    """A pose model for crops that each show one person."""

    identity: str | None
    """A cache key, equal for estimators that return the same keypoints. None disables caching."""

    def __call__(self, crops: list[np.ndarray]) -> np.ndarray:
        """Return the COCO keypoints, float32 [N, 17, 3], of RGB `crops`, uint8 [H, W, 3] of any sizes.

        The last axis is x and y, normalized by the crop's size, and confidence. A crop with no person gets zeros.
        """


def _resize_and_pad(
    crop: np.ndarray, max_size: tuple[int, int], canvas_size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Resize `crop`, uint8 [H, W, 3], to fit `max_size` with its aspect ratio, and center it on a black canvas.

    Both sizes are (height, width). Return the canvas, float32 [*canvas_size, 3] in 0..1, and the crop's box on it:
    left, top, width and height in pixels.
    """
    scale = min(max_size[0] / crop.shape[0], max_size[1] / crop.shape[1])
    height, width = compute_scaled_size(crop.shape, scale)
    top = (canvas_size[0] - height) // 2
    left = (canvas_size[1] - width) // 2
    pixels = np.zeros((*canvas_size, 3), np.float32)
    pixels[top : top + height, left : left + width] = resize(crop, height, width) / np.float32(255)
    return pixels, np.array([left, top, width, height], np.float32)


class KeypointRcnn:
    """A single-person pose estimator that runs torchvision's Keypoint R-CNN on `device`.

    The file `weights` is loaded at the first call. If it is None, the COCO weights are downloaded.
    """

    _MAX_CROP_SIZE = (224, 160)
    _CANVAS_SIZE = (256, 192)
    _BATCH_SIZE = 16

    def __init__(self, weights: Path | None, device: torch.device) -> None:
        self._weights = weights
        self._device = device
        self._digest = compute_file_digest(weights) if weights else KEYPOINT_RCNN_SHA256
        # The suffix keeps this from matching cache entries whose confidences are sigmoids of `keypoints_scores`.
        self.identity: str | None = f"keypoint-rcnn {self._digest[:8]}-softmax"

    @cached_property
    def _model(self) -> Any:
        """The network, loaded on first use. Raises `InputError` if the weights are for another architecture."""
        from torchvision.models import detection

        pretrained_weights = detection.KeypointRCNN_ResNet50_FPN_Weights.COCO_V1
        model = detection.keypointrcnn_resnet50_fpn(
            weights=None, weights_backbone=None, rpn_post_nms_top_n_test=50, box_detections_per_img=3
        )
        try:
            state = (
                read_rcnn_weights(self._weights)
                if self._weights
                else download_state_dict(pretrained_weights, "Keypoint R-CNN", _WEIGHTS_HINT)
            )
            prepare_for_inference(model, state, self._device, has_zero_epsilon=self._digest == KEYPOINT_RCNN_SHA256)
        except InvalidWeightsError as error:
            raise InputError(
                f"{self._weights} is not weights of torchvision's keypointrcnn_resnet50_fpn: {error}."
            ) from error
        return model

    @torch.inference_mode()
    def __call__(self, crops: list[np.ndarray]) -> np.ndarray:
        """Return COCO keypoints, [N, 17, 3] of normalized x, y and confidence, for the RGB `crops`.

        The detection with the highest score times area is used. A crop with no detection gets zeros.
        """
        keypoints = np.zeros((len(crops), JOINT_COUNT, 3), np.float32)
        for start in range(0, len(crops), self._BATCH_SIZE):
            canvases = [
                _resize_and_pad(crop, self._MAX_CROP_SIZE, self._CANVAS_SIZE)
                for crop in crops[start : start + self._BATCH_SIZE]
            ]
            images = [torch.from_numpy(pixels).to(self._device).permute(2, 0, 1) for pixels, _ in canvases]
            for row, (detections, (_, box)) in enumerate(zip(self._detect(images), canvases, strict=True), start):
                boxes = detections["boxes"]
                if len(boxes):
                    # The subject fills its crop, so detections are ranked by score times area.
                    best = (detections["scores"] * (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)).argmax()
                    keypoints[row, :, :2] = (detections["keypoints"][best, :, :2].cpu().numpy() - box[:2]) / box[2:]
                    keypoints[row, :, 2] = compute_confidences(detections["heatmaps"][best]).cpu().numpy()
        return keypoints

    def _detect(self, images: list[torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        """Return torchvision's detections for each image, with their `heatmaps`: logits [detections, 17, 56, 56]."""
        heatmaps: list[torch.Tensor] = []
        predictor = self._model.roi_heads.keypoint_predictor
        with predictor.register_forward_hook(lambda module, inputs, logits: heatmaps.append(logits)):
            results = self._model(images)
        per_image = heatmaps[0].split([len(detections["boxes"]) for detections in results])
        return [detections | {"heatmaps": logits} for detections, logits in zip(results, per_image, strict=True)]


def compute_confidences(heatmaps: torch.Tensor) -> torch.Tensor:
    """Return the probability, [K] in 0..1, that each keypoint is in the 7 x 7 window around its heatmap's maximum.

    torchvision's `keypoints_scores` are the maxima of `heatmaps`, logits [K, H, W]. They are trained by a softmax over
    the cells, which a constant offset does not change, so the sigmoid of one logit is not a probability.
    """
    probabilities = heatmaps.flatten(1).softmax(dim=1)
    window_sums = torch.nn.functional.avg_pool2d(
        probabilities.view_as(heatmaps), kernel_size=7, stride=1, padding=3, divisor_override=1
    )
    return window_sums.flatten(1).gather(1, probabilities.argmax(dim=1, keepdim=True))[:, 0]


class BlazePose:
    """A single-person pose estimator that runs MediaPipe's landmark model `file`, or the installed one, on the CPU.

    MediaPipe's person detector is not used, since it misses most people in small crops. Raises `InputError` if LiteRT
    or the default model is not installed.
    """

    # Later wheels contain no model. This one targets an older Python, so it is installed outside `sys.path`.
    _PIP_ARGUMENTS = "--no-deps --python-version 3.12 mediapipe==0.10.14"
    _INSTALL_DIRECTORY = Path(sys.prefix, "share", "fcformer")
    DEFAULT_MODEL_PATH = _INSTALL_DIRECTORY / "mediapipe/modules/pose_landmark/pose_landmark_full.tflite"
    _COCO_JOINT_INDICES = (0, 2, 5, 7, 8, *range(11, 17), *range(23, 29))
    _MAX_CROP_SIZE = (176, 176)
    _CANVAS_SIZE = (256, 256)
    _LANDMARKS_SHAPE = (39, 5)
    _MIN_PRESENCE = 0.1

    def __init__(self, file: Path | None) -> None:
        require("MediaPipe's pose model", "mediapipe", "ai_edge_litert")
        file = file or self.DEFAULT_MODEL_PATH
        if file == self.DEFAULT_MODEL_PATH and not file.is_file():
            raise InputError(
                "MediaPipe's pose model is not installed. "
                f'Run `pip install --target "{self._INSTALL_DIRECTORY}" {self._PIP_ARGUMENTS}`, '
                "or pass its pose_landmark_full.tflite as `pose`."
            )
        self._file = file
        self._thread_state = threading.local()
        self.identity: str | None = f"blazepose {compute_file_digest(file)}"

    def __call__(self, crops: list[np.ndarray]) -> np.ndarray:
        """Return COCO keypoints, [N, 17, 3] of normalized x, y and confidence, for RGB `crops`; zeros if no person."""
        # The batch size is fixed at 1 and the layers are too small for intra-op threads, so crops run in parallel.
        return np.stack(list(map_in_threads(self._estimate_keypoints, crops, torch.get_num_threads())))

    def _estimate_keypoints(self, crop: np.ndarray) -> np.ndarray:
        """Return the normalized keypoints, [17, 3], of `crop`; zeros if its presence score is under `_MIN_PRESENCE`.

        Each thread creates its own interpreter on first use.
        """
        if not hasattr(self._thread_state, "model"):
            self._thread_state.model = self._create_interpreter()
        model = self._thread_state.model
        pixels, box = _resize_and_pad(crop, self._MAX_CROP_SIZE, self._CANVAS_SIZE)
        model.set_tensor(model.get_input_details()[0]["index"], pixels[None])
        model.invoke()
        outputs = model.get_output_details()
        landmarks = model.get_tensor(outputs[0]["index"])
        presence = model.get_tensor(outputs[1]["index"])
        joints = landmarks.reshape(self._LANDMARKS_SHAPE)[list(self._COCO_JOINT_INDICES)]
        keypoints = np.column_stack([(joints[:, :2] - box[:2]) / box[2:], expit(joints[:, 3])])
        return keypoints * (presence.item() >= self._MIN_PRESENCE)

    def _create_interpreter(self) -> Any:
        """Return a single-threaded LiteRT interpreter of the file. Raise `InputError` if it is no landmark model."""
        from ai_edge_litert.interpreter import Interpreter

        try:
            model = Interpreter(model_content=self._file.read_bytes(), num_threads=1)
            model.allocate_tensors()
            shapes = [tensor["shape"].tolist() for tensor in model.get_input_details() + model.get_output_details()]
            if shapes[:3] != [[1, *self._CANVAS_SIZE, 3], [1, np.prod(self._LANDMARKS_SHAPE)], [1, 1]]:
                raise ValueError(f"its input and outputs have the shapes {shapes}")
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{self._file} is not one of MediaPipe's pose landmark models: {error}.") from error
        return model


class FunctionEstimator:
    """A pose estimator around a user's `function` from N RGB crops to [N, 17, 3]: pixel x and y, and confidence."""

    identity: str | None = None

    def __init__(self, function: Callable[[list[np.ndarray]], Any]) -> None:
        self._function = function

    def __call__(self, crops: list[np.ndarray]) -> np.ndarray:
        """Return the function's keypoints with x and y normalized. Raise `InputError` unless they are [N, 17, 3]."""
        keypoints = np.array(self._function(crops), np.float32)
        if keypoints.shape != (len(crops), JOINT_COUNT, 3):
            raise InputError(
                f"The pose function returned shape {keypoints.shape} for {len(crops)} crops. It must return "
                f"[N, {JOINT_COUNT}, 3]: x, y and confidence in COCO's order, and zeros for a crop with no person."
            )
        keypoints[..., :2] /= np.array([crop.shape[1::-1] for crop in crops])[:, None]
        return keypoints
