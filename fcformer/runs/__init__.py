"""The files in a run's directory. docs/formats.md describes them."""

from pathlib import Path

from fcformer_io.output_kinds import MODEL_CARD_KIND

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
RECIPE_FILE = "recipe.toml"
METRICS_FILE = "metrics.jsonl"
RECORD_FILE = "run.json"
CURVES_FILE = "curves.png"
REPORT_FILE = "report.html"
CALIBRATION_FILE = "calibration.json"
CARD_FILE = "README.md"


def has_generated_card(run: Path) -> bool:
    """Return whether the directory `run` has a README.md that fcformer generated, and so may overwrite."""
    return MODEL_CARD_KIND.has_signature(run / CARD_FILE)
