"""Time ViT-B's embedding beside a plain timm forward pass and TransReID's extraction loop, in one run.

    python benchmarks/embedding.py JPEG_DIRECTORY --transreid CHECKOUT

Random weights take the same time as trained ones. On an H100 the goal is 8x TransReID's speed from files,
with --images 20000.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnxruntime
import timm
import torch
from peers import compare, create_transreid_model
from torchvision import transforms

import fcformer
from fcformer.models.fcformer import FCFormer
from fcformer.models.network import ModelSpec, TrainingSource
from fcformer.recipes import load_recipe
from fcformer.runs.model_file import write_model
from fcformer_io.console import PATH
from fcformer_io.images import decode_in_chunks, read_rgb, resize
from fcformer_io.torch.devices import pick_device


def create_transreid_loop(checkout, paths, device):
    """Return a function that embeds `paths` on `device` with the data loader and fp32 model of `checkout`."""
    model, cfg = create_transreid_model(checkout)
    from datasets.bases import ImageDataset

    steps = [transforms.Resize(cfg.INPUT.SIZE_TEST), transforms.ToTensor()]
    steps.append(transforms.Normalize(cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD))
    images = ImageDataset([(path, 0, 0, 0) for path in paths], transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(images, cfg.TEST.IMS_PER_BATCH, num_workers=cfg.DATALOADER.NUM_WORKERS)
    model.to(device).eval()
    return torch.no_grad()(
        lambda: [model(batch[0].to(device), cam_label=batch[2].to(device)).cpu() for batch in loader]
    )


def time_cpu_inference(file, paths, temporary_directory):
    models = {
        name: fcformer.load(file, "cpu", *load_arguments)
        for name, load_arguments in {"fp32": (), "auto": ("auto",), "global": ("fp32", "global")}.items()
    }
    timm_model = timm.create_model("vit_base_patch16_224", img_size=(256, 128), num_classes=0).eval()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # spinning would slow the next timing
    session = onnxruntime.InferenceSession(fcformer.export(file, temporary_directory / "model.onnx")["path"], options)
    for count, repeats in ((1, 20), (32, 3)):
        images = np.stack([resize(read_rgb(path), 256, 128) for path in paths[:count]])
        batch = np.ascontiguousarray(images.transpose(0, 3, 1, 2) / np.float32(255))
        functions = {name: partial(model.embed, images) for name, model in models.items()}
        functions["ONNX Runtime"] = partial(session.run, None, {"images": batch})
        compare(
            f"A batch of {count}",
            "ms",
            repeats,
            1000,
            timm=partial(torch.inference_mode()(timm_model), torch.from_numpy(batch)),
            **functions,
        )


def time_decoding(paths):
    """Print the main process's CPU time per image of `paths`, which limits throughput with any number of cores."""
    for name, process_threshold in (("threads", None), ("processes", 0)):
        sum(1 for _ in decode_in_chunks(paths[:256], 256, 128, process_threshold))
        start = time.process_time()
        sum(1 for _ in decode_in_chunks(paths, 256, 128, process_threshold))
        print(f"Decoding in {name}: {1e6 * (time.process_time() - start) / len(paths):.0f} us an image in this process")


@click.command(help=__doc__)
@click.argument("directory", type=PATH)
@click.option("--transreid", "checkout", type=PATH, required=True)
@click.option("--images", default=128, help="How many files to embed.")
def main(directory, checkout, images):
    device = pick_device()
    all_paths = fcformer.list_images(directory)
    paths = np.resize(all_paths, images).tolist()
    with tempfile.TemporaryDirectory() as temporary_directory:
        file = Path(temporary_directory, "model.safetensors")
        write_model(file, FCFormer(ModelSpec(load_recipe().model, 751, (TrainingSource(None, tuple("123456")),))))
        functions = {name: partial(fcformer.load(file, precision=name).embed, paths) for name in ("fp32", "auto")}
        compare(
            f"From {images:,} files on {device}",
            "ms an image",
            2,
            1000 / images,
            TransReID=create_transreid_loop(checkout, paths, device),
            **functions,
        )
        if device.type == "cpu":
            time_cpu_inference(file, paths, Path(temporary_directory))
    time_decoding(all_paths[:5000])


if __name__ == "__main__":
    main()
