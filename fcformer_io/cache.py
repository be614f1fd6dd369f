"""The disk cache: its directories, keys, atomic writes, and a key-value store for the results of slow models.

Only its owner can read the cache, because it holds images of people. Keys are stored in file names and databases, so
changing what they hash discards users' cached results.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import platformdirs

from fcformer_io.atomic_writes import open_temporary_file, publish_file
from fcformer_io.errors import InputError

VIDEO_CROPS_DIRECTORY = "video-crops"
DISK_SPACE_HINT = "Free some space, or set FCFORMER_CACHE to a directory on a larger disk."


def get_cache_directory() -> Path:
    """Return the directory in `FCFORMER_CACHE`, or else the platform's user cache directory for fcformer."""
    return Path(os.environ.get("FCFORMER_CACHE") or platformdirs.user_cache_dir("fcformer", appauthor=False))


def create_cache_directory(name: str, root: Path | None = None) -> Path:
    """Create the directory `name` in `root`, by default the user's cache, restrict it to its owner, and return it."""
    directory = (root or get_cache_directory()) / name
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if directory.stat().st_mode & 0o077:
        with suppress(PermissionError):  # another user owns it, and has shared it
            directory.chmod(0o700)
    return directory


@contextmanager
def write_cache_file(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Yield a binary file that atomically becomes `path`, which is below a result of `create_cache_directory`.

    It takes no lock, since concurrent writers of one key write the same content. `OSError` becomes `InputError`.

    Args:
        sync: Flush the file to disk first. Without it, a power failure can leave `path` empty.
    """
    try:
        path.parent.mkdir(exist_ok=True)
        with open_temporary_file(path) as (temporary_path, file):
            yield file
            publish_file(temporary_path, file, path, sync)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. {DISK_SPACE_HINT}") from error


def compute_cache_key(*parts: str | bytes) -> bytes:
    """Return the SHA-256 of `parts`, joined by NUL bytes."""
    return hashlib.sha256(b"\0".join(map(os.fsencode, parts))).digest()


def compute_file_digest(file: Path) -> str:
    """Return the SHA-256 of the contents of `file`, in hexadecimal."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def get_file_version(file: Path) -> str:
    """Return the resolved path, size and modification time of `file`, as a part for `compute_cache_key`."""
    stat_result = file.stat()
    return f"{file.resolve()}\0{stat_result.st_size}\0{stat_result.st_mtime_ns}"


class Store:
    """A mapping from bytes to bytes in one table of an SQLite file, which several processes may share."""

    def __init__(self, database: sqlite3.Connection, table: str) -> None:
        self._database = database
        self._table = table
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID")

    def get(self, key: bytes) -> bytes | None:
        """Return the value of `key`, or None."""
        row = self._database.execute(f"SELECT * FROM {self._table} WHERE key = ?", [key]).fetchone()
        return row[1] if row else None

    def put(self, rows: Iterable[tuple[bytes, bytes]]) -> None:
        """Insert or replace (key, value) `rows` and commit them, so that they survive an interrupted command."""
        with self._database:
            self._database.executemany(f"INSERT OR REPLACE INTO {self._table} VALUES (?, ?)", rows)


@contextmanager
def open_store(name: str, root: Path | None = None, table: str = "results") -> Iterator[Store]:
    """Open or create `table` in the SQLite file `name` in `root`, by default the user's cache.

    Raises:
        InputError: The database is unusable, or msgspec fails to decode a value inside the block.
    """
    file = (root or get_cache_directory()) / name
    file.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # it exists, or SQLite reports the error below
        file.touch(0o600, exist_ok=False)
    try:
        with closing(sqlite3.connect(file, timeout=60)) as database:
            yield Store(database, table)
    except (sqlite3.Error, msgspec.DecodeError) as error:
        setting = "`cache`" if root else "FCFORMER_CACHE"
        raise InputError(f"Cannot use {file}: {error}. Delete it, or set {setting} to another directory.") from error
