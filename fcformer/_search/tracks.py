"""Track-level search: each gallery track is represented by its crop that is most similar to the query."""

import os
from typing import NamedTuple

import numpy as np

from fcformer._search.gallery import Gallery
from fcformer._search.queries import Query
from fcformer.metrics.topk import TopK
from fcformer_io.fragments import ImageBox, format_image_path
from fcformer_io.reid.frame_metadata import MAX_OCCLUSION_RATIO, NegativePairs


class TrackMetadata(NamedTuple):
    """A gallery track's name, its first and last times in seconds, and whether it shares a frame with the query."""

    track: str
    start: float | None
    end: float | None
    seen_together: bool


class GalleryTracks:
    """Groups the crops of `gallery` by track, so that a search returns each track at most once.

    For each of `queries`, it also finds the query's own track, and the tracks that share a frame with it and so are
    other people. A crop without a track label is a track of length one.

    Attributes:
        track_indices: The track of each gallery row, int [N], in 0..`count` - 1.
        count: The number of tracks.
    """

    def __init__(self, gallery: Gallery, queries: list[Query]) -> None:
        self._names = gallery.read_column("tracks")
        untracked_rows = np.where(self._names == "", np.arange(gallery.size), -1)
        ids, cameras, names = (
            np.unique(column, return_inverse=True)[1]
            for column in (gallery.read_column("ids"), gallery.read_column("cameras"), self._names)
        )
        track_keys = np.column_stack([ids, cameras, names, untracked_rows])
        self.track_indices = np.unique(track_keys, axis=0, return_inverse=True)[1]
        self.count = int(self.track_indices.max()) + 1
        query_paths = [
            [format_image_path(crop) for crop in query.crops if isinstance(crop, str | os.PathLike | ImageBox)]
            for query in queries
        ]
        rows = gallery.find_rows({path for paths in query_paths for path in paths})
        self._query_tracks = [
            np.unique(self.track_indices[[rows[path] for path in paths if path in rows]]) for paths in query_paths
        ]

        frame_metadata = gallery.frame_metadata
        cooccurrence = NegativePairs(self.track_indices, cameras, frame_metadata).cooccurrence
        identities = np.zeros(self.count, int)
        identities[self.track_indices] = ids
        # At an ID switch, two tracks of one labeled identity may occur in the same frame.
        self._cooccurring_tracks = [
            other_tracks[~np.isin(identities[other_tracks], identities[query_tracks])]
            for query_tracks in self._query_tracks
            for other_tracks in [cooccurrence[query_tracks].indices]
        ]
        self._starts = np.full(self.count, np.inf)
        self._ends = np.zeros(self.count)
        seconds = np.where(frame_metadata["frame"] > 0, frame_metadata["seconds"], np.nan)
        np.fmin.at(self._starts, self.track_indices, seconds)
        np.fmax.at(self._ends, self.track_indices, seconds)
        # An occluded crop shows the occluding person, and would match that person's queries.
        is_visible = frame_metadata["occlusion_ratio"] <= MAX_OCCLUSION_RATIO
        self._is_excluded = ~is_visible & (np.bincount(self.track_indices, is_visible) > 0)[self.track_indices]

    def update_top_k(self, nearest: TopK, similarities: np.ndarray, rows: np.ndarray, best_eligible: TopK) -> None:
        """Merge one block of similarities into two running top-k lists, in place. A query's own track is skipped.

        Args:
            nearest: Receives the best crop of each track, and holds each track at most once.
            similarities: float32 [Q, n], from each query to the gallery's `rows`, int [n].
            best_eligible: Receives only the tracks that do not co-occur with the query, and so can match.
        """
        order = np.argsort(self.track_indices[rows], kind="stable")
        rows = rows[order]
        tracks, starts, counts = np.unique(self.track_indices[rows], return_index=True, return_counts=True)
        similarities = np.where(self._is_excluded[rows], -np.inf, similarities[:, order])
        best = np.maximum.reduceat(similarities, starts, axis=1)
        is_best = similarities == best.repeat(counts, axis=1)
        best_rows = np.maximum.reduceat(np.where(is_best, rows, -1), starts, axis=1)
        eligible = best.copy()
        for query, query_tracks in enumerate(self._query_tracks):
            if len(query_tracks):
                best[query, np.isin(tracks, query_tracks)] = -np.inf
                is_cooccurring = np.isin(tracks, self._cooccurring_tracks[query])
                query_scores = best[query]
                eligible[query] = np.where(is_cooccurring, -np.inf, query_scores)
        best_eligible.add(slice(None), eligible, best_rows)

        # A track that is already in `nearest` keeps only the more similar of its two crops.
        top_tracks = self.track_indices[nearest.columns]
        indices = tracks.searchsorted(top_tracks).clip(max=len(tracks) - 1)
        queries, slots = np.nonzero((tracks[indices] == top_tracks) & (nearest.similarities > -np.inf))
        indices = indices[queries, slots]
        is_better = best[queries, indices] > nearest.similarities[queries, slots]
        best[queries[~is_better], indices[~is_better]] = -np.inf
        nearest.remove(queries[is_better], slots[is_better])
        nearest.add(slice(None), best, best_rows)

    def get_metadata(self, query: int, row: int) -> TrackMetadata:
        """Return the name and time range of the track of gallery `row`, and whether it shares a frame with a query.

        `query` is that query's index. A track that is not from video has None for both times, and shares no frame.
        """
        track = self.track_indices[row]
        if np.isinf(self._starts[track]):  # none of its crops has a time
            return TrackMetadata(str(self._names[row]), None, None, False)
        is_seen_together = bool(track in self._cooccurring_tracks[query])
        return TrackMetadata(
            str(self._names[row]), float(self._starts[track]), float(self._ends[track]), is_seen_together
        )
