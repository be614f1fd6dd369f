"""`fcformer.load`: the single entry point for every kind of model. Only a trained run imports torch."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fcformer.inference.model import Model
from fcformer.inference.third_party import OnnxModel, Preprocessing, ThirdPartyModel, TorchModel, is_onnx
from fcformer.pose import Pose
from fcformer_io.errors import InputError

type ModelSource = Model | str | os.PathLike[str] | Callable[..., Any]
"""Anything that `load` accepts."""

_RUN = "a run"
_ONNX = "an ONNX file"
_MODULE = "a torch module"
_FUNCTION = "a function"
_LOADED = "an already loaded model"
_PREPROCESSING_LABEL = "Preprocessing (`size`, `max_value`, `mean`, `std`, `bgr`)"
_KINDS_BY_OPTION = {
    "device": (_RUN, _ONNX),
    "precision": (_RUN,),
    "feature": (_RUN,),
    "pose": (_RUN,),
    "preprocessing": (_ONNX, _MODULE),
    "onnx_output": (_ONNX,),
}


def load(
    run: ModelSource,
    device: str | None = None,
    precision: str | None = None,
    feature: str | None = None,
    pose: Pose | None = None,
    *,
    preprocessing: Preprocessing | None = None,
    onnx_output: str | None = None,
) -> Model:
    """Load a model for embedding, search, calibration or evaluation.

    Raises `InputError` if an option is set that does not apply to this kind of `run`.

    Args:
        run: A run (the output directory of `fcformer train`, its `model.safetensors`, or `hf://owner/name`); any ONNX
            file; a `torch.nn.Module` from [N, 3, H, W] to features [N, D]; or a function from a list of RGB images,
            uint8 [H, W, 3] of any sizes, to features [N, D]. A `Model` is returned unchanged.
        device: For a run or an ONNX file. By default the first available of CUDA, Apple's MPS and the CPU. A module
            runs on the device of its weights.
        precision: For a run: "bf16", "fp16", "fp32", or "auto" for the device's fastest. The default is "auto" on
            CUDA and for a ViT, and otherwise "fp32".
        feature: For a run: overrides the recipe's `model.feature`. "global", "global+occluded", ... or "full".
        pose: For an FRT run: overrides `model.pose`. "keypoint-rcnn", "mediapipe", a weights file of either, a `.json`
            file of COCO keypoint results, or a function from a list of RGB arrays to [N, 17, 3] in pixels.
        preprocessing: For an ONNX file or a module: its input size, pixel scale and normalization.
        onnx_output: For an ONNX file with several outputs: the name of the one that holds the features.

    Returns:
        The model. For a run it is an `Embedder`, whose `network` is the `torch.nn.Module`.
    """
    _check_options(
        run,
        device=device,
        precision=precision,
        feature=feature,
        pose=pose,
        preprocessing=preprocessing,
        onnx_output=onnx_output,
    )
    if isinstance(run, Model):
        return run
    if not isinstance(run, str | os.PathLike):
        return ThirdPartyModel(TorchModel(run, preprocessing) if _is_module(run) else run)
    if is_onnx(run):
        return ThirdPartyModel(OnnxModel(Path(run), preprocessing, onnx_output, device))
    from fcformer.inference.embedder import load_run

    return load_run(run, device, precision, feature, pose)


def is_option_applicable(source: ModelSource, option: str) -> bool:
    """Return whether the `load` parameter named `option`, such as "precision", applies to the model `source`."""
    return _get_kind(source) in _KINDS_BY_OPTION[option]


def _check_options(source: ModelSource, **options: Any) -> None:
    """Raise `InputError` if one of `load`'s `options` is set but does not apply to this kind of model `source`."""
    kind = _get_kind(source)
    for option, value in options.items():
        if value and kind not in _KINDS_BY_OPTION[option]:
            label = _PREPROCESSING_LABEL if option == "preprocessing" else f"`{option}`"
            hint = "Pass it to the `fcformer.load` call that loaded the model." if kind == _LOADED else "Omit it."
            raise InputError(
                f"{label} applies only to {' or '.join(_KINDS_BY_OPTION[option])}, but the model is {kind}. {hint}"
            )


def _get_kind(source: object) -> str:
    """Return a phrase for the type of `source`, such as "an ONNX file". Raise `InputError` if `load` rejects it."""
    if isinstance(source, Model):
        return _LOADED
    if isinstance(source, str | os.PathLike):
        return _ONNX if is_onnx(source) else _RUN
    if callable(source):
        return _MODULE if _is_module(source) else _FUNCTION
    raise InputError(
        f"The model must be a run, an ONNX file, a torch module or a function, not a {type(source).__name__}."
    )


def _is_module(source: object) -> bool:
    """Return whether `source` is a `torch.nn.Module`, without importing torch."""
    return "torch.nn" in sys.modules and isinstance(source, sys.modules["torch.nn"].Module)
