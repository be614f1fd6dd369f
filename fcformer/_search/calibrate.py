"""`calibrate`: similarity thresholds for target error rates, estimated on labeled crops."""

import os
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from fcformer._search.calibration_file import (
    FORMAT_VERSION,
    Calibration,
    PairRates,
    SearchRates,
    compute_source_digests,
    list_calibration_paths,
)
from fcformer._search.error_rates import MIN_FALSE_MATCHES, THRESHOLDS, ErrorRates, label_appearances, pool_tracks
from fcformer.evaluation.evaluate import create_held_out_paster, select_test_dataset
from fcformer.inference.loading import ModelSource, load
from fcformer.inference.model import LEAK_WARNING, LEAKS_UNCHECKED_WARNING, Model
from fcformer.inference.splits import OccludedCrops, embed_split
from fcformer.metrics.cmc import check_scorable
from fcformer.metrics.matching import Matching
from fcformer.metrics.similarity import iter_row_slices
from fcformer.runs import CALIBRATION_FILE
from fcformer_io.contact_sheets import write_figure_image
from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.logs import logger
from fcformer_io.output_kinds import CALIBRATION_KIND, FIGURE_KIND
from fcformer_io.outputs import open_output_file
from fcformer_io.plots import BLUE, ORANGE, create_subplots, render_to_image
from fcformer_io.reid import ReidData, Split

_SIZES_PER_DECADE = 8
_MAX_SOURCE_DIGESTS = 100


def calibrate(
    model: ModelSource,
    data: str | os.PathLike[str] | None = None,
    library: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    false_matches: float = 0.001,
    false_alarms: float = 0.05,
    occluded: bool = True,
    protocol: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    force: bool = False,
) -> tuple[Calibration, Path]:
    """Estimate match thresholds on a data set's query and gallery splits, and write them as JSON with a plot.

    Raises `InputError` if the data has too few impostor pairs to estimate `false_matches`.

    Args:
        model: Anything that `fcformer.load` accepts.
        data: A re-ID data set; by default the first that the model was trained on. Training identities are excluded.
            A video with tracks needs no labels, because tracks that occur in the same frame are impostor pairs.
        library: The occluder library, whose held-out cut-outs cover up to 70% of each occluded query. By default the
            run's.
        output: A `.json` path; the plot gets the suffix `.png`. By default where `search` looks: beside the model or,
            for a model in the Hugging Face cache, in fcformer's cache.
        false_matches: The maximum fraction of impostor pairs that reach the pair threshold, in (0, 1).
        false_alarms: The maximum fraction of searches for an absent identity that return a match, in (0, 1).
        occluded: Make the thresholds hold for occluded queries too.
        protocol: The query and gallery split to use, for a data set that defines several.
        device, precision: As for `fcformer.load`, if `model` is a path.
        force: Replace a previous calibration at `output`.

    Returns:
        The calibration, and the path of its JSON file.
    """
    for name, rate in (("false_matches", false_matches), ("false_alarms", false_alarms)):
        if not 0 < rate < 1:
            raise InputError(f"`{name}` must be a fraction between 0 and 1, not {rate:g}. For 0.1%, pass 0.001.")
    model = load(model, device, precision)
    file = Path(output or next(iter(list_calibration_paths(model)), CALIBRATION_FILE))
    # The plot of a previous calibration is replaced with it, even if it lacks the output signature.
    plot_kind = FIGURE_KIND._replace(signature=b"") if file.is_file() else FIGURE_KIND
    with (
        open_output_file(file, CALIBRATION_KIND, force=force) as json_output,
        open_output_file(file.with_suffix(".png"), plot_kind, force=force) as plot_output,
    ):
        paster = create_held_out_paster(model.directory, library) if occluded else None
        dataset = select_test_dataset(model, data, protocol)
        query, gallery = _exclude_training_identities(model, dataset)
        if dataset.gallery_query_indices is not None:
            # The other queries mostly show the person who occludes them, so they are not reliable impostors.
            query = gallery
        check_scorable(query, gallery)
        _check_pair_count(query, gallery, false_matches)
        logger.info(f"Calibrating on {dataset.root}, without camera embeddings, as in `search`.")
        gallery_features = embed_split(model, gallery)
        query_features = gallery_features if query is gallery else embed_split(model, query)
        rates = {"clean": ErrorRates(query_features, gallery_features)}
        if paster:
            occluded_features = embed_split(model, query, occluded=OccludedCrops(query, paster))
            rates["occluded"] = ErrorRates(occluded_features, gallery_features)
        track_queries = pool_tracks(query_features)
        track_rates = None if track_queries is None else ErrorRates(track_queries, gallery_features)
        calibration = select_thresholds(rates, false_matches, false_alarms, model.digest, track_rates)
        calibration.places = tuple(sorted(compute_source_digests(query.paths + gallery.paths))[:_MAX_SOURCE_DIGESTS])
        write_figure_image(_plot_error_rates(rates, calibration), *plot_output)
        json_output.file.write(msgspec.json.format(msgspec.json.encode(calibration)) + b"\n")
    return calibration, file


