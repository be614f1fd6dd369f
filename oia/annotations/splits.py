"""The splits that a data set's annotation files and image lists declare."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from fcformer_io.filenames import IMAGE_SUFFIXES
from fcformer_io.reid.names import ROLES, Role

_SPLIT_WORD = re.compile(r"(?<![a-z])(?:mini)?(val|valid|validation|test|train|training)(?:val)?(?![a-z])")


def parse_split_name(name: str) -> Role | None:
    """Return the split in a `name` such as instances_val2017, or None. Evaluation splits take precedence over train."""
    roles = [ROLES[word] for word in _SPLIT_WORD.findall(name.lower())]
    return next((role for role in roles if role != "train"), "train" if roles else None)


def iter_listed_splits(files: Iterable[Path], images: Collection[Path]) -> Iterator[tuple[Path, Role]]:
    """Yield each of `images` that a list such as train.txt among `files` names, with that list's split.

    A line is a stem, as in VOC, or a path, as in Darknet. A line that matches several images equally well is skipped.
    """
    list_files = [file for file in files if file.suffix.lower() == ".txt" and file.stem.lower() in ROLES]
    by_stem = defaultdict(list)
    for image in images if list_files else ():
        by_stem[image.stem].append(image)
    for file in list_files:
        for line in file.read_text("utf-8-sig", "surrogateescape").splitlines():
            path = Path(line.strip().replace("\\", "/"))
            candidates = by_stem.get(path.stem if path.name.lower().endswith(IMAGE_SUFFIXES) else path.name, [])
            scores = [len(set(image.parent.parts) & set(path.parent.parts)) for image in candidates]
            if scores and scores.count(max(scores)) == 1:
                yield candidates[scores.index(max(scores))], ROLES[file.stem.lower()]
