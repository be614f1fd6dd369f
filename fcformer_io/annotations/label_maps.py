"""Label maps: images whose pixels are class indices, instance IDs, class colors or a binary mask."""

import io
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fcformer_io.errors import InputError, format_truncated_list
from fcformer_io.filenames import LOSSLESS_SUFFIXES, is_named_as_label_map
from fcformer_io.images import is_label_map, read_header
from fcformer_io.parallel import map_in_threads

IGNORE_INDEX = 255
_MIN_SOFT_MASK_LEVEL = 250
"""A mask with levels from here to 254 is antialiased, so 255 is its foreground."""
_ROLE_WORDS = re.compile(
    r"(?<![a-z])(masks?|labels?|seg(mentation)?|gt(fine|coarse)?|(label|instance)(train)?ids|colou?r|trimap|alpha"
    r"|matte|manual\d|annotation|l|images?|img|rgb|sat|leftimg8bit)(?![a-z])"
)


class LabelMap(NamedTuple):
    """The file of an image's segmentation mask, with the value to write at occluded pixels."""

    file: Path
    fill_value: int
    """The value that occluded pixels get."""

    def read_values(self, height: int, width: int) -> np.ndarray:
        """Read the mask as int64 [height, width], with a color packed as 0xRRGGBB. Another size raises `InputError`."""
        values = np.asarray(self._read_image(height, width))
        if values.ndim == 2:
            return values.astype(np.int64)
        colors = values[..., : 3 if values.shape[2] > 2 else 1].astype(np.int64)
        return colors @ (256 ** np.arange(colors.shape[2])[::-1])

    def find_values(self) -> list[int]:
        """Read the mask and return its distinct pixel values, sorted. A color is packed as 0xRRGGBB."""
        return np.unique(self.read_values(*read_header(self.file)[:2])).tolist()

    def encode_edit(self, occlusion_mask: np.ndarray) -> bytes:
        """Return the mask file's bytes, in its format and mode, with `fill_value` where `occlusion_mask` is true.

        `occlusion_mask` is bool [H, W]. Another size, or a dtype too small for `fill_value`, raises `InputError`.
        """
        image = self._read_image(*occlusion_mask.shape)
        if image.mode == "P":  # a short palette would be saved with too few bits for the new index
            palette = image.getpalette() or []
            image.putpalette(palette + [255] * (3 * (self.fill_value + 1) - len(palette)))
        values = np.array(image)
        color_channels = np.atleast_3d(values)[..., : 3 if len(image.getbands()) > 2 else 1]
        if values.dtype.kind in "iu" and self.fill_value > np.iinfo(values.dtype).max:
            raise InputError(f"{self.file} has {values.dtype} pixels, which cannot hold `ignore={self.fill_value}`.")
        color_channels[occlusion_mask] = self.fill_value
        image.frombytes(np.packbits(values, axis=1).tobytes() if image.mode == "1" else values.tobytes())
        stream = io.BytesIO()
        image.save(stream, Image.registered_extensions()[self.file.suffix.lower()])
        return stream.getvalue()

    def _read_image(self, height: int, width: int) -> Image.Image:
        """Decode the mask in its own mode. Raise `InputError` unless it is `height` x `width` pixels."""
        image = _read_image(self.file)
        if image.size != (width, height):
            raise InputError(
                f"The label map {self.file} is {image.width} x {image.height}, but its image is {width} x {height}. "
                "Resize it, or leave it out with `exclude`."
            )
        return image


class LabelMapMatches(NamedTuple):
    """A data set's segmentation masks by the path of their image, and those that match no image."""

    by_image: dict[Path, list[LabelMap]]
    unmatched: list[Path]
    """The maps for which no image was found."""


def has_label_map_name(file: Path, root: Path) -> bool:
    """Whether `file`, or one of its directories below `root`, is named like a mask. Its format does not matter."""
    return is_named_as_label_map(f"{file.stem}.png", file.relative_to(root).parts[:-1])


def detect_label_map(file: Path, root: Path) -> bool:
    """Return whether `file` is a segmentation mask: lossless, with two of a mask's name, one channel and flat areas.

    The names of its directories below `root` count as its name.
    """
    return file.suffix.lower() in LOSSLESS_SUFFIXES and is_label_map(file, has_label_map_name(file, root))


