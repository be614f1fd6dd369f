"""The type and range of every recipe key. `default.toml` explains them; `versioning.py` says how to add one."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_SIDE_LENGTH = 1024

type Fraction = Annotated[float, Meta(ge=0, le=1)]
type FractionBelowOne = Annotated[float, Meta(ge=0, lt=1)]
type Factor = Annotated[float, Meta(ge=0, le=1000)]
type SideLength = Annotated[int, Meta(ge=8, le=MAX_SIDE_LENGTH)]
type Switch = bool | Literal["auto"]
type Precision = Literal["auto", "bf16", "fp16", "fp32"]

_BRANCHES = ("global", "holistic", "occluded", "completed")


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable section of a training configuration, which rejects unknown keys.

    A field with a default was added later, and its default trains as the code did before the field existed.
    """


class ModelSettings(Settings, frozen=True):
    """`[model]`: the network, its backbone and its heads."""

    network: Literal["fcformer", "frt"]
    backbone: str
    pretrained: bool
    weights: str
    image_size: tuple[SideLength, SideLength]
    stride: Annotated[int, Meta(ge=0, le=64)]
    streams: Literal["dual", "shared", "single"]
    parts: Annotated[int, Meta(ge=0, le=64)]
    camera_weight: Factor
    camera_dropout: Fraction
    drop_path: FractionBelowOne
    decoder_depth: Annotated[int, Meta(ge=0, le=24)]
    completion_share: Annotated[float, Meta(gt=0, lt=1)]
    occlusion_classifier: bool
    cosine_classifiers: bool
    feature: str
    patch_size: Annotated[int, Meta(ge=0, le=64)]
    width: Annotated[int, Meta(ge=0, le=2048)]
    depth: Annotated[int, Meta(ge=0, le=48)]
    heads: Annotated[int, Meta(ge=0, le=64)]
    pose: str
    region_width: Annotated[int, Meta(ge=4, le=2048, multiple_of=4)]
    least_visibility: Fraction
    pooling: Literal["mean", "gem"] = "mean"

    def __post_init__(self) -> None:
        """Raise `ValueError` if the settings conflict with each other, or if `feature` selects no head."""
        if self.network == "frt" and (self.streams != "single" or self.pooling != "mean"):
            raise ValueError('the network "frt" needs streams = "single" and pooling = "mean"')
        if not self.parts and self.streams != "single":
            raise ValueError(f'streams = "{self.streams}" needs part heads: set parts to at least 1')
        if self.pretrained and not self.weights and (self.patch_size or self.width or self.heads):
            raise ValueError("patch_size, width and heads must be 0, unless pretrained = false")
        if self.occlusion_classifier and not self.has_decoder:
            raise ValueError("occlusion_classifier chooses whether to use the decoder, and this model has none")
        if not self.branches:
            hint = "" if self.parts else "; with parts = 0, it has only global"
            raise ValueError(f'feature must be "full", or some of {"+".join(_BRANCHES)} that the model has{hint}')

    @property
    def branches(self) -> tuple[str, ...]:
        """The names of the heads that form the inference feature: those in `feature` that the model has.

        They are in the order global, holistic, occluded, completed. Empty if `feature` has an unknown name.
        """
        requested = set(_BRANCHES) if self.feature == "full" else {name.strip() for name in self.feature.split("+")}
        available = True, self.parts > 0, self.streams == "dual", self.has_decoder
        branches = (
            name for name, is_available in zip(_BRANCHES, available, strict=True) if is_available and name in requested
        )
        return tuple(branches) if requested <= set(_BRANCHES) else ()

    @property
    def views(self) -> int:
        """The number of images per crop in a training step: 2 (unoccluded and occluded), or 1 for a single stream."""
        return 1 if self.streams == "single" else 2

    @property
    def has_decoder(self) -> bool:
        return self.views == 2 and self.decoder_depth > 0


