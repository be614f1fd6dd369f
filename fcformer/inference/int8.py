"""Dynamic int8 quantization of an ONNX model, and measuring its loss of accuracy on real crops."""

import tempfile
from pathlib import Path
from typing import Any

from fcformer.inference.model import Model
from fcformer.inference.splits import embed_split
from fcformer.metrics.cmc import score
from fcformer.runs.record import read_training_paths
from fcformer_io.errors import InputError
from fcformer_io.reid import Split, find_data

MAX_MAP_LOSS = 0.5
"""In percentage points."""


def quantize_weights(proto: Any) -> Any:
    """Return an ONNX `ModelProto` with the `MatMul` weights of `proto` in int8, with one scale per column.

    Activations are scaled at run time, so no calibration data is needed. The `value_info` of `proto` is cleared in
    place.
    """
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "int8.onnx")
        proto.graph.ClearField("value_info")  # the quantizer transposes some weights without updating these shapes
        # Without VNNI, x86 sums pairs of products in 16 bits, which full-range 8-bit weights would overflow.
        quantize_dynamic(proto, file, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
        return onnx.load(file)


def select_validation_splits(model: Model, data: Path | None) -> tuple[Split, Split]:
    """Return about 3,000 test crops, as (query, gallery), from the data set `data` or else the model's training one.

    Raises `InputError` if `data` is None and no training data set is found.
    """
    training_paths = [path for path in read_training_paths(model.directory) if path.exists()] if model.directory else []
    if not (data or training_paths):
        raise InputError("`int8` is validated on real crops, and the model's training data was not found. Pass `data`.")
    return find_data(data or training_paths[0]).load_test_sample()


def measure_map_loss(quantized: Model, original: Model, splits: tuple[Split, Split]) -> dict[str, Any]:
    """Score both models on `splits` (query, gallery), and return how much mAP `quantized` loses against `original`.

    The keys are `mAP` (percentage points), its 95% `interval`, and the number of `queries`. Raises `InputError` if the
    whole interval is above `MAX_MAP_LOSS`.
    """
    before, after = (
        score(*(embed_split(model, split, label="Checking on real crops") for split in splits))
        for model in (original, quantized)
    )
    min_gain, max_gain = after.outcomes.compute_gain_intervals(before.outcomes)["mAP"]
    loss = before["mAP"] - after["mAP"]
    if -max_gain > MAX_MAP_LOSS:
        raise InputError(f"Nothing was written: quantization loses {loss:.1f} mAP. Export the model without `int8`.")
    return {"mAP": loss, "interval": [-max_gain, -min_gain], "queries": after["queries"]}
