"""Rewriting the paths in a YOLO data set's `data.yaml` and image lists, so that they point into a copy."""

import os
from collections import defaultdict
from pathlib import Path
from typing import TypeGuard

import yaml

from fcformer_io.directories import list_path_aliases, walk_files
from fcformer_io.errors import InputError
from fcformer_io.reid.names import ROLES, Role

_MAX_NAME_LENGTH = 250


class YoloSettings:
    """A YOLO data set's YAML file, read for its splits and rewritten so that its paths are valid in a copy.

    Without `path`, Ultralytics resolves each split against the file's directory, and a list's `./` against the list's.
    The YAML node tree is edited, so every other value keeps its spelling. Other YAML files are not changed. An
    unparsable file gives empty attributes, and one that is nested too deeply or names a path outside `source` raises
    `InputError`.

    Attributes:
        rewritten: The new content of the files that change, by their path relative to the source.
        splits: The splits of each image, by its path relative to the source.
    """

    def __init__(self, source: Path, path: str) -> None:
        self._source = source
        self._file = source / path
        self.rewritten: dict[str, bytes] = {}
        self.splits: dict[str, set[Role]] = defaultdict(set)
        try:
            document = yaml.compose(self._file.read_bytes(), yaml.SafeLoader)
            if isinstance(document, yaml.MappingNode) and self._rewrite_paths(document):
                self.rewritten[path] = yaml.serialize(document, allow_unicode=True).encode()
        except yaml.YAMLError:
            return
        except RecursionError as error:
            raise InputError(f"{self._file} is nested too deeply to read. Leave it out with `exclude`.") from error

    def _rewrite_paths(self, document: yaml.MappingNode) -> bool:
        """Make each split's path in `document` relative to the YAML file's directory, and remove the key `path`.

        Also record each split's images in `splits`. Return whether `document` changed.
        """
        settings = {key.value: value for key, value in document.value if _is_string_node(key)}
        base = self._file.parent / (settings["path"].value if _is_string_node(settings.get("path")) else "")
        replacements = []
        for key, node in settings.items():
            if key not in ROLES:
                continue
            entries = node.value if isinstance(node, yaml.SequenceNode) else [node]
            for entry in filter(_is_string_node, entries):
                split_path = self._resolve_entry(entry.value, base)
                if split_path:
                    for image in self._list_images(split_path):
                        self.splits[image].add(ROLES[key])
                    replacements.append((entry, _get_relative_path(self._file.parent, split_path)))
        if not replacements or ("path" not in settings and all(entry.value == value for entry, value in replacements)):
            return False
        for entry, value in replacements:
            entry.value = value
        document.value = [(key, value) for key, value in document.value if key.value != "path"]
        return True

    def _list_images(self, split_path: Path) -> list[str]:
        """Return the source-relative paths of the files in the directory, or named by the .txt list, `split_path`.

        Any other file has none. A list is added to `rewritten` if making its lines relative to itself changes them.
        """
        if split_path.is_dir():
            return list(map(self._to_source_relative, walk_files(split_path)))
        if split_path.suffix.lower() != ".txt":
            return []
        lines = [
            line.strip() for line in split_path.read_text("utf-8-sig", "surrogateescape").splitlines() if line.strip()
        ]
        images = [self._resolve_entry(line, split_path.parent) for line in lines]
        new_lines = [
            f"./{_get_relative_path(split_path.parent, image)}" if image else line
            for line, image in zip(lines, images, strict=True)
        ]
        if new_lines != lines:
            content = "".join(f"{line}\n" for line in new_lines)
            self.rewritten[self._to_source_relative(split_path)] = content.encode(errors="surrogateescape")
        return [self._to_source_relative(image) for image in images if image]

    def _resolve_entry(self, entry: str, base: Path) -> Path | None:
        """Resolve `entry`, a path in a YOLO YAML file or image list, to an existing path below the source, or None.

        It is relative to `base`. If that does not exist, the data set may have moved, so shorter suffixes of the path
        are tried below the YAML file's directory and the source. One that exists outside the source raises
        `InputError`.
        """
        if not entry or max(map(len, entry.split("/"))) > _MAX_NAME_LENGTH:
            return None
        candidate = base / entry.replace("\\", "/")
        if not candidate.exists():
            parts = [part for part in candidate.parts[1:] if part != ".."]
            roots = (self._file.parent, self._source)
            fallbacks = (root.joinpath(*parts[start:]) for start in range(len(parts)) for root in roots)
            return next(filter(Path.exists, fallbacks), None)
        for alias in list_path_aliases(candidate):
            for root in list_path_aliases(self._source):
                if alias.is_relative_to(root):
                    return self._source / alias.relative_to(root)
        raise InputError(
            f"{self._file} names {candidate}, which is outside {self._source}, so the copy would lack it. "
            "Correct that path, or pass a directory that contains both."
        )

    def _to_source_relative(self, path: Path) -> str:
        return path.relative_to(self._source).as_posix()


def _is_string_node(node: yaml.Node | None) -> TypeGuard[yaml.ScalarNode]:
    return isinstance(node, yaml.ScalarNode) and node.tag.endswith(":str")


def _get_relative_path(directory: Path, path: Path) -> str:
    return Path(os.path.relpath(path, directory)).as_posix()