class BatchSettings(Settings, frozen=True):
    """`[batch]`: the PK sampler's P identities and K crops of each."""

    people: Annotated[int, Meta(ge=2, le=4096)]
    images: Annotated[int, Meta(ge=1, le=256)]
    mixed_cameras: bool = False

    @property
    def size(self) -> int:
        return self.people * self.images

    def count_epoch_steps(self, crop_count: int) -> int:
        """Return the number of steps in an epoch: the number of full batches in `crop_count` crops, and at least 1."""
        return max(1, crop_count // self.size)


class AugmentSettings(Settings, frozen=True):
    """`[augment]`: the geometric, color and occlusion augmentation of training crops."""

    flip: Fraction
    pad: Annotated[int, Meta(ge=0, le=512)]
    occluder: Literal["library", "erasing", "cutout", "cutmix", "mixup"]
    p: Fraction
    coverage: float | tuple[float, float]  # `Placement` checks these two; a range in such a union crashes msgspec 0.23
    occluders: int | tuple[int, int]
    same_on_batch: bool
    rule: Literal["hidden", "box"]
    realism: bool
    bystanders: Fraction
    crop: Fraction
    crop_keeps: Annotated[float, Meta(gt=0, le=1)]
    surfaces: Fraction = 0.0
    crop_sides: Fraction = 0.0
    colour: Annotated[float, Meta(ge=0, le=0.5)] = 0.0


class LossSettings(Settings, frozen=True):
    """`[loss]`: the loss terms and their variants."""

    global_identity: Literal["separate", "product"]
    completed_identity: bool
    global_triplet: bool
    cross_triplet: bool
    consistency: bool
    triplet: Literal["soft", "hinge", "plain"]
    triplet_on: Literal["raw", "normalised"]
    margin: Factor
    smoothing: FractionBelowOne
    completion_target: Literal["normalised", "raw"]
    cosine_margin: FractionBelowOne = 0.0
    teacher: str = ""


class OptimSettings(Settings, frozen=True):
    """`[optim]`: the optimizer, the learning rate schedule and the length of the run."""

    optimizer: Literal["adamw", "adam", "sgd"]
    schedule: Literal["cosine", "steps"]
    lr: Annotated[float, Meta(gt=0, le=1000)]
    layer_decay: Annotated[float, Meta(gt=0, le=1)]
    bias_lr_factor: Factor
    classifier_lr_factor: Factor
    momentum: Annotated[float, Meta(gt=0, lt=1)]
    weight_decay: Factor
    epochs: Annotated[int, Meta(ge=0, le=100_000)]
    most_steps: Annotated[int, Meta(ge=0, le=100_000_000)]
    warmup_share: FractionBelowOne
    seed: Annotated[int, Meta(ge=0, lt=2**32)]


class TuningSettings(Settings, frozen=True):
    """`[tuning]`: regularization toward the initial weights. The defaults disable it."""

    kept_share: FractionBelowOne = 0.0
    frozen_statistics: bool = False
    frozen_blocks: Annotated[int, Meta(ge=0, le=1000)] = 0

    @property
    def is_fine_tuning(self) -> bool:
        """Whether the result is averaged with the initial weights, or batch norm statistics are frozen."""
        return self.kept_share > 0 or self.frozen_statistics


NO_TUNING = TuningSettings()


class RecoverySettings(Settings, frozen=True):
    """`[recovery]`: the modules that rebuild an occluded query from its gallery neighbors (FRT), and their training."""

    method: Literal["mixing", "paper"]
    neighbours: Annotated[int, Meta(ge=1, le=100)]
    repeats: Annotated[int, Meta(ge=1, le=20)]
    shortlist: Annotated[int, Meta(ge=1, le=1000)]
    shared_visibility: Fraction
    wrong_neighbours: Annotated[int, Meta(ge=0, le=100)]
    stage_steps: Annotated[int, Meta(ge=0, le=100_000_000)]
    stage_lr: Annotated[float, Meta(gt=0, le=1)]
    stage_crops: Annotated[int, Meta(ge=1, le=1_000_000)]


class SpeedSettings(Settings, frozen=True):
    """`[speed]`: how a step is executed, which affects the result only by rounding."""

    precision: Precision
    compile: bool | Literal["auto", "whole"]
    cuda_graph: Switch
    checkpointing: Switch
    streaming: Switch


class Recipe(Settings, frozen=True):
    """Every setting of a training run."""

    model: ModelSettings
    batch: BatchSettings
    augment: AugmentSettings
    loss: LossSettings
    optim: OptimSettings
    recovery: RecoverySettings
    speed: SpeedSettings
    tuning: TuningSettings = NO_TUNING  # absent from formats 1 and 2

    @property
    def trains_recovery(self) -> bool:
        return self.recovery.stage_steps > 0 and self.optim.epochs > 0

    @property
    def occluder(self) -> str | None:
        """The occlusion augmentation, such as "library" (pasted objects) or "erasing"; None if it is disabled."""
        return self.augment.occluder if self.model.views == 2 or self.augment.p else None
