import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import fcformer
from fcformer_io.images import IMAGENET_MEAN, IMAGENET_STD, read_rgb, resize

STORED_EXPORT = Path(__file__).parents[2] / "stored/format-2/model.onnx"
PREPROCESSING = fcformer.Preprocessing(size=(8, 4))


def create_weights(seed=0):
    return np.random.default_rng(seed).standard_normal((3 * 8 * 4, 16), np.float32)


def write_onnx(file, seed=0, metadata=None, **save_options):
    """Write a model that multiplies its flattened input, 3 x 8 x 4, by `create_weights(seed)`."""
    nodes = [helper.make_node("Flatten", ["x"], ["pixels"]), helper.make_node("MatMul", ["pixels", "weights"], ["y"])]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, 8, 4])]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)]
    weights = numpy_helper.from_array(create_weights(seed), "weights")
    graph = helper.make_graph(nodes, "model", inputs, outputs, [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, file, **save_options)
    return file


def create_module(seed=0):
    linear = torch.nn.Linear(3 * 8 * 4, 16, bias=False)
    linear.weight.data = torch.from_numpy(create_weights(seed).T)
    return torch.nn.Sequential(torch.nn.Flatten(), linear)


def create_function(seed=0):
    def embed_images(images):
        pixels = (np.stack([resize(image, 8, 4) for image in images]) / 255 - IMAGENET_MEAN) / IMAGENET_STD
        return pixels.transpose(0, 3, 1, 2).reshape(len(images), -1) @ create_weights(seed)

    return embed_images


def load_model(kind, seed=0):
    if kind == "onnx":
        return fcformer.load(write_onnx(f"{seed}.onnx", seed))
    if kind == "module":
        return fcformer.load(create_module(seed), preprocessing=PREPROCESSING)
    return fcformer.load(create_function(seed))


@pytest.mark.parametrize("kind", ["onnx", "module", "function"])
def test_every_kind_of_model_embeds_calibrates_and_searches(project, kind):
    assert fcformer.embed(load_model(kind), "data/people/query", "gallery.npz")["width"] == 16
    with np.load("gallery.npz") as stored:
        paths = stored["paths"].tolist()
        expected = create_function()([read_rgb(path) for path in paths])
        np.testing.assert_allclose(stored["features"], expected / np.linalg.norm(expected, axis=1)[:, None], atol=1e-5)
    calibration, file = fcformer.calibrate(load_model(kind), false_matches=0.2, false_alarms=0.5, occluded=False)
    results = fcformer.search(load_model(kind), paths[3], "gallery.npz", calibration=file)
    assert results.threshold == calibration.get_search_threshold(15)
    assert results.answers[0].hits[0].row == 3
    assert load_model(kind).embed([]).shape == (0, 16)
    with pytest.raises(fcformer.InputError, match=r"gallery\.npz"):
        fcformer.search(load_model(kind, seed=1), paths[3], "gallery.npz")


def test_evaluate_accepts_every_kind_of_model_on_either_side(project, run):
    expected = fcformer.evaluate(write_onnx("model.onnx"))["mAP"]
    scores = fcformer.evaluate(create_module(), against=create_function(), preprocessing=PREPROCESSING)
    assert [scores["mAP"], scores["against"]["scores"]["mAP"]] == pytest.approx([expected] * 2)
    scores = fcformer.evaluate(run, against=create_module(), preprocessing=PREPROCESSING, device="cpu")
    assert scores["against"]["scores"]["mAP"] == pytest.approx(expected)


def test_commands_pass_onnx_preprocessing_and_detect_a_mismatch(project):
    write_onnx("model.onnx")
    project.run_json("fcformer embed model.onnx data/people/query -o gallery.npz --bgr --onnx-output y")
    project.run_json("fcformer calibrate model.onnx --fmr 0.2 --false-alarms 0.5 --no-occluded --bgr")
    command = "fcformer search model.onnx img.jpg --gallery gallery.npz"
    assert "gallery.npz" in project.expect_error(command)
    result = project.run_json(f"{command} --bgr")
    assert result["threshold"] is not None
    assert result["queries"][0]["hits"][0]["similarity"] == pytest.approx(1, abs=1e-5)


def test_third_party_onnx_does_not_import_torch(project):
    write_onnx("m.onnx")
    program = (
        "import sys, fcformer; fcformer.embed('m.onnx', 'img.jpg', 'g.npz');"
        "fcformer.search('m.onnx', 'img.jpg', 'g.npz');"
        "fcformer.evaluate('m.onnx', against='m.onnx'); fcformer.calibrate('m.onnx', false_matches=0.2);"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_onnx_digest_includes_external_weights(tmp_path):
    files = []
    for index, seed in enumerate((0, 0, 1)):
        (tmp_path / str(index)).mkdir()
        files.append(write_onnx(tmp_path / f"{index}/m.onnx", seed, save_as_external_data=True, location="weights"))
    assert files[0].read_bytes() == files[2].read_bytes()
    first, identical, different = (fcformer.load(file).digest for file in files)
    assert first == identical != different


def test_module_digest_changes_with_its_weights():
    module = create_module().bfloat16()
    model = fcformer.load(module)
    digest = model.digest
    module[1].weight.data[0, 0] += 1
    assert model.digest != digest


def test_export_with_other_preprocessing_has_another_digest():
    default, explicit, bgr = (
        fcformer.load(STORED_EXPORT, preprocessing=preprocessing).digest
        for preprocessing in (None, fcformer.Preprocessing(max_value=1.0), fcformer.Preprocessing(bgr=True))
    )
    assert default == explicit != bgr


def test_third_party_metadata_is_not_mistaken_for_an_export(tmp_path):
    model = fcformer.load(write_onnx(tmp_path / "m.onnx", metadata={"format_version": "3", "model": "osnet"}))
    assert model.digest != "osnet"
    assert not model.lacks_training_record


def test_third_party_onnx_ignores_the_run_record_in_its_directory(project, run):
    shutil.copy(run / "run.json", ".")  # its relative data path does not exist from here
    assert fcformer.evaluate(write_onnx("model.onnx"))["queries"] == 15


@pytest.mark.parametrize(
    ("source", "options", "parameter"),
    [
        ("run", {"preprocessing": PREPROCESSING}, "size"),
        ("run", {"onnx_output": "y"}, "onnx_output"),
        ("model.onnx", {"feature": "global"}, "feature"),
        (create_module(), {"device": "cpu"}, "device"),
        (create_function(), {"preprocessing": PREPROCESSING}, "size"),
        (fcformer.load(create_function()), {"precision": "fp32"}, "precision"),
    ],
)
@pytest.mark.parametrize("function", [fcformer.load, fcformer.evaluate])
def test_option_for_another_kind_of_model_is_rejected(function, source, options, parameter):
    with pytest.raises(fcformer.InputError, match=f"`{parameter}`"):
        function(source, **options)
