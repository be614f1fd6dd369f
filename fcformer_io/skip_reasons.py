"""The reasons for which a command skips files, and the warnings that list those files."""

from collections.abc import Sequence
from typing import NamedTuple

from fcformer_io.errors import format_truncated_list

_MAX_LISTED_PATHS = 3


class SkipReason(NamedTuple):
    """A reason why a command skips files: the description and the hint of the warning that lists them."""

    description: str
    """A plural noun phrase for the skipped files."""
    hint: str
    """A sentence that says how to have them read, or an empty string."""

    def describe(self, paths: Sequence[object]) -> str:
        """Return a warning with the number of `paths`, the first few of them, and the fix."""
        listed_paths = format_truncated_list(paths, _MAX_LISTED_PATHS, "; ")
        return f"{self.description} ({len(paths):,}): {listed_paths}. {self.hint}".strip()


UNSUPPORTED_FORMAT = SkipReason("Images in formats that are not read, such as HEIC", "Convert them to JPEG or PNG.")
LABEL_MAP = SkipReason(
    "Images that are named as masks or label maps, and are not read", "If they are crops, rename them."
)
UNKNOWN_IDENTITY = SkipReason(
    "Crops whose identity is -1 or unknown, which are dropped", "To use one, give it an identity."
)
UNUSED_SPLIT = SkipReason(
    "Crops that are neither trained nor scored on", "To use them, merge their split with another."
)
UNLISTED = SkipReason("Images that no list names, and are not read", "To use one, add a line for it.")
UNLABELED_IMAGE = SkipReason("Images that have no identity, where the others have", "")
OUTSIDE_IDENTITY_DIRECTORY = SkipReason(
    "Images outside the identity directories, which are not read", "Move each into that of its identity."
)
SKIPPED_VIDEO = SkipReason("Videos that are not read", "To read one, pass it itself, with its tracks beside it.")
OUTSIDE_SPLIT = SkipReason("Images outside the directories that are read", "To use them, move them into one of those.")
