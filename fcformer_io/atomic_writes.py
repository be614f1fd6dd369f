"""Inter-process locks on outputs, and atomic writes of files and directories through hidden temporary paths."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fcformer_io.errors import InputError

_DIRECTORY_LOCK_NAME = ".lock"
_TEMPORARY_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial", re.DOTALL)
_JOURNAL_NAME = "moves.json"
# Not 0, because a process that removes a stale temporary file holds its lock briefly.
_LOCK_TIMEOUT_SECONDS = 0.2


class BusyError(InputError):
    """Another process holds the lock of an output."""


@contextmanager
def lock_file(path: Path, wait: bool = False) -> Iterator[None]:
    """Lock the file name `path` against other processes, and remove stale temporary files in its directory.

    If another process has the lock, block if `wait` is true, and raise `BusyError` otherwise.
    """
    timeout = -1 if wait else _LOCK_TIMEOUT_SECONDS
    with _ensure_directory(path.parent), _acquire_lock(_get_lock_path(path), path, timeout):
        _remove_stale_temporary_paths(path.parent, locked_name=path.name)
        yield


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other processes, or raise `BusyError`, and remove stale temporary paths in it.

    A missing `directory` is created, and is removed on exit if it is still empty.
    """
    with _ensure_directory(directory), _acquire_lock(directory / _DIRECTORY_LOCK_NAME, directory, 0):
        _remove_stale_temporary_paths(directory, locked_name=_DIRECTORY_LOCK_NAME)
        yield


def _remove_stale_temporary_paths(directory: Path, locked_name: str) -> None:
    """Remove the temporary files and directories that killed processes left in `directory`.

    One is stale if its lock is free, or if it is for `locked_name`, whose lock the caller has just acquired. A
    directory's unfinished moves are rolled back first. Paths that may not be deleted are skipped.
    """
    for name in os.listdir(directory):  # noqa: PTH208 (a Path for each of a million images is slow)
        match = _TEMPORARY_NAME.fullmatch(name)
        if not match:
            continue
        temporary_path = directory / name
        is_directory = temporary_path.is_dir()
        with suppress(BusyError, PermissionError):
            if locked_name == (_DIRECTORY_LOCK_NAME if is_directory else match[1]):
                _discard_temporary_path(temporary_path)
            else:
                lock_path = directory / _DIRECTORY_LOCK_NAME if is_directory else _get_lock_path(directory / match[1])
                with _acquire_lock(lock_path, temporary_path, 0):
                    _discard_temporary_path(temporary_path)


def is_empty_or_missing(path: Path) -> bool:
    """Return whether `path` does not exist, or is a directory whose entries all start with a dot."""
    return not path.exists() or (path.is_dir() and all(entry.name.startswith(".") for entry in path.iterdir()))


