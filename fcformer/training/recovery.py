"""Training of the recovery stages, graph matching (G) and the transformer (T), on a trained network's features."""

import itertools
from collections.abc import Generator

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from fcformer.data.augment import AugmentParams
from fcformer.data.loader import Loader
from fcformer.data.negatives import TrainingNegatives
from fcformer.data.sampler import PKSampler
from fcformer.data.training_set import Samples, TrainingSet
from fcformer.descriptors import Descriptors
from fcformer.models.factory import add_recovery
from fcformer.models.network import Network
from fcformer.models.recovery.losses import FeatureBank, GraphLoss, QueryBatch, TransformerLoss
from fcformer.recipes import override_recipe
from fcformer.recipes.settings import BatchSettings, Recipe
from fcformer.training.checkpoint import Checkpoint
from fcformer.training.distributed import DistributedContext
from fcformer.training.execution import Execution
from fcformer.training.stage import Stage
from fcformer_io.console import show_progress
from fcformer_io.torch.devices import pick_precision, use_mixed_precision
from oil.library import Library

GRAPH_STAGE = 1
TRANSFORMER_STAGE = 2
_MIXING_BATCH_SHAPE = 16, 2  # P and K; queries are ranked against the whole bank, so K can be small
_STEPS_PER_ROUND = 100
_OPTIMIZER_OVERRIDES = "optimizer=adam schedule=cosine momentum=0.9 weight_decay=0 warmup_share=0 bias_lr_factor=1"


class RecoveryTrainer(Stage):
    """Trains FRT's graph matcher or its recovery transformer on the precomputed features in `bank`.

    It freezes the network in `start`, and attaches both modules to it if they are absent.

    Args:
        stage: `GRAPH_STAGE` or `TRANSFORMER_STAGE`.
        start: A checkpoint from this stage, or from the end of the previous one.
        network_steps: The number of steps that trained the network. This stage's steps are numbered after those.
        negatives: Which identities are known to be different people. None if all are.
    """

    def __init__(
        self,
        stage: int,
        bank: FeatureBank,
        recipe: Recipe,
        context: DistributedContext,
        start: Checkpoint,
        network_steps: int,
        negatives: TrainingNegatives | None = None,
    ) -> None:
        settings = recipe.recovery
        model = start.model
        if start.progress.stage != stage:
            start = Checkpoint(model, {}, msgspec.structs.replace(start.progress, stage=stage, scaler={}))
        if model.recovery is None:
            torch.manual_seed(recipe.optim.seed)
            add_recovery(model, settings)
        stages = model.to(context.device).requires_grad_(False).recovery
        objective: nn.Module
        if stage == GRAPH_STAGE:
            objective = GraphLoss(stages, bank, recipe.loss)
        else:
            objective = TransformerLoss(stages, bank, recipe.loss, model.classify)
        first_step = network_steps + (stage - GRAPH_STAGE) * settings.stage_steps
        super().__init__(
            "Graph matching" if stage == GRAPH_STAGE else "Recovery",
            start,
            objective,
            _iter_query_batches(bank, negatives, recipe, stage, start.progress.steps - first_step),
            override_recipe(recipe, [*_OPTIMIZER_OVERRIDES.split(), f"lr={settings.stage_lr}"]).optim,
            Execution("fp32", compile=False, cuda_graph=False, checkpointing=False),
            context,
            steps=range(first_step, first_step + settings.stage_steps),
            epoch_steps=_STEPS_PER_ROUND,
            is_data_parallel=False,
        )


def _iter_query_batches(
    bank: FeatureBank, negatives: TrainingNegatives | None, recipe: Recipe, stage: int, completed_steps: int
) -> Generator[QueryBatch, None, None]:
    """Yield endless, seeded batches of P identities x K crops from `bank`, skipping the first `completed_steps`.

    `stage` is part of the seed. Each crop is flagged as occluded with probability 0.5. `negatives`, the identities
    known to be different people, adds a negative mask to each batch.
    """
    labels = bank.labels.cpu().numpy()
    device = bank.labels.device
    is_paper_method = recipe.recovery.method == "paper"
    identity_count, crops_per_identity = (
        (recipe.batch.people, recipe.batch.images) if is_paper_method else _MIXING_BATCH_SHAPE
    )
    sampler = PKSampler(
        labels, BatchSettings(min(identity_count, len(np.unique(labels))), crops_per_identity), negatives
    )
    first_epoch, skipped = divmod(completed_steps, sampler.steps)
    for epoch in itertools.count(first_epoch):
        rng = np.random.default_rng([recipe.optim.seed, stage, epoch])
        rows = sampler.sample_epoch(rng)
        is_occluded = rng.random(rows.shape) < 0.5
        device_rows = torch.from_numpy(rows[skipped:]).to(device)
        device_is_occluded = torch.from_numpy(is_occluded[skipped:]).to(device)
        for index, step_rows in enumerate(rows[skipped:]):
            negative_mask = None
            if negatives:
                negative_mask = torch.from_numpy(negatives.get_negative_mask(labels[step_rows])).to(device)
            yield QueryBatch(device_rows[index], device_is_occluded[index], negative_mask)
        skipped = 0


