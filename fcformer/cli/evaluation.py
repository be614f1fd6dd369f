"""The commands `check`, `eval`, `stress`, `explain` and `report`."""

from pathlib import Path
from typing import Any

import click

import fcformer
from fcformer.cli.options import (
    add_onnx_options,
    center_option,
    device_option,
    feature_option,
    load_from_options,
    occluded_option,
    pop_preprocessing,
    pose_option,
    precision_option,
    protocol_option,
    recover_option,
    run_data_option,
    run_library_option,
)
from fcformer_io import InputError
from fcformer_io.console import PATH, SEED, force_option, json_option, library_option, print_result, split_names
from fcformer_io.output_kinds import FIGURE_KIND
from fcformer_io.outputs import open_output_file

against_option = click.option(
    "--against", type=PATH, metavar="OTHER", help="A second model, to compare with MODEL on the same queries."
)


@click.command()
@click.argument("data", type=PATH, required=False)
@protocol_option
@click.option(
    "-o", "--output", type=PATH, help="The contact sheet to write.  [default: check.png, or the next unused name]"
)
@force_option
@json_option
def check(data: Path | None, protocol: str | None, output: Path | None, force: bool, as_json: bool) -> None:
    """Inspect a data set and report its problems.

    DATA is a directory, a CSV file or a video; by default the data set in data/.

    \b
    Example:
      fcformer check data/market1501
    """
    from fcformer_io.contact_sheets import write_figure_image

    with open_output_file(output, FIGURE_KIND, default="check.png", force=force) as image_output:
        result = fcformer.check(data, protocol)
        write_figure_image(result.sheet(), *image_output)
    print_result(
        result.summary() | {"path": str(image_output.path)}, f"{result.text()}\nWrote {image_output.path}", as_json
    )


@click.command("eval")
@click.argument("run", type=PATH, metavar="[MODEL]", required=False)
@run_data_option
@protocol_option
@against_option
@click.option(
    "--query", type=PATH, metavar="Q.npz", help="Query embeddings from any program, to score instead of MODEL."
)
@click.option("--gallery", type=PATH, metavar="G.npz", help="The gallery embeddings for --query.")
@click.option("--rerank", is_flag=True, help="Re-rank by k-reciprocal neighbors.")
@click.option("--aqe", "expansion", is_flag=True, help="Apply query expansion with each feature's nearest neighbors.")
@recover_option
@center_option
@occluded_option
@run_library_option
@pose_option
@device_option
@precision_option
@feature_option
@add_onnx_options
@click.option("--no-cameras", is_flag=True, help="Score only without camera labels, in half the time.")
@json_option
def evaluate(
    query: Path | None,
    gallery: Path | None,
    rerank: bool,
    expansion: bool,
    device: str | None,
    as_json: bool,
    **model_options: Any,
) -> None:
    """Score a model by CMC, mAP and mINP.

    MODEL is a run, any ONNX re-ID model, or hf://owner/name. With --query and --gallery, stored embeddings are scored.

    \b
    Examples:
      fcformer eval runs/market --against osnet.onnx
      fcformer eval --query query.npz --gallery gallery.npz
    """
    from fcformer.evaluation.score_text import format_scores

    model_options["preprocessing"] = pop_preprocessing(model_options)
    scoring_options: dict[str, Any] = {"rerank": fcformer.Reranking() if rerank else None, "device": device}
    scoring_options["expansion"] = fcformer.Expansion() if expansion else None
    scoring_options["centre_cameras"] = model_options.pop("centre_cameras")
    scores: dict[str, Any]
    if query and gallery and not any(model_options.values()):
        scores = fcformer.score_embeddings(query, gallery, **scoring_options)
    elif model_options["run"] and not (query or gallery):
        scores = fcformer.evaluate(use_cameras=not model_options.pop("no_cameras"), **model_options, **scoring_options)
    else:
        raise InputError("Pass either MODEL, or both --query and --gallery with no option for a model.")
    print_result(scores, format_scores(scores), as_json)


@click.command()
@click.argument("model", type=PATH)
@run_data_option
@against_option
@protocol_option
@library_option
@click.option(
    "--by",
    metavar="A,B",
    default="coverage,kind,class,region",
    show_default=True,
    callback=split_names,
    help="The breakdowns to score.",
)
@click.option("--queries", type=int, help="Use only a sample of this many queries.")
@click.option("--seed", type=SEED, default=0, show_default=True, help="The seed of the query sample and the pastes.")
@click.option("--realism/--no-realism", default=True, help="Match each occluder's blur and lighting to its query.")
@add_onnx_options
@recover_option
@pose_option
@device_option
@precision_option
@click.option("-o", "--output", type=PATH, help="The plot to write.  [default: stress.png, or the next unused name]")
@force_option
@json_option
def stress(output: Path | None, force: bool, as_json: bool, **options: Any) -> None:
    """Score a model under increasing occlusion.

    MODEL is a run, any ONNX re-ID model, or hf://owner/name. Scores are broken down by coverage, occluder class and
    body region.

    \b
    Example:
      fcformer stress runs/market --against osnet.onnx --by coverage
    """
    from fcformer_io.contact_sheets import write_figure_image

    preprocessing = pop_preprocessing(options)
    with open_output_file(output, FIGURE_KIND, default="stress.png", force=force) as image_output:
        result = fcformer.stress(**options, preprocessing=preprocessing)
        write_figure_image(result.plot(), *image_output)
    print_result(
        result.summary() | {"path": str(image_output.path)}, f"{result.table()}\nWrote {image_output.path}", as_json
    )


@click.command()
@click.argument("run", type=PATH)
@run_data_option
@protocol_option
@run_library_option
@click.option(
    "--figures",
    metavar="A,B",
    callback=split_names,
    help="Any of ranking, tsne, parts, attention, redrawn and neighbours.  [default: all that the model supports]",
)
@click.option("--seed", type=SEED, default=0, show_default=True, help="The seed that selects identities and pastes.")
@pose_option
@device_option
@precision_option
@click.option("-o", "--output", type=PATH, help="The directory to write.  [default: explain, or the next unused name]")
@force_option
@json_option
def explain(run: Path, as_json: bool, **options: Any) -> None:
    """Plot the papers' figures for a run.

    \b
    Example:
      fcformer explain runs/market --figures ranking,attention
    """
    files = {name: str(file) for name, file in fcformer.explain(load_from_options(run, options), **options).items()}
    print_result({"figures": files}, "\n".join(f"Wrote {file}" for file in files.values()), as_json)


@click.command("report")
@click.argument("run", type=PATH)
@run_data_option
@protocol_option
@run_library_option
@click.option("--pictures", is_flag=True, help="Add the figures of `explain`, which contain images of people.")
@pose_option
@device_option
@precision_option
@click.option("-o", "--output", type=PATH, help="The page to write.  [default: RUN/report.html]")
@force_option
@json_option
def write_report(as_json: bool, **options: Any) -> None:
    """Regenerate a run's HTML report.

    The report shows the training curves, the scores, and accuracy under occlusion.

    \b
    Example:
      fcformer report runs/market --pictures
    """
    file = fcformer.write_report(**options)
    print_result({"path": str(file)}, f"Wrote {file}", as_json)
