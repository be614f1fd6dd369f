"""The `fcformer-oil` command."""

from pathlib import Path
from typing import Any

import click

import oil
from fcformer_io import DEFAULT_LIBRARY
from fcformer_io.console import PATH, Tool, force_option, json_option, print_result, split_names
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.logs import format_message, logger
from fcformer_io.output_kinds import FIGURE_KIND
from fcformer_io.outputs import open_output_file
from fcformer_io.tables import format_table
from oil.licenses import USES

library_argument = click.argument("file", type=PATH, required=False)
licenses_option = click.option(
    "--licenses",
    type=click.Choice(USES),
    default="any",
    show_default=True,
    help="Keep only cut-outs whose image license is known to allow this use.",
)
_DETECTOR_OPTIONS = ("detector", "model", "weights", "labels", "batch_size", "limit")
_MINING_OPTIONS = (*_DETECTOR_OPTIONS, "segmenter", "device")


@click.group(cls=Tool)
def main() -> None:
    """Build and inspect a library of masked occluders."""


@main.command()
@click.option("--coco", type=PATH, multiple=True, help="COCO, LVIS, labelme, YOLO, VOC or MOT data. Repeatable.")
@click.option("--images", type=PATH, help="The image directory, if it is not near the annotations.")
@click.option("--download", is_flag=True, help="Download COCO and LVIS annotations, and only the selected images.")
@click.option("--mine", type=PATH, multiple=True, help="Images or a video to run a detector on. Repeatable.")
@click.option("--segment", is_flag=True, help="Segment boxes, tracks and re-ID crops with SAM 2.")
@click.option("--cutouts", type=PATH, multiple=True, help="Transparent PNGs, in a subdirectory per class. Repeatable.")
@click.option("--classes", metavar="A,B", callback=split_names, help="Keep only these classes.")
@click.option("--class-file", type=PATH, multiple=True, help='Custom classes, in TOML: pallet = { prior = "strong" }')
@click.option("--size", default=1000, show_default=True, help="Maximum number of cut-outs, including surfaces.")
@click.option(
    "--keep-all",
    is_flag=True,
    help="Disable curation and --size, except for public datasets combined with other sources.",
)
@licenses_option
@click.option("--choices", type=PATH, multiple=True, help="A file saved by the review page. Repeatable.")
@click.option("--forget-choices", is_flag=True, help="Ignore the choices in the library that is replaced.")
@click.option("--segmenter", metavar="NAME_OR_DIR", help="A SAM 2 model.  [default: facebook/sam2.1-hiera-tiny]")
@click.option(
    "--detector",
    type=click.Choice(["torchvision", "detectron2", "detr"]),
    help="The detector for --mine.  [default: torchvision]",
)
@click.option(
    "--model", metavar="NAME", help="For detectron2, a model-zoo name or config; for detr, a Hub name or directory."
)
@click.option("--weights", type=PATH, help="The detector's weights.  [default: the published COCO weights]")
@click.option("--labels", metavar="A,B", callback=split_names, help="The detector's classes, if not COCO's.")
@click.option("--device", help="The models' device: cpu, cuda, cuda:1 or mps.  [default: best available]")
@click.option("--batch-size", type=int, help="Images per detector batch.  [default: by image size]")
@click.option("--mine-limit", "limit", type=int, help="Maximum images to mine per directory or video.")
@click.option("--mirror", metavar="URL", help="A base URL for --download, instead of the publishers'.")
@click.option("--cache", type=PATH, help="Directory for downloads, detections and masks.  [default: the user's cache]")
@click.option("-o", "--output", type=PATH, default=DEFAULT_LIBRARY, show_default=True, help="The file to write.")
@force_option
@json_option
def build(as_json: bool, **options: Any) -> None:
    """Build an occluder library from annotations, images or cut-outs.

    Combine any of the sources --coco, --download, --mine and --cutouts.

    \b
    Examples:
      fcformer-oil build --coco coco
      fcformer-oil build --download --size 500
      fcformer-oil build --coco coco --choices choices.json --force
    """
    from oil.advice import explain_missing_classes, find_unpastable_classes
    from oil.candidates import format_reason_counts

    mining_options = {name: options.pop(name) for name in _MINING_OPTIONS}
    specified_options = {name: value for name, value in mining_options.items() if value is not None}
    if not options["mine"] and specified_options.keys() & _DETECTOR_OPTIONS:
        raise InputError("The detector's options need --mine DIR.")
    if specified_options and not options["mine"] and not options["segment"]:
        raise InputError("--segmenter and --device need --segment or --mine DIR.")
    result = oil.build(mining=oil.Mining(**specified_options), **options)
    problems = list(result.losses.problems)
    other_labels = [label for label, _ in result.other_labels.most_common()]
    if problems:
        logger.warning(format_truncated_list(problems, max_items=10, separator="\n"))
    if other_labels:
        logger.info(f"Not occluders: {format_truncated_list(other_labels)}. --class-file adds classes.")
    if result.losses.dropped:
        logger.info(f"Left out: {result.losses.describe()}.")
    if result.losses.let_in:
        logger.info(
            f"Kept despite a defect, as hand-picked or to fill a class: {format_reason_counts(result.losses.let_in)}."
        )
    new_classes = {name: result.library.classes[name] for name in result.new_classes}
    if new_classes:
        descriptions = "; ".join(
            f"{name!r} {occluder_class.describe()}" for name, occluder_class in new_classes.items()
        )
        logger.warning(f"New classes, with estimated sizes: {descriptions}. --class-file changes them.")
    is_full = len(result.library) >= options["size"]
    for line in explain_missing_classes(
        result.empty_classes, result.short_classes, result.class_quota, options["download"], is_full
    ):
        logger.info(line)
    unpastable_classes = find_unpastable_classes(result.library)
    for name, reason in unpastable_classes.items():
        logger.warning(f"Training would never paste the class {name!r}: {reason}.")
    summary = result.library.summary() | {
        "dropped": result.losses.dropped,
        "let_in": result.losses.let_in,
        "new_classes": {
            name: {"prior": occluder_class.prior, "size": occluder_class.size}
            for name, occluder_class in new_classes.items()
        },
        "problems": [format_message(problem, click.get_current_context().command) for problem in problems],
        "empty_classes": result.empty_classes,
        "short_classes": result.short_classes,
        "never_drawn": list(unpastable_classes),
        "other_labels": result.other_labels,
    }
    print_result(summary, _format_summary(options["output"], summary), as_json)


