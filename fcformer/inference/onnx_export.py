"""`export`: writing a run as one ONNX file, which is first verified against PyTorch."""

import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fcformer.inference.embedder import Embedder, load_run
from fcformer.inference.int8 import measure_map_loss, quantize_weights, select_validation_splits
from fcformer.inference.loading import load
from fcformer.inference.model import Model
from fcformer.inference.onnx_metadata import FORMAT_VERSION, TRAINED_CROPS_KEY, append_checksum, encode_hashes
from fcformer.inference.onnx_shapes import remove_shape_nodes
from fcformer.models.blocks import set_fused_attention
from fcformer.models.network import Network
from fcformer.models.trunks import UNKNOWN_CAMERA, VitTrunk
from fcformer_io.errors import InputError, require
from fcformer_io.images import IMAGENET_MEAN, IMAGENET_STD, resize
from fcformer_io.output_kinds import ONNX_KIND
from fcformer_io.outputs import open_output_file

OPSET = 18
INPUT = "images"
OUTPUT = "features"
CHECKED_BATCH_SIZES = (1, 2, 5)
MAX_DISTANCE = {False: 1e-3, True: 3e-2}
"""The maximum Euclidean distance of a unit-length feature from PyTorch's, by whether the export is in fp16."""


class _Graph(nn.Module):
    """The wrapper around `network` that is exported to ONNX.

    It undoes the ImageNet normalization that trackers apply to every model's input, as `network` takes 0..1.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.camera = nn.Buffer(torch.tensor([UNKNOWN_CAMERA]))
        self.shift = nn.Buffer(torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.scale = nn.Buffer(torch.tensor(IMAGENET_STD).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Return the features, [N, D], of ImageNet-normalized `images`, [N, 3, H, W], from an unknown camera."""
        return self.network.extract_features(
            images * self.scale + self.shift, self.camera, torch.empty(0, 0, 3)
        ).features


def export(
    run: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    fp16: bool = False,
    int8: bool = False,
    data: str | os.PathLike[str] | None = None,
    feature: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Write a trained model as an ONNX file, and return its `path`, `input` and `output` shapes and size in `bytes`.

    The result is what `fcformer export --json` prints. Raises `InputError`, and writes nothing, for an FRT model, if
    the exported features differ from PyTorch's, or if `int8` significantly lowers mAP.

    Args:
        run: A run's directory, its `model.safetensors`, or `hf://owner/name`.
        output: By default `model.onnx`, or the next unused name.
        fp16: Store weights and compute in half precision. The input and the output stay float32.
        int8: Quantize a ViT's matrix products to 8 bits, for a CPU. The result then has `int8_cost`.
        data: The re-ID data set on which `int8` is validated. By default the run's.
        feature: As for `fcformer.load`.
        force: Replace `output` if this function wrote it.
    """
    if (fp16 and int8) or (data and not int8):
        raise InputError("Pass `fp16` for a GPU or `int8` for a CPU, not both. `data` applies only to `int8`.")
    require("Exporting", "onnx", "onnx", "onnxruntime", "onnxscript")
    with open_output_file(output, ONNX_KIND, default="model.onnx", force=force) as (path, file):
        model = load_run(run, "cpu", "fp32", feature)
        if model.network.needs_keypoints:
            raise InputError(
                f"{run} is {model.network.name}, which cannot be one ONNX model from images to features: it needs a "
                "pose model before it and a gallery after it. "
                "Use `fcformer.load` in Python, or train an FCFormer to export."
            )
        if int8 and not isinstance(model.network.trunk, VitTrunk):
            backbone = model.network.spec.settings.backbone
            raise InputError(f"`int8` is only for a plain ViT with a class token, not for {backbone}. Omit `int8`.")
        splits = select_validation_splits(model, Path(data) if data else None) if int8 else None
        graph = _convert_to_onnx(model.network)
        graph = _convert_to_fp16(graph) if fp16 else graph
        _disable_opencv_fusion(graph.graph)
        for key, value in _create_metadata(model).items():
            graph.metadata_props.add(key=key, value=value if isinstance(value, str) else json.dumps(value))
        content = append_checksum(graph.SerializeToString())
        exported = _load_serialized(content)
        distance = _measure_max_distance(exported, model)
        if not distance <= MAX_DISTANCE[fp16]:
            hint = "Export it without `fp16`." if fp16 else "Upgrade onnxscript and onnxruntime."
            raise InputError(f"Nothing was written: the features differ from PyTorch's by {distance:.2g}. {hint}")
        int8_result = {}
        if splits:
            with _suppress_logged_warnings():
                content = append_checksum(quantize_weights(graph).SerializeToString())
            quantized = _load_serialized(content)
            int8_result["int8_cost"] = measure_map_loss(quantized, exported, splits)
            distance = _measure_max_distance(quantized, model)
        file.write(content)
    height, width = model.network.spec.settings.image_size
    shapes = {"input": ["batch", 3, height, width], "output": ["batch", model.network.feature_size]}
    return {"path": str(path), **shapes, "bytes": len(content), "largest_distance": distance, **int8_result}


def _load_serialized(content: bytes) -> Model:
    """Load the serialized ONNX model `content` on the CPU."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "model.onnx")
        file.write_bytes(content)
        return load(file, "cpu")


@contextmanager
def _suppress_logged_warnings() -> Iterator[None]:
    """Disable all logging at WARNING level and below, in the whole process, for the duration of the block.

    The exporter and the quantizer warn about their internals, and their results are verified.
    """
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)


