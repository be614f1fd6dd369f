"""Listing and traversing users' directories, without system files and this package's own derived images."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from fcformer_io.errors import InputError
from fcformer_io.output_kinds import COPY_MANIFEST_KIND, FIGURE_KIND

MAX_SEARCH_DEPTH = 3
"""The number of directory levels below a user's path that are searched for a data set or its annotations."""
COPY_MANIFEST = "manifest.json"
COPY_MASK_DIRECTORIES = ("masks", "occlusion-masks")
"""The candidate names of an occluded copy's mask directory. The first that the source data set lacks is used."""

_SYSTEM_DIRECTORY_PREFIXES = (".", "__MACOSX", "@eaDir", "lost+found")
_FIGURE_NAME = re.compile(r"(audit|check|library|pose|preview|search|stress)(-\d+)?\.png")


class _Listing(NamedTuple):
    """The sorted entry names of one directory."""

    directories: list[str]
    files: list[str]
    symlinks: set[str]
    """The names in `directories` that are symbolic links."""


class Directory:
    """A directory whose entries are listed lazily, once, and sorted by name.

    The listing omits dotfiles, system directories, the masks that `oia.apply` wrote, and figures that commands wrote.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def name(self) -> str:
        """The directory's name, resolved if the path is `.` or ends in `..`."""
        return self.path.resolve().name if self.path.name in ("", "..") else self.path.name

    @property
    def is_readable(self) -> bool:
        return os.access(self.path, os.R_OK)

    @property
    def files(self) -> list[str]:
        """The names of the files."""
        return self._listing.files

    @property
    def subdirectory_names(self) -> list[str]:
        """The names of the subdirectories."""
        return self._listing.directories

    @cached_property
    def children(self) -> list[Self]:
        """The subdirectories, except symlinks to an ancestor, so that a recursive search terminates."""
        return [type(self)(self.path / name) for name in self.subdirectory_names if not self._is_ancestor_link(name)]

    def find_child(self, name: str) -> Self | None:
        """Return the subdirectory whose lowercased name is `name`, or None."""
        return next((child for child in self.children if child.name.lower() == name), None)

    @cached_property
    def _listing(self) -> _Listing:
        """The filtered entries of the directory. Raises `OSError` if it cannot be listed."""
        directories = []
        files = []
        symlinks = set()
        with os.scandir(self.path) as entries:
            for entry in entries:
                if _is_directory(entry):
                    directories.append(entry.name)
                    if entry.is_symlink():
                        symlinks.add(entry.name)
                else:
                    files.append(entry.name)
        directories = [
            name
            for name in directories
            if not name.startswith(_SYSTEM_DIRECTORY_PREFIXES) and not _is_mask_directory(self.path, name)
        ]
        files = [name for name in files if not name.startswith(".") and not _is_generated_figure(self.path, name)]
        return _Listing(sorted(directories), sorted(files), symlinks)

    def _is_ancestor_link(self, name: str) -> bool:
        """Return whether the subdirectory `name` is a symlink to this directory or to one of its ancestors."""
        if name not in self._listing.symlinks:
            return False
        absolute_path = self.path.absolute()
        return (absolute_path / name).resolve() in map(Path.resolve, (absolute_path, *absolute_path.parents))


def make_absolute(path: Path) -> Path:
    """Make `path` absolute and collapse `..`, without resolving symlinks, whose names can identify a split."""
    return Path(os.path.normpath(path.absolute()))


def list_path_aliases(path: Path) -> list[Path]:
    """Return the absolute `path` with its symlinks kept and then, if that differs, with them resolved."""
    return list(dict.fromkeys([make_absolute(path), path.resolve()]))


def reject_mask_directory(path: Path) -> None:
    """Raise `InputError` if `path` is in the directory of occlusion masks that `oia.apply` wrote beside its images.

    The masks have the crops' file names, so they would otherwise be read as crops of those identities.
    """
    resolved = path.resolve()
    for directory in (resolved, *resolved.parents):
        if _is_mask_directory(directory.parent, directory.name):
            raise InputError(f"{path} contains the masks of an occluded copy, not crops. Pass {directory.parent}.")


def raise_listing_error(error: OSError) -> None:
    """Raise `InputError` for the directory that `error` names. Pass it as the `on_error` of `walk`."""
    raise InputError(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or move it out.") from error


def walk(
    root: Path, max_depth: int | None = None, aliases: bool = False, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield (directory, subdirectory names, file names) top-down from `root`, like `os.walk`, following symlinks.

    Entries are filtered and sorted as in `Directory`. Only one directory's file names are in memory at a time. A
    directory that cannot be listed is skipped.

    Args:
        max_depth: The maximum depth below `root`, or None for no limit.
        aliases: Visit a directory once for each path that leads to it, instead of once in all. Cycles are still cut.
        on_error: Called with the error for each directory that cannot be listed, which is then skipped.
    """
    visited: set[Path] = set()
    stack: list[tuple[Path, tuple[Path, ...]]] = [(root, ())]
    while stack:
        path, resolved_ancestors = stack.pop()
        directory = Directory(path)
        try:
            names = directory.subdirectory_names
        except OSError as error:
            if on_error:
                on_error(error)
            continue
        resolved = path.resolve()
        if resolved in (resolved_ancestors if aliases else visited):
            continue
        visited.add(resolved)
        if max_depth is not None and len(resolved_ancestors) >= max_depth:
            names = []
        yield path, names, directory.files
        stack += [(path / name, (*resolved_ancestors, resolved)) for name in reversed(names)]


def walk_files(root: Path, max_depth: int | None = None) -> Iterator[Path]:
    """Yield the path of each file that `walk` finds, down to `max_depth` directories below `root`."""
    return (directory / name for directory, _, names in walk(root, max_depth) for name in names)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a directory. An unresolvable symlink counts as a file, so opening it reports it."""
    try:
        return entry.is_dir()
    except OSError:
        return False


def _is_mask_directory(parent: Path, name: str) -> bool:
    """Return whether `parent / name` contains the occlusion masks that `oia.apply` wrote."""
    if name not in COPY_MASK_DIRECTORIES:
        return False
    is_from_source = name != COPY_MASK_DIRECTORIES[-1] and (parent / COPY_MASK_DIRECTORIES[-1]).is_dir()
    return not is_from_source and COPY_MANIFEST_KIND.has_signature(parent / COPY_MANIFEST)


def _is_generated_figure(directory: Path, name: str) -> bool:
    """Return whether `directory / name` is a figure that a command wrote under its default name."""
    return _FIGURE_NAME.fullmatch(name) is not None and FIGURE_KIND.has_signature(directory / name)