@main.command()
@library_argument
@json_option
def info(file: Path | None, as_json: bool) -> None:
    """Count a library's cut-outs, and verify its checksums.

    FILE is a library or `builtin`; by default data/library.oil if it exists.

    \b
    Example:
      fcformer-oil info data/library.oil --json
    """
    from oil.library import resolve_library_path

    file = resolve_library_path(file)
    library = oil.Library.open(file)
    library.verify_checksums()
    summary = library.summary()
    licenses = _format_count_table("image license", summary["licenses"])
    print_result(summary, f"{_format_summary(file, summary)}\n\n{licenses}", as_json)


@main.command()
@library_argument
@click.option("--per-class", type=click.IntRange(1, 200), default=14, show_default=True, help="Cut-outs per class.")
@click.option("-o", "--output", type=PATH, help="The image to write.  [default: library.png, or the next unused name]")
@force_option
@json_option
def show(file: Path | None, per_class: int, output: Path | None, force: bool, as_json: bool) -> None:
    """Render a contact sheet of a library.

    FILE is a library or `builtin`; by default data/library.oil if it exists. Captions give the class and quality,
    and * if held out.

    \b
    Example:
      fcformer-oil show --per-class 28 -o sheet.png
    """
    from fcformer_io.contact_sheets import write_figure_image

    with open_output_file(output, FIGURE_KIND, default="library.png", force=force) as figure:
        write_figure_image(oil.contact_sheet(oil.Library.open(file), per_class), *figure)
    print_result({"path": str(figure.path)}, f"Wrote {figure.path}", as_json)


@main.command()
@click.argument("file", type=PATH, default=DEFAULT_LIBRARY)
@click.option("-o", "--output", type=PATH, help="The page to write.  [default: review.html, or the next unused name]")
@force_option
@json_option
def review(file: Path, output: Path | None, force: bool, as_json: bool) -> None:
    """Write a page for keeping, dropping and relabeling cut-outs.

    FILE is the library; by default data/library.oil. Open the page, save your choices, and rebuild with them.

    \b
    Example:
      fcformer-oil review -o review.html
      fcformer-oil build --coco coco --choices choices.json --force
    """
    output = oil.write_review(oil.Library.open(file), output, force=force)
    next_step = "Open it in a browser, save your choices, and repeat your build with --choices choices.json --force."
    print_result({"path": str(output)}, f"Wrote {output}. {next_step}", as_json)


@main.command()
@library_argument
@licenses_option
@click.option("-o", "--output", type=PATH, help="The directory to write.  [default: cutouts, or the next unused name]")
@force_option
@json_option
def export(file: Path | None, licenses: Any, output: Path | None, force: bool, as_json: bool) -> None:
    """Export a library as transparent PNGs with credits.

    FILE is a library or `builtin`; by default data/library.oil if it exists. Each class gets a subdirectory, and
    `build --cutouts` reads the result.

    \b
    Example:
      fcformer-oil export --licenses commercial -o cutouts
    """
    paths = oil.export(oil.Library.open(file), output, licenses=licenses, force=force)
    output = paths[0].parents[1]
    count = len(paths)
    print_result(
        {"path": str(output), "count": count}, f"Wrote {count:,} cut-outs and their credits to {output}", as_json
    )


def _format_summary(file: Path, summary: dict[str, Any]) -> str:
    """Format a line with `file` and its total and held-out counts, followed by a table of counts by class."""
    classes = _format_count_table("class", summary["classes"])
    return f"{file}: {summary['count']:,} cut-outs, {summary['held_out']:,} of them held out from training\n{classes}"


def _format_count_table(heading: str, counts: dict[str, int]) -> str:
    """Format `counts` as a text table with the columns `heading` and "cut-outs"."""
    return format_table([heading, "cut-outs"], [[name, f"{count:,}"] for name, count in counts.items()])
