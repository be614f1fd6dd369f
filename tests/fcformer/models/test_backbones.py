"""The timm families that use `FeatureExtractor`, each in its smallest variant and with random weights."""

import re

import numpy as np
import pytest
import timm
import torch

import fcformer
from fcformer import InputError
from fcformer.data.training_set import Samples
from fcformer.models.backbone import create_backbone
from fcformer.models.factory import build_network
from fcformer.models.network import ModelSpec, TrainingSource
from fcformer.models.trunks import get_layer_indices
from fcformer.recipes import load_recipe
from fcformer.runs.model_file import write_model
from fcformer.training.checkpoint import Checkpoint
from fcformer.training.initial_model import create_initial_model, log_unused_settings
from fcformer.training.optimizer import create_optimizer
from fcformer.training.tuning import freeze_blocks
from fcformer_io.reid import find_data

CONVNEXT = "test_convnext"
EFFICIENTNET = "tinynet_e"  # an EfficientNet
SWIN = "test_swin"
EVA = "eva02_tiny_patch14_224"
DINOV3 = "vit_small_patch16_dinov3"
SIGLIP = "vit_base_patch16_siglip_224"
FAMILIES = [CONVNEXT, EFFICIENTNET, SWIN, EVA, DINOV3, SIGLIP]


@pytest.fixture(scope="module", autouse=True)
def register_small_swin():
    """Register a Swin of 100,000 parameters, since timm's smallest has 28 million."""

    def test_swin(pretrained=False, **options):
        options |= {"embed_dim": 16, "depths": (2, 2), "num_heads": (1, 2), "pretrained_cfg": None}
        return timm.models.swin_transformer.swin_tiny_patch4_window7_224(pretrained, **options)

    timm.models.register_model(test_swin)


def create_network(name, *overrides):
    torch.manual_seed(0)
    settings = load_recipe("tiny", [f"backbone={name}", "parts=2", *overrides]).model
    return build_network(ModelSpec(settings, 4, (TrainingSource(None, ()),)))


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_equal_timm_features(name):
    network = create_network(name).eval()
    options = {"img_size": (64, 32)} if name not in (CONVNEXT, EFFICIENTNET) else {}
    if name in (EVA, DINOV3, SIGLIP):
        options |= {"patch_size": 8, "embed_dim": 64, "depth": 3, "num_heads": 2}
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0, **options).eval()
    images = torch.rand(2, 3, 64, 32)
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    features, (maps,) = model.forward_intermediates((images - mean) / std, 1, norm=True)
    expected = features if name == EFFICIENTNET else maps  # its maps precede its last convolution
    assert network.trunk.grid == expected.shape[2:]
    torch.testing.assert_close(network.encode(images, torch.arange(2)), expected.flatten(2).mT, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_resumed_step_with_checkpointing_equals_uninterrupted_step(create_trainer, tmp_path, name):
    settings = [f"backbone={name}", "parts=2", "people=2", "drop_path=0.5", "layer_decay=0.8", "precision=fp32"]
    uninterrupted = create_trainer(*settings, "checkpointing=false")
    uninterrupted.step()
    uninterrupted.get_checkpoint().write(tmp_path / "state.safetensors")
    resumed = create_trainer(*settings, "checkpointing=true", start=Checkpoint.read(tmp_path / "state.safetensors"))
    saved_bytes = []
    for trainer in (uninterrupted, resumed):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.nbytes) or x, lambda x: x):
            trainer.step()
        saved_bytes.append(sum(sizes))
        trainer.check()
    assert saved_bytes[1] < 0.8 * saved_bytes[0]
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)
    # DDP waits for the gradient of every trainable parameter.
    assert [key for key, parameter in resumed.model.named_parameters() if parameter.grad is None] == []
    images = torch.rand(1, 3, 64, 32).expand(32, -1, -1, -1)
    assert resumed.model.encode(images, None).std(dim=0).max() > 0  # stochastic depth differs between equal images


