"""The `train` and `ablate` commands."""

import os
import shlex
import sys
from typing import Any

import click
import msgspec

import fcformer
from fcformer.cli.options import (
    device_option,
    occluded_option,
    protocol_option,
)
from fcformer_io.console import PATH, force_option, json_option, library_option, print_result, split_names

training_data_option = click.option(
    "--data", type=PATH, multiple=True, help="A re-ID data set; repeat it for several.  [default: the one under data/]"
)
set_option = click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Override a recipe key, such as optim.epochs=10."
)
yes_option = click.option(
    "--yes", "allow_long", is_flag=True, help="Do not ask for confirmation if training will take over a day."
)
report_option = click.option(
    "--report/--no-report", default=True, help="Evaluate each run and write its report.html.  [default: report]"
)


@click.command()
@training_data_option
@library_option
@click.option(
    "--recipe",
    help="default, fast, paper, cpu, dino, small, tiny, frt, frt-cpu, a row such as table-5.3, or a TOML file.  "
    "[default: default; without an NVIDIA GPU, cpu]",
)
@set_option
@click.option("--from", "start_from", type=PATH, metavar="RUN", help="Fine-tune this run, and compare the two models.")
@click.option("--teacher", type=PATH, metavar="RUN", help="Distill this run, or its ONNX export, into the new model.")
@click.option("-o", "--output", type=PATH, help="The run directory.  [default: runs/<data>-<recipe>]")
@click.option("--resume", is_flag=True, help="Continue an interrupted run from its checkpoint.")
@device_option
@report_option
@yes_option
@force_option
@json_option
def train(allow_long: bool, as_json: bool, **options: Any) -> None:
    """Train or fine-tune a re-ID model.

    \b
    Examples:
      fcformer train --data Market-1501 -o runs/market
      fcformer train --resume -o runs/market
      fcformer train --from runs/market --data my-crops
      torchrun --nproc-per-node gpu -m fcformer train --data Market-1501
    """
    from fcformer.runs.record import read_run_record
    from fcformer.workflows.train import can_evaluate

    run = fcformer.train(**options, allow_long=allow_long or _confirm_long_run)
    hint = f" Score it with: fcformer eval {shlex.quote(str(run))}" if not as_json and can_evaluate(run) else ""
    result = {"run": str(run)}
    record = read_run_record(run)
    if record and record.before_and_after:
        result["before_and_after"] = msgspec.to_builtins(record.before_and_after)
    _report_on_rank_zero(result, f"Wrote {run}.{hint}", as_json)


@click.command()
@click.argument("table")
@training_data_option
@click.option("--test-data", type=PATH, help="Score on this data set.  [default: the first of --data]")
@protocol_option
@occluded_option
@library_option
@click.option("--seeds", type=int, default=1, show_default=True, help="The number of runs for each row.")
@click.option("--rows", metavar="A,B", callback=split_names, help="Run only these rows.  [default: all]")
@click.option("--recipe", help="The base recipe of every row.  [default: paper, or frt for its tables]")
@set_option
@click.option("-o", "--output", type=PATH, help="The root directory of the runs.  [default: runs/ablations]")
@device_option
@report_option
@yes_option
@json_option
def ablate(allow_long: bool, as_json: bool, **options: Any) -> None:
    """Reproduce an ablation table of the papers.

    TABLE is one of FCFormer's table-2 to table-9, figure-9 and figure-10, or FRT's frt-stages, frt-neighbours,
    frt-repeats, frt-threshold and frt-gallery. Run the same command again to resume.

    \b
    Examples:
      fcformer ablate table-5 --data Occluded_Duke --seeds 3
      fcformer ablate table-8 --rows erasing,oia --recipe cpu
    """
    result = fcformer.ablate(**options, allow_long=allow_long or _confirm_long_run)
    _report_on_rank_zero(result.summary(), result.table(), as_json)


def _report_on_rank_zero(result: dict[str, Any], text: str, as_json: bool) -> None:
    """Print `result` as JSON, or else `text`. Under `torchrun`, only rank zero prints."""
    if os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1":
        print_result(result, text, as_json)


def _confirm_long_run() -> bool:
    """Ask whether to continue a long run. Return False if standard input is not a terminal."""
    return sys.stdin.isatty() and click.confirm("That is over a day. Continue?", err=True)
