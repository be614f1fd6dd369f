import json
import subprocess
import sys
from pathlib import Path

import cv2
import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest

import fcformer
from fcformer.inference import onnx_export
from fcformer.models.factory import build_network
from fcformer.models.network import ModelSpec, TrainingSource
from fcformer.recipes import load_recipe
from fcformer.runs.model_file import write_model
from fcformer_io.images import read_rgb, resize

TRAIN = "fcformer train --set most_steps=2 --set stage_steps=0 --set people=2 --no-report -o run"
# From docs/OperatorKernels.md of ONNX Runtime 1.32. Each has CUDA kernels for float32 and float16 at opset 18, with
# outputs in device memory. `Shape` and `Size` write to host memory, which assigns their consumers to the CPU.
CUDA_OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Erf", "Clip", "Greater", "Where", "Cast", "Identity"),
    *("Relu", "HardSigmoid", "HardSwish", "Softmax", "ReduceL2", "ReduceMean"),
    *("Conv", "MaxPool", "Gemm", "MatMul", "Einsum"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
    *("Concat", "Expand", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}


def assert_needs_no_cpu_fallback(file):
    model = onnx.load(file)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    assert {node.op_type for node in model.graph.node} <= CUDA_OPERATORS
    for value in (*model.graph.input, *model.graph.output):
        assert value.type.tensor_type.shape.dim[0].dim_param == "batch"


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("onnx")
    variants = {"full": {}, "half": {"fp16": True}, "global": {"feature": "global"}}
    return {
        name: Path(fcformer.export(run, directory / f"{name}.onnx", **options)["path"])
        for name, options in variants.items()
    }


@pytest.mark.parametrize(
    ("name", "feature", "tolerance"), [("full", None, 1e-5), ("half", None, 2e-3), ("global", "global", 1e-5)]
)
def test_export_metadata_is_enough_to_reproduce_features(exported, run, market, name, feature, tolerance):
    session = onnxruntime.InferenceSession(exported[name])
    model = fcformer.load(run, "cpu", feature=feature)
    (graph_input,) = session.get_inputs()
    (_,) = session.get_outputs()
    metadata = session.get_modelmeta().custom_metadata_map
    assert graph_input.name == "images"
    assert graph_input.type == "tensor(float)"
    assert graph_input.shape == ["batch", 3, 64, 32]
    assert metadata["model"] == model.digest
    size, mean, std = (json.loads(metadata[key]) for key in ("image_size", "mean", "std"))
    assert mean == [0.485, 0.456, 0.406]
    paths = fcformer.list_images(market / "query")
    batch = ((np.stack([resize(read_rgb(path), *size) for path in paths]) / 255 - mean) / std).astype(np.float32)
    for count in (1, 15):
        (features,) = session.run(None, {"images": batch[:count].transpose(0, 3, 1, 2)})
        np.testing.assert_allclose(features, model.embed(paths[:count]), atol=tolerance)
        np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-5)


def test_export_omits_unused_weights_and_local_paths(exported):
    for file in exported.values():
        onnx.checker.check_model(file)
        assert_needs_no_cpu_fallback(file)
        assert not any(word in file.read_bytes() for word in (b"classifier", b"fcformer/", b"site-packages"))
    assert [b"decoder" in exported[name].read_bytes() for name in ("full", "global")] == [True, False]
    assert exported["half"].stat().st_size < 0.6 * exported["full"].stat().st_size


def test_stress_scores_export_like_its_run(exported, run, market, library):
    torch_model = fcformer.load(run, "cpu")
    reports = [
        fcformer.stress(model, market, library, by="coverage") for model in (exported["full"], torch_model.embed)
    ]
    assert [row.mAP for row in reports[0].rows["coverage"]] == pytest.approx(
        [row.mAP for row in reports[1].rows["coverage"]], abs=0.1
    )


@pytest.mark.parametrize(
    "settings",
    [
        "backbone=resnet18 --set feature=holistic",
        "depth=2 --set occlusion_classifier=true --set stride=6 --set feature=completed",
    ],
)
def test_paper_variants_export(project, settings):
    project.run_json(f"{TRAIN} --recipe tiny --set {settings}")
    assert project.run_json("fcformer export run")["largest_distance"] < 1e-4
    assert_needs_no_cpu_fallback("model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "fp16"), [("default", False), ("paper", True), ("fast", True), ("cpu", False)])
def test_vit_recipes_export_without_cpu_fallback(tmp_path, recipe, fp16):
    settings = load_recipe(recipe).model
    settings = msgspec.structs.replace(settings, pretrained=False, width=32, heads=2, depth=2, decoder_depth=1)
    network = build_network(ModelSpec(settings, 4, (TrainingSource(None, ("1", "2")),)))
    write_model(tmp_path / "model.safetensors", network)
    fcformer.export(tmp_path / "model.safetensors", tmp_path / "model.onnx", fp16=fp16)
    assert_needs_no_cpu_fallback(tmp_path / "model.onnx")


def test_small_recipe_export_runs_in_opencv_and_rejects_int8(project):
    project.run_json(f"{TRAIN} --recipe small --set pretrained=false")
    assert project.run_json("fcformer export run")["output"] == ["batch", 960]
    assert_needs_no_cpu_fallback("model.onnx")
    network = cv2.dnn.readNetFromONNX("model.onnx")
    images = np.random.default_rng(0).standard_normal((2, 3, 128, 64), np.float32)
    network.setInput(images)
    (expected,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images})
    np.testing.assert_allclose(network.forward(), expected, atol=1e-4)
    assert "--int8" in project.expect_error("fcformer export run --int8")


def test_export_is_not_written_if_features_differ(project, run, monkeypatch):
    convert = onnx_export._convert_to_onnx

    def convert_with_wrong_operator(network):
        model = convert(network)
        next(node for node in model.graph.node if node.op_type == "Add").op_type = "Sub"
        return model

    monkeypatch.setattr(onnx_export, "_convert_to_onnx", convert_with_wrong_operator)
    assert "onnxscript" in project.expect_error(f"fcformer export {run} --feature global")
    assert ".onnx" in project.expect_error(f"fcformer export {run} -o model.pt")
    assert "img.jpg" in project.expect_error("fcformer export img.jpg")


OPENCV_PROGRAM = """
import sys, cv2, numpy
network = cv2.dnn.readNetFromONNX(sys.argv[1])
network.setInput(numpy.load(sys.argv[2]))
numpy.save(sys.argv[2], network.forward())
"""


@pytest.mark.skipif(int(cv2.__version__[0]) < 5, reason="only OpenCV 5 is supported")
@pytest.mark.parametrize(("name", "tolerance"), [("full", 1e-4), ("global", 1e-4), ("half", 5e-3)])
@pytest.mark.parametrize("count", [1, 3])
def test_opencv_features_match_onnx_runtime(exported, tmp_path, name, tolerance, count):
    """OpenCV runs in a subprocess, because its failure mode is a crash."""
    images = np.random.default_rng(0).normal(size=(count, 3, 64, 32)).astype(np.float32)
    np.save(tmp_path / "data.npy", images)
    subprocess.run([sys.executable, "-c", OPENCV_PROGRAM, exported[name], tmp_path / "data.npy"], check=True)
    (expected,) = onnxruntime.InferenceSession(exported[name]).run(None, {"images": images})
    np.testing.assert_allclose(np.load(tmp_path / "data.npy"), expected, atol=tolerance)
