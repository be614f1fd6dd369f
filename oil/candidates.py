"""The types that sources pass to curation: images, candidate objects with undecoded masks, and rejections."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from fcformer_io.annotations.instance import Instance
from fcformer_io.errors import InputError
from fcformer_io.fragments import Box, ImageBox
from oil.licenses import UNKNOWN, License
from oil.region import Region

BAD_BOX = "with a bad box"
BAD_MASK = "with a bad mask"
# These are keys of `dropped` in the JSON of released versions, so they cannot change.
BAD_IMAGE = "with a bad photograph"
MISSING_IMAGE = "with no photograph"
IN_TEST_SPLIT = "in a re-ID data set's test split"


type Track = tuple[str, int]
"""A label and a track ID. The label is needed because some trackers number each class from 1."""


class SourceImage(msgspec.Struct, eq=False, gc=False):
    """An image's metadata and annotations. Its pixels are loaded on demand."""

    name: str
    path: str | None
    """The image file, or None if it was not found."""
    height: int
    """The annotated height in pixels, or 0 if the annotations omit it."""
    width: int
    """The annotated width in pixels, or 0 if the annotations omit it."""
    annotations: list[Instance]
    """All annotated instances, including those that are not occluders."""
    url: str | None = None
    """The image's URL, for attribution."""
    license: License = UNKNOWN
    identity: str | None = None
    """The identity, if the image is a re-ID crop."""
    is_crop: bool = False
    """Whether the image is known to be a re-ID crop, regardless of its size."""
    video: str | None = None
    """The video file or frame directory, if the image is a frame."""
    fetch: Callable[[], bytes] | None = None
    """Returns the encoded image, if it is downloaded or embedded instead of stored at `path`."""
    is_remote: bool = False
    orientation: int | None = None
    """The EXIF orientation to apply to the masks. None until `oil.source_images.resolve_orientation` sets it."""
    box: Box | None = None
    """The part of the file that is the image, for a crop that a CSV file locates in a frame."""

    @property
    def pixel_path(self) -> str | ImageBox:
        """The argument for the image readers: an `ImageBox` if `box` is set, else `path`, which must not be None."""
        return ImageBox(str(self.path), self.box) if self.box else str(self.path)


class CutoutImage(SourceImage, eq=False):
    """An image of one object with an alpha channel as its mask, and no annotations."""

    id: str = ""
    """The ID of the resulting cut-out."""
    quality: float | None = None
    """The quality in [0, 1] from an export's manifest. If None, it is computed from the image's size."""
    held_out: bool | None = None
    """The held-out flag from an export's manifest. If None, it is computed from the image's hash."""
    may_be_opaque: bool = False
    """Whether an image without transparent pixels is accepted, as for a billboard."""


class Candidate(msgspec.Struct, gc=False):
    """An annotated object of a selected class, before curation."""

    image: SourceImage
    annotation: Instance
    category: str
    is_box: bool = False
    """Whether the annotation is only a box, so that the segmenter must predict the mask."""
    track: Track | None = None
    """The object's track, in a video. Each track yields at most one cut-out."""
    region: Region | None = None
    """The predicted mask in upright image coordinates, or None before segmentation."""
    expected_iou: float = 1.0
    """The segmenter's IoU estimate for `region`, in [0, 1]."""


class Rejection(NamedTuple):
    """The reason that an object is excluded from the library."""

    reason: str
    """A phrase that follows a count, as in "12 too small". It is also a key in the JSON report."""
    problem: str | None = None
    """A message that names the file and the defect, if the cause is invalid input."""


class UnusableError(InputError):
    """An input error that rejects one object or image without failing the build.

    Its `rejection` has `reason`, the phrase that it is counted under, and `problem`, which is also the message.
    """

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(problem)
        self.rejection = Rejection(reason, problem)


@dataclass
class Rejections:
    """The rejection counts and input problems of a build."""

    dropped: Counter[str] = field(default_factory=Counter)
    """The number of objects rejected for each reason."""
    let_in: Counter[str] = field(default_factory=Counter)
    """The number of objects kept despite each defect, because their class was underfilled or a user selected them."""
    problems: dict[str, None] = field(default_factory=dict)
    """Messages about invalid files and masks, as an insertion-ordered set."""

    def record(self, rejection: Rejection) -> None:
        """Count one object under the reason of `rejection`, and add its problem message if it has one."""
        self.dropped[rejection.reason] += 1
        if rejection.problem:
            self.add_problem(rejection.problem)

    def add_problem(self, problem: str) -> None:
        """Add the message `problem` to `problems`, unless it is already there."""
        self.problems[problem] = None

    def describe(self) -> str:
        """Format `dropped` as "12 too small, 3 crowds", in descending order of count."""
        return format_reason_counts(self.dropped)


def format_reason_counts(reasons: Counter[str]) -> str:
    """Format `reasons` as "12 too small, 3 crowds", in descending order of count."""
    return ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())


type SegmentFunction = Callable[[Candidate], Candidate]
"""Returns a copy of a box-only candidate with `region` set, or raises `UnusableError`."""
