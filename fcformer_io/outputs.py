"""Locked, atomic output files and directories for all commands.

An output is locked before the work starts, so that two commands cannot both write it. It is never one of the inputs,
and never in the Hugging Face cache. `force` replaces only a previous output of the same kind, atomically.
"""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fcformer_io.atomic_writes import (
    BusyError,
    is_empty_or_missing,
    lock_directory,
    lock_file,
    open_staging_directory,
    open_temporary_file,
    publish_file,
)
from fcformer_io.errors import InputError

type StrPath = str | os.PathLike[str]

_SIGNATURE_SEARCH_BYTES = 4096


class FileKind(NamedTuple):
    """An output file format, with the signature that identifies existing files of that format."""

    description: str
    """The format's name with its article, for messages such as "Cannot write a figure to ..."."""
    suffixes: tuple[str, ...]
    """The permitted file name suffixes. If empty, any suffix is permitted."""
    signature: bytes
    """Bytes that occur in the first or last 4 KiB of such a file, and not in other programs' files."""

    def has_signature(self, path: Path) -> bool:
        """Return whether `path` is a file that contains the signature, and so an output of this kind."""
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(_SIGNATURE_SEARCH_BYTES)
            file.seek(max(0, file.seek(0, os.SEEK_END) - _SIGNATURE_SEARCH_BYTES))
            return self.signature in start or self.signature in file.read()


class DirectoryKind(NamedTuple):
    """An output directory format, identified by a manifest file."""

    marker: str
    """The name of the manifest, which lists the files that the command wrote."""
    files: Callable[[Path], Collection[str]]
    """Reads a directory's manifest and returns its relative POSIX paths. Raises `InputError` for a foreign manifest."""


class FileOutput(NamedTuple):
    """A locked output file: its final path, and a temporary file that is open for writing."""

    path: Path
    file: BinaryIO


class DirectoryOutput(NamedTuple):
    """A locked output directory, and the empty staging directory to write its content into."""

    path: Path
    staging_directory: Path


@contextmanager
def open_output_file(
    path: StrPath | None, kind: FileKind, *, default: StrPath = "", force: bool = False, inputs: Iterable[object] = ()
) -> Iterator[FileOutput]:
    """Lock the output file `path` and open a temporary file, which is moved to `path` if the block succeeds.

    `InputError` is raised before the block if `path` has the wrong suffix, is locked or may not be replaced. It is
    raised after the block if another program wrote `path` meanwhile; the result then gets a numbered name.

    Args:
        default: The path to use if `path` is None. If it exists, the first unused of `name-2`, `name-3`, ... is used.
        force: Replace an existing file of the format `kind`.
        inputs: The paths that the command reads, none of which may be replaced. Other values are ignored.
    """
    initial_path = Path(path or default)
    _check_outside_hub_cache(initial_path)
    if kind.suffixes and initial_path.suffix.lower() not in kind.suffixes:
        suffixes = " or ".join(kind.suffixes[:2])
        raise InputError(f"Cannot write {kind.description} to {initial_path}. End its name with {suffixes}.")
    with ExitStack() as stack:
        if path or force:
            output_path = initial_path
            stack.enter_context(lock_file(initial_path.resolve()))
        else:
            output_path = _lock_first_free(
                stack, _iter_numbered_paths(initial_path), lambda name: lock_file(name.resolve()), _is_absent
            )
        _check_replaceable(output_path, kind, force, inputs)
        target = output_path.resolve()
        previous_identity = _get_file_identity(target)
        temporary_path, file = stack.enter_context(open_temporary_file(target))
        yield FileOutput(output_path, file)
        if _get_file_identity(target) not in (previous_identity, None):
            fallback_path = _lock_first_free(stack, _iter_numbered_paths(target), lock_file, _is_absent)
            publish_file(temporary_path, file, fallback_path)
            raise InputError(f"Another program wrote {output_path} in the meantime. The result is in {fallback_path}.")
        publish_file(temporary_path, file, target)


@contextmanager
def open_output_directory(
    path: StrPath | None,
    kind: DirectoryKind,
    *,
    default: StrPath = "",
    force: bool = False,
    inputs: Iterable[object] = (),
) -> Iterator[DirectoryOutput]:
    """Lock the output directory `path` and create a staging directory, whose files move there if the block succeeds.

    The arguments are those of `open_output_file`. With `force`, only files in the old manifest are replaced. A
    non-empty directory raises `InputError` unless it has the manifest of `kind` and `force` is true.
    """
    with ExitStack() as stack:
        if force and not path:
            path = default
        directory = stack.enter_context(lock_output_directory(path, default))
        previous_files: list[str] = []
        if not is_empty_or_missing(directory):
            if not (directory / kind.marker).is_file():
                raise create_foreign_output_error(directory)
            previous_files = _list_existing_files(directory, {*kind.files(directory), kind.marker})
            check_distinct_from_inputs((directory / name for name in previous_files), inputs)
            if not force:
                raise _create_exists_error(directory)
        yield DirectoryOutput(
            directory, stack.enter_context(open_staging_directory(directory, previous_files, kind.marker))
        )


