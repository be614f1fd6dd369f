"""Render the images of the README and the manual from synthetic data. Run it with `make pictures`."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from diagram import BLUE, GRAY, GREEN, ORANGE, Diagram
from linking import draw_linking
from PIL import Image

import oia
import oil
from fcformer.demo.pedestrians import CAMERA_COUNT, draw_market
from fcformer.demo.scenes import draw_coco

OUTPUT_DIRECTORY = Path(__file__).parent
CLASSES = ("car", "bystander", "umbrella", "pillar", "suitcase", "chair", "road sign")
CROP_SIZE = (128, 256)
SEED = 3


class Example(NamedTuple):
    """A synthetic crop, before and after `Occlude`, and what was pasted on it."""

    whole: Image.Image
    occluded: Image.Image
    caption: str


def paste_classes(library: oil.Library, crops: list[Path]) -> list[Example]:
    examples = []
    wholes = [Image.open(path).resize(CROP_SIZE, Image.Resampling.BICUBIC) for path in crops]
    for number, (name, whole) in enumerate(zip(CLASSES, wholes, strict=True)):
        occlude = oia.Occlude(library, p=1, coverage=(0.05, 0.45), classes=[name], seed=SEED * len(CLASSES) + number)
        occluded, masks, _ = occlude.record([whole, wholes[number - 2]])  # the second gives the bystander
        examples.append(Example(whole, occluded[0], f"{name}\n{masks[0].mean():.0%} hidden"))
    return examples


def draw_pastes(examples: list[Example]) -> Diagram:
    diagram = Diagram(880, 252)
    tiles = [(examples[0].whole, "before"), *((example.occluded, example.caption) for example in examples)]
    for index, (image, caption) in enumerate(tiles):
        x = 62 + 108 * index
        diagram.draw_image(x, 109, image, 198)
        diagram.draw_text(x, 230, caption, size=12)
    return diagram


def draw_pipeline(scene: Image.Image, library: oil.Library, examples: list[Example]) -> Diagram:
    diagram = Diagram(880, 190)
    diagram.draw_image(100, 88, scene, 86)
    diagram.draw_box(335, 88, 150, 104, color=GRAY)
    for index, name in enumerate(("truck", "chair", "suitcase", "umbrella")):
        cutout = next(cutout for cutout in library if cutout.category == name)
        diagram.draw_image(305 + 66 * (index % 2), 63 + 50 * (index // 2), Image.fromarray(cutout.rgba), 42)
    for index, example in enumerate(examples[:3]):
        diagram.draw_image(510 + 54 * index, 88, example.occluded, 104)
    diagram.draw_box(787, 88, 156, 104, "FCFormer or FRT,\nto score, search with\nor export to ONNX", BLUE)
    for x, tool in ((223, "fcformer-oil build"), (447, "oia.Occlude"), (677, "fcformer train")):
        diagram.draw_arrow((x - 28, 88), (x + 28, 88), color=BLUE)
        diagram.draw_text(x, 19, tool, BLUE, family="monospace", weight="bold")
        diagram.draw_line((x, 30), (x, 82), color=BLUE, dotted=True)
    stages = {
        100: "Photographs,\nwith or without masks",
        335: "A library\nof cut-outs",
        564: "Your crops of people,\noccluded",
        787: "A re-ID model",
    }
    for x, label in stages.items():
        diagram.draw_text(x, 165, label)
    return diagram


def draw_model(example: Example) -> Diagram:
    """The two-stream network of `fcformer/models/fcformer.py`, with the `default` recipe's losses and feature."""
    diagram = Diagram(880, 420)
    whole = 90
    both = 170
    occluded = 250
    completed = 330
    for y, image, label in ((whole, example.whole, "whole view"), (occluded, example.occluded, "occluded view")):
        diagram.draw_image(58, y, image, 112)
        diagram.draw_text(58, y + 68, label, size=12)
    diagram.draw_box(180, both, 116, 220, "Shared trunk\n\na ViT without\nits last block,\nwith SIE")
    for y, color in ((whole, BLUE), (occluded, ORANGE)):
        diagram.draw_arrow((88, y), (122, y), color=color)
        diagram.draw_arrow((238, y), (470, y), color=color)
    diagram.draw_text(290, whole - 13, "tokens", BLUE, 12)
    diagram.draw_text(290, occluded - 13, "tokens", ORANGE, 12)
    diagram.draw_arrow((440, whole), (440, both - 9), (470, both - 9), color=BLUE)
    diagram.draw_arrow((440, occluded), (440, both + 9), (470, both + 9), color=ORANGE)
    diagram.draw_arrow((254, occluded), (254, completed), (276, completed), color=ORANGE)
    diagram.draw_box(330, completed, 108, 54, "Completion\ndecoder", GREEN)
    diagram.draw_arrow((384, completed), (470, completed), color=GREEN)
    diagram.draw_line((410, whole), (410, completed), dotted=True)
    diagram.draw_text(402, both, "completion loss:\ncompleted tokens\nagainst whole ones", GRAY, 12, ha="right")

    heads = (
        (whole, "Holistic head\n4 parts", BLUE),
        (both, "Global head *\n1 feature a view", GRAY),
        (occluded, "Occluded head\n4 parts", ORANGE),
        (completed, "Completed head *\n4 parts", GREEN),
    )
    losses = (
        "identity",
        "identity\ntriplet",
        "identity\ncross triplet with holistic",
        "identity\ncross triplet with holistic\nconsistency with holistic",
    )
    for (y, label, color), terms in zip(heads, losses, strict=True):
        diagram.draw_box(545, y, 150, 54, label, color)
        diagram.draw_arrow((620, y), (664, y), dotted=True)
        diagram.draw_text(676, y, terms, GRAY, ha="left")
    diagram.draw_text(545, 36, "Heads", weight="bold")
    diagram.draw_text(676, 36, "Losses", weight="bold", ha="left")
    diagram.draw_text(440, 394, "* After training, these two heads give a crop's embedding.")
    return diagram


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        scenes = draw_coco(directory / "coco")
        library = oil.build(scenes, directory / "library.oil").library
        dataset = draw_market(
            directory / "people",
            train_identity_count=0,
            test_identity_count=len(CLASSES),
            crops_per_camera=1,
            seed=SEED,
        )
        examples = paste_classes(library, sorted((dataset / "query").iterdir())[::CAMERA_COUNT])
        draw_pastes(examples).save(OUTPUT_DIRECTORY / "pastes.jpg")
        draw_pipeline(Image.open(min((scenes / "images").iterdir())), library, examples).save(
            OUTPUT_DIRECTORY / "pipeline.jpg"
        )
        draw_model(examples[0]).save(OUTPUT_DIRECTORY / "model.jpg")
        draw_linking(directory).save(OUTPUT_DIRECTORY / "linking.jpg")


if __name__ == "__main__":
    main()
