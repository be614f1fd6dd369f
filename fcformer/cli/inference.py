"""The commands `pose`, `embed`, `search`, `calibrate` and `export`."""

from contextlib import ExitStack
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
    pop_preprocessing,
    pose_option,
    precision_option,
    protocol_option,
    recover_option,
    run_data_option,
    run_library_option,
)
from fcformer.pose import RCNN
from fcformer_io.console import PATH, force_option, json_option, print_result
from fcformer_io.output_kinds import FIGURE_KIND, HITS_KIND, KEYPOINTS_KIND
from fcformer_io.outputs import open_output_file


@click.command("pose")
@click.argument("images", type=PATH, nargs=-1, required=True)
@click.option(
    "--pose",
    default=RCNN,
    show_default=True,
    help="The pose estimator: keypoint-rcnn, mediapipe, a weights file of either, or a .json file of COCO keypoints.",
)
@click.option("-o", "--output", type=PATH, help="The image to write.  [default: pose.png, or the next unused name]")
@click.option("--coco", type=PATH, help="Write the keypoints to this .json file too, as COCO results.")
@device_option
@force_option
@json_option
def find_poses(output: Path | None, coco: Path | None, force: bool, as_json: bool, **options: Any) -> None:
    """Estimate and cache keypoints for FRT.

    IMAGES are files or directories.

    \b
    Example:
      fcformer pose data/market1501 --coco keypoints.json
    """
    from fcformer_io.contact_sheets import write_figure_image

    inputs = [*options["images"], options["pose"]]
    with ExitStack() as stack:
        image_output = stack.enter_context(
            open_output_file(output, FIGURE_KIND, default="pose.png", force=force, inputs=inputs)
        )
        results = (
            stack.enter_context(open_output_file(coco, KEYPOINTS_KIND, force=force, inputs=inputs)) if coco else None
        )
        poses = fcformer.find_poses(**options)
        write_figure_image(poses.sheet(), *image_output)
        if results:
            poses.write(results.file)
    written_text = f"Wrote {image_output.path}" + (f" and {coco}" if coco else "")
    print_result(poses.summary() | {"path": str(image_output.path)}, f"{poses.table()}\n{written_text}", as_json)


@click.command()
@click.argument("model", type=PATH)
@click.argument("images", type=PATH, nargs=-1, required=True)
@click.option(
    "-o", "--output", type=PATH, help="The file to write.  [default: embeddings.npz, or the next unused name]"
)
@click.option("--skip-broken", is_flag=True, help="Log unreadable images and skip them, instead of failing.")
@device_option
@precision_option
@feature_option
@pose_option
@add_onnx_options
@force_option
@json_option
def embed(model: Path, as_json: bool, **options: Any) -> None:
    """Write the features of images to an .npz file.

    MODEL is a run, any ONNX re-ID model, or hf://owner/name. IMAGES are files, directories or data sets.

    \b
    Example:
      fcformer embed runs/market gallery/ -o gallery.npz
    """
    preprocessing = pop_preprocessing(options)
    result = fcformer.embed(model, **options, preprocessing=preprocessing)
    print_result(result, "Wrote {path}: {images:,} images of {width:,} numbers each.".format(**result), as_json)