def match_label_maps(files: Collection[Path], images: Iterable[Path], ignore: int | None = None) -> LabelMapMatches:
    """Pair each segmentation mask in `files` with one of `images`, and select the value for its occluded pixels.

    That value is `ignore`. With None, 255 or 0 is inferred from the pixels of each group of masks that have the same
    directories and the same words, such as "labelIds", in their names. An ambiguous pair raises `InputError`.
    """
    pairs = match_to_images(files, images)
    groups: dict[tuple[frozenset[str], ...], list[Path]] = defaultdict(list)
    for file, image in pairs.items():
        directories = frozenset(file.parent.parts) - frozenset(image.parent.parts)
        groups[directories, frozenset(match[0] for match in _ROLE_WORDS.finditer(file.stem.lower()))].append(file)
    by_image = defaultdict(list)
    for members in groups.values():
        fill_value = _select_fill_value(members) if ignore is None else ignore
        for file in members:
            by_image[pairs[file]].append(LabelMap(file, fill_value))
    return LabelMapMatches(dict(by_image), [file for file in files if file not in pairs])


def match_to_images(files: Collection[Path], images: Iterable[Path]) -> dict[Path, Path]:
    """Map each mask in `files` to the one of `images` with the same stem, ignoring words such as "mask".

    Of several, the one with the most similar directories is used, and a tie raises `InputError`. Masks without an image
    are omitted.
    """
    by_key = defaultdict(list)
    for image in images if files else ():
        by_key[_get_stem_tokens(image)].append(image)
    pairs = {}
    for file in files:
        scores = {image: _score_pair(file, image) for image in by_key.get(_get_stem_tokens(file), ())}
        best_score = max(scores.values(), default=None)
        best = [image for image, score in scores.items() if score == best_score]
        if len(best) > 1:
            raise InputError(
                f"The label map {file} could belong to any of {format_truncated_list(best)}. "
                "Mirror the images' directories, or leave out the extra files with `exclude`."
            )
        if best:
            pairs[file] = best[0]
    return pairs


def _get_stem_tokens(file: Path) -> tuple[str, ...]:
    """Return the lowercase alphanumeric tokens of the stem of `file`, without words such as "mask" or "image"."""
    return tuple(re.findall(r"[^\W_]+", _ROLE_WORDS.sub(" ", file.stem.lower())))


def _score_pair(file: Path, image: Path) -> tuple[int, bool]:
    """Score `image` as the match of the mask `file`: higher for fewer differing directories, then for equal stems."""
    return -len(set(file.parent.parts) ^ set(image.parent.parts)), file.stem == image.stem


def _read_image(file: Path) -> Image.Image:
    """Decode `file` in its own mode, ignoring EXIF orientation. Raise `InputError` if it is unreadable."""
    read_header(file)  # checks the format and the size limit
    try:
        with Image.open(file) as image:
            return image.copy()
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"Cannot read the label map {file}: {error}.") from error


def _read_levels(file: Path) -> set[int] | None:
    """Return the values in an 8-bit, single-channel map, or None for any other."""
    image = _read_image(file)
    return set(np.flatnonzero(image.histogram()).tolist()) if image.mode in ("L", "P") else None


def _select_fill_value(files: Sequence[Path]) -> int:
    """Return the value for occluded pixels in the mask `files`: 255 ("ignore") if they have class indices, else 0.

    0 is for binary, antialiased, scaled, color and 16-bit masks, in which 255 is or could be a label.
    """
    if _read_levels(files[0]) is None:
        return 0
    levels = sorted({0}.union(*filter(None, map_in_threads(_read_levels, files))))
    if len(levels) <= 2 and levels[-1] in (0, 1, IGNORE_INDEX):
        return 0
    is_scaled = levels[-1] == IGNORE_INDEX and (levels[-2] >= _MIN_SOFT_MASK_LEVEL or np.ptp(np.diff(levels)) <= 2)
    return 0 if is_scaled else IGNORE_INDEX
