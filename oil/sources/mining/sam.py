"""SAM 2 inference on a small input, the canvas.

The forward pass in transformers requires 1,024 x 1,024 pixels, which is wasteful for one object. Its submodules accept
any size, so they are called directly. The positional embeddings are cropped from the full-size ones, which keeps the
scale seen in training and gives better masks than resizing them.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fcformer_io.torch.devices import describe_device, explain_out_of_memory, pick_device, use_inference_mode
from oil.sources.mining.hub import load_pretrained, normalize_images

_CANVAS_OFFSET = 224
"""The x and y offset of the canvas in the 1,024 x 1,024 input, in pixels."""
_FINE_STRIDE = 4
_COARSE_STRIDE = 16


class Sam:
    """The SAM 2 model `name`, a Hub name or a directory, loaded on `device` to predict a mask from a box prompt."""

    def __init__(self, name: str, device: str | None) -> None:
        self._device = pick_device(device)
        self._model = load_pretrained("Sam2Model", name, "segmenter", self._device)
        self.device_name = describe_device(self._device)
        backbone = self._model.vision_encoder.backbone
        side = self._model.prompt_encoder.input_image_size // _FINE_STRIDE
        repeats = side // backbone.pos_embed_window.shape[-1]
        with torch.inference_mode():
            background = functional.interpolate(backbone.pos_embed, (side, side), mode="bicubic")
            self._fine_positions = background + backbone.pos_embed_window.tile(repeats, repeats)
            self._coarse_positions = self._model.get_image_wide_positional_embeddings()

    def segment(self, canvas: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, float]:
        """Predict the mask of the object in a box.

        Args:
            canvas: RGB uint8 [H, W, 3]. Each side is a multiple of 32, up to 800.
            corners: The box as (left, top, right, bottom) in canvas pixels, float [4].

        Returns:
            Mask logits, float32 [H / 4, W / 4], positive on the object; and the predicted IoU in [0, 1].
        """
        decoder = self._model.mask_decoder
        with use_inference_mode(self._device, "fp32"), explain_out_of_memory(self._device, 'Pass `device="cpu"`.'):
            fine, middle, coarse = self._encode(canvas)
            box = torch.tensor(corners + _CANVAS_OFFSET, dtype=torch.float32, device=self._device)
            sparse_embeddings, dense_embeddings = self._model.prompt_encoder(None, None, box[None, None], None)
            logits, expected_iou, *_ = decoder(
                image_embeddings=coarse + self._model.no_memory_embedding.view(1, -1, 1, 1),
                image_positional_embeddings=_crop_to_canvas(canvas, self._coarse_positions, _COARSE_STRIDE),
                sparse_prompt_embeddings=sparse_embeddings,
                dense_prompt_embeddings=_crop_to_canvas(canvas, dense_embeddings, _COARSE_STRIDE),
                multimask_output=False,
                high_resolution_features=[decoder.conv_s0(fine), decoder.conv_s1(middle)],
            )
        return logits[0, 0, 0].cpu().numpy(), expected_iou.item()

    def _encode(self, canvas: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Return SAM's feature maps, each [1, C, h, w] at strides 4, 8 and 16, of `canvas`, RGB uint8 [H, W, 3]."""
        encoder = self._model.vision_encoder
        tokens = encoder.backbone.patch_embed(normalize_images(canvas[None], self._device))
        tokens = tokens + _crop_to_canvas(canvas, self._fine_positions, _FINE_STRIDE).permute(0, 2, 3, 1)
        stages = []
        for index, block in enumerate(encoder.backbone.blocks):
            tokens = block(tokens)
            if index in encoder.backbone.stage_ends:
                stages.append(tokens)
        (*_, coarse, middle, fine), _ = encoder.neck(stages)
        return fine, middle, coarse


def _crop_to_canvas(canvas: np.ndarray, feature_map: Tensor, stride: int) -> Tensor:
    """Crop `feature_map`, [1, C, h, w] at `stride` over SAM's 1,024-pixel input, to the size of the image `canvas`.

    `canvas` is [H, W, 3], and is taken to lie at a fixed offset in that input.
    """
    start = _CANVAS_OFFSET // stride
    return feature_map[..., start : start + canvas.shape[0] // stride, start : start + canvas.shape[1] // stride]
