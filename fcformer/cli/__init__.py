"""`fcformer`. Commands parse, call and print."""

import click

from fcformer.cli.demo import demo
from fcformer.cli.evaluation import check, evaluate, explain, stress, write_report
from fcformer.cli.inference import calibrate, embed, export, find_poses, search
from fcformer.cli.linking import link
from fcformer.cli.training import ablate, train
from fcformer_io.console import Tool


@click.group(
    cls=Tool,
    commands=[
        ablate,
        calibrate,
        check,
        demo,
        embed,
        evaluate,
        explain,
        export,
        find_poses,
        link,
        search,
        stress,
        train,
        write_report,
    ],
)
def main() -> None:
    """Train, score and use FCFormer and FRT, re-ID models for occluded people."""