@torch.no_grad()
def build_bank(
    model: Network, data: TrainingSet, library: Library | None, recipe: Recipe, device: torch.device
) -> FeatureBank:
    """Return the features of `model` for a sample of the training crops, both clean and occluded from `library`.

    The sample has up to `recovery.stage_crops` crops, with no flip, shift or color jitter. The result depends only on
    the arguments, so a resumed run rebuilds the same bank. It moves `model` to `device`, in evaluation mode.
    """
    rng = np.random.default_rng([recipe.optim.seed, GRAPH_STAGE])
    batch_size = recipe.batch.size
    indices = _sample_bank_crops(data.samples, recipe.recovery.stage_crops, rng)
    loader = Loader(data, library, recipe, device, slice(None))
    precision = pick_precision(device, recipe.speed.precision)
    # The shuffled order gives each batch several identities. The last batch is padded with the first crops.
    planned = loader.planner.sample_params(
        np.resize(indices, -(-len(indices) // batch_size) * batch_size), rng, occlude_all=True
    )
    columns = AugmentParams(*np.moveaxis(planned[..., : len(AugmentParams._fields)], -1, 0))
    color_columns = (columns.saturation, columns.contrast, columns.red, columns.green, columns.blue)
    for column in (columns.flip, columns.shift_y, columns.shift_x, *color_columns):
        column[:] = 0
    model.to(device).eval()

    clean = []
    occluded = []
    with show_progress("Extracting training features", planned[..., 0].size) as advance:
        for step, (crops, params, host_labels) in enumerate(loader.read(planned)):
            batch = loader.augment(crops, params, host_labels, step)
            originals = crops[:batch_size].permute(0, 3, 1, 2) / 255
            keypoints = loader.keypoints[AugmentParams.from_batch(params).image]
            with use_mixed_precision(device, precision):
                clean.append(model.extract_features(originals, batch.cameras, keypoints))
                occluded.append(model.extract_features(batch.views[-batch_size:], batch.cameras, batch.keypoints))
            advance(batch_size)
    labels = torch.from_numpy(data.samples.labels[indices]).to(device)
    cameras = torch.from_numpy(data.samples.cameras[indices]).to(device)
    return FeatureBank(
        _concatenate_descriptors(clean, len(indices)), _concatenate_descriptors(occluded, len(indices)), labels, cameras
    )


def _concatenate_descriptors(batches: list[Descriptors[Tensor]], count: int) -> Descriptors[Tensor]:
    """Concatenate the features and visibilities of `batches`, and return the first `count` rows of each."""
    features = torch.cat([batch.features for batch in batches])
    visibilities = torch.cat([batch.visibilities for batch in batches])
    return Descriptors(features[:count], visibilities[:count])


def _sample_bank_crops(samples: Samples, max_crops: int, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of up to `max_crops` of `samples`, shuffled: int64 [n].

    Whole identities are sampled, so that a crop keeps all of its positives. At least two identities are sampled, and
    are truncated if they exceed the limit. Unlabeled tracks are sampled together with co-occurring tracks.
    """
    counts = np.bincount(samples.labels)
    identities = rng.permutation(len(counts))
    negatives = samples.find_negatives()
    if negatives:  # a few tracks sampled uniformly from a long video would rarely co-occur
        identities = identities[np.argsort(~negatives.has_negatives()[identities], kind="stable")]
        identities = np.fromiter(negatives.iter_with_cooccurring(identities), np.int64)
    kept = identities[: max(2, int(np.searchsorted(counts[identities].cumsum(), max_crops, "right")))]
    return rng.permutation(np.flatnonzero(np.isin(samples.labels, kept)))[: max(max_crops, 2)]
