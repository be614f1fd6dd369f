"""`fcformer.link`: repair the track IDs of videos, and write the result as a data set with a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fcformer.inference.loading import ModelSource, load
from fcformer.inference.model import Model
from fcformer.linking import output as output_files
from fcformer.linking.cross_video import summarize_identities
from fcformer.linking.features import embed_boxes
from fcformer.linking.identities import Identity, SequenceSummary
from fcformer.linking.inputs import read_sequences
from fcformer.linking.interpolation import InterpolatedBoxes, interpolate_gaps
from fcformer.linking.link_tracks import (
    MOTION_ONLY_REASON,
    Assignment,
    assign_identities,
    check_strictness,
    select_class_samples,
)
from fcformer.linking.numbering import AssignedSequence, assign_output_ids
from fcformer.linking.report import write_link_report
from fcformer.linking.sequence import InputSequence, LinkedSequence
from fcformer_io.exclusions import collect_exclusions, summarize_exclusions
from fcformer_io.logs import logger
from fcformer_io.outputs import StrPath, open_output_directory
from fcformer_io.tables import format_table


class LinkResult(NamedTuple):
    """What `link` wrote."""

    path: Path
    """The output directory."""
    sequences: list[SequenceSummary]
    identities: list[Identity]
    exclusions: dict[str, Any]

    def summary(self) -> dict[str, Any]:
        """Return the path, the number of identities, each sequence's counts and scores, and exclusions, for JSON."""
        sequences = [sequence._asdict() for sequence in self.sequences]
        return {
            "path": str(self.path),
            "identity_count": len(self.identities),
            "sequences": sequences,
        } | self.exclusions

    def table(self) -> str:
        """Return a text table with a row for each sequence."""
        header = ["Sequence", "Tracks", "Identities", "Splits", "Joins", "Interpolated"]
        if any(sequence.scores for sequence in self.sequences):
            header += ["IDF1", "Switches"]
        rows = []
        for sequence in self.sequences:
            counts = (sequence.track_count, sequence.identity_count, sequence.split_count, sequence.join_count)
            rows.append([sequence.name, *(f"{count:,}" for count in (*counts, sequence.interpolated_count))])
            if sequence.scores:
                before, after = sequence.scores["before"], sequence.scores["after"]
                rows[-1].append(f"{before['IDF1']:.1f} -> {after['IDF1']:.1f}")
                rows[-1].append(f"{before['switches']:,} -> {after['switches']:,}")
        return format_table(header, rows)


@collect_exclusions()
def link(
    data: StrPath,
    model: ModelSource | None = None,
    output: StrPath | None = None,
    *,
    strictness: float = 0,
    interpolate: bool = True,
    cross_video: bool = False,
    draw: bool = False,
    truth: StrPath | None = None,
    force: bool = False,
) -> LinkResult:
    """Repair a tracker's IDs: split tracks that change identity, and join those that an occlusion or an exit broke.

    It writes SEQUENCE.txt for each video, identities.csv and report.html. The output is also a data set.

    Args:
        data: A video with its tracks file, or a directory of those.
        model: Anything that `load` accepts. By default the early layers of a small ImageNet network, downloaded once.
        output: The directory to write. By default `linked`, or the next unused name.
        strictness: From -10 to 10. Above 0 there are fewer false joins and more missed ones.
        interpolate: Append rows, with a confidence of 0, in gaps of up to three seconds between confident boxes.
        cross_video: Give one ID to an identity that is in several videos. Otherwise only a `people.csv` does that.
        draw: Also write each video with its IDs drawn, in the subdirectory `overlays`.
        truth: The ground truth of a single video, to score against. By default each video's `gt/gt.txt` or `gt.txt`.
        force: Replace a previous output.
    """
    check_strictness(strictness)
    sources = read_sequences(Path(data), Path(truth) if truth else None)
    inputs = [source.recording.tracks for source in sources]
    kind = output_files.OUTPUT_KIND
    with open_output_directory(output, kind, default="linked", force=force, inputs=inputs) as (path, directory):
        embedder = _load_model(model)
        shared_video_count = len(sources) if cross_video and len(sources) > 1 else 0
        assigned = [_assign_sequence(source, embedder, strictness, shared_video_count) for source in sources]
        sequences = [
            LinkedSequence(source, assignment, _interpolate(source, assignment, interpolate), thumbnails, *numbering)
            for (source, assignment, thumbnails, _), numbering in zip(
                assigned, assign_output_ids(assigned, strictness), strict=True
            )
        ]
        for sequence in sequences:
            output_files.write_sequence(directory, sequence)
            if draw:
                output_files.write_video(directory, sequence)
        summaries = [sequence.summarize() for sequence in sequences]
        identities = _collect_identities(sequences)
        output_files.write_identities(directory, identities)
        output_files.write_names(directory, sequences)
        write_link_report(directory / output_files.REPORT_FILE, summaries, identities)
        output_files.write_manifest(directory)
    return LinkResult(path, summaries, identities, summarize_exclusions())


def _load_model(model: ModelSource | None) -> Model:
    """Load `model`, or the default one if it is None."""
    if model is not None:
        return load(model)
    from fcformer.linking.default_model import load_default_model  # it imports torch

    return load_default_model()


def _assign_sequence(
    source: InputSequence, model: Model, strictness: float, shared_video_count: int
) -> AssignedSequence:
    """Link `source` by itself. Unless `shared_video_count` is 0, prepare it for matching among that many videos."""
    boxes = source.boxes
    embedded, thumbnails = embed_boxes(source, boxes, model)
    assignment = assign_identities(boxes, embedded, strictness, source.track_labels)
    class_names = source.tracks.classes.names
    for class_id in assignment.motion_only_classes:
        logger.warning(f"In {source.name}, of the class {class_names[class_id]!r}, {MOTION_ONLY_REASON}.")
    videos = {}
    for class_id in np.unique(boxes.classes[embedded.indices]).tolist() if shared_video_count else ():
        indices, samples = select_class_samples(boxes, embedded, class_id)
        videos[class_names[class_id]] = summarize_identities(
            samples, assignment.identities[indices], shared_video_count
        )
    return AssignedSequence(source, assignment, thumbnails, videos)


def _interpolate(source: InputSequence, assignment: Assignment, is_enabled: bool) -> InterpolatedBoxes:
    """Fill the gaps between rows of `source` that are not excluded. The result is empty unless `is_enabled`."""
    is_used = np.zeros(len(source.tracks.ids), bool)
    is_used[source.rows] = is_enabled
    return interpolate_gaps(
        source.boxes, assignment.identities, is_used[source.boxes.rows], (source.width, source.height)
    )


def _collect_identities(sequences: Sequence[LinkedSequence]) -> list[Identity]:
    """Return the identities of `sequences` with their appearances, in order of their IDs."""
    identities: dict[int, Identity] = {}
    for sequence in sequences:
        for number, class_name, appearance in sequence.list_appearances():
            identities.setdefault(number, Identity(number, class_name, [])).appearances.append(appearance)
    return [identities[number] for number in sorted(identities)]
