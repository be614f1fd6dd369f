"""The command `link`."""

from pathlib import Path
from typing import Any

import click

import fcformer
from fcformer.cli.options import add_onnx_options, device_option, load_from_options, pose_option, precision_option
from fcformer_io.console import PATH, force_option, json_option, print_result
from fcformer_io.errors import InputError

_LINK_OPTIONS = ("data", "output", "strictness", "interpolate", "cross_video", "draw", "truth", "force")


@click.command()
@click.argument("data", type=PATH)
@click.option(
    "--model", type=PATH, help="A run, any ONNX re-ID model, or hf://owner/name.  [default: a small ImageNet network]"
)
@click.option("-o", "--output", type=PATH, help="The directory to write.  [default: linked, or the next unused name]")
@click.option(
    "--strictness", default=0.0, show_default=True, help="Above 0: fewer false joins, more missed ones. Try 1 or -0.5."
)
@click.option(
    "--interpolate/--no-interpolate",
    default=True,
    show_default=True,
    help="Fill gaps of up to three seconds with rows that have a confidence of 0.",
)
@click.option("--cross-video", is_flag=True, help="Give one ID to an identity that is in several videos.")
@click.option("--draw", is_flag=True, help="Write each video with its IDs drawn.")
@click.option("--truth", type=PATH, help="Ground truth to score against.  [default: gt/gt.txt beside the video]")
@device_option
@precision_option
@pose_option
@add_onnx_options
@force_option
@json_option
def link(model: Path | None, as_json: bool, **options: Any) -> None:
    """Give a tracker's boxes the right identities.

    DATA is a video beside its tracks file, or a directory of those. Tracks that change identity are split, and those
    that an occlusion or an exit broke are joined.

    \b
    Example:
      fcformer link site -o linked
    """
    link_options = {name: options.pop(name) for name in _LINK_OPTIONS}
    if model is None:
        for name in (name for name, value in options.items() if value):
            raise InputError(f"`{name}` applies only with `model`. The default model runs on the CPU.")
    result = fcformer.link(model=load_from_options(model, options) if model else None, **link_options)
    print_result(
        result.summary(), f"{result.table()}\nWrote {result.path}; open {result.path / 'report.html'}", as_json
    )
