"""The DETR detector. It predicts only boxes, from which the segmenter predicts masks."""

import numpy as np
import torch
from torchvision.ops import batched_nms, box_convert

from fcformer_io.torch.devices import use_inference_mode
from oil.sources.mining.detector import MAX_DETECTIONS, MIN_SCORE, Detection
from oil.sources.mining.hub import get_model_cache_key, load_pretrained, normalize_images

DEFAULT_MODEL = "facebook/detr-resnet-50"
_NMS_IOU_THRESHOLD = 0.7


class DetrDetector:
    """A `Detector` that predicts only boxes, with the DETR model `name`: a Hub name, a directory or None (default)."""

    # DETR was trained on shorter sides of 480 to 800 pixels. Larger inputs add small objects, which curation rejects.
    shorter_side = 608
    max_longer_side = 1333

    def __init__(self, name: str | None, device: torch.device) -> None:
        name = name or DEFAULT_MODEL
        self._model = load_pretrained("DetrForObjectDetection", name, "model", device)
        self.device = device
        self.labels = [label for _, label in sorted(self._model.config.id2label.items())]
        self.cache_key = f"detr {get_model_cache_key(name)}"

    def detect(self, images: list[np.ndarray]) -> list[list[Detection]]:
        """Return the box detections in each of `images`, RGB uint8 [H, W, 3], running the model on one at a time."""
        return [self._detect_image(image) for image in images]

    def _detect_image(self, image: np.ndarray) -> list[Detection]:
        """Return up to `MAX_DETECTIONS` normalized boxes in `image` that pass per-class NMS and `MIN_SCORE`."""
        with use_inference_mode(self.device, "fp32"):
            outputs = self._model(pixel_values=normalize_images(image[None], self.device))
        # The last class is "no object".
        scores, classes = outputs.logits[0].cpu().softmax(dim=1)[:, :-1].max(dim=1)
        corners = box_convert(outputs.pred_boxes[0].cpu(), "cxcywh", "xyxy")
        kept = batched_nms(corners, scores, classes, _NMS_IOU_THRESHOLD)[:MAX_DETECTIONS]
        rows = zip(classes[kept].tolist(), scores[kept].tolist(), corners[kept].tolist(), strict=True)
        return [
            Detection(self.labels[class_index], score, None, tuple(box))
            for class_index, score, box in rows
            if score >= MIN_SCORE
        ]
