"""`demo`."""

from pathlib import Path

import click

from fcformer_io.console import PATH, json_option, print_result
from fcformer_io.tables import format_table


@click.command()
@click.option("-o", "--output", type=PATH, help="The new directory.  [default: runs/demo, or the next free name]")
@json_option
def demo(output: Path | None, as_json: bool) -> None:
    """Run the whole pipeline, offline, on synthetic data.

    Example: fcformer demo -o runs/first
    """
    from fcformer.demo.pipeline import run_demo

    result = run_demo(output)
    rows = [[name, f"{result[name]['rank1']:.1f}", f"{result[name]['mAP']:.1f}"] for name in ("untrained", "trained")]
    library, preview = result["pictures"]
    lines = [
        format_table(["", "rank-1", "mAP"], rows),
        "",
        "The data is synthetic, so these scores show that training works, and say nothing about real people.",
        f"The cut-outs:      {library}",
        f"The pastes:        {preview}",
        f"The run's report:  {result['report']}",
    ]
    print_result(result, "\n".join(lines), as_json)
