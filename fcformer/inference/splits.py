"""Embedding a data set's split, with or without synthetic occlusion."""

from collections.abc import Iterator

import numpy as np

from fcformer.inference.model import Model
from fcformer.metrics.cmc import Labelled
from fcformer_io.console import show_progress
from fcformer_io.crop_cache import DEFAULT_MIN_SIZE
from fcformer_io.images import read_rgb
from fcformer_io.parallel import map_in_threads
from fcformer_io.reid import Split
from oia.planning.bystanders import sample_bystander_indices
from oia.rendering.crop_paster import Paster, create_keyed_rng

_CHUNK_SIZE = 256


class OccludedCrops:
    """An iterable of the images of `split`, uint8 [H, W, 3], onto which `paster` pastes occluders as they are read.

    The pastes are deterministic given `seed` and `key`, the name of a random stream. `_CHUNK_SIZE` and the text passed
    to `create_keyed_rng` also seed the generators, so changing either changes every occluded score.

    Large video crops are read at the size of their cached copies, so that the pastes are the same for every model.
    """

    def __init__(self, split: Split, paster: Paster, key: str = "occluded", seed: int = 0) -> None:
        self._paths = split.paths
        self._identities = split.ids
        self._paster = paster
        self._key = key
        self._seed = seed
        self._bystander_rows = None
        if paster.has_bystanders:
            self._bystander_rows = sample_bystander_indices(
                create_keyed_rng(seed, f"{key} strangers"), split.ids.tolist()
            )
        self.coverage = 0.0
        """The mean occluded fraction of a crop. It is set when iteration ends."""

    def __iter__(self) -> Iterator[np.ndarray]:
        total_coverage = 0.0
        for images, coverage in map_in_threads(self._render_chunk, range(0, len(self._paths), _CHUNK_SIZE), threads=2):
            total_coverage += coverage
            yield from images
        self.coverage = total_coverage / len(self._paths)

    def _render_chunk(self, start: int) -> tuple[list[np.ndarray], float]:
        """Return the occluded crops of the chunk at row `start`, and the sum of their occluded fractions."""
        rows = slice(start, start + _CHUNK_SIZE)
        images = [read_rgb(path, min_size=DEFAULT_MIN_SIZE) for path in self._paths[rows]]
        bystander_rows = [] if self._bystander_rows is None else self._bystander_rows[rows].tolist()
        bystander_images = [read_rgb(self._paths[row], min_size=DEFAULT_MIN_SIZE) for row in bystander_rows]
        rng = create_keyed_rng(self._seed, f"{self._key} {start}")
        results = self._paster.occlude(images, rng, self._identities[rows].tolist(), bystander_images)
        return [result.pixels for result in results], sum(float(result.mask.mean()) for result in results)


def embed_split(
    model: Model,
    split: Split,
    source: int | None = None,
    occluded: OccludedCrops | None = None,
    label: str = "Embedding",
) -> Labelled:
    """Return the features of `split` with its labels, after checking the model's preprocessing.

    Args:
        source: The index of the training data set whose camera embeddings apply. None ignores the cameras.
        occluded: Images to embed instead of the split's files.
        label: The title of the progress bar.
    """
    model.check_preprocessing(split.paths, split.ids)
    with show_progress(label, len(split)) as advance:
        features, visibilities = model.describe(occluded or split.paths, split.cameras, source=source, on_batch=advance)
    return Labelled(features, split.ids, split.cameras, split.tracks, split.paths, visibilities, split.frame_metadata)
