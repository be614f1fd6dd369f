"""Time a build from an annotation file of COCO train's size, beside a plain pycocotools and Pillow script.

    python benchmarks/library.py --like instances_a.json --like instances_b.json

The file is generated: each of its images has the masks of one from a real COCO file, mirrored, scaled and
shifted, over one of 4,000 noise images. The baseline script is given the objects that curation selected, and
extracts no surfaces.
"""

import contextlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import click
import cv2
import numpy as np
from commands import CLI, run_measured

import oil
from fcformer_io.annotations.instance import encode_raw
from fcformer_io.console import PATH
from oil.choices import compute_region_id
from oil.masks import decode_mask

HEIGHT = 480
WIDTH = 640
UNIQUE_IMAGE_COUNT = 4000
DATASET_DIRECTORIES = ("annotations", "train2017")
ANNOTATIONS = "annotations/instances_train2017.json"
BASELINE_SCRIPT = f"""
import json, time
from PIL import Image, ImageFilter
from pycocotools.coco import COCO

start = time.perf_counter()
coco = COCO("{ANNOTATIONS}")
open("loading.txt", "w").write(f"{{time.perf_counter() - start:.1f}}")
for annotation in coco.loadAnns(json.load(open(".selected.json"))):
    image = Image.open("train2017/" + coco.imgs[annotation["image_id"]]["file_name"]).convert("RGB")
    mask = Image.fromarray(coco.annToMask(annotation) * 255)
    cutout = image.crop(mask.getbbox())
    cutout.putalpha(mask.crop(mask.getbbox()).filter(ImageFilter.MinFilter(3)).filter(ImageFilter.GaussianBlur(0.7)))
    cutout.thumbnail((384, 384))
    cutout.save(f"plain/{{annotation['id']}}.png")
"""


def read_layouts(files):
    """Return the normalized polygons of each image of about 4:3 in the COCO `files`, and the categories."""
    layouts = {}
    for file in files:
        coco = json.loads(file.read_text())
        sizes = {
            image["id"]: (image["width"], image["height"])
            for image in coco["images"]
            if 1.25 < image["width"] / image["height"] < 1.55
        }
        for annotation in coco["annotations"]:
            size = sizes.get(annotation["image_id"])
            if size and not annotation["iscrowd"]:
                polygons = [np.reshape(points, (-1, 2)) / size for points in annotation["segmentation"]]
                layouts.setdefault(annotation["image_id"], {})[annotation["id"]] = annotation["category_id"], polygons
    return [list(objects.values()) for objects in layouts.values()], coco["categories"]