def select_thresholds(
    rates: dict[str, ErrorRates],
    false_matches: float,
    false_alarms: float,
    model: str,
    track_rates: ErrorRates | None = None,
) -> Calibration:
    """Select the lowest similarity thresholds that meet the target error rates on both clean and occluded queries.

    The result has one threshold for verifying a pair of crops, and one for searching each of a series of gallery sizes.
    That series ends where the data is too small to estimate `false_alarms`, and may be empty.

    Args:
        rates: The error rates by query condition: "clean", and optionally "occluded".
        false_matches: The maximum false-match rate of the pair threshold, in 0..1.
        false_alarms: The maximum false-alarm rate of the search thresholds, in 0..1.
        model: The digest of the model.
        track_rates: The error rates of pooled track queries, which get thresholds of their own.
    """
    threshold_index = max(condition.find_pair_threshold_index(false_matches) for condition in rates.values())
    threshold = float(THRESHOLDS[threshold_index])
    pairs = {
        name: PairRates(
            float(condition.false_match_rates[threshold_index]),
            float(condition.miss_rates[threshold_index]),
            condition.impostor_pair_count,
            condition.genuine_pair_count,
        )
        for name, condition in rates.items()
    }
    max_size = rates["clean"].compute_max_gallery_size(false_alarms)
    searches = []
    log_spaced_sizes = (round(10 ** (step / _SIZES_PER_DECADE)) for step in range(12 * _SIZES_PER_DECADE))
    for size in sorted({min(size, max_size) for size in (*log_spaced_sizes, rates["clean"].gallery_size)} - {0}):
        threshold_index = max(condition.find_search_threshold_index(false_alarms, size) for condition in rates.values())
        single_crop_miss_rates = {
            name: float(condition.miss_rates[threshold_index]) for name, condition in rates.items()
        }
        all_crops_miss_rates = {
            name: float(condition.search_miss_rates[threshold_index]) for name, condition in rates.items()
        }
        track_threshold = (
            float(THRESHOLDS[max(threshold_index, track_rates.find_search_threshold_index(false_alarms, size))])
            if track_rates
            else None
        )
        searches.append(
            SearchRates(
                size, float(THRESHOLDS[threshold_index]), single_crop_miss_rates, all_crops_miss_rates, track_threshold
            )
        )
    matches_per_query = rates["clean"].matches_per_query
    return Calibration(
        FORMAT_VERSION, model, false_matches, false_alarms, threshold, pairs, matches_per_query, searches
    )


def _exclude_training_identities(model: Model, dataset: ReidData) -> tuple[Split, Split]:
    """Return the query and gallery splits of `dataset` without the identities that `model` was trained on.

    Those are separated too easily, so thresholds estimated on them would not generalize. Logs a warning if any is
    excluded, and raises `InputError` if no query remains.
    """
    query, gallery = dataset.load_test_splits()
    if model.lacks_training_record:
        logger.warning(LEAKS_UNCHECKED_WARNING)
    trained_identities = model.find_leaked_identities(dataset)
    if not trained_identities:
        return query, gallery
    query = query.take(np.flatnonzero(~np.isin(query.ids, trained_identities)))
    gallery = gallery.take(np.flatnonzero(~np.isin(gallery.ids, trained_identities)))
    warning = LEAK_WARNING.format(people_trained_on=len(trained_identities))
    names = f"{format_truncated_list(trained_identities)} of {dataset.root}"
    if not len(query):
        raise InputError(f"{warning} Pass `data` with identities other than {names}.")
    logger.warning(f"{warning} The calibration excludes {names}.")
    return query, gallery


