"""Detect identity labels that are really classes, cameras, dates, recordings or outfits."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.reid.crops import Crop
from fcformer_io.reid.names import JUNK_IDENTITY

PEDESTRIAN_CLASSES = {"person", "people", "pedestrian"}
# The directory names under which detectors save crops of commonly tracked objects.
_DETECTOR_CLASSES = PEDESTRIAN_CLASSES | {
    *("bicycle", "car", "motorcycle", "bus", "truck", "van", "vehicle", "cyclist", "rider", "face", "head"),
    *("backpack", "handbag", "suitcase", "umbrella", "bag", "chair", "bench", "cell phone", "dog", "cat", "bird"),
}
_CAMERA = (
    r"cam(era)?(\d+|[\W_].+|[ab])|ch(annel)?[\W_]?\d+|(.+[\W_])?"
    r"(door|lobby|hall|hallway|lift|elevator|entrance|entry|exit|gate|corridor|stairs|parking|reception|street)[\W_]?\d*"
)
_COLOR = "black|white|grey|gray|red|green|blue|yellow|brown|pink|orange|purple"
_DAY = r"(mon|tues|wednes|thurs|fri|satur|sun)day|day[\W_]?\d+|20\d\d[\W_]?(0[1-9]|1[0-2])[\W_]?(0[1-9]|[12]\d|3[01])"
_RECORDING = r"(video|vid|seq|sequence|clip|scene|session|mot)[\W_\d].*"
_VIEW = re.compile(rf"{_DAY}|{_RECORDING}|(track|tracklet|walk|take|pass|visit|outfit|t)[\W_]?\d+", re.IGNORECASE)
_OUTFIT = re.compile(rf"(?!{_RECORDING}|team|group)(?P<wearer>.+?)[_ -](?P<outfit>\d{{1,2}}|{_COLOR})", re.IGNORECASE)
_NAMED_OUTFIT = r"(.*[_ -])?(outfit|clothes|clothing)[\W_]?\w{1,2}"
_LAYOUT_HINT = (
    "Arrange the crops as identity/camera/crop.jpg, or list them in a CSV file with the columns path, id and camera."
)


class ImplausibleLabelsError(InputError):
    """The identity labels denote something else. Commands that need no labels can continue without them."""


def check_identity_names(identities: Collection[str], source: object, hint: str = _LAYOUT_HINT) -> None:
    """Raise `ImplausibleLabelsError`, naming `source`, if `identities` name classes, cameras, days or outfits."""
    names = sorted(set(identities) - {"", JUNK_IDENTITY})
    classes = {name.lower() for name in names} & _DETECTOR_CLASSES
    if len(names) > 1 and (len(classes) == len(names) or classes & PEDESTRIAN_CLASSES):
        class_hint = "If one class's directory has a subdirectory per identity, pass only that directory."
        raise _create_label_error(names, source, "a detector's classes", f"{class_hint} {hint}")
    for description, pattern in {"cameras": _CAMERA, "days": _DAY, "outfits": _NAMED_OUTFIT}.items():
        if len(names) > 1 and all(re.fullmatch(pattern, name, re.IGNORECASE) for name in names):
            raise _create_label_error(names, source, description, hint)


def check_directory_labels(crops: Iterable[Crop], source: object) -> None:
    """Raise `ImplausibleLabelsError`, naming `source`, if the identities of `crops` seem to denote something else.

    Beyond `check_identity_names`, it detects names with outfit suffixes, and directories that are recordings or cameras
    with the real identities in their subdirectories.
    """
    subdirectories: dict[str, set[str]] = defaultdict(set)
    for crop in crops:
        subdirectories[crop.identity].add(crop.track.partition("/")[0])
    names = sorted(subdirectories.keys() - {"", JUNK_IDENTITY})
    check_identity_names(names, source)
    if len(names) < 2:
        return
    if _has_outfit_suffixes(names):
        csv_hint = "If each is another person, list the crops in a CSV file with the columns path and pid."
        raise _create_label_error(
            names, source, "a person and an outfit each", f"Give each person one name. {csv_hint}"
        )
    identity_counts = Counter(directory for name in names for directory in subdirectories[name] - {""})
    are_recordings = all(re.fullmatch(_RECORDING, name, re.IGNORECASE) for name in names)
    are_letters = all(len(name) == 1 and name.isascii() and name.isalpha() for name in names)
    # Track IDs are unique, so subdirectory names that recur under a few parents are the real identities.
    shared_names = [
        directory for directory, count in identity_counts.items() if count > 1 and not _VIEW.fullmatch(directory)
    ]
    if (are_recordings and identity_counts) or len(shared_names) > len(names) * (1 if are_letters else 2):
        examples = format_truncated_list(sorted(identity_counts), 3)
        description = f"cameras, recordings or outfits, with the identities in their subdirectories ({examples})"
        raise _create_label_error(
            names, source, description, f"{_LAYOUT_HINT} If those are tracks, name them like track1."
        )


def _has_outfit_suffixes(names: list[str]) -> bool:
    """Return whether the identity `names` look like person and outfit, as in `ana_1`, `ana_2`, `bo_red`, `bo_blue`.

    A few prefixes with many numbers each are videos and their tracks, and give False.
    """
    outfits = defaultdict(list)
    for name in names:
        match = _OUTFIT.fullmatch(name)
        if match is None:
            return False
        outfits[match["wearer"]].append(int(match["outfit"]) if match["outfit"].isdecimal() else 0)
    multi_outfit_count = sum(len(numbers) > 1 and max(numbers) <= len(numbers) for numbers in outfits.values())
    return 2 * multi_outfit_count > len(outfits) >= max(map(len, outfits.values()))


def _create_label_error(names: list[str], source: object, description: str, hint: str) -> ImplausibleLabelsError:
    """Return the error for identities `names` of `source` that look like `description`."""
    return ImplausibleLabelsError(
        f"In {source}, {format_truncated_list(names)} are read as identities, but look like {description}. {hint}"
    )
