"""Time `build --segment` against a plain transformers loop over the same objects.

    python benchmarks/segmenting.py --coco DIRECTORY --crops Market-1501

DIRECTORY has COCO annotations, whose masks are ignored. The plain loop passes each image to SAM 2 once, with all the
boxes that the build segments, and each crop separately. It neither selects nor extracts cut-outs. Neither time
includes loading the model. The last column compares the build's masks with the loop's.
"""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import click
import numpy as np
import torch
from transformers import Sam2Model, Sam2Processor

import oil
from fcformer_io.console import PATH
from fcformer_io.tables import format_table
from fcformer_io.torch.devices import pick_device
from oil.source_images import create_upright_box_mask, load_source_image
from oil.sources.annotated import find_json_files
from oil.sources.mining.sam import Sam
from oil.sources.mining.segmenter import Segmenter

MODEL = oil.Mining().segmenter


def time_build(source, output_directory, **options):
    """Build a library from `source`, and return the time in seconds and the segmented candidates by image."""
    segmented = defaultdict(dict)
    segment = Segmenter.segment

    def record_segment(self, candidate):
        masked = segment(self, candidate)
        segmented[masked.image][masked.annotation.box] = masked
        return masked

    with (
        mock.patch.object(Segmenter, "_model", Sam(MODEL, None)),
        mock.patch.object(Segmenter, "segment", record_segment),
    ):
        start = time.perf_counter()
        oil.build(source, output_directory / "a.oil", segment=True, cache=output_directory, force=True, **options)
        return time.perf_counter() - start, {
            image: list(candidates.values()) for image, candidates in segmented.items()
        }


@torch.inference_mode()
def time_baseline(segmented):
    """Segment the candidates in `segmented` with a plain loop. Returns the seconds, and each IoU with the build."""
    device = pick_device()
    model = Sam2Model.from_pretrained(MODEL).to(device)
    processor = Sam2Processor.from_pretrained(MODEL)
    seconds = 0
    ious = []
    for image, candidates in segmented.items():
        boxes = [create_upright_box_mask(image, candidate.annotation).box for candidate in candidates]
        corners = [[left, top, right, bottom] for top, left, bottom, right in boxes]
        start = time.perf_counter()
        inputs = processor(images=load_source_image(image)[0], input_boxes=[corners], return_tensors="pt").to(device)
        logits = model(**inputs, multimask_output=False).pred_masks
        masks = processor.post_process_masks(logits.cpu(), inputs["original_sizes"])[0][:, 0].numpy()
        seconds += time.perf_counter() - start
        for candidate, mask in zip(candidates, masks, strict=True):
            intersection = np.count_nonzero(mask[candidate.region.window] & candidate.region.mask)
            ious.append(intersection / (mask.sum() + np.count_nonzero(candidate.region.mask) - intersection))
    return seconds, ious


def write_boxes_only(coco_directory, output_directory, image_count):
    content = json.loads(find_json_files(coco_directory)[-1].read_text())
    image_ids = {image["id"] for image in content["images"][:image_count]}
    content["annotations"] = [
        annotation | {"segmentation": []}
        for annotation in content["annotations"]
        if annotation["image_id"] in image_ids
    ]
    file = output_directory / "boxes.json"
    file.write_text(json.dumps(content))
    return file


@click.command(help=__doc__)
@click.option("--coco", type=PATH, required=True)
@click.option("--crops", type=PATH, required=True, help="A re-ID data set.")
@click.option("--photographs", "image_count", default=40, show_default=True)
@click.option("--pedestrians", default=8, show_default=True, help="How many to take from the crops.")
def main(coco, crops, image_count, pedestrians):
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory)
        for name, source, options in (
            ("Images", write_boxes_only(coco, output_directory, image_count), {"images": coco}),
            ("Crops", crops, {"size": pedestrians}),
        ):
            seconds, segmented = time_build(source, output_directory, **options)
            baseline_seconds, ious = time_baseline(segmented)
            times = [f"{baseline_seconds:.1f} s", f"{seconds:.1f} s", f"{baseline_seconds / seconds:.1f}x"]
            rows.append([name, str(len(segmented)), str(len(ious)), *times, f"{statistics.median(ious):.2f}"])
    print(format_table(["", "images", "objects", "plain loop", "build", "ratio", "median IoU"], rows))


if __name__ == "__main__":
    main()
