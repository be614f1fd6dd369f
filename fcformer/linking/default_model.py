"""The model that `link` uses if it is given none: early layers of an ImageNet network, with no re-ID training."""

import numpy as np
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from torch.nn import functional

from fcformer.inference.model import Model
from fcformer.inference.third_party import Preprocessing, ThirdPartyModel
from fcformer_io.errors import InputError

BACKBONE = "mobilenetv3_large_100.ra_in1k"
INPUT_SIZE = (128, 64)
_STAGES = [1, 2, 3]
"""Strides 4, 8 and 16. Later stages describe the class, and not the individual."""
_STRIPE_COUNT = 4
_BATCH_SIZE = 16


def load_default_model() -> Model:
    """Return a model with features of 704 dimensions, which runs on the CPU.

    A feature holds each stage's mean over four horizontal stripes of the crop's middle half. The first call downloads
    22 MB of weights, and raises `InputError` if that fails.
    """
    # timm would contact the hub even if the weights are cached.
    cached_file = try_to_load_from_cache(f"timm/{BACKBONE}", "model.safetensors")
    overlay = {"file": cached_file} if isinstance(cached_file, str) else None
    try:
        network = timm.create_model(BACKBONE, pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:  # an interrupted download raises the HTTP library's exception types
        raise InputError(
            f"Cannot get the weights of timm/{BACKBONE} from huggingface.co: {error}\n"
            "Try again with a network connection, or pass `model`: a run or any ONNX re-ID model."
        ) from error
    network.eval()

    @torch.inference_mode()
    def embed_crops(crops: list[np.ndarray]) -> torch.Tensor:
        pixels = torch.from_numpy(Preprocessing().prepare_batch(crops, INPUT_SIZE)).permute(0, 3, 1, 2)
        features = []
        for batch in pixels.split(_BATCH_SIZE):
            maps = network.forward_intermediates(batch, _STAGES, stop_early=True, intermediates_only=True)  # type: ignore[operator]
            features.append(torch.cat([_pool_stripes(feature_map) for feature_map in maps], dim=1))
        return torch.cat(features)

    model = ThirdPartyModel(embed_crops)
    model.input_size = INPUT_SIZE
    return model


def _pool_stripes(feature_map: torch.Tensor) -> torch.Tensor:
    """Average the middle half of `feature_map` [N, C, H, W] in stripes. Return [N, 4 C] of unit length."""
    width = feature_map.shape[3]
    stripes = functional.adaptive_avg_pool2d(feature_map[..., width // 4 : 3 * width // 4], (_STRIPE_COUNT, 1))
    return functional.normalize(stripes.flatten(1))