def generate_dataset(root, files, image_count, mask_count):
    """Write a COCO data set with the polygons of the COCO `files` to the new directory `root`, and change to it."""
    rng = np.random.default_rng(0)
    layouts, categories = read_layouts(files)
    for directory in DATASET_DIRECTORIES:
        (root / directory).mkdir(parents=True)
    os.chdir(root)
    for image_id in range(image_count):
        if image_id < UNIQUE_IMAGE_COUNT:  # about as many bytes as a COCO image
            layers = (rng.uniform(0, 85, (HEIGHT // cell, WIDTH // cell, 3)).astype(np.uint8) for cell in (2, 8, 32))
            image = sum(cv2.resize(layer, (WIDTH, HEIGHT)) for layer in layers)
            cv2.imwrite(f"train2017/{image_id:012d}.jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 96])
        else:
            os.link(f"train2017/{image_id % UNIQUE_IMAGE_COUNT:012d}.jpg", f"train2017/{image_id:012d}.jpg")

    def generate_annotations():
        annotation_count = 0
        for image_id in range(image_count):
            scale = np.array([WIDTH * rng.choice([-1, 1]), HEIGHT]) * rng.uniform(1, 1.1)
            center = np.array([WIDTH, HEIGHT]) / 2 + rng.uniform(-2, 2, 2)
            layout = layouts[rng.integers(len(layouts))]
            # An image's last objects are dropped if the running total is ahead of `mask_count`'s schedule.
            for category, normalized_polygons in layout[
                : max(1, mask_count * min(image_id + 50, image_count) // image_count - annotation_count)
            ]:
                polygons = [
                    ((points - 0.5) * scale + center).clip(0, (WIDTH, HEIGHT)).round(2)
                    for points in normalized_polygons
                ]
                low = np.concatenate(polygons).min(axis=0)
                high = np.concatenate(polygons).max(axis=0)
                annotation_count += 1
                yield {
                    "segmentation": [points.ravel().tolist() for points in polygons],
                    "area": sum(cv2.contourArea(points.astype(np.float32)) for points in polygons),
                    "iscrowd": 0,
                    "image_id": image_id,
                    "bbox": np.round([*low, *(high - low)], 2).tolist(),
                    "category_id": category,
                    "id": annotation_count,
                }
        print(f"{image_count:,} images, {annotation_count:,} masks", end=", ", flush=True)

    size = {"height": HEIGHT, "width": WIDTH, "license": 1, "date_captured": "2013-11-14 11:18:45"}
    image_records = [{"id": image_id, "file_name": f"{image_id:012d}.jpg", **size} for image_id in range(image_count)]
    with Path(ANNOTATIONS).open("w") as file:
        file.write(json.dumps({"images": image_records, "categories": categories})[:-1] + ',"annotations":[')
        file.writelines(
            "," * (row["id"] > 1) + json.dumps(row, separators=(",", ":")) for row in generate_annotations()
        )
        file.write("]}")


def write_selected_ids():
    library = oil.Library.open("library.oil")
    objects = [entry for entry in library.entries if not library.classes[entry.category].surface]
    ids = {entry.id for entry in objects}
    image_ids = {int(entry.source[:12]) for entry in objects}
    selected_ids = []
    for row in json.loads(Path(ANNOTATIONS).read_text())["annotations"]:
        with contextlib.suppress(oil.InputError):
            if row["image_id"] in image_ids:
                region = decode_mask(encode_raw(row["segmentation"]), HEIGHT, WIDTH)
                selected_ids += [row["id"]] * (compute_region_id(f"{row['image_id']:012d}.jpg", region) in ids)
    if len(selected_ids) != len(objects):
        raise RuntimeError(f"Found {len(selected_ids)} of the library's {len(objects)} objects.")
    Path(".selected.json").write_text(json.dumps(selected_ids))


def run_in_subprocess(function, *arguments):
    """Call `function` in a subprocess. This process must stay small, since children inherit its peak memory."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(function, arguments)


@click.command(help=__doc__)
@click.option("--like", type=PATH, multiple=True, required=True, help="A real COCO instances file. Repeatable.")
@click.option("--share", "fraction", default=1.0, help="Fraction of COCO train's 118,000 images and 860,000 masks.")
@click.option("--turns", "repeat_count", default=3, help="Repetitions of each timing.")
@click.option("--dataset", type=PATH, help="A directory to generate the data set in. One that exists is reused.")
def main(like, fraction, repeat_count, dataset):
    files = [file.absolute() for file in like]
    dataset = dataset.absolute() if dataset else Path(".coco")  # hidden, so that the build reads only the links to it
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        if not dataset.exists():
            run_in_subprocess(generate_dataset, dataset, files, round(118_000 * fraction), round(860_000 * fraction))
        for name in DATASET_DIRECTORIES:
            Path(name).symlink_to(dataset / name)
        Path("plain").mkdir()
        print(f"{Path(ANNOTATIONS).stat().st_size / 1e6:.0f} MB")
        build_command = [CLI, "oil", "build", "--coco", ".", "-o", "library.oil", "--force"]
        run_measured(build_command)
        run_in_subprocess(write_selected_ids)
        runs = [(run_measured(build_command), run_measured(["-c", BASELINE_SCRIPT])) for _ in range(repeat_count)]
        (build_seconds, build_memory), (baseline_seconds, baseline_memory) = np.median(runs, axis=0)
        cutout_count = len(oil.Library.open("library.oil"))
        print(f"oil build, {cutout_count:,} cut-outs: {build_seconds:.1f} s, {build_memory:,.0f} MiB")
        loading = Path("loading.txt").read_text()
        print(f"pycocotools and Pillow: {baseline_seconds:.1f} s ({loading} s to load), {baseline_memory:,.0f} MiB")
        print(f"{baseline_seconds / build_seconds:.1f}x as fast, in {build_memory / baseline_memory:.0%} of the memory")

        open_times = []
        for _ in range(20):
            start = time.perf_counter()
            oil.Library.open("library.oil")
            open_times.append(time.perf_counter() - start)
        print(f"Opening that library: {statistics.median(open_times) * 1000:.1f} ms")
        for command in ("review", "export", "show"):
            print("{}: {:.1f} s, {:,.0f} MiB".format(command, *run_measured([CLI, "oil", command, "library.oil"])))
        rebuild_command = [CLI, "oil", "build", "--cutouts", "cutouts", "-o", "again.oil"]
        print("build from that export: {:.1f} s, {:,.0f} MiB".format(*run_measured(rebuild_command)))


if __name__ == "__main__":
    main()
