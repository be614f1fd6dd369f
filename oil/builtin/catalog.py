"""The built-in library's classes, with the generator and the cut-out count of each."""

from collections.abc import Callable, Iterator

import numpy as np

from oil.builtin import architecture, objects, plants
from oil.builtin.camera import capture_image
from oil.builtin.canvas import Canvas
from oil.builtin.sampler import NoiseFields, Sampler
from oil.classes import CLASSES, OccluderClass

BUILTIN_CLASSES = CLASSES | {
    "bin": OccluderClass("strong", size=1.0, boxy=True),
    "cabinet": OccluderClass("strong", size=1.35, boxy=True),
    "carton": OccluderClass("strong", size=1.0, boxy=True),
    "sign stand": OccluderClass("strong", size=1.3, boxy=True),
}

_GENERATORS: dict[str, tuple[Callable[[Sampler], Canvas], int]] = {
    "bench": (objects.draw_bench, 5),
    "umbrella": (objects.draw_umbrella, 5),
    "suitcase": (objects.draw_suitcase, 10),
    "wall": (architecture.draw_wall, 32),
    "counter": (architecture.draw_counter, 10),
    "door": (architecture.draw_door, 15),
    "pillar": (architecture.draw_pillar, 25),
    "railing": (architecture.draw_railing, 10),
    "foliage": (plants.draw_foliage, 15),
    "branch": (plants.draw_branch, 5),
    "bin": (objects.draw_bin, 15),
    "cabinet": (objects.draw_cabinet, 10),
    "carton": (objects.draw_cartons, 10),
    "sign stand": (objects.draw_sign_stand, 5),
}


def generate_cutouts() -> Iterator[tuple[str, int, np.ndarray]]:
    """Render the built-in synthetic occluders. Yield (class name, index in the class, RGBA uint8 [H, W, 4]).

    H and W are multiples of 32. Each cut-out has its own seed, so a change to one class leaves the others unchanged.
    """
    noise_fields = NoiseFields()
    for category, (draw, count) in _GENERATORS.items():
        for index in range(count):
            sampler = Sampler(f"{category} {index}", noise_fields)
            yield category, index, capture_image(draw(sampler))
