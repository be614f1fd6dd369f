"""Streaming `.npz` files in blocks of rows, so that their size is not limited by memory."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from fcformer_io.errors import InputError, format_truncated_list

_MAX_BLOCK_BYTES = 2**24
_SAVE_HINT = "Write it with `fcformer embed`, or numpy.savez(file, features=..., ids=..., cameras=...)."


def write_array(archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: Any, blocks: Iterable[Any]) -> None:
    """Write the array `name` of `shape` and `dtype` to `archive`, from consecutive `blocks` of rows."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": npy.dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(member, header)
        for block in blocks:
            member.write(np.asarray(block, dtype).tobytes())


class NpzReader:
    """Reads the arrays of the `.npz` file `path`, entirely or in blocks. It never unpickles.

    A missing or corrupt file, an absent array and an array of Python objects raise `InputError`.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"There is no file {path}. Pass an .npz file of embeddings.")
        self.path = path
        with self._translate_errors(), zipfile.ZipFile(path) as archive:
            self.names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def read_layout(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        """Return the shape and dtype of the array `name`, from its header alone."""
        with self._open_array(name) as (_, shape, _, dtype):
            return shape, dtype

    def read_array(self, name: str) -> np.ndarray:
        """Read the entire array `name`. Raise `InputError` if it is absent or corrupt, or holds Python objects."""
        with self._open_array(name) as (member, *_):
            member.seek(0)
            return npy.read_array(member, allow_pickle=False)

    def iter_blocks(self, name: str, max_rows: int) -> Iterator[np.ndarray]:
        """Yield the array `name` in read-only blocks of at most `max_rows` rows.

        A block is also limited to 16 MiB. An array in Fortran order is read into memory entirely.
        """
        with self._open_array(name) as (member, shape, is_fortran_order, dtype):
            row_bytes = max(1, math.prod(shape[1:]) * dtype.itemsize)
            block_size = max(1, min(max_rows, _MAX_BLOCK_BYTES // row_bytes))
            array = self.read_array(name) if is_fortran_order else None  # its rows are not contiguous
            for start in range(0, shape[0], block_size):
                count = min(block_size, shape[0] - start)
                if array is None:
                    yield np.ndarray((count, *shape[1:]), dtype, member.read(count * row_bytes))
                else:
                    yield array[start : start + count]

    def take(self, name: str, rows: np.ndarray) -> dict[int, Any]:
        """Return the values at `rows` of the one-dimensional array `name`, by row index."""
        values: dict[int, Any] = {}
        start = 0
        rows = np.unique(rows)
        for block in self.iter_blocks(name, 2**62):
            block_rows = rows[(start <= rows) & (rows < start + len(block))]
            values |= dict(zip(block_rows.tolist(), block[block_rows - start].tolist(), strict=True))
            start += len(block)
        return values

    @contextmanager
    def _open_array(self, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        """Open the array `name`, and yield (stream positioned after the header, shape, is Fortran order, dtype).

        Raises `InputError` if the array is absent or corrupt, or holds Python objects.
        """
        if name not in self.names:
            available = format_truncated_list(self.names, 10) or "nothing"
            raise InputError(f"{self.path} has no array {name!r}. It holds {available}. {_SAVE_HINT}")
        with self._translate_errors(), zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as member:
            read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran_order, dtype = read_header(member)
            if dtype.hasobject:
                raise InputError(
                    f"{name!r} in {self.path} holds Python objects, and reading those could run code. "
                    "Save it as numbers or as text, such as numpy.array(values, dtype=str)."
                )
            yield member, shape, is_fortran_order, dtype

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert any error from reading a corrupt file to `InputError`."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # a corrupt file raises anything from zlib.error to TokenError
            raise InputError(f"Cannot read {self.path} as a whole .npz file: {error}. {_SAVE_HINT}") from error