@click.command()
@click.argument("model", type=PATH)
@click.argument("queries", type=PATH, nargs=-1, required=True)
@click.option("--gallery", type=PATH, required=True, help="Images, a data set, or a file from `embed`.")
@click.option("--top", type=int, default=10, show_default=True, help="The number of hits per query.")
@click.option("--threshold", type=float, help="The minimum similarity of a match.  [default: from the calibration]")
@click.option("--calibration", type=PATH, help="A file from `calibrate`.  [default: MODEL's, if it has one]")
@click.option("-o", "--output", type=PATH, help="The image to write.  [default: search.png, or the next unused name]")
@click.option("--csv", "csv_path", type=PATH, help="Write the hits to this file too.")
@recover_option
@center_option
@click.option("--camera", help="The queries' camera, for --centre-cameras.  [default: from their file names]")
@device_option
@precision_option
@feature_option
@pose_option
@add_onnx_options
@force_option
@json_option
def search(model: Path, output: Path | None, csv_path: Path | None, force: bool, as_json: bool, **options: Any) -> None:
    """Find the nearest gallery images of each query.

    MODEL is a run, any ONNX re-ID model, or hf://owner/name. QUERIES are files, directories or tracks.

    \b
    Example:
      fcformer search runs/market query.jpg --gallery gallery.npz
    """
    from fcformer_io.contact_sheets import write_figure_image
    from fcformer_io.spreadsheets import write_csv

    inputs = [*options["queries"], options["gallery"]]
    with ExitStack() as stack:
        image_output = stack.enter_context(
            open_output_file(output, FIGURE_KIND, default="search.png", force=force, inputs=inputs)
        )
        csv_output = (
            stack.enter_context(open_output_file(csv_path, HITS_KIND, force=force, inputs=inputs)) if csv_path else None
        )
        results = fcformer.search(load_from_options(model, options), **options)
        write_figure_image(results.picture(), *image_output)
        if csv_output:
            write_csv(csv_output.file, results.rows())
    written_text = f"Wrote {image_output.path}" + (f" and {csv_path}" if csv_path else "")
    summary, text = (results.summary(), "") if as_json else ({}, results.table())
    print_result(summary | {"path": str(image_output.path)}, f"{text}\n{written_text}", as_json)


@click.command()
@click.argument("model", type=PATH)
@run_data_option
@protocol_option
@run_library_option
@click.option(
    "--fmr", "false_matches", default=0.001, show_default=True, help="The false match rate of impostor pairs."
)
@click.option(
    "--false-alarms",
    default=0.05,
    show_default=True,
    help="The fraction of searches for an absent identity that may return a match.",
)
@click.option("--occluded/--no-occluded", default=True, help="Make the thresholds hold for occluded queries too.")
@device_option
@precision_option
@feature_option
@pose_option
@add_onnx_options
@click.option(
    "-o", "--output", type=PATH, help="The file to write, beside its plot.  [default: where `search` finds it]"
)
@force_option
@json_option
def calibrate(model: Path, as_json: bool, **options: Any) -> None:
    """Set match thresholds from labeled crops.

    MODEL is a run, any ONNX re-ID model, or hf://owner/name. With thresholds, `search` can answer "nobody".

    \b
    Example:
      fcformer calibrate runs/market --data site/ --false-alarms 0.01
    """
    import msgspec

    calibration, file = fcformer.calibrate(load_from_options(model, options), **options)
    paths = {"path": str(file), "plot": str(file.with_suffix(".png"))}
    print_result(
        msgspec.to_builtins(calibration) | paths,
        calibration.table() + "\nWrote {path} and {plot}".format(**paths),
        as_json,
    )


@click.command()
@click.argument("run", type=PATH)
@click.option("-o", "--output", type=PATH, help="The file to write.  [default: model.onnx, or the next unused name]")
@click.option("--fp16", is_flag=True, help="Half the size, and faster on a GPU. Input and output stay float32.")
@click.option("--int8", is_flag=True, help="For a ViT: smaller, and faster on a CPU. It is checked on real crops.")
@run_data_option
@feature_option
@force_option
@json_option
def export(as_json: bool, **options: Any) -> None:
    """Export a run to ONNX, verified against PyTorch.

    \b
    Example:
      fcformer export runs/market -o model.onnx --fp16
    """
    result = fcformer.export(**options)
    shapes = " to ".join(" x ".join(map(str, result[end])) for end in ("input", "output"))
    text = f"Wrote {result['path']} ({result['bytes'] / 1e6:,.1f} MB): {shapes}."
    text += f" Its features lie within {result['largest_distance']:.1g} of PyTorch's."
    if "int8_cost" in result:
        text += " On {queries:,} real queries it loses {mAP:.2f} mAP ({interval[0]:.2f} to {interval[1]:.2f}).".format(
            **result["int8_cost"]
        )
    print_result(result, text, as_json)
