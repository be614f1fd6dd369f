"""The recipe defaults for fine-tuning, which limit forgetting on a small data set.

The values were selected with benchmarks/fine_tuning.py.
"""

from collections.abc import Collection

import msgspec

from fcformer.recipes import override_recipe
from fcformer.recipes.settings import ModelSettings, Recipe

LR_FACTOR = 0.2
TARGET_STEPS = 100
"""The approximate length of the run, within 1 to `MAX_EPOCHS` epochs."""
MAX_EPOCHS = 20
INITIAL_WEIGHT_FRACTION = 0.5
_NON_ARCHITECTURE_KEYS = ("weights", "pretrained", "feature", "pose", "drop_path", "camera_dropout")


def apply_fine_tuning_defaults(
    recipe: Recipe,
    parent: ModelSettings,
    explicit_keys: Collection[str],
    *,
    identity_count: int,
    crop_count: int,
    is_lr_lowered: bool,
) -> Recipe:
    """Return `recipe` with the fine-tuning defaults for `identity_count` identities and `crop_count` crops.

    It limits `batch.people` to `identity_count` and removes the teacher. If the architecture is that of `parent`, it
    also scales the learning rate by `LR_FACTOR`, sets the epochs for about `TARGET_STEPS` steps, enables averaging with
    the initial weights, and freezes the batch norm statistics.

    Args:
        parent: The settings of the model that is fine-tuned.
        explicit_keys: The keys that the user set, without their section. They are not changed.
        is_lr_lowered: Whether `recipe` is already a fine-tuning recipe, whose learning rate is then kept.
    """

    def apply_defaults(recipe: Recipe, **settings: object) -> Recipe:
        """Return `recipe` with those of `settings` that the user did not set explicitly."""
        return override_recipe(
            recipe, [f"{name}={value}" for name, value in settings.items() if name not in explicit_keys]
        )

    recipe = apply_defaults(recipe, people=max(2, min(recipe.batch.people, identity_count)), teacher="")
    if not is_same_network(recipe.model, parent):
        return recipe
    lr_factor = 1 if is_lr_lowered else LR_FACTOR
    return apply_defaults(
        recipe,
        lr=f"{recipe.optim.lr * lr_factor:.3g}",
        epochs=max(1, min(round(TARGET_STEPS / recipe.batch.count_epoch_steps(crop_count)), MAX_EPOCHS)),
        kept_share=INITIAL_WEIGHT_FRACTION,
        frozen_statistics=True,
    )


def is_same_network(settings: ModelSettings, parent: ModelSettings) -> bool:
    """Return whether two models have one architecture: equal settings but for weights, feature, pose and dropout."""
    return (
        msgspec.structs.replace(settings, **{name: getattr(parent, name) for name in _NON_ARCHITECTURE_KEYS}) == parent
    )
