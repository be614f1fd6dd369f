"""Messages that explain why a library is empty or lacks classes, and how to fix it."""

from collections import Counter

from fcformer_io.errors import format_truncated_list
from oil.candidates import BAD_BOX, BAD_IMAGE, BAD_MASK, IN_TEST_SPLIT, MISSING_IMAGE, Rejections
from oil.classes import CLASS_FILE_HINT, MIN_COVERAGE, SUBJECT_HEIGHT_METERS, ClassTable
from oil.library import Library
from oil.source import Source

_SEGMENT_HINT = "For boxes, pass `segment=True` to generate masks."


def explain_empty_library(sources: list[Source], table: ClassTable, rejections: Rejections, keep_all: bool) -> str:
    """Return the error message for a build that selected no object from `sources`, with a fix for each reason.

    `table`, `rejections` and `keep_all` are the build's classes, rejection counts and argument of that name.
    """
    prefix = f"The library would be empty: {format_truncated_list([source.name for source in sources])} gave"
    problems = format_truncated_list([*rejections.problems], 3, " ")
    if not rejections.dropped:
        other_labels: Counter[str] = sum((source.other_labels for source in sources), Counter())
        labels = [label for label, _ in other_labels.most_common()]
        label_hint = f"It has {format_truncated_list(labels, max_items=10)}. {CLASS_FILE_HINT}"
        hint = label_hint if other_labels else "Use other images or annotations."
        return _join_sentences(
            f"{prefix} no masked object of the classes {', '.join(table.selected_names)}.", problems, hint
        )
    reasons = set(rejections.dropped)
    if MISSING_IMAGE in reasons:
        hint = "`images` must be the directory that contains the images, under their annotated file names."
    elif any(reason.startswith("not known to be") for reason in reasons):
        hint = "Leave out `licenses`, or use images whose annotations give an open license."
    else:
        hint = _join_sentences(
            *dict.fromkeys(_get_hint(reason, keep_all) for reason, _ in rejections.dropped.most_common())
        )
    return _join_sentences(f"{prefix} only {rejections.describe()}.", problems, hint)


def _get_hint(reason: str, keep_all: bool) -> str:
    """Return a sentence that tells how to avoid the rejection `reason`. It suggests `keep_all` unless that is set."""
    if reason in (BAD_MASK, BAD_IMAGE, "unreadable images", "unusable videos", BAD_BOX) or "video's end" in reason:
        return "Replace the listed files."
    if "does not fit its box" in reason:
        return "Fit each box tightly around one object."
    if reason == IN_TEST_SPLIT:
        return "Pasting test identities in training would leak them. Use the training split."
    if reason == "crowds":
        return "Masks with iscrowd set are never kept; set it to 0 on single objects."
    if "in review" in reason:
        return "Keep some cut-outs in the review, or pass `forget_choices=True` instead of `choices`."
    if reason == "with no mask":
        return _SEGMENT_HINT
    if reason == "plain rectangles":
        return f"{_SEGMENT_HINT} `keep_all=True` keeps rectangular masks."
    return "Use other images." if keep_all else "Pass `keep_all=True` to keep objects of any quality."


def explain_missing_classes(
    empty_classes: list[str], short_classes: dict[str, int], class_quota: int, is_downloaded: bool, is_full: bool
) -> list[str]:
    """Return log lines that list the classes that a build could not fill, and suggest further sources.

    Args:
        empty_classes: The classes with no cut-out.
        short_classes: The cut-out count of each class that has fewer than `class_quota`.
        class_quota: The maximum number of cut-outs of one class.
        is_downloaded: Whether the build used `download`.
        is_full: Whether the library reached its `size`.
    """
    lines = []
    if short_classes:
        counts = ", ".join(f"{name} {count:,}" for name, count in short_classes.items())
        lines.append(f"Below the quota of {class_quota:,} per class: {counts}.")
    if empty_classes:
        lines.append(f"No cut-outs of: {', '.join(empty_classes)}.")
    if "billboard" in empty_classes and not is_downloaded:
        lines.append(
            "COCO has no billboards. For those, pass `download=True`, or `coco` with LVIS's annotations, "
            "or `cutouts` with a subdirectory billboard/ of transparent PNGs."
        )
    if is_full and class_quota == 1 and empty_classes:
        lines.append("`size` is too small for one cut-out of each class.")
    elif short_classes or set(empty_classes) - {"billboard"}:
        lines.append(f"For more, add {'' if is_downloaded else '`download=True`, '}`coco`, `mine` or `cutouts`.")
    return lines


def find_unpastable_classes(library: Library) -> dict[str, str]:
    """Return the reason and fix, by name, for each class of `library` that training never pastes by default.

    Those are the classes whose cut-outs are all held out or too small to cover `MIN_COVERAGE` of a crop.
    """
    reasons: dict[str, str] = {}
    pastable_classes = set()
    for entry, silhouette in zip(library.entries, library.silhouettes, strict=True):
        occluder_class = library.classes[entry.category]
        aspect = entry.width / entry.height
        height = occluder_class.get_height_meters(aspect) * occluder_class.nearness / SUBJECT_HEIGHT_METERS
        max_coverage = min(height, 1) * min(2 * height * aspect, 1) * silhouette.mean() / 255
        if entry.held_out:
            reasons.setdefault(entry.category, "every cut-out is held out, so add images")
        elif max_coverage < MIN_COVERAGE:
            reasons[entry.category] = f"it covers under {MIN_COVERAGE:.0%} of a crop, so set its size in `class_file`"
        else:
            pastable_classes.add(entry.category)
    return {name: reason for name, reason in reasons.items() if name not in pastable_classes}


def _join_sentences(*sentences: str) -> str:
    """Join the nonempty `sentences` with spaces."""
    return " ".join(filter(None, sentences))
