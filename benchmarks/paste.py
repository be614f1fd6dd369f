"""Time a paste through `Occlude` beside Pillow and Albumentations, on one thread, with the same cut-outs and boxes.

    python benchmarks/paste.py IMAGE

The other libraries get precomputed boxes, and each texture cropped to the image. Times are CPU time, and that of
`Occlude` includes planning. Albumentations is timed if it is installed.
"""

import os
import time
from functools import partial
from importlib.util import find_spec

import click
import cv2
import numpy as np
import psutil
import torch
from peers import compare
from PIL import Image
from torch.utils.data import DataLoader

import oia
import oil
from fcformer_io.console import PATH, library_option
from fcformer_io.images import read_rgb, resize
from oia.planning.bystanders import BYSTANDER_INDEX, create_bystander_texture
from oia.planning.planner import Plan, Planner


def iter_clipped_textures(library, rgb, count):
    """Plan `count` pastes on `rgb`, and yield each one's RGBA texture and its box, both clipped to the image."""
    height, width = rgb.shape[:2]
    for columns in Planner(library).plan(np.random.default_rng(0), count, height, width)[:, 0].tolist():
        plan = Plan(*columns)
        whole = create_bystander_texture(rgb) if plan.cutout == BYSTANDER_INDEX else library[plan.cutout].rgba
        rgba = whole[:, :: -1 if plan.flip else 1]
        box = np.clip([plan.left, plan.top, plan.left + plan.width, plan.top + plan.height], 0, [width, height] * 2)
        normalized_box = (box - [plan.left, plan.top] * 2) / ([plan.width, plan.height] * 2)
        left, top, right, bottom = np.rint(normalized_box * (rgba.shape[1::-1] * 2)).astype(int)
        yield rgba[top : max(bottom, top + 1), left : max(right, left + 1)].copy(), box.tolist()


def benchmark_pastes(library, rgb, count):
    """Print the time per paste on `rgb`, uint8 [H, W, 3], for each implementation, over `count` pastes."""
    height, width = rgb.shape[:2]
    textures = list(iter_clipped_textures(library, rgb, count))
    image = Image.fromarray(rgb)
    pil_textures = [(Image.fromarray(rgba), box) for rgba, box in textures]

    def paste_with_pillow():
        for texture, (left, top, right, bottom) in pil_textures:
            patch = texture.resize((right - left, bottom - top), Image.Resampling.BILINEAR)
            image.copy().paste(patch, (left, top), patch)

    implementations = {"Pillow": paste_with_pillow}
    if find_spec("albumentations"):
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
        from albumentations import OverlayElements

        overlay = OverlayElements(p=1)
        elements = [
            {
                "image": rgba[..., :3].copy(),
                "mask": rgba[..., 3] // 128,
                "bbox": np.divide(box, [width, height] * 2).tolist(),
            }
            for rgba, box in textures
        ]

        def paste_with_albumentations():
            for element in elements:
                overlay(image=rgb, overlay_metadata=element)

        implementations["Albumentations"] = paste_with_albumentations

    def run_occlude(occlude, argument):
        for identity in range(count):  # distinct identities, so that the same image can be its own bystander
            occlude(argument, people=[identity])

    tensor = torch.from_numpy(rgb).permute(2, 0, 1).contiguous()
    for realism in (False, True):
        occlude = oia.Occlude(library, p=1, seed=0, realism=realism)
        for kind, argument in {"PIL": image, "numpy": rgb, "tensor": tensor, "float tensor": tensor / 255}.items():
            implementations[f"{kind}{' with realism' * realism}"] = partial(run_occlude, occlude, argument)
    implementations["numpy with realism and 3 occluders"] = partial(
        run_occlude, oia.Occlude(library, p=1, seed=0, occluders=3), rgb
    )
    compare(f"One paste at {height} x {width}", "us", 5, scale=1e6 / count, clock=time.process_time, **implementations)


def read_whole_library(occlude, _):
    """Page in the whole library in a worker, and return the worker's process id."""
    occlude.library.pixels.sum()
    occlude(np.zeros((256, 128, 3), np.uint8))
    return os.getpid()


def measure_shared_memory(library, workers=8):
    """Print how many copies of `library` a DataLoader's processes keep in memory, from the sum of their PSS."""
    for start_method in ("fork", "spawn"):
        work = partial(read_whole_library, oia.Occlude(library, p=1))
        options = {"num_workers": workers, "multiprocessing_context": start_method, "persistent_workers": True}
        loader = DataLoader(range(workers), batch_size=None, collate_fn=work, **options)
        processes = [psutil.Process(pid) for pid in (os.getpid(), *loader)]
        pss_bytes = sum(
            area.pss for p in processes for area in p.memory_maps() if area.path == str(library.path.resolve())
        )
        copy_count = pss_bytes / library.path.stat().st_size
        print(f"{workers} workers ({start_method}) and their parent hold {copy_count:.2f} copies")


@click.command(help=__doc__)
@click.argument("image", type=PATH)
@library_option
def main(image, library):
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    occluders = oil.Library.open(library)
    rgb = read_rgb(image)
    benchmark_pastes(occluders, resize(rgb, 256, 128), 2000)
    benchmark_pastes(occluders, resize(rgb, 1024, 1024), 100)
    measure_shared_memory(occluders)


if __name__ == "__main__":
    main()
