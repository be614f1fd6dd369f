"""Measure pasting on whole frames: the error of the coverage, and the speed compared with AlbumentationsX.

    python benchmarks/frames.py coverage instances_val2017.json val2017
    python benchmarks/frames.py speed IMAGE_PATH

Speed is measured on one thread. AlbumentationsX gets the objects that Occlude pasted, already resized and cropped.
Both return the image, and the boxes, labels and masks of the original and the new instances.
"""

import os
from functools import partial

import click
import cv2
import numpy as np
import torch
from peers import compare
from torchvision import datasets, tv_tensors

import oia
import oil
from fcformer_io.console import PATH, library_option
from fcformer_io.images import read_rgb, resize
from fcformer_io.tables import format_table

FRAME_COUNT = 10


@click.group(help=__doc__)
def main():
    torch.set_num_threads(1)
    cv2.setNumThreads(1)


@main.command()
@click.argument("annotations", type=PATH)
@click.argument("images", type=PATH)
@library_option
def coverage(annotations, images, library):
    """Compare measured and target coverage. A subject without a valid paste is compared with its last target."""
    dataset = datasets.CocoDetection(images, annotations)
    has_masks = all("segmentation" in annotation for annotation in dataset.coco.anns.values())
    rows = []
    for labels in (["boxes", "masks"], ["boxes"]) if has_masks else (["boxes"],):
        wrapped = datasets.wrap_dataset_for_transforms_v2(dataset, [*labels, "labels", "iscrowd", "image_id"])
        for name, subjects in {"all": None, "people": [1]}.items():
            occlude = oia.Occlude(library, seed=0, subjects=subjects, class_ids={"pedestrian": 1})
            records = (occlude.record(image, target) for image, target in wrapped)
            visible, sampled = torch.cat(
                [torch.stack([record.visible, record.drawn_coverage]) for record in records], dim=1
            )
            coverages = (1 - visible)[~sampled.isnan()]
            is_close = (coverages - sampled[~sampled.isnan()]).abs() <= 0.05
            fractions = (is_close.float().mean(), coverages.mean(), 1 - visible.min())
            rows.append(
                [" and ".join(labels), name, f"{len(coverages):,}", *(f"{fraction:.1%}" for fraction in fractions)]
            )
    print(format_table(["labels", "subjects", "selected", "within 5 points", "mean coverage", "max coverage"], rows))


def create_crowd_target(rng, height, width, count):
    """Create a target of `count` upright ellipses in a frame of `height` x `width` pixels.

    They are 120 to 240 pixels tall. Lower ones are larger, and occlude the others.
    """
    masks = np.zeros((count, height, width), np.uint8)
    for index, depth_ratio in enumerate(np.sort(rng.random(count))):
        half_height = round(60 + 60 * depth_ratio)
        x = int(rng.integers(half_height, width - half_height))
        y = round(half_height + depth_ratio * (height - 2 * half_height))
        cv2.ellipse(masks[index], (x, y), (half_height // 3, half_height), 0, 0, 360, 1, cv2.FILLED)
        window = np.s_[y - half_height : y + half_height + 1, x - half_height : x + half_height + 1]
        masks[:index, *window] &= 1 - masks[index][window]
    boxes = [
        [left, top, left + box_width, top + box_height]
        for left, top, box_width, box_height in map(cv2.boundingRect, masks)
    ]
    return {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(height, width), dtype=torch.float32),
        "masks": tv_tensors.Mask(masks),
        "labels": torch.ones(count, dtype=torch.int64),
    }


def extract_donors(library, rgb, target, class_ids):
    """Return the objects that `Occlude` pastes on `rgb`, uint8 [H, W, 3], as metadata for `CopyAndPaste`."""
    record = oia.Occlude(library, p=1, seed=0, class_ids=class_ids, realism=False, amodal=True).record(rgb, target)
    donors = []
    for mask in record.target["masks"][len(target["masks"]) :].numpy():
        left, top, width, height = cv2.boundingRect(mask)
        window = np.s_[top : top + height, left : left + width]
        donors.append(
            {"image": record.images[window].copy(), "mask": mask[window].copy(), "bbox_labels": {"labels": 2}}
        )
    return donors


@main.command()
@click.argument("image_path", type=PATH)
@library_option
def speed(image_path, library):
    os.environ |= {"ALBUMENTATIONS_OFFLINE": "1", "ALBUMENTATIONS_NO_TELEMETRY": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
    import albumentations

    library = oil.Library.open(library)
    class_ids = dict.fromkeys(library.classes, 2)
    boxes = albumentations.BboxParams(coord_format="pascal_voc", label_fields=["labels"])
    peer = albumentations.Compose([albumentations.CopyAndPaste(p=1)], bbox_params=boxes, telemetry=False)

    def run_peer(rgb, targets, objects):
        for target, metadata in zip(targets, objects, strict=True):
            arrays = {"bboxes": target["boxes"].numpy(), "masks": target["masks"].numpy()}
            peer(image=rgb, labels=target["labels"].tolist(), copy_paste_metadata=metadata, **arrays)

    def run_occlude(occlude, rgb, targets):
        for target in targets:
            occlude(rgb, target)

    for height, width, count in ((480, 640, 5), (1080, 1920, 5), (1080, 1920, 50)):
        rgb = resize(read_rgb(image_path), height, width)
        targets = [
            create_crowd_target(np.random.default_rng(seed), height, width, count) for seed in range(FRAME_COUNT)
        ]
        objects = [extract_donors(library, rgb, target, class_ids) for target in targets]
        create_occlude = partial(oia.Occlude, library, p=1, seed=0, class_ids=class_ids)
        functions = {
            "CopyAndPaste": partial(run_peer, rgb, targets, objects),
            "Occlude": partial(run_occlude, create_occlude(realism=False), rgb, targets),
            "with realism": partial(run_occlude, create_occlude(), rgb, targets),
        }
        mean_paste_count = sum(map(len, objects)) / FRAME_COUNT
        compare(
            f"{width} x {height}, {count} instances, {mean_paste_count:.1f} pastes",
            "ms",
            3,
            1000 / FRAME_COUNT,
            **functions,
        )


if __name__ == "__main__":
    main()
