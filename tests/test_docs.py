"""Runs the examples of the README and the manual, and checks that the API reference is current."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import click
import msgspec
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from conftest import TOOLS
from PIL import Image
from support.videos import REAPPEARING_TRACKS, save_sequence
from torchvision import tv_tensors

import fcformer
import oia
import oil

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- requires: (\w+) -->\n)?```(python|sh|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\S*/|torchrun .*-m )?(fcformer(?:-oi[al])? .*)")
# These train, download a model, take seconds or need many identities, so they are only parsed.
EXPENSIVE_COMMAND = re.compile(
    r"^fcformer (train|ablate|demo|export|explain|report|pose|calibrate|stress|link)"
    r"|--(download|mine|segment)\b|runs/frt|-oia audit|--data site --against|--recover"
)


class Block(NamedTuple):
    required_package: str | None
    language: str
    source: str
    line_offset: int


def read_blocks(page):
    text = page.read_text(encoding="utf-8")
    return [Block(*match.groups(), text.count("\n", 0, match.start(3))) for match in BLOCK.finditer(text)]


def run_shell_line(line):
    """Parse `line` if it calls one of our commands, and run it unless it is expensive."""
    if not (match := COMMAND.match(line)):
        return
    tool, name, *arguments = shlex.split(match[1], comments=True)
    context = click.Context(TOOLS[tool])
    _, command, _ = TOOLS[tool].resolve_command(context, [name])
    command.make_context(name, list(arguments), context)
    if EXPENSIVE_COMMAND.search(shlex.join([tool, name, *arguments])):
        return
    if name == "build" and "--force" not in arguments:
        Path("data/library.oil").unlink()  # the reader of this example has no library yet
    result = CliRunner().invoke(TOOLS[tool], [name, *arguments], catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"


def run_examples(page, namespace):
    """Run the blocks of `page` in order. Its Python blocks share `namespace`."""
    for block in read_blocks(page):
        if block.language == "sh":
            for line in block.source.splitlines():
                run_shell_line(line)
        elif block.language == "toml":
            msgspec.toml.decode(block.source)
        else:
            # The padding makes a traceback show the page's own lines.
            code = compile("\n" * block.line_offset + block.source, page, "exec")
            if not block.required_package:
                exec(code, namespace)


def save_onnx_model(file):
    """Save a model whose feature is the mean color of four horizontal stripes."""
    helper = onnx.helper
    nodes = [
        helper.make_node("AveragePool", ["images"], ["stripes"], kernel_shape=[8, 16], strides=[8, 16]),
        helper.make_node("Flatten", ["stripes"], ["features"]),
    ]
    inputs = [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 3, 32, 16])]
    outputs = [helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, ["batch", 12])]
    graph = helper.make_graph(nodes, "stripes", inputs, outputs)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), file)


def save_coco_subset(coco, directory, image_count=8):
    """Copy the first images of `coco` to `directory` in COCO 2017's layout. The first is a.jpg."""
    content = json.loads((coco / "annotations" / "instances.json").read_text())
    content["images"] = content["images"][:image_count]
    content["annotations"] = [row for row in content["annotations"] if row["image_id"] <= image_count]
    (directory / "train2017").mkdir(parents=True)
    for index, image in enumerate(content["images"]):
        source = coco / "images" / image["file_name"]
        image["file_name"] = image["file_name"] if index else "a.jpg"
        shutil.copy(source, directory / "train2017" / image["file_name"])
    (directory / "annotations").mkdir()
    (directory / "annotations" / "instances_train2017.json").write_text(json.dumps(content))


@pytest.fixture(scope="module")
def example_files(tmp_path_factory, coco, library, market, run):
    """A directory with the inputs that the examples name."""
    root = tmp_path_factory.mktemp("examples")
    for name in ("coco", "path/to/coco"):
        save_coco_subset(coco, root / name)
    for name in ("data", "site", "runs"):
        (root / name).mkdir()
    shutil.copy(library.path, root / "data" / "library.oil")
    shutil.copytree(market, root / "Market-1501")
    for name in ("market", "mine"):
        shutil.copytree(run, root / "runs" / name)
        record = root / "runs" / name / "run.json"
        paths = {"data": ["../../Market-1501"], "library": "../../data/library.oil"}
        record.write_text(json.dumps(json.loads(record.read_text()) | paths))
    for name in ("gallery", "crops"):
        shutil.copytree(market / "bounding_box_test", root / name)
    crops = sorted((market / "query").iterdir())
    for crop in crops:
        directory = root / "my-crops" / crop.name.partition("_")[0]
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(crop, directory)
    for name, crop in zip(("who.jpg", "img.jpg", "a.jpg", "b.jpg"), crops, strict=False):
        shutil.copy(crop, root / name)
    shutil.copy(root / "coco" / "train2017" / "a.jpg", root / "frame.jpg")
    for name in ("q.npz", "g.npz"):
        np.savez(root / name, features=np.eye(2), ids=[1, 2], cameras=[name, name])
    (root / "choices.json").write_text(json.dumps({"format_version": 2, "choices": {}}))
    (root / "relaxed.toml").write_text("chair = { aspect = [0.5, 3] }")
    save_onnx_model(root / "osnet.onnx")
    save_sequence(root / "site" / "door.mp4", dict(enumerate(REAPPEARING_TRACKS.values(), start=3)))  # with a track 7
    return root


@pytest.fixture
def namespace(example_files, tmp_path, monkeypatch):
    """Enter a copy of `example_files`, and return the variables that the README's example assumes."""
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "examples"))
    frame = Image.open("frame.jpg").convert("RGB")
    boxes = tv_tensors.BoundingBoxes([[10, 20, 74, 148]], format="XYXY", canvas_size=frame.size[::-1])
    return {"image": Image.open("img.jpg").convert("RGB"), "frame": frame, "target": {"boxes": boxes}}


@pytest.mark.parametrize("page", [page for page in PAGES if read_blocks(page)], ids=lambda page: page.name)
def test_page_examples_run(page, namespace):
    run_examples(page, namespace if page.name == "README.md" else {})


@pytest.mark.parametrize(
    ("language", "source", "error"),
    [
        ("python", "import oia\noia.Occlude(probability=1)", TypeError),
        ("sh", "fcformer train --epochs 3", click.NoSuchOption),
        ("sh", "fcformer-oil rebuild", click.UsageError),
        ("sh", "fcformer-oil info missing.oil", AssertionError),
    ],
)
def test_broken_example_fails(language, source, error, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```{language}\n{source}\n```\n")
    with pytest.raises(error):
        run_examples(page, {})


def test_only_blocks_that_need_an_undeclared_package_are_skipped():
    packages = {block.required_package for page in PAGES for block in read_blocks(page)} - {None}
    assert not [package for package in packages if package in (ROOT / "pyproject.toml").read_text()]


def test_api_reference_is_current():
    expected = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))["render_page"]()
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == expected, "Run `make api`."


@pytest.mark.parametrize("package", [oil, oia, fcformer], ids=lambda package: package.__name__)
def test_api_reference_describes_every_public_name(package):
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    prose = re.sub(r"```.*?```", "", page, flags=re.DOTALL)
    assert [name for name in package.__all__ if not re.search(rf"### {package.__name__}\.{name}\n+\w", prose)] == []
