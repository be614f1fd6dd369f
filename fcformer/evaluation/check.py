"""Data set validation: `check`, and the subset of its checks that `train` runs first."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from fcformer.evaluation.check_results import CheckReport
from fcformer.evaluation.findings import (
    Finding,
    check_duplicates,
    check_labels,
    check_skipped_files,
    check_unmatched_queries,
    get_file_size,
    report_near_identical,
    report_unreadable,
)
from fcformer.metrics.cmc import find_unscorable_reason
from fcformer_io.errors import InputError
from fcformer_io.fragments import CropPath
from fcformer_io.reid import ReidData, Split, find_data
from fcformer_io.reid.label_checks import ImplausibleLabelsError
from fcformer_io.reid.near_identical import scan_frames


def check(data: str | os.PathLike[str] | None = None, protocol: str | None = None) -> CheckReport:
    """Decode every crop of a re-ID data set, and report its split sizes and its defects.

    Defects include unreadable files, duplicates, identities in both train and test, and queries with no match.
    Raises `InputError` if no split can be listed, or if the identity labels are implausible.

    Args:
        data: A directory, CSV file or video. By default the only data set under `data/`.
        protocol: The query and gallery split to use, for a data set that defines several.
    """
    dataset = find_data(Path(data) if data else None, protocol)
    splits, findings = _read_splits(dataset, require_identities=True)
    if not splits:
        raise InputError(findings[0].message)
    unreadable: dict[CropPath, InputError] = {}
    groups: list[list[CropPath]] = []
    tracked_splits = {}
    # Query and gallery are scanned together and apart from train, so that the groups equal those of evaluation.
    for names in (
        [name for name in split_group if name in splits] for split_group in (["train"], ["query", "gallery"])
    ):
        if names:
            crops = sum((splits[name] for name in names[1:]), splits[names[0]])
            scan = scan_frames(crops, group=not dataset.is_published)
            unreadable |= scan.unreadable
            files = (sorted(set(crops.take(rows).paths), key=str) for rows in scan.groups)
            groups += [paths for paths in files if len(paths) > 1]
            for name, tracks in zip(names, np.split(scan.tracks, [len(splits[names[0]])]), strict=False):
                tracked_splits[name] = replace(splits[name], tracks=tracks)
    findings += report_unreadable(list(unreadable), next(iter(unreadable.values()), None))
    findings += [*_check_listing(dataset, tracked_splits), *check_skipped_files(dataset)]
    findings += [*check_duplicates(splits), *report_near_identical(groups)]
    return CheckReport(dataset, splits, findings)


def run_quick_checks(data: ReidData) -> list[str]:
    """Return a one-line message for each defect of `data` that can be detected without decoding an image.

    Examples are empty files, identities in both train and test, and queries with no match. For a public benchmark such
    as Market-1501, skipped files, duplicates and warnings about the directory layout are not reported.
    """
    splits, findings = _read_splits(data)
    empty = [path for split in splits.values() for path in split.paths if not get_file_size(path)]
    findings += [*report_unreadable(empty), *_check_listing(data, splits)]
    if not data.benchmark:  # published scores include a benchmark's duplicates, so they must not be removed
        findings += [*check_skipped_files(data), *check_duplicates(splits)]
    return [finding.message for finding in findings]


def find_scoring_error(data: ReidData) -> str | None:
    """Return the reason why `data` cannot be scored, or None if none is found without decoding an image."""
    try:
        return find_unscorable_reason(data.query, data.gallery)
    except InputError as error:
        return str(error)


def _read_splits(data: ReidData, require_identities: bool = False) -> tuple[dict[str, Split], list[Finding]]:
    """List the "train", "query" and "gallery" crops of `data`. Return those splits by name, and the listing errors.

    A split that fails to list is omitted, and its error becomes a `Finding`. A missing training split is no error. With
    `require_identities`, labels that do not look like identities (class names, for example) raise instead.
    """
    splits = {}
    errors: dict[bool, str] = {}
    for name in ("train", "query", "gallery"):
        try:
            if name != "train" or data.training_crops:
                splits[name] = getattr(data, name)
        except InputError as error:
            if require_identities and isinstance(error, ImplausibleLabelsError):
                raise
            errors.setdefault(name == "train", str(error))  # query and gallery usually fail for the same reason
    return splits, [Finding("layout", error) for error in dict.fromkeys(errors.values())]


def _check_listing(data: ReidData, splits: dict[str, Split]) -> list[Finding]:
    """Return the defects of `data` that the paths and labels in `splits` show, without opening an image.

    These are suspect labels, queries with no match and, except for a public benchmark, an ambiguous directory layout.
    """
    layout_findings = [] if data.benchmark or not splits else [Finding("layout", line) for line in data.list_warnings()]
    return [*check_labels(splits), *check_unmatched_queries(splits), *layout_findings]
