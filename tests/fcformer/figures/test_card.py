import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import fcformer
from fcformer.evaluation.score_text import format_warnings


def test_model_card_is_readable_by_hub_and_has_scores(run):
    card = ModelCard.load(run / "README.md")
    assert card.data.library_name == "fcformer"
    row = next(line for line in card.text.splitlines() if line.startswith("| Without cameras"))
    assert float(row.split("|")[3].split()[0]) == pytest.approx(
        fcformer.evaluate(run, use_cameras=False)["mAP"], abs=0.06
    )
    assert format_warnings({"too_few_people": True})[0] in card.text
    assert run.parent.name not in card.content


def test_custom_readme_survives_report_and_retraining(project, run):
    shutil.copytree(run, "generated")
    shutil.copytree(run, "custom")
    Path("custom/README.md").write_text("My notes")
    fcformer.write_report("custom", "data/people", force=True)
    for name in ("generated", "custom"):
        fcformer.train(recipe="tiny", overrides=["epochs=0", "stage_steps=0"], output=name, report=False, force=True)
    assert Path("custom/README.md").read_text() == "My notes"
    assert not Path("generated/README.md").exists()
