"""The `fcformer-oia` command line."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import oia
import oil
from fcformer_io.console import (
    PATH,
    SEED,
    SIZE,
    Tool,
    force_option,
    json_option,
    library_option,
    print_result,
    split_names,
)
from fcformer_io.output_kinds import FIGURE_KIND
from fcformer_io.outputs import open_output_file
from fcformer_io.tables import format_table


def _create_pairs_callback(
    parse: Callable[[str], tuple[str, float | None]], example: str
) -> Callable[..., dict[str, Any] | None]:
    """Return an option callback that builds a dict by applying `parse` to each comma-separated item.

    The callback returns None for an unset option, and turns a `ValueError` into a usage error that shows `example`.
    """

    def parse_pairs(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, Any] | None:
        items = split_names(context, option, text)
        try:
            return None if items is None else dict(map(parse, items))
        except ValueError as error:
            raise click.BadParameter(f"Expected a value such as {example}, but got {text!r}.") from error

    return parse_pairs


def _parse_weight(text: str) -> tuple[str, float]:
    """Split "name=weight" at its last "=". Raise `ValueError` if the weight is not a number."""
    name, _, weight = text.rpartition("=")
    return name.strip(), float(weight)


def _parse_subject(text: str) -> tuple[str, float | None]:
    """Split "name" or "name=meters" into the name and the height, which is None if it is omitted."""
    name, _, meters = text.partition("=")
    return name.strip(), float(meters) if meters else None


_parse_weights = _create_pairs_callback(_parse_weight, "car=3,kite=0.5")
_parse_subjects = _create_pairs_callback(_parse_subject, "person,dog=0.6 (heights in meters)")


def _add_placement_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that select and position occluders to `command`."""
    options = [
        library_option,
        click.option(
            "--coverage",
            type=(float, float),
            metavar="LOW HIGH",
            help="The fraction of the subject to occlude.  [default: 0.05 0.7]",
        ),
        click.option(
            "--rule",
            type=click.Choice(["hidden", "box"]),
            help="Measure coverage by occluded pixels, or by the occluder's box as in the paper.  [default: hidden]",
        ),
        click.option(
            "--occluders",
            type=(int, int),
            metavar="MIN MAX",
            help="The number of occluders on each subject.  [default: 1 1]",
        ),
        click.option(
            "--bystanders",
            type=float,
            help="The fraction of pastes that are pedestrians from other crops.  [default: 0.3]",
        ),
        click.option(
            "--surfaces",
            type=float,
            help="The fraction of the other pastes that are surfaces, such as walls.  [default: 0.6]",
        ),
        click.option("--classes", metavar="A,B", callback=split_names, help="Paste only these classes."),
        click.option(
            "--class-weights",
            metavar="A=3,B=0",
            callback=_parse_weights,
            help="Multiply the probabilities of these classes.",
        ),
        click.option("--region", help="Occlude this part of the subject: head, torso, legs, left or right."),
        click.option(
            "--held-out/--no-held-out", default=None, help="Use the cut-outs that are excluded from training."
        ),
        click.option("--seed", type=SEED, default=0, show_default=True, help="The random seed."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


realism_option = click.option(
    "--realism/--no-realism",
    default=True,
    help="Match the occluder's blur and lighting to the image.  [default: realism]",
)
subjects_option = click.option(
    "--subjects",
    metavar="A,B=METERS",
    callback=_parse_subjects,
    help="Annotated classes to occlude, with optional heights.  [default: all]",
)
min_subject_area_option = click.option(
    "--min-subject-area", type=int, metavar="PIXELS", help="Never occlude a smaller instance.  [default: 400]"
)
amodal_option = click.option("--amodal", is_flag=True, help="Keep the boxes and masks of whole objects.")


@click.group(cls=Tool)
def main() -> None:
    """Paste occluders on images: preview them, audit the settings, or copy a data set."""


@main.command()
@click.argument("images", type=PATH, nargs=-1, required=True)
@click.option(
    "--count", type=click.IntRange(1, 32), help="Occluded versions of each image.  [default: 8; 3 if annotated]"
)
@click.option(
    "--annotations", type=PATH, help="An annotation file or a data set. Its labels are drawn before and after."
)
@_add_placement_options
@realism_option
@subjects_option
@min_subject_area_option
@amodal_option
@click.option("-o", "--output", type=PATH, help="The image to write.  [default: preview.png, or the next free name]")
@force_option
@json_option
def preview(
    images: list[Path], library: Path | None, output: Path | None, force: bool, as_json: bool, **options: Any
) -> None:
    """Render occluded versions of images as a contact sheet.

    Each of up to 100 IMAGES is shown beside its occluded versions, with their classes, coverage and masks.

    \b
    Examples:
      fcformer-oia preview a.jpg b.jpg --coverage 0.3 0.5
      fcformer-oia preview coco/val2017/a.jpg --annotations coco
    """
    from fcformer_io.contact_sheets import write_figure_image

    with open_output_file(output, FIGURE_KIND, default="preview.png", force=force, inputs=images) as figure_file:
        write_figure_image(oia.preview(images, oil.Library.open(library), **_drop_unset_options(options)), *figure_file)
    print_result({"path": str(figure_file.path)}, f"Wrote {figure_file.path}", as_json)


@main.command()
@click.option("--count", default=2000, show_default=True, help="The number of images to simulate.")
@click.option("--size", type=SIZE, default="256x128", show_default=True, help="The images' height and width.")
@_add_placement_options
@click.option("-o", "--output", type=PATH, help="The image to write.  [default: audit.png, or the next free name]")
@force_option
@json_option
def audit(library: Path | None, output: Path | None, force: bool, as_json: bool, **options: Any) -> None:
    """Measure the coverage, classes and positions of pastes.

    Compares the results with the settings, and plots them.

    \b
    Example:
      fcformer-oia audit --coverage 0.2 0.4 --class-weights car=2
    """
    from fcformer_io.contact_sheets import write_figure_image

    with open_output_file(output, FIGURE_KIND, default="audit.png", force=force) as figure_file:
        result = oia.audit(oil.Library.open(library), **_drop_unset_options(options))
        write_figure_image(result.plot(), *figure_file)
    summary = result.summary()
    expected_fractions = result.expected_fractions
    rows = [
        [name, f"{fraction:.1%}", f"{expected_fractions[name]:.1%}"]
        for name, fraction in result.measured_fractions.items()
    ]
    lines = [
        "{count:,} images: mean coverage {mean_coverage:.1%}, for a mean target of {mean_drawn:.1%}.".format(**summary),
        f"{summary['within_2_points']:.1%} are within 2 points of their target.",
        format_table(["class", "pasted", "expected"], rows),
        *result.warnings,
        f"Wrote {figure_file.path}",
    ]
    print_result(summary | {"path": str(figure_file.path)}, "\n".join(lines), as_json)


@main.command()
@click.argument("source", metavar="SRC", type=PATH)
@click.argument("target", metavar="DST", type=PATH)
@click.option("--queries-only", is_flag=True, help="Occlude only a re-ID data set's queries, and copy the rest.")
@click.option(
    "-p",
    "--probability",
    "p",
    default=1.0,
    show_default=True,
    help="The probability of occluding each image or instance.",
)
@click.option("--masks/--no-masks", default=True, help="Write each image's mask under DST/masks.  [default: masks]")
@click.option(
    "--splits", metavar="A,B", callback=split_names, help="Occlude only these splits, such as train.  [default: all]"
)
@click.option("--exclude", metavar="PATTERN", multiple=True, help="Leave these files or directories out. Repeatable.")
@click.option("--ignore", type=int, help="Occluded pixels' value in label maps.  [default: 255; 0 in binary masks]")
@_add_placement_options
@realism_option
@subjects_option
@min_subject_area_option
@amodal_option
@force_option
@json_option
def apply(as_json: bool, **options: Any) -> None:
    """Write an occluded copy of a directory or a data set.

    SRC is a directory or a CSV file. DST gets the same layout, with occlusion masks and a manifest.
    With COCO, YOLO, VOC or labelme labels or label maps in SRC, their instances are occluded and they are rewritten.
    A data set's test splits get the library's held-out cut-outs, unless --no-held-out is given.

    \b
    Examples:
      fcformer-oia apply Market-1501 Market-occluded --queries-only
      fcformer-oia apply coco coco-occluded -p 0.5 --subjects person --splits train
    """
    manifest = oia.apply(**_drop_unset_options(options))
    counts = {"path": str(options["target"]), "occluded": len(manifest.images), "copied": len(manifest.copied)}
    text = "Wrote {path}: {occluded:,} images occluded, {copied:,} other files copied.".format(**counts)
    if manifest.excluded:
        text += f" {len(manifest.excluded):,} files left out."
    if manifest.splits.keys() - {"unsplit"}:
        text += f"\nChanged splits: {', '.join(f'{name} ({count:,})' for name, count in manifest.splits.items())}."
    print_result(counts | {"excluded": len(manifest.excluded), "splits": manifest.splits}, text, as_json)


def _drop_unset_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` without those that are None, so that the Python function's defaults apply."""
    return {name: value for name, value in options.items() if value is not None}
