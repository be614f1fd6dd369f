"""A run's model card: the README.md that the Hugging Face Hub shows. It contains no names or images of people."""

from pathlib import Path
from typing import Any

import jinja2

from fcformer.metrics.scores import format_with_interval
from fcformer.runs import CARD_FILE, has_generated_card
from fcformer_io.atomic_writes import write_atomically
from fcformer_io.output_kinds import MODEL_CARD_KIND


def write_card(run_directory: Path, report_data: dict[str, Any]) -> None:
    """Render the model card into `run_directory` from `report_data`, the template variables of the HTML report.

    An existing README.md that this package did not write is left unchanged.
    """
    if (run_directory / CARD_FILE).exists() and not has_generated_card(run_directory):
        return
    templates = jinja2.Environment(loader=jinja2.PackageLoader("fcformer.figures", ""), keep_trailing_newline=True)
    card = templates.get_template("card.md").render(
        report_data, mark=MODEL_CARD_KIND.signature.decode(), with_interval=format_with_interval
    )
    with write_atomically(run_directory / CARD_FILE) as file:
        file.write(card.encode())
