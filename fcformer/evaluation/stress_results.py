"""The results of `stress`, and their conversion to text, JSON and a plot."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from PIL import Image

from fcformer.evaluation.comparison import format_verdict
from fcformer.evaluation.score_text import (
    format_counts,
    format_library,
    format_model_warnings,
    format_occlusion_table,
    format_warnings,
)
from fcformer.metrics.scores import format_with_interval
from fcformer_io.tables import format_table


class StressRow(NamedTuple):
    """The rank-1 and mAP, in percent, of queries under one kind or amount of occlusion, such as "30%" or "legs"."""

    name: str
    coverage: float
    """The measured mean occluded fraction of a query, in 0..1. Thin occluders may not reach the requested one."""
    rank1: float
    mAP: float
    cutouts: int
    """The number of cut-outs from which the occluders were sampled."""
    interval: dict[str, list[float]]
    """The 95% confidence intervals, [low, high], of "rank1" and "mAP", from resampling identities."""


@dataclass(frozen=True)
class StressReport:
    """The result of `stress`: a model's rank-1 and mAP under each kind and amount of synthetic occlusion.

    `queries` and `gallery` count the scored crops, and `people` the query identities. `seed` seeded the pastes.
    """

    rows: dict[str, list[StressRow]]
    """By "coverage", which starts with the unchanged queries, and by "kind", "class" and "region" if requested."""
    queries: int
    gallery: int
    seed: int
    people: int
    real: list[dict[str, Any]]
    """On video, the scores of all queries without pastes, by range of real occlusion. Otherwise empty."""
    warnings: dict[str, Any]
    """The warning keys of the JSON result, such as "too_few_people"."""
    against: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """With a second model, the comparison for each of `rows`, as under "against" in the result of `evaluate`."""
    library: str = ""
    """The path of the occluder library, or "builtin"."""
    library_checksum: str = ""
    """The library's CRC-32, in hex. Scores under occlusion are comparable only if it is equal."""

    def summary(self) -> dict[str, Any]:
        """Return the report as the dictionary that `fcformer stress --json` prints."""
        tables = {f"by_{breakdown}": [row._asdict() for row in rows] for breakdown, rows in self.rows.items()}
        for breakdown, comparisons in self.against.items():
            for row, comparison in zip(tables[f"by_{breakdown}"], comparisons, strict=True):
                row["against"] = comparison
        if self.real:
            tables["by_real_occlusion"] = self.real
        counts = {"queries": self.queries, "people": self.people, "gallery": self.gallery, "seed": self.seed}
        return tables | counts | {"library": self.library, "library_checksum": self.library_checksum} | self.warnings

    def table(self) -> str:
        """Format the scores as a text table with a row per kind or amount of occlusion, then sample sizes and warnings.

        A second model's scores, and scores under the real occlusion of a video, each add a table.
        """
        clean = self.rows["coverage"][0]
        lines = []
        for breakdown, rows in self.rows.items():
            lines.append([f"By {breakdown}", "occluded", "rank-1", "mAP", "change", "cut-outs"])
            for row in rows:
                rank1 = format_with_interval(row.rank1, row.interval["rank1"])
                scores = rank1, format_with_interval(row.mAP, row.interval["mAP"]), f"{row.mAP - clean.mAP:+.1f}"
                lines.append([f"  {row.name}", f"{row.coverage:.0%}", *scores, f"{row.cutouts:,}"])
        summary = self.summary()
        parts = [format_table(lines[0], lines[1:]), format_counts(summary), *format_library(summary)]
        parts += self._format_comparisons() if self.against else []
        parts += [format_occlusion_table(self.real)] if self.real else []
        parts.append(f"In brackets are 95% intervals, by resampling {self.people:,} identities.")
        return "\n".join(parts + format_warnings(self.warnings | {"same_camera_matches": False}))

    def _format_comparisons(self) -> list[str]:
        """Format the second model's scores and their differences as a table, followed by that model's warnings."""
        lines = []
        for breakdown, comparisons in self.against.items():
            for row, comparison in zip(self.rows[breakdown], comparisons, strict=True):
                scores = comparison["scores"]
                low, high = comparison["interval"]["mAP"]
                gain = f"{comparison['difference']['mAP']:+.1f} ({low:+.1f} to {high:+.1f})"
                lines.append(
                    [
                        f"  {row.name}",
                        f"{scores['rank1']:.1f}",
                        f"{scores['mAP']:.1f}",
                        gain,
                        format_verdict(comparison),
                    ]
                )
        header = ["Second model", "rank-1", "mAP", "mAP gain of the first", "verdict"]
        return [format_table(header, lines), *(f"Second model: {line}" for line in format_model_warnings(scores))]

    def plot(self) -> Image.Image:
        """Plot rank-1 and mAP against the occluded fraction, with bar charts by occluder kind, class and body region.

        Only the requested breakdowns get a chart. A second model, and a video's real occlusion, add curves.
        """
        from fcformer_io.plots import BLUE, ORANGE, create_subplots, plot_paired_bars, render_to_image

        figure, (curve, *bar_charts) = create_subplots([5] * len(self.rows), height=4.8)
        levels = self.rows["coverage"]
        coverages = [100 * row.coverage for row in levels]
        for name, label, marker, color in (("rank1", "rank-1", "o", BLUE), ("mAP", "mAP", "s", ORANGE)):
            curve.plot(coverages, [getattr(row, name) for row in levels], f"{marker}-", color=color, label=label)
            low, high = zip(*(row.interval[name] for row in levels), strict=True)
            curve.fill_between(coverages, low, high, color=color, alpha=0.15)
            if self.against:
                second = [comparison["scores"][name] for comparison in self.against["coverage"]]
                curve.plot(coverages, second, f"{marker}--", color=color, alpha=0.6, label=f"{label}, second model")
            if self.real:
                real_coverages = [100 * band["hidden"] for band in self.real]
                real = [band[name] for band in self.real]
                curve.plot(
                    real_coverages,
                    real,
                    f"{marker}:",
                    color=color,
                    markerfacecolor="white",
                    label=f"{label}, real occlusion",
                )
        curve.set(title="By coverage", xlabel="% of the query occluded", ylabel="%", ylim=(0, 102))
        curve.grid(alpha=0.3)
        curve.legend()
        for chart, (breakdown, rows) in zip(bar_charts, list(self.rows.items())[1:], strict=True):
            series = {"rank-1": [row.rank1 for row in rows], "mAP": [row.mAP for row in rows]}
            plot_paired_bars(chart, [f"{row.name[:22]} ({row.coverage:.0%})" for row in rows], series)
            for clean, color in ((levels[0].rank1, BLUE), (levels[0].mAP, ORANGE)):
                chart.axvline(clean, color=color, linestyle="--", linewidth=1)
            chart.set(title=f"By {breakdown} (coverage)", xlabel="%; dashed lines are without pastes", xlim=(0, 102))
        return render_to_image(figure)