@contextmanager
def lock_output_directory(path: StrPath | None, default: StrPath = "") -> Iterator[Path]:
    """Create, lock and yield the directory `path`; if it is None, the first unused of `default`, `default-2`, ...

    Raise `InputError` if it is a file, is locked by another process, or is in the Hugging Face cache.
    """
    _check_outside_hub_cache(Path(path or default))
    with ExitStack() as stack:
        if not path:
            yield _lock_first_free(
                stack, _iter_numbered_paths(Path(default), is_directory=True), lock_directory, is_empty_or_missing
            )
            return
        if os.path.lexists(path) and not Path(path).is_dir():
            raise create_foreign_output_error(Path(path))
        stack.enter_context(lock_directory(Path(path)))
        yield Path(path)


def check_distinct_from_inputs(outputs: Iterable[Path], inputs: Iterable[object]) -> None:
    """Raise `InputError` if one of the existing `outputs` is the same file as one of `inputs`, under any name."""
    input_identities = {_get_file_identity(Path(value)) for value in inputs if isinstance(value, str | os.PathLike)} - {
        None
    }
    if not input_identities:
        return
    for output in outputs:
        if _get_file_identity(output) in input_identities:
            raise InputError(f"{output} is one of the inputs of this command. Choose another name for the output.")


def is_in_hub_cache(path: Path) -> bool:
    """Return whether `path`, or the target of a link there, is within a repository in a Hugging Face cache."""
    resolved = path.resolve()
    directories = {resolved, *resolved.parents, *(path.parent.resolve() / path.name).parents}
    return any(
        directory.name.startswith(("models--", "datasets--", "spaces--")) and (directory / "snapshots").is_dir()
        for directory in directories
    )


def _check_outside_hub_cache(path: Path) -> None:
    """Raise `InputError` if the output `path` is in a Hugging Face cache."""
    if is_in_hub_cache(path):
        raise InputError(
            f"Cannot write {path}: it is in the Hugging Face cache, whose files are shared between revisions. "
            "Pass `output` with a path outside the cache."
        )


def create_foreign_output_error(path: Path) -> InputError:
    """Return the error for an output `path` that exists and that another program wrote."""
    return InputError(
        f"{path} already exists and was not written by this command, so it is never replaced. "
        "Choose another name, or move it away."
    )


def _create_exists_error(path: Path) -> InputError:
    return InputError(f"{path} already exists. Pass `force=True` to replace it, or choose another name.")


def _check_replaceable(path: Path, kind: FileKind, force: bool, inputs: Iterable[object]) -> None:
    """Raise `InputError` if `path` exists, unless `force` is true and it is an empty file or one of `kind`.

    A file that is one of `inputs` always raises.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory, expected the path of a file to write.")
    if not path.exists():
        return
    check_distinct_from_inputs([path], inputs)
    if not path.is_file() or (path.stat().st_size and not kind.has_signature(path)):
        raise create_foreign_output_error(path)
    if not force:
        raise _create_exists_error(path)


def _list_existing_files(directory: Path, names: Collection[str]) -> list[str]:
    """Return the relative paths among `names` that are files or symlinks in `directory`.

    Raise `InputError` if the parent of one is a symlink or is outside `directory`, as in an edited manifest.
    """
    for parent in sorted({Path(name).parent for name in names}):
        if (directory / parent).resolve() != directory.resolve() / parent or parent.is_absolute():
            raise InputError(f"{directory / parent} is a link or outside the output, so it is not replaced. Remove it.")
    return [name for name in names if (directory / name).is_file() or (directory / name).is_symlink()]


def _iter_numbered_paths(path: Path, is_directory: bool = False) -> Iterator[Path]:
    """Yield `path`, then endlessly `name-2`, `name-3`, ..., keeping the suffix unless `is_directory`."""
    stem = path.name if is_directory else path.stem
    suffix = "" if is_directory else path.suffix
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{stem}-{number}{suffix}")


def _lock_first_free(
    stack: ExitStack,
    names: Iterator[Path],
    lock: Callable[[Path], AbstractContextManager[None]],
    is_free: Callable[[Path], bool],
) -> Path:
    """Return the first of the paths `names` for which `is_free` is true and `lock` does not raise `BusyError`.

    Its lock is added to `stack`, and is held until that exits.
    """
    while True:
        name = next(names)
        if not is_free(name):
            continue
        with ExitStack() as attempt:
            try:
                attempt.enter_context(lock(name))
            except BusyError:
                continue
            if is_free(name):  # another command may have written it before the lock was acquired
                stack.enter_context(attempt.pop_all())
                return name


def _is_absent(path: Path) -> bool:
    return not os.path.lexists(path)


def _get_file_identity(path: Path) -> tuple[int, ...] | None:
    """Return the device, inode and modification time of `path`, or None if it does not exist."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_mtime_ns
