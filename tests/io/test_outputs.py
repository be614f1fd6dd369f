import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import fcformer
import oia
import oil
from fcformer_io import InputError, output_kinds
from fcformer_io.atomic_writes import BusyError
from fcformer_io.outputs import DirectoryKind, FileKind, open_output_directory, open_output_file

TEXT_KIND = FileKind("text", (".txt",), b"ours")
LISTED_DIRECTORY_KIND = DirectoryKind("list", lambda directory: (directory / "list").read_text().split())
OLD_FILES = {"list": "a sub/b gone/c", "a": "old", "sub/b": "old", "gone/c": "old", "sub/mine": "mine"}
NEW_FILES = {"list": "a sub/b more/d", "a": "new", "sub/b": "new", "more/d": "new"}


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_tree(directory, files):
    """Write `files`, a dict of relative paths and their text, under `directory`."""
    for name, text in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(text)


def read_tree(directory="."):
    """Return the text of every file under `directory`, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_text()
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


def replace_directory(files=NEW_FILES, **options):
    with open_output_directory("out", LISTED_DIRECTORY_KIND, **{"force": True, **options}) as (_, staging_directory):
        write_tree(staging_directory, files)


def write_file(path, while_open=lambda: None, **options):
    """Write the output `path`, and call `while_open` before it is published."""
    with open_output_file(path, TEXT_KIND, **options) as (_, file):
        file.write(b"ours, new")
        while_open()


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("path", ["old.txt", "new/folders/file.txt"])
def test_interrupted_write_leaves_no_files(path):
    write_tree(".", {"old.txt": "ours"})
    with pytest.raises(KeyboardInterrupt):
        write_file(path, raise_interrupt, force=True)
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("old.txt", "ours")]


def test_locked_file_rejects_second_writer_with_force():
    with pytest.raises(BusyError, match=r"a\.txt"):
        write_file("a.txt", lambda: write_file("a.txt", force=True))


def test_locked_directory_rejects_second_writer_with_force():
    with open_output_directory("out", LISTED_DIRECTORY_KIND), pytest.raises(BusyError, match="out"):
        replace_directory()


def test_default_file_name_skips_existing_and_locked_names():
    write_tree(".", {"a.txt": "mine"})
    with (
        open_output_file(None, TEXT_KIND, default="a.txt") as first,
        open_output_file(None, TEXT_KIND, default="a.txt") as second,
    ):
        assert first.path.name == "a-2.txt"
        assert second.path.name == "a-3.txt"


def test_default_directory_name_skips_existing_and_locked_names():
    write_tree(".", {"v1.5/mine": "mine"})
    with (
        open_output_directory(None, LISTED_DIRECTORY_KIND, default="v1.5") as first,
        open_output_directory(None, LISTED_DIRECTORY_KIND, default="v1.5") as second,
    ):
        assert first.path.name == "v1.5-2"
        assert second.path.name == "v1.5-3"


def test_concurrent_external_write_keeps_both_files():
    with pytest.raises(InputError, match=r"a-2\.txt"):
        write_file("a.txt", lambda: write_tree(".", {"a.txt": "theirs"}))
    assert read_tree() == {"a.txt": "theirs", "a-2.txt": "ours, new"}


def test_output_cannot_replace_symlinked_input():
    write_tree(".", {"a.txt": "ours"})
    Path("link").symlink_to("a.txt")
    with pytest.raises(InputError, match="inputs"):
        write_file("a.txt", force=True, inputs=["link"])


def test_output_cannot_replace_directory_containing_input():
    write_tree("out", OLD_FILES)
    with pytest.raises(InputError, match="inputs"):
        replace_directory(inputs=["out/sub/b"])


def test_symlink_output_writes_to_its_target():
    Path("link.txt").symlink_to("real.txt")
    write_file("link.txt")
    assert Path("link.txt").is_symlink()
    assert Path("real.txt").read_text() == "ours, new"


def test_force_replaces_listed_files_and_keeps_user_files():
    write_tree("out", OLD_FILES)
    inode = Path("out").stat().st_ino  # it can be a mount point or a working directory
    replace_directory()
    assert read_tree("out") == NEW_FILES | {"sub/mine": "mine"}
    assert not Path("out/gone").exists()
    assert Path("out").stat().st_ino == inode


def test_collision_with_user_file_aborts_replacement():
    write_tree("out", OLD_FILES)
    with pytest.raises(InputError, match="sub/mine"):
        replace_directory(NEW_FILES | {"sub/mine": "new"})
    assert read_tree("out") == OLD_FILES


def test_marker_cannot_list_files_outside_directory():
    write_tree(".", {"out/list": "../precious", "precious": "mine"})
    with pytest.raises(InputError, match=r"out/\.\."):
        replace_directory()


def test_interruption_at_any_rename_rolls_back_directory(monkeypatch):
    write_tree("out", OLD_FILES)
    rename = Path.rename
    for failing_call in range(9):
        calls = itertools.count()

        def rename_and_stop(source, target, failing_call=failing_call, calls=calls):
            rename(source, target)
            if next(calls) == failing_call:
                raise_interrupt()

        monkeypatch.setattr(Path, "rename", rename_and_stop)
        with pytest.raises(KeyboardInterrupt):
            replace_directory()
        assert read_tree("out") == OLD_FILES


KILLED_WRITER_SCRIPT = """
import itertools, os, pathlib, sys
from fcformer_io.outputs import *
calls = itertools.count()
rename = pathlib.Path.rename
pathlib.Path.rename = lambda *names: os._exit(9) if next(calls) == int(sys.argv[1]) else rename(*names)
kind = DirectoryKind("list", lambda directory: (directory / "list").read_text().split())
other_output = open_output_file("other.txt", FileKind("", (), b""))
with other_output, open_output_directory("out", kind, force=True) as (_, staging_directory):
    for name in ("list", "a"):
        (staging_directory / name).write_text("new")
