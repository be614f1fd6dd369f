"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import fcformer
from fcformer_io.console import PATH, SIZE

_PREPROCESSING_OPTIONS = ("size", "max_value", "mean", "std", "bgr")
_LOAD_OPTIONS = ("device", "precision", "feature", "pose", "onnx_output")

device_option = click.option("--device", help="cuda, cuda:N, mps or cpu.  [default: the first available]")
precision_option = click.option(
    "--precision", help="bf16, fp16, fp32, or auto for the fastest.  [default: auto; fp32 for a CNN without CUDA]"
)
protocol_option = click.option(
    "--protocol",
    help="The test protocol. Partial-REID: occluded or partial, with -1-30 or -31-60 for half of its identities. "
    "Video: held-out or all.",
)
feature_option = click.option(
    "--feature", help="The heads that form the feature: global, global+occluded, ... or full.  [default: the recipe's]"
)
run_data_option = click.option(
    "--data", type=PATH, help="A re-ID data set.  [default: the run's first training data set, or the one in data/]"
)
run_library_option = click.option("--library", type=PATH, help="The occluder library.  [default: the run's]")
pose_option = click.option(
    "--pose",
    help="FRT's pose estimator: keypoint-rcnn, mediapipe, a weights file of either, or a .json file of COCO "
    "keypoints.  [default: the run's]",
)
recover_option = click.option(
    "--recover/--no-recover",
    default=None,
    help="Recover each query's features from its nearest gallery crops.  [default: only for FRT]",
)
center_option = click.option(
    "--centre-cameras", is_flag=True, help="Subtract each camera's mean gallery feature from the features of its crops."
)
occluded_option = click.option("--occluded", is_flag=True, help="Occlude the queries with held-out cut-outs.")


def add_onnx_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add the options for a third-party ONNX model to `command`. `pop_preprocessing` collects their values."""
    per_channel: dict[str, Any] = {"type": (float, float, float), "metavar": "R G B"}
    options = (
        click.option("--size", type=SIZE, help="ONNX: the input size.  [default: the graph's, or 256x128]"),
        click.option("--max-value", type=click.Choice([1, 255]), help="ONNX: the maximum pixel value.  [default: 1]"),
        click.option("--mean", **per_channel, help="ONNX: the mean to subtract.  [default: ImageNet's; 0 at 255]"),
        click.option("--std", **per_channel, help="ONNX: the std to divide by.  [default: ImageNet's; 1 at 255]"),
        click.option("--bgr", is_flag=True, default=None, help="ONNX: the input's channel order is BGR."),
        click.option("--onnx-output", metavar="NAME", help="ONNX: the output that holds the features."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def pop_preprocessing(options: dict[str, Any]) -> "fcformer.Preprocessing | None":
    """Remove the preprocessing options from `options`, and return them as one object; None if none is set."""
    fields = {name: value for name in _PREPROCESSING_OPTIONS if (value := options.pop(name, None))}
    return fcformer.Preprocessing(**fields) if fields else None


def load_from_options(model: Path, options: dict[str, Any]) -> "fcformer.Model":
    """Load `model` with the options that belong to `fcformer.load`, and remove those from `options`."""
    load_options = {name: options.pop(name, None) for name in _LOAD_OPTIONS}
    return fcformer.load(model, **load_options, preprocessing=pop_preprocessing(options))
