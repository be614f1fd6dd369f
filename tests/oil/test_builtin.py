import ast
import hashlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import fcformer
import oia
import oil
import oil.builtin
from fcformer_io import InputError

# Any change to the pixels changes every user's `stress` scores, and stops runs on this library from resuming.
PIXELS_SHA256 = "3552786dbd85a984e5559da8cfeea64ea1ba1821f873ceb9be5ecda18e3067d0"
CHECKSUM = 2205490528
EXACT_NUMPY_NAMES = {
    *("abs", "clip", "floor", "maximum", "minimum", "rint", "sqrt"),
    *("arange", "array", "ascontiguousarray", "concatenate", "empty", "flatnonzero", "frombuffer", "full_like"),
    *("mgrid", "pad", "stack", "zeros"),
    *("float32", "int32", "intp", "ndarray", "uint8", "uint32"),
}


@pytest.fixture
def builtin():
    return oil.Library.open("builtin")


@pytest.fixture
def project_without_library(project):
    Path("data/library.oil").unlink()
    return project


def test_pixels_and_index_match_pinned_digests(builtin):
    assert hashlib.sha256(builtin.pixels).hexdigest() == PIXELS_SHA256
    assert builtin.checksum == CHECKSUM


def test_unpickles_identically_in_process_without_simd_dispatch(builtin):
    pickled = pickle.dumps(builtin)
    assert len(pickled) < 500
    features = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    result = subprocess.run(
        [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer).checksum)"],
        input=pickled,
        capture_output=True,
        env=os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(features)},
        check=True,
    )
    assert int(result.stdout) == builtin.checksum


def test_generator_uses_only_exactly_rounded_operations():
    sources = Path(oil.builtin.__file__).parent.glob("*.py")
    nodes = [node for source in sources for node in ast.walk(ast.parse(source.read_text()))]
    attributes = {(ast.unparse(node.value), node.attr) for node in nodes if isinstance(node, ast.Attribute)}
    assert {name for module, name in attributes if module == "np"} <= EXACT_NUMPY_NAMES
    assert {name for module, name in attributes if module == "math"} <= {"prod", "sqrt"}
    assert not {module for module, _ in attributes} & {"cv2", "Image"}
    assert not {name for _, name in attributes} & {"sum", "mean", "std", "dot"}
    assert not any(isinstance(node, ast.Pow | ast.MatMult) for node in nodes)


def test_every_class_has_training_and_held_out_cutouts(builtin):
    training, held_out = ({e.category for e in builtin.entries if e.held_out == flag} for flag in (False, True))
    assert training == held_out >= {"wall", "counter", "door", "pillar", "railing", "foliage", "bin", "umbrella"}
    assert len({entry.checksum for entry in builtin.entries}) == len(builtin)


def test_mipmaps_and_silhouettes_match_opencv(builtin):
    for index in range(0, len(builtin), 9):
        rgba = builtin[index].rgba
        level = builtin.get_texture(index, *builtin.levels[index, 2])
        for actual, source in ((level, rgba), (builtin.silhouettes[index], rgba[..., 3])):
            expected = cv2.resize(source, actual.shape[1::-1], interpolation=cv2.INTER_AREA)
            assert cv2.absdiff(actual, expected).max() <= 1


def test_default_is_builtin_only_without_library_file(project, capsys):
    assert oil.Library.open().path == Path("data/library.oil").absolute()
    assert not capsys.readouterr().err
    Path("data/library.oil").unlink()
    assert oil.Library.open().path == Path("builtin")
    (line,) = capsys.readouterr().err.splitlines()
    assert "fcformer-oil build" in line
    with pytest.raises(InputError, match=r"library\.oil"):
        oil.Library.open("data/library.oil")


def test_transform_and_commands_work_without_library_file(project_without_library):
    assert oia.Occlude(p=1).record(np.zeros((128, 64, 3), np.uint8)).mask.any()
    assert project_without_library.run_json("fcformer-oil info")["path"] == "builtin"
    assert Path(project_without_library.run_json("fcformer-oia preview img.jpg")["path"]).is_file()
    project_without_library.run_json("fcformer-oia apply data/people/query occluded")
    assert len(list(Path("occluded").glob("*.jpg"))) == len(list(Path("data/people/query").iterdir()))


def test_review_rejects_builtin_library(builtin, tmp_path):
    with pytest.raises(InputError, match="`fcformer-oil export builtin`"):
        oil.write_review(builtin, tmp_path / "review.html")
    assert not any(tmp_path.iterdir())


def test_build_rejects_builtin_as_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cutouts/car").mkdir(parents=True)
    cv2.imwrite("cutouts/car/1.png", np.full((40, 80, 4), 200, np.uint8))
    with pytest.raises(InputError, match="`output`"):
        oil.build(cutouts="cutouts", output="builtin")
    assert not Path("builtin").exists()
    assert len(oil.build(cutouts="cutouts", output="builtin.oil").library) == 1


def test_export_allows_commercial_use(project_without_library, builtin, monkeypatch):
    monkeypatch.setattr(builtin, "entries", builtin.entries[:3])
    project_without_library.run_json("fcformer-oil export --licenses commercial -o exported")
    assert len(list(Path("exported").rglob("*.png"))) == 3


def test_run_keeps_builtin_library_after_file_is_built(project):
    Path("data/library.oil").rename("built.oil")
    options = {"recipe": "tiny", "overrides": ["epochs=1"], "output": "run", "report": False}
    fcformer.train(**options)
    fcformer.train(**options, force=True)
    assert json.loads(Path("run/run.json").read_text())["library"] == "builtin"
    Path("data/library.oil").write_bytes(b"damaged, so that opening it fails")
    fcformer.train(**options, resume=True)
    assert project.run_json("fcformer eval run --occluded")["mAP"] > 0
    with pytest.raises(InputError, match=r"run.* built\.oil"):
        fcformer.train(**options, library="built.oil", resume=True)


@pytest.mark.parametrize("command", ["train --recipe paper", "ablate table-2"])
def test_paper_recipe_requires_real_library(project_without_library, command):
    message = project_without_library.expect_error(f"fcformer {command}")
    assert "fcformer-oil build" in message
    assert "--library builtin" in message
