"""`audit`: the coverage, class frequencies and positions that paste settings produce, measured on rendered masks."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fcformer_io.errors import InputError
from oia.planning.bystanders import is_upright
from oia.planning.placement import KINDS, Placement, get_categories, get_kinds
from oia.planning.planner import COVERAGE_UNIT, UNUSED
from oia.rendering.crop_paster import CropPaster, check_image_size, create_keyed_rng
from oil.library import Library, resolve_library

MAX_IMAGE_COUNT = 1_000_000
MAX_AUDIT_SIDE = 4096
_BIN_EDGES = np.linspace(0, 1, 21)


@dataclass
class Audit:
    """The result of `audit`: the coverage, class frequencies and positions of occluders pasted on N blank images."""

    target_coverage: np.ndarray
    """float64 [N] in [0, 1]: the coverage that was sampled for each image."""
    measured_coverage: np.ndarray
    """float64 [N] in [0, 1]: the mean of each image's rendered occlusion mask."""
    measured_fractions: dict[str, float]
    """Each class's measured fraction of the pastes."""
    expected_fractions: dict[str, float]
    """Each class's expected fraction of the pastes, from the library and the class weights."""
    heat: dict[str, np.ndarray]
    """The mean mask, float32 [H, W] in [0, 1], of each group: "strong", "weak", "surfaces" and "bystanders"."""
    never_drawn: list[str]
    """The requested classes that are in the library but were never pasted."""
    warnings: list[str]
    """Messages that say which occluders were never pasted, and why."""

    def summary(self) -> dict[str, Any]:
        """Return the statistics as the dict that `fcformer-oia audit --json` prints. Fractions are in [0, 1]."""
        errors = np.abs(self.measured_coverage - self.target_coverage)
        bin_counts, _ = np.histogram(self.measured_coverage, _BIN_EDGES)
        return {
            "count": len(self.measured_coverage),
            "mean_drawn": float(self.target_coverage.mean()),
            "mean_coverage": float(self.measured_coverage.mean()),
            "within_2_points": float((errors <= 0.02).mean()),
            "histogram": {"edges": _BIN_EDGES.round(2).tolist(), "counts": bin_counts.tolist()},
            "classes": self.measured_fractions,
            "classes_asked": self.expected_fractions,
            "never_drawn": self.never_drawn,
        }

    def plot(self) -> Image.Image:
        """Plot the coverage histogram, the class frequencies and the heat maps side by side, as an image."""
        from fcformer_io.plots import BLUE, ORANGE, create_subplots, plot_paired_bars, render_to_image

        figure, (coverage_axes, class_axes, *heat_axes) = create_subplots(
            [4.6, 4.4, *[2] * len(self.heat)], height=max(4.6, min(len(self.expected_fractions) / 4, 30))
        )
        edges = (100 * _BIN_EDGES).tolist()
        coverage_axes.hist(100 * self.measured_coverage, edges, color=BLUE, label="measured")
        coverage_axes.hist(
            100 * self.target_coverage, edges, color=ORANGE, histtype="step", linewidth=2, label="target"
        )
        coverage_axes.set(title="Coverage", xlabel="% of the image", ylabel="images")
        percentages = {
            "pasted": [100 * fraction for fraction in self.measured_fractions.values()],
            "expected": [100 * fraction for fraction in self.expected_fractions.values()],
        }
        plot_paired_bars(class_axes, list(self.expected_fractions), percentages)
        class_axes.set(title="Classes", xlabel="% of pastes")
        coverage_axes.legend(loc="lower center", framealpha=1)
        class_axes.legend()
        for axes, (group, heat) in zip(heat_axes, self.heat.items(), strict=True):
            heat_map = axes.imshow(100 * heat, vmin=0, vmax=100, cmap="magma")
            axes.set(title=f"{group.capitalize()}{'' if heat.any() else ': none'}", xticks=[], yticks=[])
        figure.colorbar(heat_map, ax=heat_axes, label="% of the group's pastes that occlude the pixel")
        return render_to_image(figure)


