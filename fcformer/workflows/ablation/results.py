"""The scores of an ablation table, next to the published ones."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fcformer.recipes.tables import TableRow
from fcformer_io.tables import format_table

_COLUMNS = {"rank1": "rank-1", "rank5": "rank-5", "rank10": "rank-10", "mAP": "mAP"}


class RowResult(NamedTuple):
    """The results of the ablation table's `row`, named `key`: for each seed, its metrics and its run directory."""

    key: str
    row: TableRow
    scores: list[dict[str, float]]
    runs: list[Path]


@dataclass(frozen=True)
class AblationReport:
    """The result of `ablate`: each row's scores, and whether they are comparable with the published ones.

    They are comparable only on an unmodified benchmark (`is_published_data`), and with the paper's training settings
    (`is_papers_recipe`).
    """

    name: str
    title: str
    results: list[RowResult]
    data: str
    """A data set's name, or "<trained on> to <scored on>"."""
    is_published_data: bool
    is_papers_recipe: bool

    @property
    def published_on(self) -> str | None:
        """The name of the data set whose scores from the paper are shown beside the measured ones; None if it has none.

        It is `data` if that is an unmodified benchmark that the paper reports on, and otherwise the paper's first data
        set.
        """
        names = [name for result in self.results for name in result.row.published]
        return self.data if self.is_published_data and self.data in names else next(iter(names), None)

    @property
    def warnings(self) -> list[str]:
        """The reasons why the published scores are not comparable with the measured ones, or are missing."""
        reasons = {
            f"the paper's are on {self.published_on}, and the measured ones on {self.data}": self.published_on
            == self.data,
            "the data is not that data set as published": self.is_published_data or self.published_on != self.data,
            "the rows vary another recipe than the paper's": self.is_papers_recipe,
        }
        return [reason for reason, is_comparable in reasons.items() if not is_comparable]

    def summary(self) -> dict[str, Any]:
        """Return what `fcformer ablate --json` prints: each row's mean, per-seed and published scores.

        A row's `std` is the sample standard deviation over seeds, or None for one seed.
        """
        rows = []
        for key, row, scores, runs in self.results:
            by_name = {name: [seed_scores[name] for seed_scores in scores] for name in (*_COLUMNS, "mINP")}
            means = {name: statistics.fmean(values) for name, values in by_name.items()}
            deviations = {name: statistics.stdev(values) for name, values in by_name.items()} if len(runs) > 1 else None
            seed_results = [{"run": str(run), **seed_scores} for run, seed_scores in zip(runs, scores, strict=True)]
            published = row.published.get(self.published_on or "")
            rows.append(
                {
                    "row": key,
                    "title": row.title,
                    **means,
                    "std": deviations,
                    "published": published,
                    "seeds": seed_results,
                }
            )
        metadata = {"data": self.data, "published_on": self.published_on, "comparable": not self.warnings}
        return {"table": self.name, **metadata, "rows": rows}

    def table(self) -> str:
        """Format the measured and the published scores as a text table, with a footnote if they are not comparable."""
        rows = self.summary()["rows"]
        seeds = len(self.results[0].runs)
        aggregation = f"mean +- standard deviation of {seeds} seeds" if seeds > 1 else "one seed"
        cells = []
        for row in rows:
            measured = [f"{row[name]:.1f}" + (f" +- {row['std'][name]:.1f}" if row["std"] else "") for name in _COLUMNS]
            published = [str((row["published"] or {}).get(name, "-")) for name in _COLUMNS]
            cells.append([row["title"], *measured, "", *published])
        titles = list(_COLUMNS.values())
        heading = "Published*" if self.warnings else "Published"
        lines = [
            self.title,
            f"On {self.data}; {aggregation}.",
            format_table(["Measured", *titles, heading, *titles], cells),
        ]
        if self.published_on is None:
            lines.append("The paper gives no figures for these rows.")
        elif self.warnings:
            lines.append(f"* The published figures are not comparable: {'; '.join(self.warnings)}.")
        return "\n".join(lines)