"""


@pytest.mark.parametrize("failing_call", [0, 3, 6])
def test_next_lock_rolls_back_and_cleans_up_after_kill(failing_call):
    write_tree("out", OLD_FILES)
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, str(failing_call)], check=False).returncode == 9
    with pytest.raises(InputError, match="force"):
        replace_directory(force=False)
    assert read_tree("out") == OLD_FILES
    write_file("a.txt")
    assert sorted(os.listdir()) == ["a.txt", "out"]  # noqa: PTH208


def test_active_temporary_file_is_not_removed():
    write_file("a.txt", lambda: write_file("b.txt"))
    assert read_tree() == {"a.txt": "ours, new", "b.txt": "ours, new"}


COMMANDS = [
    "fcformer check -o {}.png",
    "fcformer embed RUN img.jpg -o {}.npz",
    "fcformer search RUN img.jpg --gallery img.jpg -o {}.jpg",
    "fcformer search RUN img.jpg --gallery img.jpg --csv {}.csv",
    "fcformer calibrate RUN --fmr 0.2 -o {}.json",
    "fcformer report RUN -o {}.html",
    "fcformer-oia preview img.jpg -o {}.png",
    "fcformer-oia audit --count 5 -o {}.png",
    "fcformer-oil build --coco coco --size 5 -o {}.oil",
    "fcformer-oil show -o {}.jpg",
    "fcformer-oil review -o {}.html",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_force_replaces_only_output_of_same_command(project, run, command):
    command = command.replace("RUN", str(run))
    project.run_json(command.format("ours"))
    assert "--force" in project.expect_error(command.format("ours"))
    project.run_json(f"{command.format('ours')} --force")
    shutil.copy("img.jpg", command.format("mine").split()[-1])
    message = project.expect_error(f"{command.format('mine')} --force")
    assert message.startswith(command.format("mine").split()[-1])
    assert "--force" not in message


def test_explain_rejects_foreign_captions_file(project, run):
    write_tree("mine", {"captions.txt": "a.png: my holiday", "a.png": "mine"})
    message = project.expect_error(f"fcformer explain {run} -o mine --force")
    assert message.startswith("mine ")
    assert "--force" not in message


def test_generated_figure_is_not_listed_as_crop(project):
    os.chdir("data/people/bounding_box_train")
    first = project.run_json("fcformer check .")
    assert project.run_json("fcformer check .")["splits"] == first["splits"]
    Image.open("check.png").save("search.png")
    assert [Path(path).name for path in fcformer.list_images(".") if path.endswith(".png")] == ["search.png"]


def flip_bit(file, relative_offset):
    """Flip one bit of `file`, at `relative_offset` in [0, 1) of its length."""
    content = bytearray(Path(file).read_bytes())
    content[int(relative_offset * len(content))] ^= 1
    Path(file).write_bytes(content)


@pytest.mark.parametrize(
    "command",
    ["fcformer-oil info", "fcformer-oil export", "fcformer-oia apply data/people out", "fcformer train --recipe tiny"],
)
def test_commands_detect_corrupt_library_pixels(project, command):
    flip_bit("data/library.oil", 0.4)
    assert re.search(r"library\.oil\b.*damaged", project.expect_error(command))


def test_occlude_detects_corrupt_cutout_on_first_use(project):
    flip_bit("data/library.oil", 0.4)
    library = oil.Library.open()
    images = [Image.open("img.jpg")] * 20 * len(library)
    with pytest.raises(InputError, match="damaged"):
        [oia.Occlude(library, p=1, seed=0, held_out=held_out)(images) for held_out in (False, True)]


@pytest.mark.parametrize("command", ["eval copy", "embed copy img.jpg", "train --from copy"])
def test_commands_detect_corrupt_model_weights(project, run, command):
    flip_bit(shutil.copytree(run, "copy") + "/model.safetensors", 0.6)
    assert "damaged" in project.expect_error(f"fcformer {command}")


def test_no_stored_file_matches_another_kind():
    kinds = [kind for kind in vars(output_kinds).values() if isinstance(kind, FileKind)]
    matches = {
        (path.name, kind.description)
        for path in (Path(__file__).parents[1] / "stored").rglob("*")
        for kind in kinds
        if kind.has_signature(path)
    }
    assert matches == {
        ("manifest.json", "a manifest"),
        ("model.onnx", "an export"),
        ("int8.onnx", "an export"),
        ("calibration.json", "a calibration"),
        ("gallery.npz", "embeddings"),
        ("tracks.npz", "embeddings"),
        ("library.oil", "a library"),
    }
