"""Infer a directory's split from its name and those of its siblings, in re-ID and detection data sets."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fcformer_io.annotations.mot_table import has_track_ids
from fcformer_io.directories import Directory, list_path_aliases
from fcformer_io.reid.names import REID_ONLY_NAMES, ROLES, TEST_ROLES, Role
from fcformer_io.tracks import Recording

# Matches a whole word of a name, as in `val2017` and `leftImg8bit_train`. Longer words are tried first.
_ROLE_WORD = re.compile(rf"(?<![a-z])({'|'.join(sorted(ROLES, key=len, reverse=True))})(?![a-z])")


class EnclosingSplit(NamedTuple):
    """The split, such as "train" or "query", that a directory is or lies in. "unsplit" if there is none."""

    role: Role
    is_reid_test: bool
    """Whether it is a test split of a re-ID data set."""


def infer_role(name: str) -> Role:
    """Return the split that a word of the directory `name` gives, such as "val" for `val2017`, or "unsplit".

    A test split has priority, as in `train_test`.
    """
    roles = [ROLES[word] for word in _ROLE_WORD.findall(name.lower())]
    for role in roles:
        if role in TEST_ROLES:
            return role
    return roles[0] if roles else "unsplit"


def has_split_names(names: Sequence[str]) -> bool:
    """Return whether the sibling directory `names` are splits, such as train and val, or query and gallery.

    A single `gallery` or `Val` is not a split.
    """
    roles = set(map(infer_role, names))
    return _has_reid_split_names(names) or ("train" in roles and not roles.isdisjoint(TEST_ROLES))


def find_enclosing_split(directory: Path) -> EnclosingSplit:
    """Return the data set split that `directory` is, or is at most two levels inside; "unsplit" if there is none.

    A directory such as `val` counts only beside another split. Symlinks are tried both kept and resolved.
    """
    result = EnclosingSplit("unsplit", False)
    for alias in list_path_aliases(directory):
        # Outermost first, because P-DukeMTMC's `train` has subdirectories whose names elsewhere mean test splits.
        for split in reversed([alias, *alias.parents[:2]]):
            role = infer_role(split.name)
            parent = Directory(split.parent)
            siblings = [child.name for child in parent.children] if role != "unsplit" and parent.is_readable else []
            if not has_split_names(siblings):
                continue
            if role in TEST_ROLES and (_has_reid_split_names(siblings) or "list_query.txt" in parent.files):
                return EnclosingSplit(role, True)
            result = EnclosingSplit(role, False)
            break
    return result


def find_test_recordings(root: Path, recordings: Sequence[Recording]) -> set[Recording]:
    """Return the `recordings` with track IDs that are in a validation or test directory below `root`.

    The result is empty if all of them are, or if `root` is not a directory.
    """
    if not root.is_dir():
        return set()
    directory_names = {recording: recording.frames.parent.relative_to(root).parts for recording in recordings}
    has_training_split = any(infer_role(name) == "train" for names in directory_names.values() for name in names)
    test_recordings = set()
    for recording, names in directory_names.items():
        # A word of a longer name, as in `VisDrone2019-MOT-val`, counts only beside a training split.
        roles = (infer_role(name) if has_training_split else ROLES.get(name.lower()) for name in names)
        outermost_role = next((role for role in roles if role in ("train", "val", "test")), "train")
        if outermost_role != "train" and has_track_ids(recording.tracks):
            test_recordings.add(recording)
    return test_recordings if len(test_recordings) < len(recordings) else set()


def _has_reid_split_names(names: Sequence[str]) -> bool:
    """Return whether `names` has a query split with another split, or a name that only re-ID data sets use."""
    roles = {ROLES.get(name.lower()) for name in names}
    has_queries = "query" in roles and not roles.isdisjoint(("gallery", "test", "train"))
    return has_queries or any(name.lower() in REID_ONLY_NAMES for name in names)
