import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from PIL import Image

import fcformer
import oil
from fcformer.evaluation import stress as stress_module
from fcformer.evaluation.score_text import format_warnings
from fcformer.inference.third_party import OnnxModel
from fcformer_io.images import resize
from oia.rendering.crop_paster import CropPaster

STRESS = "fcformer stress m.onnx --by coverage"


def save_onnx(path, shape, element_type=TensorProto.FLOAT, outputs=("features",)):
    """Write an ONNX model that flattens its input into each of `outputs`, and return `path`."""
    nodes = [helper.make_node("Cast", ["x"], ["floats"], to=TensorProto.FLOAT)]
    nodes += [helper.make_node("Flatten", ["floats"], [name]) for name in outputs]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(nodes, "pixels", [helper.make_tensor_value_info("x", element_type, shape)], results)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def create_stripe_model(start, end):
    """Return a model whose features are the center colors of stripes `start` to `end` of 16 horizontal stripes."""
    return lambda images: np.stack(
        [resize(image, 16, 8)[start:end, 3:5].mean(axis=1).ravel() - 128 for image in images]
    )


def test_stress_without_occlusion_equals_eval(project, run):
    result = project.run_json(f"fcformer stress {run}")
    clean = project.run_json(f"fcformer eval {run}")
    first, *occluded_rows = result["by_coverage"]
    assert first["rank1"] == clean["rank1"]
    assert first["mAP"] == clean["mAP"]
    assert result["queries"] == clean["queries"]
    assert [row["coverage"] for row in occluded_rows] == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7], abs=0.02)
    assert {row["name"] for row in result["by_class"]} == {
        cutout.category for cutout in oil.Library.open() if cutout.held_out
    }
    assert [row["name"] for row in result["by_region"]] == ["head", "torso", "legs", "left", "right"]
    assert Image.open("stress.png").width == 2000
    assert fcformer.stress(fcformer.load(run), by="coverage").summary()["by_coverage"] == result["by_coverage"]