def _check_pair_count(query: Split, gallery: Split, rate: float) -> None:
    """Raise `InputError` if `query` and `gallery` have too few impostor pairs to estimate a false-match `rate`.

    Errors within one pair of identities are correlated, so pairs of identities are counted as well as pairs of crops.
    """
    query_identities, query_counts = np.unique(query.ids, return_counts=True)
    gallery_identities, gallery_counts = np.unique(gallery.ids, return_counts=True)
    common_identities, query_indices, gallery_indices = np.intersect1d(
        query_identities, gallery_identities, return_indices=True
    )
    crop_pair_count = len(query) * len(gallery) - int(query_counts[query_indices] @ gallery_counts[gallery_indices])
    identity_pair_count = (
        len(query_identities) * len(gallery_identities) - len(common_identities) * (len(common_identities) + 1) // 2
    )
    matching = Matching(query, gallery)
    if matching.has_ambiguous_pairs or matching.has_near_duplicates:
        negative_count = sum(int(matching.count_negatives(rows).sum()) for rows in iter_row_slices(*matching.shape))
        appearance_count = len(np.unique(label_appearances(query)))
        identity_pair_count = round(negative_count / max(crop_pair_count, 1) * appearance_count**2 / 2)
        crop_pair_count = negative_count
    min_rate = max(MIN_FALSE_MATCHES / crop_pair_count, 1 / identity_pair_count) if identity_pair_count else 1
    if rate < min_rate:
        suggested_rate = np.format_float_positional(min(1.05 * min_rate, 0.99), precision=2, fractional=False)
        hint = f", or pass `false_matches={suggested_rate}`" if min_rate < 0.9 else ""
        raise InputError(
            f"There are too few pairs to estimate a false-match rate of {rate:g}: {crop_pair_count:,} pairs of crops, "
            f"from {identity_pair_count:,} pairs of identities. Add labeled identities{hint}."
        )


def _plot_error_rates(rates: dict[str, ErrorRates], calibration: Calibration) -> Image.Image:
    """Plot three charts: error rates by threshold, the DET curve, and the search threshold by gallery size.

    `rates` has the curves for "clean" and any "occluded" queries, and `calibration` the selected thresholds.
    """
    figure, (rates_axes, tradeoff_axes, size_axes) = create_subplots([5, 4.5, 4.5], 4.2)
    for (name, condition), color in zip(rates.items(), (BLUE, ORANGE), strict=False):
        is_in_range = ((condition.false_match_rates < 0.999) | (condition.miss_rates > 0.001)) & (
            (condition.false_match_rates > 0) | (condition.miss_rates < 1)
        )
        rates_axes.plot(
            THRESHOLDS[is_in_range],
            100 * condition.false_match_rates[is_in_range],
            color=color,
            label=f"false matches, {name}",
        )
        rates_axes.plot(
            THRESHOLDS[is_in_range], 100 * condition.miss_rates[is_in_range], "--", color=color, label=f"misses, {name}"
        )
        is_nonzero = condition.false_match_rates > 0
        operating_point = calibration.pairs[name]
        tradeoff_axes.plot(
            100 * condition.false_match_rates[is_nonzero],
            100 * condition.miss_rates[is_nonzero],
            color=color,
            label=name,
        )
        tradeoff_axes.plot(100 * operating_point.false_match_rate, 100 * operating_point.miss_rate, "o", color=color)
    rates_axes.axvline(calibration.threshold, color="black", linewidth=1, label=f"threshold {calibration.threshold}")
    rates_axes.set(title="Error rates for pairs of crops", xlabel="Threshold", ylabel="%")
    tradeoff_axes.set(title="Detection error trade-off", xlabel="False matches, %", ylabel="Misses, %", xscale="log")
    figure.legend(*rates_axes.get_legend_handles_labels(), loc="outside lower left", ncols=5, frameon=False)
    tradeoff_axes.legend(frameon=False)
    size_axes.plot(
        [row.gallery for row in calibration.searches], [row.threshold for row in calibration.searches], color="black"
    )
    title = (
        f"Search threshold at {100 * calibration.false_alarm_rate:g}% false alarms"
        if calibration.searches
        else "Too few queries"
    )
    size_axes.set(title=title, xlabel="Crops in the gallery", ylabel="Threshold", xscale="log")
    return render_to_image(figure)
