"""Bound the size of the user's cache by evicting its least recently used entries.

An entry is the directory of one source file's crops or frames, or one file of training crops. All can be recreated from
local files. Each process lists the entries that it uses in a lease file, which is valid while it holds a lock.
"""

import functools
import math
import os
import re
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fcformer_io.atomic_writes import lock_file
from fcformer_io.cache import VIDEO_CROPS_DIRECTORY, create_cache_directory, get_cache_directory
from fcformer_io.errors import InputError

DEFAULT_SIZE_LIMIT_GIB = 10
_MIN_EVICTION_INTERVAL_SECONDS = 60
_SOURCE_DIRECTORY_NAME = re.compile(r"[0-9a-f]{32}")
_SOURCE_FILE_NAMES = {
    VIDEO_CROPS_DIRECTORY: re.compile(r"frame=\d+&xywh=[\d,]+\.(png|\d+x\d+\.jpg)|\.crops\.claim"),
}
_TRAINING_FILE_NAME = re.compile(r"[0-9a-f]{16}-\d+x\d+\.crops")
_TEMPORARY_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")
_LEASE_NAME = re.compile(r"[0-9a-f]{16}\.lease")


class _Lease:
    """This process's lease file in the cache `root`. The operating system releases its lock when the process ends."""

    def __init__(self, root: Path) -> None:
        from filelock import FileLock  # slow to import

        self.file = root / "leases" / f"{secrets.token_hex(8)}.lease"
        self.entries: set[Path] = set()
        self.last_eviction_time = -math.inf
        self.lock = FileLock(self.file.with_suffix(".lock"), thread_local=False)


@functools.lru_cache(maxsize=1)
def _get_lease(root: Path, process_id: int) -> _Lease:
    """Return the calling process's lease in the cache `root`. `process_id` gives a fork a lease of its own."""
    return _Lease(root)


def mark_entries_in_use(entries: Iterable[Path]) -> None:
    """Mark `entries` as recently used, and protect them from eviction until this process ends.

    They need not exist yet. Paths outside the user's cache are ignored, and so is a read-only cache.
    """
    root = get_cache_directory()
    unique_entries = set(entries)
    if not unique_entries:
        return
    lease = _get_lease(root, os.getpid())
    new_entries = [entry for entry in unique_entries - lease.entries if entry.is_relative_to(root)]
    if not new_entries:
        return
    with suppress(OSError, InputError), lock_file(create_cache_directory("leases") / "eviction", wait=True):
        if not lease.lock.is_locked:
            _collect_leased_entries(root)  # or commands that only read would accumulate expired leases
            lease.lock.acquire()
        with lease.file.open("a") as stream:
            stream.writelines(f"{entry.relative_to(root)}\n" for entry in new_entries)
        for entry in new_entries:
            with suppress(FileNotFoundError):
                os.utime(entry)
    lease.entries.update(new_entries)


def read_size_limit() -> float:
    """Return the limit in bytes from `FCFORMER_CACHE_GIB`, 10 GiB by default. Raise `InputError` if it is invalid."""
    text = os.environ.get("FCFORMER_CACHE_GIB") or DEFAULT_SIZE_LIMIT_GIB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**30
    raise InputError(f"FCFORMER_CACHE_GIB must be a number of GiB, 0 or more, got {text!r}. For no limit, set inf.")


def prune_cache() -> None:
    """Delete the least recently used entries until all fit `read_size_limit()`, and killed writers' temporary files.

    Entries that a running process retains are kept even above the limit. Files with names that this package does not
    write are neither counted nor deleted. Since it lists the whole cache, it runs at most once a minute in a process.
    """
    size_limit = read_size_limit()
    root = get_cache_directory()
    lease = _get_lease(root, os.getpid())
    if time.monotonic() - lease.last_eviction_time < _MIN_EVICTION_INTERVAL_SECONDS:
        return
    lease.last_eviction_time = time.monotonic()
    with suppress(OSError), lock_file(create_cache_directory("leases") / "eviction", wait=True):
        leased_entries = _collect_leased_entries(root)
        total_size = 0
        candidates = []
        for entry in _list_entries(root):
            with suppress(OSError):  # its process is replacing it, or another user owns it
                access_time = entry.stat().st_mtime_ns
                is_leased = entry in leased_entries
                size = _measure_entry(entry, delete_temporary_files=not is_leased)
                total_size += size
                if not is_leased:
                    candidates.append((access_time, size, entry))
        for file in _list_matching_files(root / "crops", _TRAINING_FILE_NAME):
            match = _TEMPORARY_NAME.fullmatch(file.name)
            if match and root / "crops" / match[1] not in leased_entries:
                Path(file).unlink(missing_ok=True)
        for _, size, entry in sorted(candidates):
            if total_size <= size_limit:
                break
            with suppress(OSError):
                _delete_entry(entry)
                total_size -= size


def _collect_leased_entries(root: Path) -> set[Path]:
    """Return the entries of the cache `root` that running processes retain, and delete the leases of ended ones."""
    from filelock import FileLock, Timeout

    entries: set[Path] = set()
    for file in map(Path, _list_matching_files(root / "leases", _LEASE_NAME)):
        try:
            with FileLock(file.with_suffix(".lock"), timeout=0):
                file.unlink()
            file.with_suffix(".lock").unlink(missing_ok=True)
        except Timeout:
            entries.update(root / line for line in file.read_text().splitlines())
    return entries


def _list_entries(root: Path) -> list[Path]:
    """Return the entries in the cache `root`, without symbolic links."""
    entries = [path for path in root.glob("crops/*") if _TRAINING_FILE_NAME.fullmatch(path.name) and path.is_file()]
    for name in _SOURCE_FILE_NAMES:
        entries += [path for path in root.glob(f"{name}/*/") if _SOURCE_DIRECTORY_NAME.fullmatch(path.name)]
    return [entry for entry in entries if not entry.is_symlink()]


def _list_matching_files(directory: Path, file_name: re.Pattern[str]) -> list[os.DirEntry[str]]:
    """Return the regular files in `directory`, if it exists, that match `file_name`, and their temporary files."""
    with suppress(FileNotFoundError), os.scandir(directory) as files:
        return [
            file
            for file in files
            if file_name.fullmatch(_TEMPORARY_NAME.sub(r"\1", file.name)) and file.is_file(follow_symlinks=False)
        ]
    return []


def _measure_entry(entry: Path, delete_temporary_files: bool) -> int:
    """Return the size in bytes of `entry` without its temporary files, which it optionally deletes."""
    entry_stat = entry.stat()
    if not entry.is_dir():
        return entry_stat.st_size
    size = 0
    for file in _list_matching_files(entry, _SOURCE_FILE_NAMES[entry.parent.name]):
        if not file.name.endswith(".partial"):
            size += file.stat().st_size
        elif delete_temporary_files:
            Path(file).unlink()
            os.utime(entry, ns=(entry_stat.st_atime_ns, entry_stat.st_mtime_ns))  # a deletion is not a use
    return size


def _delete_entry(entry: Path) -> None:
    """Delete this package's files of `entry`, and its directory unless other files remain in it."""
    if not entry.is_dir():
        entry.unlink()
        return
    for file in _list_matching_files(entry, _SOURCE_FILE_NAMES[entry.parent.name]):
        Path(file).unlink()
    with suppress(OSError):
        entry.rmdir()
