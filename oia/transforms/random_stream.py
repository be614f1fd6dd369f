"""The random state of a transform: reproducible from a seed, and different in each worker, rank and epoch."""

import itertools
import multiprocessing
import os
from typing import Any

import numpy as np
import torch

from oia.planning.planner import Planner
from oia.rendering.crop_paster import create_keyed_rng

_MAX_BLOCK_SIZE = 1024
_MAX_CACHED_BLOCKS = 64
_EMPTY_BLOCK = np.empty(0)
_UNPICKLE_COUNTER = itertools.count()


class RandomStream:
    """The random generator of one transform, and a cache of plans that were sampled from it in blocks.

    Args:
        seed: A non-negative seed, or None to take one from torch's global generator.
        transform_name: Part of the generator's key, so that two transforms with one seed select different images.
    """

    def __init__(self, seed: int | None, transform_name: str) -> None:
        self._seed = int(torch.randint(2**62, ())) if seed is None else seed
        self._transform_name = transform_name
        self.specified_seed = seed
        self._copy_key: tuple[object, ...] = (multiprocessing.current_process().name,)
        """Distinguishes this object from its copies in other processes."""
        self._process_id = os.getpid()
        self._pickle_count = 0
        self._rng_key: tuple[object, ...] | None = None
        """Identifies the process or DataLoader worker for which the generator was last seeded."""
        self._parent_rank = 0
        self._rng = create_keyed_rng(self._seed, transform_name)  # validates the seed; `rng` replaces it on first use
        self._blocks: dict[tuple[bool, int, int], tuple[np.ndarray, int]] = {}
        """Maps (has_bystanders, height, width) to a block of plans and the number consumed, least recent first."""

    def __getstate__(self) -> dict[str, Any]:
        """Count this pickling, and return the state with the current rank as `_parent_rank`."""
        self._pickle_count += 1
        # A spawned DataLoader worker has no process group from which to read the rank.
        return vars(self) | {"_parent_rank": self._get_rank()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore `state`, with a new key in another process, so that each task of a process pool samples anew."""
        vars(self).update(state)
        if self._process_id != os.getpid():
            self._process_id = os.getpid()
            self._copy_key += (self._pickle_count,)
            # Some pools pickle once for all tasks. This separates those copies too, but not reproducibly.
            if self.specified_seed is None:
                self._copy_key += (_get_process_label(), next(_UNPICKLE_COUNTER))

    @property
    def rng(self) -> np.random.Generator:
        """The generator. It is reseeded in each new process, which would otherwise repeat its siblings' samples.

        Reseeding also discards the cached plans.
        """
        worker = torch.utils.data.get_worker_info()
        # A worker's seed changes every epoch, unlike its id.
        key: tuple[object, ...] = (worker.id, worker.seed) if worker else self._copy_key
        if not worker and self._process_id != os.getpid():  # inherited through a fork
            key += (_get_process_label(),)
        if key != self._rng_key:
            self._rng_key = key
            self._blocks = {}
            self._rng = create_keyed_rng(self._seed, f"{self._transform_name} {self._get_rank()} {key}")
        return self._rng

    def take_plans(self, planner: Planner, count: int, height: int, width: int) -> np.ndarray:
        """Return unused plans for `count` crops of `height` x `width` pixels: int64 [count, occluders, `Plan` columns].

        They come from a cached block, which `planner` samples many times faster than single plans.
        """
        rng = self.rng
        key = (planner.has_bystanders, height, width)
        block, consumed = self._blocks.pop(key, (_EMPTY_BLOCK, 0))
        if consumed + count > len(block):
            # Blocks start small and grow, so that few plans are wasted when the image size keeps changing.
            block = planner.plan(rng, max(count, min(4 * len(block), _MAX_BLOCK_SIZE)), height, width)
            consumed = 0
        if len(self._blocks) >= _MAX_CACHED_BLOCKS:
            del self._blocks[next(iter(self._blocks))]
        self._blocks[key] = (block, consumed + count)
        return block[consumed : consumed + count]

    def _get_rank(self) -> int:
        """Return this process's distributed rank or, if that is 0, the rank of the process that pickled this object."""
        return _get_process_rank() or self._parent_rank


def _get_process_label() -> object:
    """Return the process's name, which is reproducible, or its id if `multiprocessing` did not start it."""
    return multiprocessing.current_process().name if multiprocessing.parent_process() else os.getpid()


def _get_process_rank() -> int:
    """Return the rank from the process group or the RANK environment variable, and 0 without either."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ.get("RANK", 0))
