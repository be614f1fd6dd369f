from pathlib import Path

import pytest

import oil


def test_class_file_overrides_only_specified_fields(project):
    Path("custom.toml").write_text(
        'Umbrella = { prior = "strong", aliases = ["car"] }\nvan = { prior = "weak", aliases = ["lorry"] }'
    )
    library = oil.build("coco", "new.oil", class_file="custom.toml").library
    assert library.summary()["classes"]["car"] == 30
    assert library.classes["umbrella"].prior == "strong"
    assert library.classes["umbrella"].elevation == (1.45, 1.75)


@pytest.mark.parametrize(
    "line",
    [
        "a = 1",
        "a = {}",
        'a = { prior = "tall" }',
        'a = { prior = "weak", hieght = 1 }',
        "a = {",
        '" " = { prior = "weak" }',
        'a = { prior = "weak", aspect = [2, 1] }',
    ],
)
def test_build_rejects_invalid_class_file(project, line):
    Path("custom.toml").write_text(line)
    message = project.expect_error("fcformer-oil build --coco coco --class-file custom.toml --force")
    assert message.startswith("custom.toml ")
    assert '{ prior = "strong" }' in message


def test_builtin_classes_match_paper():
    objects = {name: entry for name, entry in oil.CLASSES.items() if not entry.surface}
    strong = {name for name, entry in objects.items() if entry.prior == "strong"}
    vehicles = {"car", "truck", "bicycle", "motorcycle"}
    assert strong == vehicles | {"fire hydrant", "table", "pedestrian", "chair", "bench"}
    assert len(objects) == 17
