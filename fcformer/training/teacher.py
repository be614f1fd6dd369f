"""The targets of knowledge distillation: a teacher's similarity of each training crop to each identity."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fcformer.data.training_set import TrainingSet
from fcformer.inference.loading import load
from fcformer.inference.model import LEAKS_UNCHECKED_WARNING, Model
from fcformer.inference.third_party import is_onnx
from fcformer_io.cache import create_cache_directory
from fcformer_io.console import track_blocks
from fcformer_io.errors import InputError
from fcformer_io.logs import logger
from fcformer_io.torch.devices import copy_to_device


class Teacher:
    """A teacher model's precomputed features of the crops in `data`, which give the targets for distillation.

    The model at `location` runs once, so its size does not slow a step. It need not have been trained on `data`.

    Attributes:
        trained_crops: The pixel hashes, int64 [N], of the teacher's own training images.
    """

    def __init__(self, location: str, data: TrainingSet, device: torch.device) -> None:
        samples = data.samples
        paths = [data.paths[row] for row in samples.rows.tolist()]
        cache_directory = create_cache_directory("teacher")
        # A million crops' features take gigabytes, so they go in a temporary file. The memory map outlives its closing.
        with _open_teacher(location, str(device)) as model, tempfile.TemporaryFile(dir=cache_directory) as file:
            sums = torch.zeros((samples.identity_count, model.feature_size))
            start = 0
            with track_blocks("Embedding with the teacher", len(paths), model.embed_in_batches(paths)) as batches:
                for features in batches:
                    labels = samples.labels[start : start + len(features)]
                    sums.index_add_(0, torch.from_numpy(labels), torch.from_numpy(features))
                    file.write(features.astype(np.float16).tobytes())
                    start += len(features)
            file.flush()
            self._features = np.memmap(file, np.float16, "r", shape=(len(paths), model.feature_size))
            self.trained_crops = model.trained_crops
            if model.lacks_training_record:
                logger.warning(f"The teacher is {location}. {LEAKS_UNCHECKED_WARNING}")
        self._rows = samples.rows
        self._means = functional.normalize(sums).to(device)

    def compute_cosines(self, rows: np.ndarray) -> Tensor:
        """Return the cosine of each crop's teacher feature to each identity's mean: float32 [B, identities].

        `rows`, int64 [B], are the crops' indices in the training set.
        """
        features = torch.from_numpy(self._features[self._rows.searchsorted(rows)])
        return copy_to_device(features, self._means.device).float() @ self._means.T


def compute_teacher_digest(location: str) -> str | None:
    """Load the teacher model at the path or `hf://` name `location`, and return its hash; None for "".

    Raises `InputError` if it cannot be loaded.
    """
    if not location:
        return None
    with _open_teacher(location, "cpu") as model:
        return model.digest


@contextmanager
def _open_teacher(location: str, device: str) -> Iterator[Model]:
    """Yield the model at `location` on `device`, or on the CPU if it is ONNX.

    An `InputError` from loading it or from the block is raised again with a message that names the teacher.
    """
    try:
        yield load(location, "cpu" if is_onnx(location) else device)  # ONNX Runtime may lack a device that torch has
    except InputError as error:
        raise InputError(
            f"{location} cannot be the teacher, since `fcformer embed` would reject it: {error}"
        ) from error
