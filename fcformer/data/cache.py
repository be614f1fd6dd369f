"""A memory-mapped disk cache for training crops that do not fit on the device.

File layout: the crops from `decode_shrunk`, concatenated; int64 [N, 4] with each crop's height, width, checksum and
hash; and a SHA-256 of the format version and of the source files' names, sizes and times.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fcformer.data.crops import compute_checksum, split_rows
from fcformer_io.atomic_writes import lock_file
from fcformer_io.cache import DISK_SPACE_HINT, compute_cache_key, create_cache_directory, write_cache_file
from fcformer_io.cache_eviction import mark_entries_in_use, prune_cache
from fcformer_io.console import show_progress
from fcformer_io.errors import InputError
from fcformer_io.fragments import CropPath, get_source_file
from fcformer_io.images import DecodedImage, decode_hashed, decode_shrunk, resize
from fcformer_io.logs import logger
from fcformer_io.parallel import map_in_threads
from fcformer_io.torch.devices import copy_to_device

FORMAT_VERSION = 2
_SAMPLED_CROPS = 256
_DISK_SPACE_MARGIN = 1.15
_MAX_READER_THREADS = 4


class CachedCrops:
    """Streams training crops, resized to `size` (H, W), to `device` from a memory-mapped file in the user's cache.

    The constructor locks the file, and decodes `paths` into it if it is missing or stale. `cache_key` names the file
    after the data sets, so that a change to their images replaces it instead of adding one.
    """

    def __init__(self, paths: Sequence[CropPath], size: tuple[int, int], device: torch.device, cache_key: str) -> None:
        self._paths = paths
        self._size = size
        self._device = device
        file_name = f"{compute_cache_key(cache_key).hex()[:16]}-{size[0]}x{size[1]}.crops"
        self.file = create_cache_directory("crops") / file_name
        self._metadata_digest = _hash_file_metadata(paths)
        mark_entries_in_use([self.file])
        with lock_file(self.file, wait=True):
            if not self._open():
                self._write()
                if not self._open():
                    raise InputError("Some training images changed while they were being read. Try again.")

    def iter_batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        for pixels in map_in_threads(self._read, rows, threads=min(os.cpu_count() or 1, _MAX_READER_THREADS)):
            yield copy_to_device(torch.from_numpy(pixels), self._device)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        """Return the crops at `rows`, int64 [B], resized: uint8 [B, H, W, 3]."""
        rows, inverse = np.unique(rows, return_inverse=True)
        batch = np.empty((len(rows), *self._size, 3), np.uint8)
        for crop, start, (height, width) in zip(batch, self._starts[rows], self._shapes[rows].tolist(), strict=True):
            crop[:] = resize(self._pixels[start : start + height * width * 3].reshape(height, width, 3), *self._size)
        return batch[inverse]

    def _open(self) -> bool:
        """Memory-map the cache file, load each crop's checksum, hash and decoding error, and return True.

        Return False instead if the file is missing, truncated or stale, or if a crop that was unreadable now decodes.
        """
        footer_size = 32 * len(self._paths) + len(self._metadata_digest)
        if not self.file.is_file() or self.file.stat().st_size < footer_size:
            return False
        content = np.asarray(np.memmap(self.file, np.uint8, mode="r"))
        table = np.frombuffer(content[-footer_size : -len(self._metadata_digest)].tobytes(), "<i8").reshape(-1, 4)
        lengths = table[:, 0] * table[:, 1] * 3
        if (
            content[-len(self._metadata_digest) :].tobytes() != self._metadata_digest
            or lengths.sum() != len(content) - footer_size
        ):
            return False
        rows = np.flatnonzero(lengths == 0).tolist()
        retried = dict(zip(rows, decode_shrunk([self._paths[row] for row in rows], *self._size), strict=True))
        self.decode_errors = {row: error for row, error in retried.items() if isinstance(error, InputError)}
        if len(self.decode_errors) < len(retried):
            return False
        self._pixels = content
        self._starts = lengths.cumsum() - lengths
        self._shapes = table[:, :2]
        self.checksums = table[:, 2]
        self.hashes = table[:, 3]
        return True

    def _write(self) -> None:
        """Delete any existing cache file, and decode every crop into a new one. An unreadable crop gets an empty entry.

        It raises `InputError` if the disk has too little free space or the write fails.
        """
        paths = self._paths
        size = self._size
        if self.file.exists():
            logger.info("The training images have changed since they were cached.")
            self.file.unlink()
        prune_cache()
        sample = decode_shrunk(paths[:: max(1, len(paths) // _SAMPLED_CROPS)], *size)
        required_bytes = (
            _DISK_SPACE_MARGIN * len(paths) * float(np.mean([getattr(crop, "nbytes", 0) for crop in sample]))
        )
        free_bytes = shutil.disk_usage(self.file.parent).free
        if required_bytes > free_bytes:
            raise InputError(
                f"Caching {len(paths):,} crops needs about {required_bytes / 2**30:.1f} GiB "
                f"in {self.file.parent}, which has {free_bytes / 2**30:.1f} GiB free. {DISK_SPACE_HINT}"
            )

        estimated_gib = required_bytes / _DISK_SPACE_MARGIN / 2**30
        logger.info(f"Caching {len(paths):,} crops in {self.file} (about {estimated_gib:.1f} GiB).")
        table = np.zeros((len(paths), 4), "<i8")

        def read(rows: range) -> tuple[int, bytes]:
            """Decode the crops at `rows`, fill their rows of `table`, and return their count and joined pixels."""
            decoded = enumerate(decode_hashed(paths[rows.start : rows.stop], *size), rows.start)
            crops = {row: crop for row, crop in decoded if isinstance(crop, DecodedImage)}
            for row, crop in crops.items():
                table[row] = *crop.pixels.shape[:2], compute_checksum(crop.pixels), crop.hash
            return len(rows), b"".join(crop.pixels.data for crop in crops.values())

        with write_cache_file(self.file) as file, show_progress("Caching images", len(paths)) as advance:
            for count, pixels in map_in_threads(read, split_rows(len(paths))):
                file.write(pixels)
                advance(count)
            file.write(table.tobytes() + self._metadata_digest)


def _hash_file_metadata(paths: Sequence[CropPath]) -> bytes:
    """Return a SHA-256 of the format version and of the name, size and times of each of `paths`.

    A file whose metadata cannot be read is hashed as "missing".
    """
    digest = hashlib.sha256(f"{FORMAT_VERSION}".encode())
    for path in paths:
        try:
            status = get_source_file(path).stat()
        except OSError:
            digest.update(b"missing")
        else:  # include ctime, since a copy can keep the size and the modification time
            digest.update(os.fsencode(f"{path.name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\0"))
    return digest.digest()
