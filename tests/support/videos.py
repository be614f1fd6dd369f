"""Synthetic sequences in which specified identities enter and leave."""

from support.boxes import create_background, draw_pedestrian, save_tracks, save_video

RATE = 2
REAPPEARING_TRACKS = {1: (0, 0, 1, 12), 2: (1, 1, 1, 24), 3: (2, 2, 1, 12), 4: (3, 0, 13, 24), 5: (0, 2, 13, 24)}
"""For each track: its identity, lane, first frame and last frame. Tracks 1 and 5 have the same identity."""


def render_tracks(tracks=REAPPEARING_TRACKS):
    """Return the frames, RGB uint8 [H, W, 3], and the rows (frame, track, left, top, width, height) of `tracks`."""
    frames = []
    rows = []
    for frame in range(1, max(last for *_, last in tracks.values()) + 1):
        frames.append(create_background())
        for track, (identity, lane, first, last) in tracks.items():
            if first <= frame <= last:
                rows.append(
                    (
                        frame,
                        track,
                        *draw_pedestrian(frames[-1], 10 + 120 * lane + 2 * (frame % 30), 20 + 40 * lane, identity),
                    )
                )
    return frames, rows


def save_sequence(video, tracks=REAPPEARING_TRACKS):
    """Write the file `video` and a tracks file beside it, and return `video`."""
    frames, rows = render_tracks(tracks)
    save_tracks(video.with_suffix(".txt"), rows)
    return save_video(video, frames, RATE)
