"""detectron2's Mask R-CNN, from a model-zoo name or a config with weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fcformer_io.cache import compute_file_digest
from fcformer_io.errors import InputError
from oil.sources.mining.detector import MAX_DETECTIONS, MIN_SCORE, PROPOSAL_COUNT, Detection, to_detections

try:
    from detectron2 import model_zoo
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.config import get_cfg
    from detectron2.data import MetadataCatalog
    from detectron2.modeling import build_model
except ImportError as error:
    raise InputError(
        f"detectron2 cannot be imported ({error}). `make detectron2` installs it in a separate environment; "
        "or omit `detector` to use torchvision's Mask R-CNN."
    ) from error

DEFAULT_MODEL = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x"


class Detectron2Detector:
    """A `Detector` backed by detectron2's Mask R-CNN. `model` is a YAML path or model-zoo name; None for the default.

    `weights` and `labels` override the config's. Raises `InputError` if they do not fit, or it predicts no masks.
    """

    def __init__(self, model: str | None, weights: Path | None, labels: Sequence[str], device: torch.device) -> None:
        config = _read_config(model or DEFAULT_MODEL, has_weights=weights is not None)
        if not config.MODEL.MASK_ON:
            raise InputError(f"{model} predicts no masks. Choose a Mask R-CNN, such as {DEFAULT_MODEL}.")
        if weights:
            config.MODEL.WEIGHTS = str(weights)
        config.MODEL.DEVICE = str(device)
        config.MODEL.ROI_HEADS.SCORE_THRESH_TEST = MIN_SCORE
        config.MODEL.RPN.POST_NMS_TOPK_TEST = min(PROPOSAL_COUNT, config.MODEL.RPN.POST_NMS_TOPK_TEST)
        config.TEST.DETECTIONS_PER_IMAGE = MAX_DETECTIONS
        self.device = device
        self.labels = _resolve_labels(config, labels)
        # A size of 0 tells detectron2 not to resize.
        self.shorter_side = config.INPUT.MIN_SIZE_TEST or 800
        self.max_longer_side = config.INPUT.MAX_SIZE_TEST
        self._is_bgr = config.INPUT.FORMAT == "BGR"
        self._model = build_model(config).eval()
        file = _Checkpointer(self._model).load_strict(config.MODEL.WEIGHTS)
        self.cache_key = f"detectron2 {compute_file_digest(file)} {self.labels} {config.dump()}"

    @torch.inference_mode()
    def detect(self, images: list[np.ndarray]) -> list[list[Detection]]:
        """Return the detections, with binary masks, in each of `images`, RGB uint8 [H, W, 3]."""
        tensors = [torch.tensor(image, dtype=torch.float32).permute(2, 0, 1) for image in images]
        outputs = self._model([{"image": image.flip(0) if self._is_bgr else image} for image in tensors])
        predictions = [output["instances"].to("cpu") for output in outputs]
        return [
            to_detections(self.labels, item.pred_classes, item.scores, item.pred_masks.float()) for item in predictions
        ]


class _Checkpointer(DetectionCheckpointer):
    """A checkpointer that rejects missing or mismatched tensors, for which detectron2 only logs a warning."""

    def load_strict(self, path_or_url: str) -> Path:
        """Load the weights at `path_or_url` into the model, downloading a URL, and return their local path.

        Raises `InputError` if they cannot be read, or a tensor is missing or has the wrong shape.
        """
        hint = "Set `weights` to the checkpoint that was trained with this config."
        if not path_or_url:
            raise InputError(f"The config's MODEL.WEIGHTS is empty. {hint}")
        try:
            file = Path(self.path_manager.get_local_path(path_or_url))
            self.load(str(file), checkpointables=[])
        except Exception as error:  # downloading, extracting and unpickling raise many exception types
            raise InputError(f"Cannot load the weights {path_or_url}: {error}. {hint}") from error
        return file

    def _log_incompatible_keys(self, incompatible: Any) -> None:
        """Raise `ValueError` if a tensor is missing or has the wrong shape. Unexpected tensors are ignored."""
        unloaded_keys = [*incompatible.missing_keys, *(name for name, *_ in incompatible.incorrect_shapes)]
        if unloaded_keys:
            raise ValueError(
                f"{len(unloaded_keys)} tensors are missing or have the wrong shape, such as {unloaded_keys[0]}"
            )


def _read_config(model: str, has_weights: bool) -> Any:
    """Return detectron2's config for `model`, a YAML path or a model-zoo name, or raise `InputError`.

    A zoo config gets the zoo's weights URL, unless `has_weights` says that the caller supplies them.
    """
    config = get_cfg()
    try:
        if Path(model).is_file():
            config.merge_from_file(model, allow_unsafe=False)
        else:
            name = f"{model.removesuffix('.yaml')}.yaml"
            config.merge_from_file(model_zoo.get_config_file(name))
            config.MODEL.WEIGHTS = "" if has_weights else model_zoo.get_checkpoint_url(name)
    except Exception as error:  # yacs, yaml and the model zoo raise different exception types
        raise InputError(
            f"{model} is neither a YAML config nor a name in detectron2's model zoo, such as {DEFAULT_MODEL}: {error}"
        ) from error
    return config


def _resolve_labels(config: Any, specified_labels: Sequence[str]) -> list[str]:
    """Return `specified_labels`, or else the class names of the data set in `config`.

    Raises `InputError` if their count differs from the model's, which has no background class (80 for COCO).
    """
    dataset_names = [*config.DATASETS.TRAIN, *config.DATASETS.TEST]
    labels = list(specified_labels)
    if dataset_names and not labels:
        labels = MetadataCatalog.get(dataset_names[0]).get("thing_classes", [])
    if len(labels) != config.MODEL.ROI_HEADS.NUM_CLASSES:
        raise InputError(
            f"The model has {config.MODEL.ROI_HEADS.NUM_CLASSES} classes, but {len(labels)} names are known. "
            "Pass `labels` with one name per class, in order."
        )
    return labels
