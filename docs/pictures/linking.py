"""Run `fcformer.link` on a synthetic street, where a tracker loses pedestrians behind a pillar, and draw the result."""

from pathlib import Path

import numpy as np
from diagram import Diagram
from PIL import Image

import fcformer
import oil
from fcformer.demo.pedestrians import draw_pedestrian, sample_appearance
from fcformer.demo.street import draw_street
from fcformer.linking.overlay import draw_identities

FRAME_SIZE = (480, 240)
FRAME_RATE = 10
FRAME_COUNT = 70
DISPLAYED_FRAMES = (18, 34, 52)
PILLAR_SPAN = (195, 285)
WALKS = ((-15, 7, 100), (60, 0.5, 30), (400, -0.4, 34), (450, -6.5, 62))
"""Each pedestrian's left edge at frame 0, pixels per frame, and top edge."""


def render_sequence(directory: Path) -> np.ndarray:
    """Write the frames and the tracks to `directory`, and return the rows. Each reappearance starts a new track."""
    rng = np.random.default_rng(5)
    street = draw_street(rng, *FRAME_SIZE[::-1])
    appearances = [sample_appearance(rng) for _ in WALKS]
    cutout = next(cutout for cutout in oil.Library.open("builtin") if cutout.category == "pillar")
    pillar = Image.fromarray(cutout.rgba).resize((PILLAR_SPAN[1] - PILLAR_SPAN[0], FRAME_SIZE[1]))
    (directory / "img1").mkdir(parents=True)
    tracks = {(identity, start > PILLAR_SPAN[0]): identity + 1 for identity, (start, _, _) in enumerate(WALKS)}
    rows = []
    for frame in range(1, FRAME_COUNT + 1):
        image = street.copy()
        for identity, (start, speed, top) in sorted(enumerate(WALKS), key=lambda walk: walk[1][2]):
            left = round(start + speed * frame)
            sprite = draw_pedestrian(appearances[identity], rng)
            image.paste(sprite, (left, top), sprite)
            center = left + sprite.width / 2
            if 10 < center < FRAME_SIZE[0] - 10 and not PILLAR_SPAN[0] - 8 < center < PILLAR_SPAN[1] + 8:
                track = tracks.setdefault((identity, center > PILLAR_SPAN[0]), len(tracks) + 1)
                rows.append((frame, track, left + 10, top, sprite.width - 20, sprite.height, 1))
        image.paste(pillar, (PILLAR_SPAN[0], 0), pillar)
        image.save(directory / "img1" / f"{frame}.png")
    np.savetxt(directory / "tracks.txt", rows, "%d", ",")
    (directory / "seqinfo.ini").write_text(f"[Sequence]\nframeRate={FRAME_RATE}\n")
    return np.array(rows)


def draw_linking(directory: Path) -> Diagram:
    """Draw three frames with the tracker's IDs, above the same frames with the IDs from `link`."""
    tracked_rows = render_sequence(directory / "street")
    output = fcformer.link(directory / "street", output=directory / "linked").path
    linked_rows = np.loadtxt(output / "street.txt", delimiter=",")
    diagram = Diagram(880, 290)
    for y, label, rows in ((75, "Tracker", tracked_rows), (215, "After link", linked_rows)):
        diagram.draw_text(42, y, label)
        for column, frame in enumerate(DISPLAYED_FRAMES):
            pixels = np.asarray(Image.open(directory / "street" / "img1" / f"{frame}.png"))
            frame_rows = rows[rows[:, 0] == frame]
            drawn = draw_identities(pixels, frame_rows[:, 1].astype(int), frame_rows[:, 2:6], frame_rows[:, 6] == 0)
            diagram.draw_image(212 + 266 * column, y, Image.fromarray(drawn), 130)
    return diagram
