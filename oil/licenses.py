"""The uses of a cut-out that its source image's license allows."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

from fcformer_io.errors import InputError, suggest_choice

type Use = Literal["any", "redistributable", "commercial"]
USES: tuple[Use, ...] = get_args(Use.__value__)


class License(NamedTuple):
    """An image's license, as its annotations name it. Both fields are empty if it is unknown."""

    name: str = ""
    url: str = ""


UNKNOWN = License()

_OPEN_PATTERN = re.compile(
    r"\b(cc ?by|cc ?0|licenses by|public ?domain|no known copyright|united states government work|mit|apache|bsd)\b"
    r"|^(creative commons )?attribution( (non ?commercial|share ?alike|licen[cs]e|\d)|$)"
)
# A cut-out is an adaptation, so a no-derivatives license forbids redistributing it.
_RESTRICTED_PATTERN = re.compile(r"\b(nd|no ?deriv\w*|all rights reserved|not|only|unknown|proprietary|private)\b")
_NON_COMMERCIAL_PATTERN = re.compile(r"\b(nc|non ?commercial)\b")


def check_license_use(license_use: str) -> None:
    """Raise `InputError` if `license_use` is not one of `USES`."""
    if license_use not in USES:
        raise InputError(f"Invalid `licenses` value {license_use!r}. {suggest_choice(license_use, USES)}")


@lru_cache(maxsize=1024)
def is_use_allowed(license: License, license_use: Use) -> bool:
    """Return whether `license` is known to allow `license_use`. A missing or unrecognized one allows only "any"."""
    if license_use == "any":
        return True
    words = " ".join(re.findall(r"[a-z]+|\d+", " ".join(license).lower()))
    if not _OPEN_PATTERN.search(words) or _RESTRICTED_PATTERN.search(words):
        return False
    return license_use == "redistributable" or not _NON_COMMERCIAL_PATTERN.search(words)
