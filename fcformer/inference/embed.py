"""`embed`: writing the features of image files to an embeddings file."""

import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fcformer.inference.embeddings_file import COLUMNS, FORMAT_VERSION, create_frame_arrays
from fcformer.inference.loading import ModelSource, load
from fcformer.inference.npz import write_array
from fcformer.inference.third_party import Preprocessing
from fcformer.pose import Pose
from fcformer_io.console import track_blocks
from fcformer_io.errors import InputError
from fcformer_io.exclusions import collect_exclusions, summarize_exclusions
from fcformer_io.images import find_unreadable_images
from fcformer_io.logs import logger
from fcformer_io.output_kinds import EMBEDDINGS_KIND
from fcformer_io.outputs import open_output_file
from fcformer_io.reid.reader import CropReader

_LABEL_BLOCK_SIZE = 2**14


@collect_exclusions()
def embed(
    model: ModelSource,
    images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    output: str | os.PathLike[str] | None = None,
    *,
    skip_broken: bool = False,
    device: str | None = None,
    precision: str | None = None,
    feature: str | None = None,
    pose: Pose | None = None,
    preprocessing: Preprocessing | None = None,
    onnx_output: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Write the features and labels of `images` to an `.npz` file. Return its `path`, row count and feature size.

    The result is what `fcformer embed --json` prints. The model receives no camera labels, so the features can be
    compared with those of any query.

    Args:
        model: Anything that `fcformer.load` accepts.
        images: Paths of image files, directories or data sets.
        output: By default `embeddings.npz`, or the next unused name.
        skip_broken: Log unreadable images and skip them, instead of raising `InputError`.
        device, precision, feature, pose, preprocessing, onnx_output: As for `fcformer.load`.
        force: Replace `output` if it is an embeddings file.
    """
    input_paths = list(map(_to_absolute_path, [images] if isinstance(images, str | os.PathLike) else images))
    with (
        open_output_file(output, EMBEDDINGS_KIND, default="embeddings.npz", force=force, inputs=input_paths) as (
            path,
            file,
        ),
        zipfile.ZipFile(file, "w") as archive,
    ):
        crops = CropReader().read_paths(input_paths)
        columns: dict[str, list[Any]] = {name: [crop[index] for crop in crops] for index, name in enumerate(COLUMNS)}
        frame_arrays = create_frame_arrays(crops)
        del crops
        model = load(model, device, precision, feature, pose, preprocessing=preprocessing, onnx_output=onnx_output)
        errors_by_row = find_unreadable_images(columns["paths"]) if skip_broken else {}
        for error in errors_by_row.values():
            logger.warning(f"{error} It is left out.")
        for column in columns.values() if errors_by_row else ():
            column[:] = [label for row, label in enumerate(column) if row not in errors_by_row]
        row_count = len(columns["paths"])
        if not row_count:
            raise InputError("There is no readable image to embed.")
        model.check_preprocessing(columns["paths"], columns["ids"])
        visibilities = []

        def iter_features() -> Iterator[np.ndarray]:
            """Yield each batch's features, and append its part visibilities to `visibilities`."""
            for batch in model.iter_descriptors(columns["paths"]):
                visibilities.append(batch.visibilities.copy())
                yield batch.features

        with track_blocks("Embedding", row_count, iter_features()) as batches:
            write_array(archive, "features", (row_count, model.feature_size), "<f4", batches)
        parts = np.array(model.part_names, str)
        write_array(archive, "visibilities", (row_count, len(parts)), "<f4", visibilities)
        write_array(archive, "parts", parts.shape, parts.dtype, [parts])
        columns["paths"] = list(map(str, columns["paths"]))
        for name, column in columns.items():
            max_length = max(map(len, column))
            if max_length:
                blocks = (column[start : start + _LABEL_BLOCK_SIZE] for start in range(0, row_count, _LABEL_BLOCK_SIZE))
                write_array(archive, name, (row_count,), f"<U{max_length}", blocks)
        for name, array in frame_arrays.items():
            write_array(archive, name, (row_count,), array.dtype, [np.delete(array, list(errors_by_row))])
        for name, text in {"model": model.digest, "pose": model.pose_kind}.items():
            if text:
                write_array(archive, name, (), f"<U{len(text)}", [text])
        write_array(archive, "format_version", (), "<i8", [FORMAT_VERSION])
    summary = {"path": str(path), "images": row_count, "width": model.feature_size, "skipped": len(errors_by_row)}
    return summary | summarize_exclusions()


def _to_absolute_path(image: object) -> Path:
    """Return the path `image` as an absolute path. Raise `InputError` if it is not a path."""
    if not isinstance(image, str | os.PathLike):
        raise InputError(
            f"`images` must be paths of files or directories, not a {type(image).__name__}. "
            "For images in memory, use `Model.embed`."
        )
    return Path(image).absolute()
