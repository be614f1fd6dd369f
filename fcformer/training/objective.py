"""A network and its losses as one module, so that DDP sees every use of a parameter."""

from torch import Tensor, nn

from fcformer.data.loader import Batch
from fcformer.models.losses import distillation_loss
from fcformer.models.network import Network
from fcformer.recipes.settings import LossSettings
from fcformer.training.distributed import DistributedContext
from fcformer_io.torch.devices import use_mixed_precision


class NetworkWithLoss(nn.Module):
    """Maps a `Batch` to its scalar loss terms by name. The forward pass uses `precision`, and the losses float32.

    It moves `model` to the device in training mode, and freezes its unused parameters. A batch with `teacher_cosines`
    adds the distillation term "teacher".
    """

    def __init__(self, model: Network, settings: LossSettings, precision: str, context: DistributedContext) -> None:
        super().__init__()
        self.model = model.to(context.device).train()
        self._settings = settings
        self._precision = precision
        self._context = context
        model.freeze_unused(settings)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        with use_mixed_precision(batch.views.device, self._precision):
            outputs = self.model(batch.views, batch.cameras, batch.keypoints, self._context.gather)
        negative_mask = batch.negative_mask if batch.negative_mask.numel() else None
        terms = self.model.loss(outputs, batch.labels, batch.masks, self._settings, negative_mask)
        if batch.teacher_cosines.numel():
            terms["teacher"] = distillation_loss(
                self.model.compute_cosines(outputs), batch.teacher_cosines, batch.labels, negative_mask
            )
        return terms