@pytest.mark.slow
def test_swin_export_equals_embedding(tmp_path):
    write_model(tmp_path / "model.safetensors", create_network(SWIN, "streams=single"))
    fcformer.export(tmp_path / "model.safetensors", tmp_path / "model.onnx")
    images = np.random.default_rng(0).integers(256, size=(3, 64, 32, 3), dtype=np.uint8)
    actual, expected = (fcformer.load(tmp_path / file).embed(images) for file in ("model.onnx", "model.safetensors"))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_layer_decay_and_frozen_blocks_follow_timm_groups():
    network = create_network(CONVNEXT)
    groups = create_optimizer(network, load_recipe("tiny", ["layer_decay=0.5"]).optim, capturable=False).param_groups
    factors = {parameter: group["lr_factor"] for group in groups for parameter in group["params"]}
    backbone = network.trunk.layers.backbone
    block_count = sum(len(stage.blocks) for stage in backbone.stages)
    assert factors[backbone.stem[0].weight] == 0.5 ** (block_count + 1)
    assert factors[backbone.stages[-1].blocks[-1].conv_dw.weight] == 0.5
    assert factors[network.decoder.mix] == 1
    freeze_blocks(network, 1)
    frozen = {parameter for parameter in network.parameters() if not parameter.requires_grad}
    assert frozen == {*backbone.stem.parameters(), *backbone.stages[0].blocks[0].parameters()}


def test_unfit_image_size_error_names_valid_size():
    with torch.device("meta"):
        with pytest.raises(InputError, match=r"model\.image_size=128,64"):
            create_backbone(load_recipe("tiny", [f"backbone={CONVNEXT}"]).model)
        create_backbone(load_recipe("tiny", [f"backbone={CONVNEXT}", "image_size=128,64"]).model)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"backbone={CONVNEXT} stride=12", "model.stride"),
        (f"backbone={CONVNEXT} depth=3", "model.depth .*pretrained = false"),
        ("backbone=test_vit depth=3", "model.depth .*pretrained = false"),
    ],
)
def test_unsupported_setting_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        create_backbone(load_recipe("default", overrides.split()).model)


@pytest.mark.parametrize(
    ("name", "expected_keys"),
    [(EVA, "camera_weight"), ("test_resnet", "camera_weight drop_path patch_size depth layer_decay")],
)
def test_unused_settings_are_logged(capsys, name, expected_keys):
    overrides = ["drop_path=0.1", "layer_decay=0.8"]
    log_unused_settings(create_network(name, *overrides), load_recipe("tiny", overrides))
    assert re.findall(r"(?:model|optim)\.(\w+)", capsys.readouterr().err) == expected_keys.split()


@pytest.mark.parametrize("is_parent_run", [False, True])
@pytest.mark.parametrize(("name", "parent_size"), [(SWIN, "56,56"), (EVA, "96,32")])
def test_position_embeddings_are_resampled_to_image_size(market, tmp_path, name, parent_size, is_parent_run):
    parent = create_network(name, f"image_size={parent_size}")
    for parameter in get_layer_indices(parent):
        parameter.data.fill_(0.5)
    if is_parent_run:
        write_model(tmp_path / "weights.safetensors", parent)
    else:
        torch.save(parent.trunk.layers.backbone.state_dict(), tmp_path / "weights.pth")
    overrides = [f"backbone={name}", f"weights={next(tmp_path.glob('weights.*'))}", "parts=2"]
    network = create_initial_model(load_recipe("tiny", overrides).model, Samples.from_datasets([find_data(market)]))
    for parameter in get_layer_indices(network):
        torch.testing.assert_close(parameter.data, torch.full_like(parameter, 0.5))


def test_gem_pooling_of_negative_features_is_finite():
    network = create_network(SWIN, "pooling=gem")
    tokens = torch.full((2, network.trunk.patches, network.trunk.width), -3.0, requires_grad=True)
    features = network.holistic_head.pool(tokens)
    features.sum().backward()
    assert features.isfinite().all()
    assert tokens.grad.isfinite().all()


@pytest.mark.parametrize("name", [CONVNEXT, "test_vit"])
def test_frt_runs_on_other_backbones(name):
    settings = load_recipe("frt", [f"backbone={name}", "pretrained=false", "image_size=64,32", "region_width=8"]).model
    network = build_network(ModelSpec(settings, 4, ())).eval()
    features, _ = network.extract_features(torch.rand(2, 3, 64, 32), None, torch.rand(2, 17, 3))
    torch.testing.assert_close(features.norm(dim=1), torch.ones(2))
    assert features.shape == (2, 32)