def _convert_to_onnx(network: Network) -> Any:
    """Return `network` as a float32 ONNX `ModelProto` with a dynamic batch size and no `Shape` nodes.

    Fused attention is disabled on `network`, in place.
    """
    example = torch.zeros(3, 3, *network.spec.settings.image_size)
    set_fused_attention(network, False)  # the exporter transposes fused attention's keys by way of `Shape` nodes
    with _suppress_logged_warnings(), warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            _Graph(network).eval(),
            (example,),
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    proto = program.model_proto
    graph = proto.graph
    remove_shape_nodes(graph)
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, which hold local paths
    return proto


def _convert_to_fp16(proto: Any) -> Any:
    """Return `proto` with float16 weights and arithmetic. Its input, output and layer norms stay float32."""
    from onnx.helper import make_node
    from onnx.numpy_helper import from_array
    from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    float32_operators = [*DEFAULT_OP_BLOCK_LIST, "LayerNormalization"]  # which OpenCV runs only in float32
    fp16_model = OnnxModel(
        convert_float_to_float16(proto, keep_io_types=True, disable_shape_infer=True, op_block_list=float32_operators)
    )
    # Rounding leaves the length a little off 1, so the feature is normalized again, in float32.
    fp16_model.replace_output_of_all_nodes(OUTPUT, "rounded")
    # LpNormalization has a CUDA kernel only in recent versions of ONNX Runtime.
    fp16_model.add_initializer(from_array(np.array([1], np.int64), "feature_axis"))
    fp16_model.add_node(make_node("ReduceL2", ["rounded", "feature_axis"], ["rounded_length"], "rounded_length"))
    fp16_model.add_node(make_node("Div", ["rounded", "rounded_length"], [OUTPUT], "unit_length"))
    fp16_model.topological_sort()
    return fp16_model.model


def _disable_opencv_fusion(graph: Any) -> None:
    """Insert an `Identity` node after each `Erf` and `HardSigmoid` of `graph`. ONNX Runtime optimizes them away.

    Without them, OpenCV 5's `dnn` crashes fusing a GELU, and fuses a squeeze-and-excite gate as a hard swish.
    """
    from onnx.helper import make_node

    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type in ("Erf", "HardSigmoid"):
            result = node.output[0]
            node.output[0] = f"{result}_unfused"
            graph.node.insert(index + 1, make_node("Identity", [node.output[0]], [result], f"{result}_identity"))


def _create_metadata(model: Embedder) -> dict[str, Any]:
    """Return the ONNX metadata for `model`: format version, hashes of weights and training data, and preprocessing."""
    return {
        TRAINED_CROPS_KEY: encode_hashes(model.trained_crops),  # first, to keep the signature near the file's end
        "format_version": FORMAT_VERSION,
        "model": model.digest,
        "trained_on": ",".join(filter(None, model.fingerprints)),
        "image_size": model.network.spec.settings.image_size,
        "channels": "RGB",
        "max_value": 1,
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
        "resize": "stretch; OpenCV's INTER_AREA along a side that shrinks, then INTER_CUBIC along one that grows",
        "similarity": ONNX_KIND.signature.decode(),
    }


def _measure_max_distance(exported: Model, model: Embedder) -> float:
    """Return the maximum Euclidean distance between the features of `exported` and `model` on random images."""
    rng = np.random.default_rng(0)
    distances = []
    for count in CHECKED_BATCH_SIZES:
        patterns = rng.integers(256, size=(count, 12, 6, 3), dtype=np.uint8)
        images = np.stack([resize(pattern, *model.network.spec.settings.image_size) for pattern in patterns])
        distances.append(np.linalg.norm(exported.embed(images) - model.embed(images), axis=1))
    return float(np.concatenate(distances).max())
