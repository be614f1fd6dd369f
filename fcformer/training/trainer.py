"""The first stage of a run, which trains the network on images."""

import numpy as np
import torch

from fcformer.data.loader import Loader
from fcformer.data.training_set import TrainingSet
from fcformer.recipes.settings import Recipe
from fcformer.training.checkpoint import Checkpoint, Progress
from fcformer.training.distributed import DistributedContext
from fcformer.training.execution import choose_execution
from fcformer.training.initial_model import create_initial_model, log_unused_settings
from fcformer.training.objective import NetworkWithLoss
from fcformer.training.stage import Stage
from fcformer.training.teacher import Teacher
from fcformer.training.tuning import average_with, copy_weights, freeze_blocks, freeze_statistics
from fcformer_io.torch.devices import release_memory
from oil.library import Library


class Trainer(Stage):
    """Trains a network on augmented crops of `data`, from the checkpoint `start` or the recipe's initial weights.

    `library` holds the occluders to paste. It also applies the recipe's distillation teacher and fine-tuning settings,
    and records the hashes of the training crops in the model.
    """

    def __init__(
        self,
        data: TrainingSet,
        library: Library | None,
        recipe: Recipe,
        context: DistributedContext,
        start: Checkpoint | None = None,
    ) -> None:
        if context.device.type == "cuda":
            torch.cuda.set_device(context.device)  # streams and graphs belong to the current device
        self.loader = Loader(data, library, recipe, context.device, context.get_local_rows(recipe.batch.size))
        planner = self.loader.planner
        teacher = None
        if recipe.loss.teacher and planner.total_steps:
            teacher = Teacher(recipe.loss.teacher, data, context.device)
            release_memory()
        torch.manual_seed(recipe.optim.seed)
        start = start or _create_initial_checkpoint(data, recipe)
        model = start.model
        self._initial_weights = start.initial_weights
        self._initial_weight_fraction = recipe.tuning.kept_share
        if planner.total_steps:
            model.trained_crops = np.union1d(model.trained_crops, data.crops.hashes[data.samples.rows])
        if teacher:  # the teacher's training identities leak into the student
            model.trained_crops = np.union1d(model.trained_crops, teacher.trained_crops)
        if recipe.tuning.frozen_blocks and (recipe.model.pretrained or recipe.model.weights):
            freeze_blocks(model, recipe.tuning.frozen_blocks)
        execution = choose_execution(model, recipe, context)
        super().__init__(
            "Training",
            start,
            NetworkWithLoss(model, recipe.loss, execution.precision, context),
            self.loader.iter_batches(start.progress.steps, teacher.compute_cosines if teacher else None),
            recipe.optim,
            execution,
            context,
            steps=range(planner.total_steps),
            epoch_steps=planner.steps,
            is_data_parallel=True,
        )
        if recipe.tuning.frozen_statistics:
            freeze_statistics(model)
        if execution.compile:
            self.loader.compile(self._compiler.wrap)

    def step(self) -> None:
        """Take one optimizer step. After the last, blend in the fraction `tuning.kept_share` of the initial weights."""
        super().step()
        # Part of the last step, so that it happens exactly once even if the run is interrupted.
        if not self.steps_left:
            average_with(self.model, self._initial_weights, self._initial_weight_fraction)
            self._initial_weights = {}

    def get_checkpoint(self) -> Checkpoint:
        return super().get_checkpoint()._replace(initial_weights=self._initial_weights)


def _create_initial_checkpoint(data: TrainingSet, recipe: Recipe) -> Checkpoint:
    """Return the checkpoint of step 0: the initial model of `recipe` for the identities in `data`.

    It logs the settings that the backbone ignores, and includes a copy of the weights if `tuning.kept_share` is set.
    """
    model = create_initial_model(recipe.model, data.samples)
    log_unused_settings(model, recipe)
    return Checkpoint(model, {}, Progress(), copy_weights(model) if recipe.tuning.kept_share else {})
