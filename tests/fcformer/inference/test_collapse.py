import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import fcformer


def write_pooling_model(file, offset):
    """Write a model whose feature is the 4 x 2 thumbnail of its input minus `offset`."""
    nodes = [
        helper.make_node("Sub", ["images", "offset"], ["shifted"]),
        helper.make_node("AveragePool", ["shifted"], ["features"], kernel_shape=[16, 16], strides=[16, 16]),
    ]
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 64, 32])
    features = helper.make_tensor_value_info("features", TensorProto.FLOAT, ["batch", 3, 4, 2])
    graph = helper.make_graph(
        nodes, "model", [images], [features], [numpy_helper.from_array(np.float32(offset), "offset")]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), file)


@pytest.mark.parametrize(
    "command",
    [
        "embed raw.onnx data/people/query",
        "calibrate raw.onnx --fmr 0.2",
        "eval raw.onnx",
        "eval {run} --against raw.onnx",
        "stress raw.onnx --by coverage",
    ],
)
def test_wrong_default_preprocessing_is_rejected_with_a_hint(project, run, command):
    write_pooling_model("raw.onnx", offset=115)
    command = "fcformer " + command.format(run=run)
    message = project.expect_error(command)
    assert "raw.onnx" in message
    assert "--max-value 255" in message
    result = project.run_command(f"{command} --max-value 255")
    assert result.exit_code == 0
    assert "identical" not in result.output


def test_wrong_explicit_preprocessing_is_a_warning(project):
    write_pooling_model("raw.onnx", offset=115)
    assert project.run_json("fcformer eval raw.onnx --max-value 1")["collapsed_features"] is True
    result = project.run_command("fcformer eval raw.onnx --max-value 1")
    assert "--max-value 255" in result.stderr
    assert "preprocessing" in result.stdout


def test_search_warns_about_wrong_preprocessing_without_labels(project):
    write_pooling_model("raw.onnx", offset=115)
    command = "fcformer search raw.onnx img.jpg --gallery data/people/query"
    assert project.run_command(command).stderr.count("--max-value 255") == 1
    assert "--max-value" not in project.run_command(f"{command} --max-value 255").stderr


def test_identical_unlabeled_images_are_not_reported(tmp_path):
    write_pooling_model(tmp_path / "model.onnx", offset=0)
    model = fcformer.load(tmp_path / "model.onnx")
    model.embed([np.full((64, 32, 3), 90, np.uint8)] * 16)
    assert not model.has_collapsed_features


def test_alternative_scale_that_overflows_is_ignored(market):
    class OverflowingModel(torch.nn.Module):
        def forward(self, images):
            return torch.nn.functional.adaptive_avg_pool2d(images, (4, 2)).exp()

    assert "collapsed_features" not in fcformer.evaluate(OverflowingModel(), market)


def test_module_with_wrong_default_preprocessing_is_rejected(market, library):
    class RawPixelModel(torch.nn.Module):
        def forward(self, images):
            return torch.nn.functional.adaptive_avg_pool2d(images - 115, (4, 2))

    with pytest.raises(fcformer.InputError, match=r"RawPixelModel .*`max_value=255`"):
        fcformer.stress(RawPixelModel(), market, library, by="coverage")


@pytest.mark.parametrize(("offset", "is_collapsed"), [(0, False), (1000, True)])
def test_function_is_reported_only_if_collapsed(market, library, offset, is_collapsed):
    def embed(images):
        return np.array([image[20:40].mean(axis=(0, 1)) + offset for image in images])

    assert ("collapsed_features" in fcformer.stress(embed, market, library, by="coverage").summary()) == is_collapsed


def test_similar_features_with_correct_preprocessing_are_not_reported(market, library):
    class PositiveFeatureModel(torch.nn.Module):
        def forward(self, images):
            return torch.nn.functional.adaptive_avg_pool2d(images, (4, 2)).sigmoid()

    assert "collapsed_features" not in fcformer.stress(PositiveFeatureModel(), market, library, by="coverage").summary()
