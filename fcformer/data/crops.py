"""The interface of a store of decoded training crops, and the store that keeps them on the device."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fcformer_io.console import show_progress
from fcformer_io.errors import InputError
from fcformer_io.fragments import CropPath
from fcformer_io.images import decode_hashed, resize
from fcformer_io.parallel import map_in_threads

_CROPS_PER_CHUNK = 64


class CropStore(Protocol):
    """The interface that supplies batches of N decoded training crops, from device memory or from a disk cache."""

    checksums: np.ndarray
    """int64 [N], of each crop's pixels as `decode_shrunk` gives them."""
    hashes: np.ndarray
    """int64 [N], of each crop's pixels at full size, as in `DecodedImage`."""
    decode_errors: dict[int, InputError]
    """The error of each row that could not be decoded."""

    def iter_batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        """Yield each step's crops on the device, uint8 [B, H, W, 3], for `rows`, int64 [steps, B]."""


def compute_checksum(pixels: np.ndarray) -> int:
    """Return the CRC-32 of contiguous `pixels`, seeded with their height."""
    return zlib.crc32(pixels.data, len(pixels))


def split_rows(count: int) -> list[range]:
    """Split `range(count)` into consecutive ranges of up to 64 rows, for the decoding threads."""
    return [range(start, min(start + _CROPS_PER_CHUNK, count)) for start in range(0, count, _CROPS_PER_CHUNK)]


class ResidentCrops:
    """A `CropStore` that holds every crop, resized to `size` (height, width), in one uint8 tensor on `device`.

    An unreadable crop is stored as zeros, and its error is in `decode_errors`.
    """

    def __init__(self, paths: Sequence[CropPath], size: tuple[int, int], device: torch.device) -> None:
        self.checksums = np.zeros(len(paths), np.int64)
        self.decode_errors: dict[int, InputError] = {}
        self.hashes = np.zeros(len(paths), np.int64)
        self.pixels = torch.empty((len(paths), *size, 3), dtype=torch.uint8, device=device)

        def read(rows: range) -> tuple[range, np.ndarray]:
            """Return `rows` with their resized crops, uint8 [n, H, W, 3], and record each one's hashes or error."""
            chunk = np.zeros((len(rows), *size, 3), np.uint8)
            for offset, crop in enumerate(decode_hashed(paths[rows.start : rows.stop], *size)):
                row = rows[offset]
                if isinstance(crop, InputError):
                    self.decode_errors[row] = crop
                else:
                    chunk[offset] = resize(crop.pixels, *size)
                    self.checksums[row] = compute_checksum(crop.pixels)
                    self.hashes[row] = crop.hash
            return rows, chunk

        # Chunks go straight to the device, so the host never holds a second copy.
        with show_progress("Decoding images", len(paths)) as advance:
            for rows, chunk in map_in_threads(read, split_rows(len(paths))):
                self.pixels[rows.start : rows.stop] = torch.from_numpy(chunk)
                advance(len(rows))

    def iter_batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        return (self.pixels[step] for step in torch.tensor(rows, device=self.pixels.device))
