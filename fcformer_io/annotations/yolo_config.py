"""Finds and reads a YOLO data set's configuration: its YAML file, or its list of class names."""

import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import yaml

from fcformer_io.annotations.instance import Key
from fcformer_io.directories import Directory
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.text_files import to_searchable_bytes

type Task = Literal["detect", "segment", "obb", "pose"]

YAML_SUFFIXES = (".yaml", ".yml")
_DEFAULT_YAML_STEMS = ("data", "dataset")
_DATASET_KEY = re.compile(rb"""(?:^|[{,]\s*)["']?(?:names|nc|kpt_shape|task|save_conf)["']?\s*:""", re.MULTILINE)
# Model definitions have `nc` too, and a run's args.yaml has `task`.
_NON_DATASET_KEY = re.compile(rb"^(?:backbone|mode)\s*:", re.MULTILINE)
_NULLS = ("", "~", "null")


class _DatasetYaml(msgspec.Struct):
    """The keys of a data set's YAML file that affect how its rows are read."""

    names: list[str] | dict[int, str] = []
    kpt_shape: tuple[Annotated[int, msgspec.Meta(ge=1, le=10_000)], Annotated[int, msgspec.Meta(ge=2, le=3)]] | None = (
        None
    )
    task: str | None = None
    save_conf: bool | None = None


class YoloConfig(NamedTuple):
    """The class names and row format from a YOLO `data.yaml`. A field that is None is inferred from the labels."""

    file: Path
    """The YAML file that holds the settings, or where to create one."""
    names: dict[Key, str]
    task: Task | None = None
    keypoint_shape: tuple[int, int] | None = None
    has_confidence: bool | None = None


def is_config_file(name: str) -> bool:
    """Return whether the file `name` may be a YOLO data set's YAML file or class list."""
    return name.lower().endswith((*YAML_SUFFIXES, ".names")) or name in ("classes.txt", "_darknet.labels")


def find_config(directories: list[Path], selected_file: Path | None = None) -> YoloConfig:
    """Return the settings of the first data set YAML file in `directories`, or empty settings if there is none.

    If they have no class names, those come from the first class list, such as classes.txt.

    Args:
        directories: From the labels' directory up to the data set's root.
        selected_file: A YAML file or class list to read instead of searching.
    """
    if selected_file:
        return (
            _read_yaml(selected_file)
            if selected_file.suffix.lower() in YAML_SUFFIXES
            else _read_class_list(selected_file)
        )
    listings = [[path / name for name in Directory(path).files if is_config_file(name)] for path in directories]
    config = None
    for files in listings:
        yaml_files = [file for file in files if file.suffix.lower() in YAML_SUFFIXES and _is_dataset_yaml(file)]
        defaults = [file for file in yaml_files if file.stem in _DEFAULT_YAML_STEMS]
        config = _select_config([_read_yaml(file) for file in defaults[:1] or yaml_files])
        if config:
            break
    config = config or YoloConfig(directories[-1] / "data.yaml", {})
    for files in () if config.names else listings:
        listed = _select_config([_read_class_list(file) for file in files if file.suffix.lower() not in YAML_SUFFIXES])
        if listed:
            return config._replace(names=listed.names)
    return config


def _select_config(configs: list[YoloConfig]) -> YoloConfig | None:
    """Return the first of `configs`, or None if it is empty. Raise `InputError` if their settings differ."""
    if any(config[1:] != configs[0][1:] for config in configs):
        raise InputError(
            f"The classes of {format_truncated_list([config.file for config in configs])} differ. "
            "Put the names that apply to these labels in a data.yaml beside them."
        )
    return configs[0] if configs else None


def _is_dataset_yaml(file: Path) -> bool:
    """Return whether the YAML `file` describes a YOLO data set, as opposed to a model, a run or anything else."""
    content = bytes(to_searchable_bytes(file.read_bytes())).replace(b"\r", b"\n")
    return bool(_DATASET_KEY.search(content)) and not _NON_DATASET_KEY.search(content)


def _read_class_list(file: Path) -> YoloConfig:
    """Read `file`, with one class name per line, as settings that have only `names`, numbered from 0."""
    try:
        lines = file.read_text("utf-8-sig").strip().splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read the class names in {file}: {error}. Save it in UTF-8.") from error
    return YoloConfig(file.with_name("data.yaml"), {index: line.strip() for index, line in enumerate(lines)})


def _read_yaml(file: Path) -> YoloConfig:
    """Read the class names, task, keypoint shape and `save_conf` of a YOLO `data.yaml`, or raise `InputError`."""
    try:
        # BaseLoader keeps scalars as text, so a class named "no" stays one, and an unrelated key cannot be invalid.
        document = msgspec.convert(yaml.load(file.read_bytes(), yaml.BaseLoader), dict)
        fields = {key: value for key, value in document.items() if value not in _NULLS}
        settings = msgspec.convert(fields, _DatasetYaml, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(
            f"Cannot read {file}: {error}. It must be YAML in UTF-8, with a line such as `names: [person, car]`."
        ) from error
    names: dict[Key, str] = dict(
        settings.names.items() if isinstance(settings.names, dict) else enumerate(settings.names)
    )
    tasks: dict[str | None, Task] = {"detect": "detect", "segment": "segment", "obb": "obb", "pose": "pose"}
    task = "pose" if settings.kpt_shape else tasks.get(settings.task)
    if task == "pose" and not settings.kpt_shape:
        raise InputError(f"{file} has `task: pose` but no kpt_shape. Add it, as in `kpt_shape: [17, 3]`.")
    return YoloConfig(file, names, task, settings.kpt_shape, settings.save_conf)
