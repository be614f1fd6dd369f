from pathlib import Path

import msgspec
import pytest

from fcformer import InputError
from fcformer.recipes import list_built_in_names, load_recipe
from fcformer.recipes.versioning import encode_recipe


@pytest.mark.parametrize("name", list_built_in_names())
def test_encoded_recipe_round_trips(name, tmp_path):
    (tmp_path / "saved.toml").write_bytes(encode_recipe(load_recipe(name)))
    assert load_recipe(tmp_path / "saved.toml") == load_recipe(name)


def test_key_names_are_unique_without_section():
    names = [name for section in msgspec.to_builtins(load_recipe()).values() for name in section]
    assert len(names) == len(set(names))


def test_file_with_bom_overrides_base_and_yields_to_overrides(tmp_path):
    text = 'base = "paper"\n[optim]\nepochs = 3\nlr = 1\n'
    (tmp_path / "mine.toml").write_text(text, "utf-8-sig", newline="\r\n")
    optim = load_recipe(tmp_path / "mine.toml", ["optim.epochs = 7"]).optim
    assert optim.optimizer == "sgd"
    assert optim.lr == 1
    assert optim.epochs == 7


def test_overrides_accept_non_toml_spellings():
    recipe = load_recipe("default", ["coverage=0.2,0.4", "pretrained=False", "optimizer=sgd", "lr=1E-3", "crop=.5"])
    assert recipe.augment.coverage == (0.2, 0.4)
    assert recipe.augment.crop == 0.5
    assert recipe.model.pretrained is False
    assert recipe.optim.optimizer == "sgd"
    assert recipe.optim.lr == 0.001


@pytest.mark.parametrize("quote", ['"', "'", ""])
@pytest.mark.parametrize("file_name", ["ViT-B.pth", "model.7.pth", "a,b.pth"])
def test_override_preserves_path(quote, file_name):
    recipe = load_recipe("default", [f"model.weights={quote}{file_name}{quote}"])
    assert Path(recipe.model.weights).name == file_name


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.epohcs=3", "Did you mean 'optim.epochs'"),
        ("train.epochs=3", "Did you mean 'optim.epochs'"),
        ("epochs", "key=value"),
        ("epochs=many", "optim.epochs = 'many'"),
        ("lr=nan", "optim.lr"),
        ("lr=0,001", "optim.lr"),
        ("batch.people=1", ">= 2"),
        ("optimizer=lion", "optim.optimizer"),
        ("feature=global+hollistic", "some of global"),
        ("width=64", "pretrained = false"),
    ],
)
def test_invalid_override_is_named(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("default", [override])
