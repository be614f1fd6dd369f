"""The schema of `calibration.json`, which holds a model's similarity thresholds, and its lookup and formatting."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

import msgspec

from fcformer.inference.model import Model
from fcformer.runs import CALIBRATION_FILE
from fcformer_io.cache import get_cache_directory
from fcformer_io.errors import InputError
from fcformer_io.fragments import ImagePath, get_source_file
from fcformer_io.outputs import is_in_hub_cache
from fcformer_io.records import Record, read_record
from fcformer_io.tables import format_table
from fcformer_io.video import is_video

FORMAT_VERSION = 1


class PairRates(msgspec.Struct):
    """Verification error rates at the calibrated similarity threshold, for either clean or occluded queries.

    Attributes:
        false_match_rate: Fraction of impostor pairs (two identities) at or above the threshold, in 0..1.
        miss_rate: Fraction of genuine pairs (one identity) below the threshold, in 0..1.
        stranger_pairs: Number of impostor pairs.
        matching_pairs: Number of genuine pairs.
    """

    false_match_rate: float
    miss_rate: float
    stranger_pairs: int
    matching_pairs: int


class SearchRates(msgspec.Struct):
    """The similarity `threshold` for open-set search in a gallery of at most `gallery` crops, with its miss rates."""

    gallery: int
    threshold: float
    miss_rates: dict[str, float]
    """For "clean" and any "occluded" queries: the miss rate, in 0..1, if the gallery has one crop of each identity."""
    miss_rates_of_all_crops: dict[str, float]
    """The same if the gallery has as many crops per identity as the calibration gallery."""
    track_threshold: float | None = None
    """The threshold for queries that are mean-pooled tracks. None unless the calibration data is video."""


class Calibration(Record):
    """A model's similarity thresholds for declaring a match, with their measured error rates: `calibration.json`."""

    model: str
    """The digest of the model that was calibrated, from `Embedder.digest`. The thresholds apply to no other model."""
    false_match_rate: float
    """The requested maximum fraction of impostor pairs that match."""
    false_alarm_rate: float
    """The requested maximum fraction of searches for an absent identity that return a match."""
    threshold: float
    """The cosine threshold for a pair of crops. Like the search thresholds, it holds for every condition."""
    pairs: dict[str, PairRates]
    """The error rates at `threshold`, by query condition: "clean" or "occluded"."""
    crops_each: float
    """The mean number of true matches per query in the calibration gallery."""
    searches: list[SearchRates]
    """The search thresholds by ascending gallery size, up to the largest size that the calibration data supports."""
    places: tuple[str, ...] = ()
    """Hashes of the paths of up to 100 directories or videos that the calibration crops came from. `search` first
    validates its threshold on any gallery from other paths."""

    def get_search_threshold(self, gallery: int, for_tracks: bool = False) -> float | None:
        """Return the minimum similarity of a match among `gallery` crops; None if no size that large was calibrated.

        With `for_tracks`, return the one for queries that average a whole track's features, if it was calibrated.
        """
        rows = (row for row in self.searches if row.gallery >= gallery)
        return next(
            (row.track_threshold if for_tracks and row.track_threshold else row.threshold for row in rows), None
        )

    def table(self) -> str:
        """Return the pair threshold, the search thresholds and their error rates as text tables."""
        pairs = [
            [
                f"  {name}",
                _format_percent(row.false_match_rate),
                f"{row.miss_rate:.1%}",
                f"{row.stranger_pairs:,}",
                f"{row.matching_pairs:,}",
            ]
            for name, row in self.pairs.items()
        ]
        lines = [
            f"Error rates for pairs of crops, at the similarity threshold {self.threshold}:",
            format_table(["  query", "false matches", "misses", "impostor pairs", "genuine pairs"], pairs),
        ]
        if not self.searches:
            hint = "Add labeled crops, or calibrate for a higher false-alarm rate."
            return "\n".join([*lines, f"There are too few queries to set a threshold for a search. {hint}"])
        decade_rows = [row for row in self.searches[:-1] if str(row.gallery).rstrip("0") == "1" and row.gallery > 1]
        searches = [
            [
                f"  {row.gallery:,}",
                f"{row.threshold:.3f}",
                *(f"{row.miss_rates[name]:.1%} {row.miss_rates_of_all_crops[name]:6.1%}" for name in self.pairs),
            ]
            for row in [*decade_rows, self.searches[-1]]
        ]
        lines.append(
            f"Search thresholds for a false-alarm rate of {_format_percent(self.false_alarm_rate)} on absent "
            f"identities. Miss rates are for 1 and for {self.crops_each:.1f} gallery crops per identity:"
        )
        lines.append(format_table(["  gallery", "threshold", *(f"{name} misses" for name in self.pairs)], searches))
        lines.append("There are too few pairs to set a threshold for a larger gallery.")
        return "\n".join(lines)


def compute_source_digests(crops: Iterable[ImagePath]) -> set[str]:
    """Return a hash of the path of each video or directory that contains one of `crops`.

    A calibration is distributed with its model, so it must not store the paths themselves.
    """
    sources = {file if is_video(file) else file.parent for file in map(get_source_file, crops)}
    return {hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16] for source in sources}


def list_calibration_paths(model: Model) -> list[Path]:
    """Return the paths at which to look for the thresholds file of `model`, in order. `calibrate` writes the first.

    One is `calibration.json` beside the model. For a model from the Hugging Face Hub, a file in fcformer's cache
    precedes it. The list is empty for a torch module or a function.
    """
    if model.directory is None:
        return []
    paths = [model.directory / CALIBRATION_FILE]
    if is_in_hub_cache(model.directory):
        # Named by the digest, so that every revision with the same weights finds it.
        paths.insert(0, get_cache_directory() / "calibrations" / f"{quote(model.digest, safe='')}.json")
    return paths


def read_calibration(file: Path) -> Calibration:
    """Read the calibration in the JSON file `file`. Raise `InputError` if it is missing or invalid."""
    if not file.is_file():
        raise InputError(f"The calibration file {file} does not exist. Create it with `fcformer calibrate`.")
    return read_record(file, Calibration, FORMAT_VERSION, "Run `fcformer calibrate` again.")


def _format_percent(rate: float) -> str:
    """Format the fraction `rate` as a percentage with three significant digits."""
    return f"{100 * rate:.3g}%"