def audit(
    library: Library | str | os.PathLike[str] | None = None,
    *,
    count: int = 2000,
    size: tuple[int, int] = (256, 128),
    seed: int = 0,
    **placement: Any,
) -> Audit:
    """Paste occluders on blank images, and measure their coverage, class frequencies and positions.

    Args:
        library: An `oil.Library`, its path, or "builtin". The default is as in `Occlude`.
        count: The number of images, up to 1,000,000.
        size: Their height and width in pixels, each from 8 to 4,096.
        seed: The random seed.
        **placement: `coverage`, `rule`, `occluders`, `bystanders`, `surfaces`, `classes`, `class_weights`, `region`
            and `held_out`, as in `Occlude`.
    """
    if not 1 <= count <= MAX_IMAGE_COUNT:
        raise InputError(f"`count` must be from 1 to {MAX_IMAGE_COUNT:,}, got {count}.")
    if max(size) > MAX_AUDIT_SIDE:
        raise InputError(f"Each side of `size` must be at most {MAX_AUDIT_SIDE:,} pixels, got {size}.")
    check_image_size(*size)
    library = resolve_library(library)
    settings = Placement(**placement)
    paster = CropPaster(library, settings, realism=False)
    categories = get_categories(library).tolist()
    weights = paster.planner.weights * [*[1] * len(library), is_upright(*size)]
    expected_fractions: dict[str, float] = {}
    for name, weight in zip(categories, weights.tolist(), strict=True):
        if weight:
            expected_fractions[name] = expected_fractions.get(name, 0) + weight / weights.sum()

    plans = paster.planner.plan(create_keyed_rng(seed, "audit"), count, *size)
    blank_image = np.zeros((*size, 3), np.uint8)
    priors = [*(entry.prior for entry in library.entries), ""]
    kinds = get_kinds(library).tolist()
    groups = [prior if kind == "objects" else kind for prior, kind in zip(priors, kinds, strict=True)]
    mask_sums = {group: np.zeros(size, np.float32) for group in ("strong", "weak", *KINDS[1:])}
    group_counts: Counter[str] = Counter()
    class_counts: Counter[str] = Counter()
    measured_coverage = np.empty(count)
    for index, layers in enumerate(plans):
        visible = np.ones(size, np.float32)
        for columns in layers[layers[:, 0] != UNUSED].tolist():
            cutout = columns[0]
            mask = np.zeros(size, np.float32)
            paster.render_layers([columns], blank_image, mask, None, bystander_image=blank_image)
            mask_sums[groups[cutout]] += mask
            visible *= 1 - mask
            group_counts[groups[cutout]] += 1
            class_counts[categories[cutout]] += 1
        measured_coverage[index] = 1 - visible.mean()

    unsampled = [name for name in expected_fractions if not class_counts[name]]
    available = {entry.category for entry in library.entries if entry.held_out == settings.held_out}
    requested = categories[:-1] if settings.classes is None else []
    unavailable = [name for name in dict.fromkeys(requested) if name not in available]
    held_out_state = "none of their cut-outs is" if settings.held_out else "all of their cut-outs are"
    classes_by_reason = {
        "they are too small for this coverage, or too rare for this count": unsampled,
        f"{held_out_state} held out": unavailable,
    }
    messages = [
        f"Never pasted, because {reason}: {', '.join(names)}." for reason, names in classes_by_reason.items() if names
    ]
    if settings.surfaces and settings.rule == "hidden" and "surfaces" not in groups:
        messages.append("The library has no surfaces. Rebuild it from whole images to get walls, pillars and hedges.")
    return Audit(
        target_coverage=plans[:, 0, -1] / COVERAGE_UNIT,
        measured_coverage=measured_coverage,
        measured_fractions={name: class_counts[name] / class_counts.total() for name in expected_fractions},
        expected_fractions=expected_fractions,
        heat={group: mask_sum / max(group_counts[group], 1) for group, mask_sum in mask_sums.items()},
        never_drawn=unsampled + unavailable,
        warnings=messages,
    )
