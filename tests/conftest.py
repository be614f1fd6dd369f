import gc
import hashlib
import json
import multiprocessing
import os
import shlex
import shutil
from pathlib import Path

import msgspec
import pytest
import torch
from click.testing import CliRunner
from filelock import FileLock
from hypothesis import settings
from PIL import Image

import fcformer
import fcformer.cli
import oia.cli
import oil
import oil.cli
from fcformer.data.training_set import TrainingSet
from fcformer.demo.pedestrians import draw_market
from fcformer.demo.scenes import draw_coco
from fcformer.inference import embedder, onnx_export
from fcformer.models.backbone import create_backbone
from fcformer.recipes import load_recipe
from fcformer.training import run_directory
from fcformer.training.distributed import DistributedContext
from fcformer.training.trainer import Trainer
from fcformer_io.reid import find_data

# The headless shell comes first, since it opens a page without building a browser window.
BROWSER_COMMANDS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
COCO_SAMPLE = Path(__file__).resolve().parents[2] / "shared" / "coco-sample"
SLOW_FIXTURES = {"browser", "create_trainer", "frt", "project", "real_library", "run", "weights"}
TOOLS = {"fcformer": fcformer.cli.main, "fcformer-oia": oia.cli.main, "fcformer-oil": oil.cli.main}

gc.set_threshold(50_000)  # imports and ONNX tracing allocate millions of objects that stay alive
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# Processes of the "forkserver" start method then skip these imports. See `support/processes.py`.
multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "torchvision", "matplotlib.figure"])


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    """Mark the users of `SLOW_FIXTURES`, and start the longest files first, so that no worker ends alone."""
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
    items.sort(key=lambda item: item.path.parent != Path(__file__).parent and item.path.name != "test_mining.py")


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # otherwise triton's bindings report their objects as leaks at exit


@pytest.fixture(scope="module", autouse=True)
def freeze_live_objects():
    """Exempt existing objects from garbage collection. A pass over torch's takes a second, and each run makes three."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("real") and not COCO_SAMPLE.is_dir():
        pytest.skip("../shared/coco-sample does not exist")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FCFORMER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def skip_fsync():
    """Leave temporary files in the page cache. Only a power failure could tell the difference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def default_precision():
    """Embed in fp32 on any CPU, because tests compare features closely. Yields the unpatched function."""
    original = embedder.select_default_precision
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            embedder,
            "select_default_precision",
            lambda network, device: "fp32" if device.type == "cpu" else original(network, device),
        )
        yield original


@pytest.fixture(scope="session", autouse=True)
def skip_curves():
    """Write a placeholder for `curves.png`, since plotting takes longer than a tiny run's steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_directory, "draw_curves", lambda metrics: Image.new("RGB", (1, 1)))
        yield


@pytest.fixture(scope="session", autouse=True)
def cache_onnx_graphs(tmp_path_factory):
    """Reuse the ONNX graph of a network with the same settings and weights, since tracing takes about ten seconds."""
    convert = onnx_export._convert_to_onnx
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent  # which the workers of this run share

    def convert_once(network):
        import onnx

        weights = b"".join(tensor.numpy().tobytes() for tensor in network.state_dict().values())
        file = directory / f"{hashlib.sha256(msgspec.json.encode(network.spec) + weights).hexdigest()}.onnx"
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                onnx.save(convert(network), file)
        return onnx.load(file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_export, "_convert_to_onnx", convert_once)
        yield


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FCFORMER_CACHE", str(directory))
    return directory


@pytest.fixture(scope="session")
def coco(tmp_path_factory):
    return draw_coco(tmp_path_factory.mktemp("coco"))


@pytest.fixture(scope="session")
def library(coco, tmp_path_factory):
    return oil.build(coco, tmp_path_factory.mktemp("library") / "library.oil").library


@pytest.fixture(scope="session")
def coco_sample():
    return COCO_SAMPLE


@pytest.fixture(scope="session")
def real_library(coco_sample, tmp_path_factory):
    return oil.build(coco_sample, tmp_path_factory.mktemp("real") / "library.oil").library


@pytest.fixture(scope="session")
def market(tmp_path_factory):
    return draw_market(
        tmp_path_factory.mktemp("market"), train_identity_count=12, test_identity_count=5, crops_per_camera=2
    )


@pytest.fixture(scope="session")
def run(market, library, tmp_path_factory):
    return fcformer.train(
        market, library.path, "tiny", ["epochs=2", "feature=full"], tmp_path_factory.mktemp("runs") / "run"
    )


@pytest.fixture
def save_backbone(tmp_path):
    """Return a function that saves a backbone of `tiny` with `overrides`, and returns the override that loads it."""

    def save(*overrides):
        torch.save(create_backbone(load_recipe("tiny", overrides).model).state_dict(), tmp_path / "backbone.pth")
        return f"weights={tmp_path / 'backbone.pth'}"

    return save


@pytest.fixture
def create_trainer(market, library):
    def create(*overrides, recipe="tiny", device="cpu", data=market, start=None):
        settings = load_recipe(recipe, overrides)
        context = DistributedContext(torch.device(device))
        crops = TrainingSet.load([find_data(data)], settings, context.device)
        return Trainer(crops, library if settings.occluder == "library" else None, settings, context, start)

    return create


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = next(filter(None, map(shutil.which, BROWSER_COMMANDS)), None)
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


class Project:
    """A working directory with `coco/`, a library and a data set at the default paths, and a command runner."""

    def __init__(self, root):
        self.root = root

    def run_command(self, command):
        """Run `command` in this process and return click's result."""
        tool, *arguments = shlex.split(command)
        return CliRunner().invoke(TOOLS[tool], arguments, catch_exceptions=False)

    def run_json(self, command):
        """Run `command` with --json, assert that it succeeds, and return the parsed output."""
        result = self.run_command(f"{command} --json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    def expect_error(self, command):
        """Run `command`, assert that it fails and changes no file, and return its error message."""
        before = self._read_files()
        result = self.run_command(command)
        assert result.exit_code == 1
        assert result.stdout == ""
        assert self._read_files() == before
        return result.stderr.partition("Error: ")[2]

    def _read_files(self):
        return {path: path.is_file() and path.read_bytes() for path in self.root.rglob("*")}


@pytest.fixture
def project(tmp_path, monkeypatch, cache, coco, library, market):
    shutil.copytree(coco, tmp_path / "coco")
    shutil.copytree(market, tmp_path / "data" / "people")
    shutil.copy(library.path, tmp_path / "data" / "library.oil")
    shutil.copy(min((market / "query").iterdir()), tmp_path / "img.jpg")
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture
def offline_environment():
    return os.environ | {"HF_HUB_OFFLINE": "1"}
