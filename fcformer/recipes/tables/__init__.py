"""The papers' ablation tables. Each row has recipe overrides or scoring options, and its published scores."""

from functools import cache
from pathlib import Path

import msgspec

from fcformer.recipes.recovery import Recovery


class TableRow(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One row of a paper's table: the settings that it changes, how it is scored, and its published figures."""

    title: str
    set: tuple[str, ...] = ()
    rerank: bool = False
    recovery: Recovery | None = None
    max_gallery_crops: int | None = None
    """The maximum number of gallery crops to keep for each query identity."""
    published: dict[str, dict[str, float]] = {}
    """By data set, or by "<trained on> to <scored on>": scores in percent, under the names that `eval` gives them."""


class PaperTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An ablation table or parameter sweep of the FCFormer or FRT paper: its title, base recipe and rows by key."""

    title: str
    rows: dict[str, TableRow]
    recipe: str = "paper"
    """The base recipe of its rows."""
    transfer: bool = False
    """Whether it is scored on another data set than it is trained on."""


@cache
def load_tables() -> dict[str, PaperTable]:
    """Return the papers' ablation tables from the packaged TOML files, by name such as "table-5". It is cached."""
    files = sorted(Path(__file__).parent.glob("*.toml"), key=lambda file: (len(file.stem), file.stem))
    return {file.stem: msgspec.toml.decode(file.read_bytes(), type=PaperTable) for file in files}


@cache
def load_recipe_rows() -> dict[str, TableRow]:
    """Return the FCFormer paper's ablation rows that can be trained as recipes, by names such as "table-5.3".

    Rows that apply re-ranking are omitted.
    """
    fcformer_tables = {name: table for name, table in load_tables().items() if table.recipe == "paper"}
    return {
        f"{name}.{key}": row
        for name, table in fcformer_tables.items()
        for key, row in table.rows.items()
        if not row.rerank
    }
