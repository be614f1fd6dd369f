"""Stored recipes and their digests, across releases."""

import hashlib
import tomllib
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest

from fcformer import InputError, recipes
from fcformer.recipes import load_recipe
from fcformer.recipes.settings import LossSettings, ModelSettings, Recipe, RecoverySettings, Settings
from fcformer.recipes.versioning import compute_recipe_digest, encode_recipe, serialize_recipe
from fcformer.runs.model_file import load_model, load_spec, write_model
from fcformer.runs.record import read_run_record

STORED = Path(__file__).parents[2] / "stored"
STORED_RUNS = ["format-1/run", "format-1/stopped", "format-2/parent", "format-2/tuned", "format-2/stopped"]


class NewerLossSettings(LossSettings, frozen=True):
    center_weight: float = 0.0


class NewerModelSettings(ModelSettings, frozen=True):
    new_key: float = 0.0


class NewerRecoverySettings(RecoverySettings, frozen=True):
    new_key: float = 0.0


class EmaSettings(Settings, frozen=True):
    ema_decay: float = 0.0


NO_EMA = EmaSettings()


class NewerRecipe(Recipe, frozen=True):
    loss: NewerLossSettings
    ema: EmaSettings = NO_EMA


@pytest.fixture
def newer_release(tmp_path):
    """Return a context manager that adds a loss key, which `default` enables, and a section."""
    text = recipes.BUILT_IN["default"].read_text().replace("[loss]\n", "[loss]\ncenter_weight = 0.5\n")
    path = tmp_path / "default.toml"
    path.write_text(f"{text}\n[ema]\nema_decay = 0.0\n")

    @contextmanager
    def patch_recipes():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(recipes, "Recipe", NewerRecipe)
            patch.setitem(recipes.BUILT_IN, "default", path)
            yield

    return patch_recipes


@pytest.mark.parametrize("name", STORED_RUNS)
def test_digest_of_stored_run_survives_new_keys(name, newer_release):
    path = STORED / name / "recipe.toml"
    expected = read_run_record(STORED / name).digests.recipe
    assert compute_recipe_digest(load_recipe(path)) == expected
    assert compute_recipe_digest(load_recipe(path, ["kept_share=0.1"])) != expected
    with newer_release():
        assert load_recipe(path).loss.center_weight == 0
        assert compute_recipe_digest(load_recipe(path)) == expected
        assert compute_recipe_digest(load_recipe(path, ["center_weight=0.1"])) != expected
        assert compute_recipe_digest(load_recipe(path, ["ema_decay=0.9"])) != expected


def test_digest_includes_whole_tuning_section_if_only_frozen_blocks_is_set():
    recipe = load_recipe("small", ["teacher=large"])
    sections = serialize_recipe(recipe) | {"speed": None}
    sections["loss"]["teacher"] = "some"
    assert sections["tuning"] == {"kept_share": 0, "frozen_statistics": False, "frozen_blocks": 3}
    assert compute_recipe_digest(recipe) == hashlib.sha256(msgspec.json.encode(sections)).hexdigest()


def test_older_release_reads_recipe_with_new_keys_at_neutral_defaults(newer_release, tmp_path):
    path = tmp_path / "recipe.toml"
    with newer_release():
        recipe = load_recipe("tiny", ["center_weight=0"])
        path.write_bytes(encode_recipe(recipe))
        assert load_recipe(path) == recipe
    assert path.read_bytes() == encode_recipe(load_recipe("tiny"))
    assert load_recipe(path) == load_recipe("tiny")


@pytest.mark.parametrize("key", ["loss.center_weight", "ema.ema_decay"])
def test_older_release_rejects_new_key_by_name(newer_release, tmp_path, key):
    path = tmp_path / "recipe.toml"
    with newer_release():
        recipe = load_recipe("tiny", ["center_weight=0", f"{key}=0.25"])
        path.write_bytes(encode_recipe(recipe))
        assert load_recipe(path) == recipe
    assert tomllib.loads(path.read_text())["format_version"] == 5
    with pytest.raises(InputError, match=key):
        load_recipe(path)


@pytest.mark.parametrize(
    ("field", "newer_type"), [("settings", NewerModelSettings), ("recovery", NewerRecoverySettings)]
)
def test_older_release_reads_model_only_if_new_key_is_neutral(tmp_path, field, newer_type):
    network = load_model(STORED / "format-1/run")
    spec = msgspec.structs.replace(network.spec, recovery=load_recipe("tiny").recovery)
    for value in (0.0, 0.5):
        newer_settings = newer_type(**msgspec.structs.asdict(getattr(spec, field)), new_key=value)
        network.spec = msgspec.structs.replace(spec, **{field: newer_settings})
        write_model(tmp_path / f"{value}.safetensors", network)
    assert load_spec(tmp_path / "0.0.safetensors") == spec
    with pytest.raises(InputError, match="new_key"):
        load_spec(tmp_path / "0.5.safetensors")


def test_file_without_format_version_inherits_new_keys_from_base(newer_release, tmp_path):
    path = tmp_path / "custom.toml"
    path.write_text('base = "tiny"')
    with newer_release():
        assert load_recipe(path).loss.center_weight == 0.5


def test_format_4_file_gets_neutral_defaults_of_format_5_keys(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text('format_version = 4\nbase = "small"')
    expected = load_recipe("small", ["pooling=mean", "mixed_cameras=false", "cosine_margin=0"])
    assert load_recipe(path) == expected != load_recipe("small")
    assert load_recipe(path, model=load_recipe("small").model).model.pooling == "gem"


def test_default_toml_lists_every_key():
    listed = tomllib.loads(recipes.BUILT_IN["default"].read_text())
    for name, section in msgspec.to_builtins(load_recipe()).items():
        assert listed[name].keys() == section.keys()
