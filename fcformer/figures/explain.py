"""The `explain` command: renders the papers' figures for a trained model."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fcformer.evaluation.evaluate import select_test_dataset
from fcformer.evaluation.evaluator import Evaluator
from fcformer.figures.context import FigureContext
from fcformer.figures.grad_cam import draw_attention
from fcformer.figures.neighbors import draw_neighbors
from fcformer.figures.parts import draw_parts
from fcformer.figures.ranking import draw_ranking
from fcformer.figures.reconstruction import draw_reconstructions
from fcformer.figures.tsne import draw_tsne
from fcformer.inference.embedder import OUT_OF_MEMORY_HINT, Embedder
from fcformer.inference.loading import load
from fcformer.inference.model import Model
from fcformer.runs.record import open_run_library
from fcformer_io.contact_sheets import write_figure_image
from fcformer_io.errors import InputError, require, suggest_choice
from fcformer_io.logs import logger
from fcformer_io.outputs import DirectoryKind, create_foreign_output_error, open_output_directory
from fcformer_io.torch.devices import explain_out_of_memory


class Figure(NamedTuple):
    """One figure of `explain`: the function that renders it, its caption, and the submodule that it needs."""

    draw: Callable[[FigureContext], Image.Image]
    caption: str
    required_module: str | None = "decoder"
    """The attribute that the network must have, a key of `_MODULE_DESCRIPTIONS`; None if any network will do."""


_MODULE_DESCRIPTIONS = {
    "decoder": "the completion decoder",
    "global_head": "FCFormer's heads",
    "recovery": "the recovery stages",
}
FIGURES = {
    "ranking": Figure(
        draw_ranking, "Queries, unoccluded and occluded, with their nearest gallery crops (Fig. 13).", None
    ),
    "tsne": Figure(draw_tsne, "A t-SNE plot of holistic, occluded and completed features (Fig. 12).", "global_head"),
    "parts": Figure(draw_parts, "Each part's identity probability, before and after completion (Fig. 14)."),
    "attention": Figure(draw_attention, "Grad-CAM of the completion decoder's input patches (Fig. 15)."),
    "redrawn": Figure(draw_reconstructions, "Crops reconstructed from features, before and after completion (Fig. 8)."),
    "neighbours": Figure(
        draw_neighbors, "Occluded queries' part visibilities, and each neighbor's part weights.", "recovery"
    ),
}
_CAPTIONS_FILE = "captions.txt"


def explain(
    model: Model | str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    library: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    figures: Iterable[str] | None = None,
    seed: int = 0,
    protocol: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    force: bool = False,
) -> dict[str, Path]:
    """Render figures for `model` as PNG files, with their captions in captions.txt.

    Args:
        model: A run directory or a loaded model. An ONNX export is not supported.
        data: The dataset. Defaults to the run's.
        library: The occluder library. Defaults to the run's.
        output: The output directory. Defaults to "explain", or the next unused name.
        figures: Any of "ranking", "tsne", "parts", "attention", "redrawn" and "neighbours". Defaults to all that the
            model supports.
        seed: Selects the sampled crops and pastes.
        protocol: The dataset's test protocol, as in `evaluate`.
        device: The torch device, as in `load`.
        precision: The inference precision, as in `load`.
        force: Replace the figures in an existing `output`.

    Returns:
        The path of each figure, by name.
    """
    kind = DirectoryKind(_CAPTIONS_FILE, _list_captioned_files)
    with open_output_directory(output, kind, default="explain", force=force) as (directory, temporary_directory):
        model = load(model, device, precision)
        if not isinstance(model, Embedder):
            raise InputError("`model` is an export, but figures need the PyTorch network. Pass the run's directory.")
        names = select_figures(model, [figures] if isinstance(figures, str) else list(figures or ()))
        evaluator = Evaluator(model, select_test_dataset(model, data, protocol))
        context = FigureContext(evaluator, open_run_library(model.directory, library), seed)
        for name, image in draw_figures(context, names):
            with (temporary_directory / f"{name}.png").open("wb") as file:
                write_figure_image(image, Path(file.name), file)
        (temporary_directory / _CAPTIONS_FILE).write_text(
            "".join(f"{name}.png: {FIGURES[name].caption}\n" for name in names)
        )
    return {name: directory / f"{name}.png" for name in names}


def _list_captioned_files(directory: Path) -> set[str]:
    """Return the names of the figures that `captions.txt` in `directory` lists, which `force` may replace.

    Raises `InputError` if it lists no file or an unknown one, since `explain` then did not write the directory.
    """
    lines = (directory / _CAPTIONS_FILE).read_text(errors="replace").splitlines()
    files = {line.partition(": ")[0] for line in lines}
    if not files or not files <= {f"{name}.png" for name in FIGURES}:
        raise create_foreign_output_error(directory)
    return files


def select_figures(model: Embedder, requested_names: list[str]) -> list[str]:
    """Return the names of the figures to render: `requested_names` without repeats, or all that `model` supports.

    The latter if `requested_names` is empty. Raises `InputError` for an unknown or unsupported name, or for "tsne"
    without scikit-learn.
    """
    supported_names = [
        name
        for name, figure in FIGURES.items()
        if not figure.required_module or getattr(model.network, figure.required_module, None)
    ]
    for name in requested_names:
        if name not in FIGURES:
            raise InputError(f"`figures` has the unknown name {name!r}. {suggest_choice(name, FIGURES)}")
        if name not in supported_names:
            requirement = _MODULE_DESCRIPTIONS[str(FIGURES[name].required_module)]
            raise InputError(
                f"The figure {name!r} needs {requirement}, and this model has none. "
                f"Set `figures` to any of: {', '.join(supported_names)}."
            )
    names = list(dict.fromkeys(requested_names or supported_names))
    if "tsne" in names:
        require("The figure 'tsne'", "explain", "sklearn")
    return names


def draw_figures(context: FigureContext, names: list[str]) -> Iterator[tuple[str, Image.Image]]:
    """Render the figures in `names`, and yield each name with its image.

    Raises `InputError` if the test splits cannot be scored, or if device memory runs out.
    """
    context.evaluator.check()
    for name in names:
        logger.info(f"Rendering {name}.")
        with explain_out_of_memory(context.model.device, OUT_OF_MEMORY_HINT):
            image = FIGURES[name].draw(context)
        yield name, image
