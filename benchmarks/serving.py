"""Time a run's exports beside another ONNX model, and whole commands from start to finish.

python benchmarks/serving.py RUN IMAGE --peer osnet_x0_25.onnx
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnxruntime
from peers import compare

import fcformer
from fcformer_io.console import PATH

CROP_COUNT = 8


def create_onnx_runner(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    (images,) = session.get_inputs()
    batch = np.random.default_rng(0).standard_normal((CROP_COUNT, *images.shape[1:]), np.float32)
    return partial(session.run, None, {images.name: batch})


def create_command_runner(*arguments):
    return partial(
        subprocess.run, [sys.executable, "-m", "fcformer", *arguments, "--force"], check=True, capture_output=True
    )


@click.command(help=__doc__)
@click.argument("run", type=PATH)
@click.argument("image", type=PATH)
@click.option("--peer", type=PATH, help="An ONNX model that takes [N, 3, H, W].")
@click.option("--int8", is_flag=True, help="Time 8-bit exports too, of a transformer.")
def main(run, image, peer, int8):
    with tempfile.TemporaryDirectory() as temporary_directory:
        files = {"peer": peer} if peer else {}
        quantized = {"int8": {"int8": True}, "global int8": {"int8": True, "feature": "global"}} if int8 else {}
        for name, options in {"fp32": {}, **quantized}.items():
            metadata = fcformer.export(run, Path(temporary_directory, f"{name}.onnx"), **options)
            print(f"{name}: {metadata['bytes'] / 1e6:.1f} MB", metadata.get("int8_cost", ""), flush=True)
            files[name] = metadata["path"]
        compare(
            f"{CROP_COUNT} crops on one thread",
            "ms",
            30,
            1000,
            **{name: create_onnx_runner(file) for name, file in files.items()},
        )
        models = {"run": run} | {name: files[name] for name in ("fp32", "int8") if name in files}
        gallery = Path(temporary_directory, "gallery.npz")
        figure_path = Path(temporary_directory, "search.png")
        compare(
            "embed",
            "s",
            5,
            **{name: create_command_runner("embed", model, image, "-o", gallery) for name, model in models.items()},
        )
        searches = {
            name: create_command_runner("search", model, image, "--gallery", gallery, "-o", figure_path)
            for name, model in models.items()
        }
        compare("search", "s", 5, **searches)


if __name__ == "__main__":
    main()