@contextmanager
def open_temporary_file(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Create a temporary file next to `path`, and yield its path and binary handle.

    It is deleted on exit unless `publish_file` has renamed it. It counts as stale while `path` is not locked.
    """
    temporary_path = _make_temporary_path(path.parent, path.name)
    try:
        with temporary_path.open("xb") as file:
            yield temporary_path, file
    finally:
        temporary_path.unlink(missing_ok=True)


def publish_file(temporary_path: Path, file: BinaryIO, path: Path, sync: bool = True) -> None:
    """Close `file`, which is open on `temporary_path`, and atomically rename it to `path`. If `sync`, fsync first."""
    if sync:
        file.flush()
        os.fsync(file.fileno())
    file.close()
    temporary_path.replace(path)


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that atomically replaces `path` if the block succeeds. Blocks until `path` is unlocked.

    It does not check what it overwrites, so it is for internal files such as checkpoints.
    """
    target = path.resolve()
    with lock_file(target, wait=True), open_temporary_file(target) as (temporary_path, file):
        yield file
        publish_file(temporary_path, file, target)


@contextmanager
def open_staging_directory(directory: Path, previous_files: Collection[str], marker: str) -> Iterator[Path]:
    """Yield an empty staging directory, whose content moves into `directory` if the block succeeds.

    The moves are journaled. An interruption is rolled back at once or, after a kill, when `directory` is next locked.

    Args:
        directory: The output directory, which the caller has locked.
        previous_files: The relative POSIX paths of the files to replace or remove. Other files are left unchanged.
        marker: The file that marks a complete output. It is removed first and added last.
    """
    # It is inside `directory`, because a rename into a mount point from outside fails.
    temporary_root = _make_temporary_path(directory, "draft")
    staging_directory = temporary_root / "new"
    try:
        staging_directory.mkdir(parents=True)
        yield staging_directory.absolute()
        (temporary_root / "old").mkdir()
        outgoing = sorted(previous_files, key=lambda path: path != marker)
        staged_paths = _iter_staged_paths(staging_directory, directory, set(previous_files))
        incoming = sorted(staged_paths, key=lambda path: path == marker)
        moves = [(path, f"{temporary_root.name}/old/{index}") for index, path in enumerate(outgoing)]
        moves += [(f"{temporary_root.name}/new/{path}", path) for path in incoming]
        (temporary_root / "moves").write_text(json.dumps(moves))
        (temporary_root / "moves").rename(temporary_root / _JOURNAL_NAME)
        for source, target in moves:
            (directory / source).rename(directory / target)
        (temporary_root / _JOURNAL_NAME).unlink()
        _remove_empty_parents(directory, previous_files, staging_directory)
    finally:
        _discard_temporary_path(temporary_root)


def _iter_staged_paths(
    staging_directory: Path, directory: Path, previous_files: set[str], prefix: str = ""
) -> Iterator[str]:
    """Yield the relative paths under `prefix` to move from `staging_directory` into the output `directory`.

    A subdirectory that `directory` lacks is yielded whole. A path that exists there raises `InputError`, unless it is
    in `previous_files`, the files of the output that is being replaced.
    """
    for entry in (staging_directory / prefix).iterdir():
        relative_path = f"{prefix}{entry.name}"
        target = directory / relative_path
        if relative_path in previous_files or not os.path.lexists(target):
            yield relative_path
        elif entry.is_dir() and target.is_dir() and not target.is_symlink():
            yield from _iter_staged_paths(staging_directory, directory, previous_files, f"{relative_path}/")
        else:
            raise InputError(f"{target} already exists and was not written by this command. Move it, and try again.")


def _remove_empty_parents(directory: Path, previous_files: Collection[str], staging_directory: Path) -> None:
    """Remove the now empty subdirectories of `directory` that contained the relative paths `previous_files`.

    One that also exists in `staging_directory`, and so is part of the new output, is kept.
    """
    parents = {parent for path in previous_files for parent in Path(path).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        if not (staging_directory / parent).is_dir():
            with suppress(OSError):  # not empty: it contains the user's files
                (directory / parent).rmdir()


def _discard_temporary_path(temporary_path: Path) -> None:
    """Delete a temporary file or staging directory. If its `moves.json` lists unfinished renames, undo them first."""
    if not temporary_path.is_dir():
        temporary_path.unlink(missing_ok=True)
        return
    journal = temporary_path / _JOURNAL_NAME
    directory = temporary_path.parent
    if journal.is_file():
        for source_name, target_name in reversed(json.loads(journal.read_text())):
            source = directory / source_name
            target = directory / target_name
            is_inside = all(path.parent.resolve().is_relative_to(directory.resolve()) for path in (source, target))
            if is_inside and os.path.lexists(target) and not os.path.lexists(source):
                target.rename(source)
        journal.unlink()
    shutil.rmtree(temporary_path, ignore_errors=True)  # a killed command's workers may still be writing in it


def _make_temporary_path(directory: Path, name: str) -> Path:
    """Return a random hidden path in `directory` for the output `name`. It matches `_TEMPORARY_NAME`."""
    return directory / f".{name}.{secrets.token_hex(4)}.partial"


def _get_lock_path(path: Path) -> Path:
    """Return the path of the hidden lock file next to `path`."""
    return path.with_name(f".{path.name}.claim")


@contextmanager
def _acquire_lock(lock_path: Path, output: Path, timeout: float) -> Iterator[None]:
    """Hold the lock file `lock_path` of `output`. Raise `BusyError` after `timeout` seconds; -1 waits forever.

    The lock file is deleted on exit. If it cannot be created, `InputError` is raised.
    """
    from filelock import FileLock, Timeout  # imported lazily, because it would slow `--help` by a third

    try:
        lock = FileLock(lock_path).acquire(timeout=timeout)
    except Timeout:
        raise BusyError(f"Another process is writing {output}. Wait for it, or choose another path.") from None
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another path.") from error
    with lock:
        try:
            yield
        finally:
            # Unlink before releasing, or this could delete the next holder's lock. On Windows, filelock deletes it.
            with suppress(OSError):
                lock_path.unlink()


@contextmanager
def _ensure_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its missing parents, and on exit remove those of them that are still empty."""
    created_paths = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        for path in created_paths:
            with suppress(OSError):  # not empty: it contains the output
                path.rmdir()