def test_stress_map_drops_for_the_region_that_the_model_uses(library, tmp_path):
    # Each identity is one pattern, the same for both cameras, so only occlusion can cause a miss.
    patterns = np.random.default_rng(0).integers(100, 156, (80, 16, 8, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    for camera, split in enumerate(("query", "bounding_box_test"), start=1):
        (tmp_path / split).mkdir()
        for identity, pattern in enumerate(patterns):
            Image.fromarray(pattern).save(tmp_path / split / f"{identity}_c{camera}.png")
    coverage_rows = fcformer.stress(create_stripe_model(3, 14), tmp_path, library, by="coverage").rows["coverage"]
    assert coverage_rows[0].mAP == 100
    assert coverage_rows[-1].mAP < 30
    for (start, end), sensitive_region, ignored_region in (((13, 16), "legs", "head"), ((0, 3), "head", "legs")):
        report = fcformer.stress(create_stripe_model(start, end), tmp_path, library, by="region")
        regions = {row.name: row.mAP for row in report.rows["region"]}
        assert regions[ignored_region] == 100
        assert regions[sensitive_region] < 40
    assert "legs" in report.table()


def test_stress_images_are_deterministic_and_use_only_held_out_cutouts(project, monkeypatch):
    used_levels = set()
    texture = oil.Library.get_texture
    monkeypatch.setattr(
        oil.Library, "get_texture", lambda self, *arguments: used_levels.add(arguments[1:]) or texture(self, *arguments)
    )

    def record_images(**options):
        recorded_images = []
        fcformer.stress(
            lambda images: recorded_images.extend(images) or np.ones((len(images), 2)), queries=4, **options
        )
        return np.stack(recorded_images)

    assert np.array_equal(record_images(), record_images())
    assert not np.array_equal(record_images(), record_images(seed=1))
    library = oil.Library.open()
    held_out = library.levels[[entry.held_out for entry in library.entries]].reshape(-1, 3).tolist()
    assert used_levels
    assert used_levels <= set(map(tuple, held_out))


def test_stress_scores_agree_for_onnx_module_and_function(project):
    save_onnx("m.onnx", [4, 3, 16, 8])
    module = torch.nn.Sequential(torch.nn.Dropout(0.9), torch.nn.Flatten())

    def extract_features(images):
        return [(resize(image, 16, 8) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225) for image in images]

    expected = [row["mAP"] for row in project.run_json(STRESS)["by_coverage"]]
    for model, options in ((module, {"preprocessing": fcformer.Preprocessing(size=(16, 8))}), (extract_features, {})):
        rows = fcformer.stress(model, by="coverage", **options).rows["coverage"]
        assert [row.mAP for row in rows] == pytest.approx(expected, abs=0.01)
    assert module.training


@pytest.mark.parametrize(
    ("shape", "element_type", "options", "expected"),
    [
        (["n", 3, "h", "w"], TensorProto.FLOAT, {"size": (2, 1)}, [2.249] * 2 + [-1.143] * 2 + [-1.804] * 2),
        ([1, 2, 1, 3], TensorProto.UINT8, {"bgr": True}, [0, 51, 255] * 2),
        ([2, 3, 1, 1], TensorProto.FLOAT16, {"max_value": 255}, [255, 51, 0]),
        ([None, 3, 1, 1], TensorProto.FLOAT, {"mean": (1, 0, 0.5), "std": (1, 0.1, 0.5), "bgr": True}, [-1, 2, 0]),
    ],
)
def test_onnx_model_preprocesses_to_the_graph_input(tmp_path, shape, element_type, options, expected):
    model = OnnxModel(
        save_onnx(tmp_path / "m.onnx", shape, element_type), fcformer.Preprocessing(**options), None, None
    )
    np.testing.assert_allclose(model([np.full((9, 7, 3), (255, 51, 0), np.uint8)] * 3), [expected] * 3, atol=2e-3)


def test_stress_on_onnx_imports_no_torch(project):
    save_onnx("m.onnx", ["n", 3, 16, 8], outputs=["logits", "features"])
    program = (
        "import fcformer, sys; fcformer.stress('m.onnx', onnx_output='features'); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ({"shape": ["n", 1, 16, 8]}, "", "must take one batch of RGB images"),
        (
            {"shape": ["n", 3, 16, 8], "outputs": ["logits", "pooled"]},
            "",
            "--onnx-output to the one that holds the features: logits, pooled",
        ),
        ({"shape": ["n", 3, 16, 8]}, "--size 8x16", "takes only images of 16x8"),
        ({"shape": ["n", 3, 16, 8]}, "--mean 123 116 103", "--max-value 255"),
        ({"shape": ["n", 3, 16, 8]}, "--std 1 0 1", "std above 0"),
        ({"shape": ["n", 3, 16, 8]}, "--by colour", "no breakdown by 'colour'"),
        ({"shape": ["n", 3, 16, 8]}, "--queries 0", "at least 1"),
        ({"shape": ["n", 3, 16, 8]}, "--device tpu", "no device 'tpu'"),
        ({"shape": ["n", 3, 16, 8]}, "-o img.jpg --force", "not written by this command"),
        (None, "", "is not an ONNX model"),
    ],
)
def test_stress_rejects_invalid_models_and_options(project, model, arguments, message):
    if model:
        save_onnx("m.onnx", **model)
    else:
        (project.root / "m.onnx").write_text("no model")
    assert message in project.expect_error(f"{STRESS} {arguments}")


def test_stress_rejects_preprocessing_for_a_run_and_a_library_without_held_out_cutouts(project, run):
    assert "--bgr" in project.expect_error(f"fcformer stress {run} --bgr")
    assert project.run_json("fcformer-oil build --coco coco --size 1 --force")["held_out"] == 0
    assert "no held-out cut-outs" in project.expect_error(f"fcformer stress {run} --by class")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda images: np.ones((1, 4)), "must return"),
        (lambda images: np.full((len(images), 4), np.nan), "not finite"),
        (7, "not a int"),
    ],
)
def test_stress_rejects_invalid_callables(project, model, message):
    with pytest.raises(fcformer.InputError, match=message):
        fcformer.stress(model)


