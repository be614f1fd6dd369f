"""torchvision's Mask R-CNN with a ResNet-50 FPN, in either of its two versions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torchvision.models import detection

from fcformer_io.cache import compute_file_digest
from fcformer_io.coco_classes import COCO_CLASS_NAMES
from fcformer_io.errors import InputError
from fcformer_io.torch.rcnn import CLASS_SCORES_KEY, InvalidWeightsError, prepare_for_inference, read_rcnn_weights
from fcformer_io.torch.weights import MASK_RCNN_V1_SHA256, download_state_dict
from oil.sources.mining.detector import MAX_DETECTIONS, MIN_SCORE, PROPOSAL_COUNT, Detection, to_detections

DEFAULT_WEIGHTS = detection.MaskRCNN_ResNet50_FPN_V2_Weights.COCO_V1


class TorchvisionDetector:
    """A `Detector` backed by torchvision's Mask R-CNN, whose version is inferred from the state dict's keys.

    If `weights` is None, it downloads the COCO weights. Raises `InputError` if `weights` or `labels` do not fit.
    """

    shorter_side = 800
    max_longer_side = 1333

    def __init__(self, weights: Path | None, labels: Sequence[str], device: torch.device) -> None:
        try:
            self._build_model(weights, labels, device)
        except InvalidWeightsError as error:
            raise InputError(
                f"{weights} is not a checkpoint of torchvision's maskrcnn_resnet50_fpn or maskrcnn_resnet50_fpn_v2: "
                f'{error}. For a detectron2 model, pass `detector="detectron2"`.'
            ) from error

    def _build_model(self, weights: Path | None, labels: Sequence[str], device: torch.device) -> None:
        """Load `weights`, or download COCO's, into a Mask R-CNN on `device`, and set `self.labels` and `cache_key`."""
        if weights:
            state = read_rcnn_weights(weights)
            digest = compute_file_digest(weights)
        else:
            state = download_state_dict(DEFAULT_WEIGHTS, "Mask R-CNN", "`weights`")
            digest = DEFAULT_WEIGHTS.url
        self.device = device
        self.labels = _resolve_labels(len(state[CLASS_SCORES_KEY]), labels, weights)
        self.cache_key = f"torchvision {digest} {self.labels}"
        is_v1 = "roi_heads.box_head.fc6.weight" in state
        create_model = detection.maskrcnn_resnet50_fpn if is_v1 else detection.maskrcnn_resnet50_fpn_v2
        self._model = create_model(
            weights=None,
            weights_backbone=None,
            num_classes=len(self.labels),
            box_score_thresh=MIN_SCORE,
            box_detections_per_img=MAX_DETECTIONS,
            rpn_post_nms_top_n_test=PROPOSAL_COUNT,
        )
        prepare_for_inference(self._model, state, device, has_zero_epsilon=digest == MASK_RCNN_V1_SHA256)

    @torch.inference_mode()
    def detect(self, images: list[np.ndarray]) -> list[list[Detection]]:
        """Return the detections, with mask probabilities, in each of `images`, RGB uint8 [H, W, 3]."""
        batch = [torch.tensor(image, device=self.device).permute(2, 0, 1) / 255 for image in images]
        outputs = self._model(batch)
        return [
            to_detections(self.labels, output["labels"], output["scores"], output["masks"][:, 0]) for output in outputs
        ]


def _resolve_labels(output_count: int, specified_labels: Sequence[str], weights: Path | None) -> list[str]:
    """Return the class name of each model output: "" for the background at index 0, then `specified_labels`.

    Without those, it returns COCO's names for an `output_count` of 91 (with "" in the gaps) or 81. Any other count
    raises `InputError`, which names `weights`.
    """
    if specified_labels and len(specified_labels) == output_count - 1:
        return ["", *specified_labels]
    if not specified_labels and output_count == 91:
        return [COCO_CLASS_NAMES.get(category_id, "") for category_id in range(output_count)]
    if not specified_labels and output_count == 81:
        return ["", *COCO_CLASS_NAMES.values()]
    raise InputError(
        f"{weights or 'The default model'} has {output_count - 1} classes besides the background. "
        "Pass `labels` with one name per class, in order."
    )