def test_stress_against_scores_both_models_on_the_same_images(market, library, monkeypatch):
    monkeypatch.setattr(stress_module, "_SHARED_CHUNK_SIZE", 4)
    head_model = create_stripe_model(0, 3)
    body_model = create_stripe_model(3, 14)
    report = fcformer.stress(body_model, market, library, against=head_model, by=["kind", "region"])
    alone = fcformer.stress(head_model, market, library, by=["kind", "region"])
    for breakdown, expected_rows in alone.rows.items():
        for row, expected in zip(report.summary()[f"by_{breakdown}"], expected_rows, strict=True):
            assert row["against"]["scores"]["mAP"] == expected.mAP
            assert row["against"]["difference"]["mAP"] == pytest.approx(row["mAP"] - expected.mAP)
    assert f"{report.against['region'][0]['difference']['mAP']:+.1f} (" in report.table()
    assert report.plot().tobytes() != dataclasses.replace(report, against={}).plot().tobytes()


def test_stress_against_renders_pastes_once(market, library, monkeypatch):
    pasters = []
    occlude = CropPaster.occlude
    monkeypatch.setattr(CropPaster, "occlude", lambda self, *inputs: pasters.append(self) or occlude(self, *inputs))
    model = create_stripe_model(0, 3)
    fcformer.stress(model, market, library, against=model, by="region", queries=4)
    assert len(pasters) == len(set(pasters)) == 5


def test_stress_skips_the_bystander_row_for_one_identity_or_a_wide_query(market, library, tmp_path, capsys):
    def list_kinds(data, queries):
        report = fcformer.stress(create_stripe_model(0, 3), data, library, by="kind", queries=queries)
        return {row.name for row in report.rows["kind"]}

    kinds = list_kinds(market, 4)
    assert "people" in kinds
    assert "'people'" not in capsys.readouterr().err
    assert list_kinds(market, 1) == kinds - {"people"}
    assert "`queries`" in capsys.readouterr().err
    wide_path = min((shutil.copytree(market, tmp_path / "set") / "query").iterdir())
    Image.new("RGB", (64, 64)).save(wide_path)
    assert list_kinds(tmp_path / "set", None) == kinds - {"people"}
    assert wide_path.name in capsys.readouterr().err


def test_stress_and_eval_name_their_default_libraries(project, run, library):
    checksum = f"{library.checksum:08x}"
    for command, path in (
        (f"fcformer stress {run} --by kind --queries 1", project.root / "data" / "library.oil"),
        (f"fcformer eval {run} --occluded --no-cameras", library.path),
    ):
        result = project.run_json(command)
        assert (result["library"], result["library_checksum"]) == (str(path), checksum)
        assert f"{path} (checksum {checksum})" in project.run_command(command).stdout


def test_stress_table_reports_a_shared_model_warning_for_both_models(market, library):
    def embed_constant(images):
        return np.ones((len(images), 2))

    report = fcformer.stress(embed_constant, market, library, against=embed_constant, by=[], queries=4)
    (warning,) = format_warnings({"collapsed_features": True})
    assert report.table().count(warning) == 2


def test_stress_control_is_one_noise_rectangle_of_the_same_coverage(market, library):
    images = []
    report = fcformer.stress(
        lambda batch: images.extend(batch) or np.ones((len(batch), 2)), market, library, by="kind", queries=4
    )
    control = report.rows["kind"][-1]
    assert (control.name, control.cutouts) == ("rectangles", 0)
    assert control.coverage == pytest.approx(0.3, abs=0.01)
    changed = (images[-1] != images[-1 - 4 * len(report.rows["kind"])]).any(axis=2)
    assert changed.mean() == pytest.approx(0.3, abs=0.01)
    assert changed[np.ix_(changed.any(axis=1), changed.any(axis=0))].all()
