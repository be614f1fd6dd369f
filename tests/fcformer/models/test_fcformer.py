import pytest
import timm
import torch
from timm.models.vision_transformer import Block

from fcformer import InputError
from fcformer.inference.embedder import Embedder
from fcformer.models.blocks import BlockStack
from fcformer.models.fcformer import FCFormer
from fcformer.models.network import ModelSpec, TrainingSource
from fcformer.models.part_pooling import AttentionPartPooling, AveragePartPooling, compute_stripe_masks
from fcformer.models.trunks import UNKNOWN_CAMERA
from fcformer.recipes import load_recipe


def create_fcformer(*overrides, recipe="tiny"):
    torch.manual_seed(0)
    return FCFormer(
        ModelSpec(load_recipe(recipe, overrides).model, people=4, sources=(TrainingSource(None, ("1", "2")),))
    )


@pytest.mark.parametrize(
    ("recipe", "terms", "part_count"),
    [
        ("default", "identity cross_triplet global_triplet completion consistency", 13),
        ("table-5.1", "identity triplet", 5),
        ("table-5.2", "identity triplet", 5),
        ("table-5.3", "identity triplet", 9),
        ("table-5.4", "identity triplet completion", 9),
        ("table-5.5", "identity triplet completion", 13),
        ("table-5.6", "identity cross_triplet", 9),
        ("table-5.7", "identity triplet completion consistency", 13),
        ("table-5.8", "identity cross_triplet completion", 13),
        ("table-5.9", "identity cross_triplet completion consistency", 13),
        ("table-9.explicit", "identity cross_triplet completion consistency occlusion", 13),
    ],
)
@pytest.mark.parametrize("triplet", ["hinge", "soft"])
def test_recipe_has_expected_loss_terms_and_trains_every_parameter(recipe, terms, part_count, triplet):
    size_overrides = [
        "pretrained=false",
        "width=32",
        "depth=2",
        "heads=2",
        "image_size=64,32",
        "drop_path=0",
        "feature=full",
    ]
    model = create_fcformer(*size_overrides, recipe=recipe)
    labels = torch.arange(8) // 2
    settings = load_recipe(recipe, [f"triplet={triplet}"]).loss
    model.freeze_unused(settings)
    outputs = model(torch.rand(8 * model.spec.settings.views, 3, 64, 32), labels % 2)
    actual_terms = model.compute_paper_losses(outputs, labels, settings)
    total = sum(actual_terms.values()) + outputs.visibility_logits.sum()
    total.backward()
    assert list(actual_terms) == terms.split()
    assert [name for name, p in model.named_parameters() if p.requires_grad and not p.grad.abs().sum() > 0] == []
    assert (
        model.eval().extract_features(torch.rand(8, 3, 64, 32), labels % 2).features.shape[1]
        == model.feature_size
        == part_count * 32
    )


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_gem_pooling_is_cubic_mean_with_finite_gradient_at_hard_swish_minimum(precision):
    cells = torch.tensor([0.001, 0.001, 3, 200]) - 0.376
    tokens = cells.view(1, 4, 1).requires_grad_()
    with torch.autocast("cpu", precision):
        pooled = AveragePartPooling(torch.nn.Identity(), (4, 1), 2, is_cubic=True)(tokens)
    assert pooled.flatten().tolist() == pytest.approx([0.001, ((3**3 + 200**3) / 2) ** (1 / 3)], rel=1e-3)
    assert torch.autograd.grad(pooled.sum(), tokens)[0].isfinite().all()


def test_pooling_setting_changes_features_and_digest():
    images = torch.rand(2, 3, 128, 64)
    models = [create_fcformer("pretrained=false", f"pooling={pooling}", recipe="small") for pooling in ("mean", "gem")]
    models[1].load_state_dict(models[0].state_dict())
    mean, gem = (model.eval().extract_features(images, torch.zeros(2)).features for model in models)
    assert not torch.allclose(mean, gem, atol=1e-3)
    assert len({Embedder(model, torch.device("cpu"), "fp32").digest for model in models}) == 2


@pytest.mark.parametrize(("recipe", "setting"), [("frt", "pooling=gem"), ("paper", "cosine_margin=0.1")])
def test_load_recipe_rejects_inapplicable_model_setting(recipe, setting):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        load_recipe(recipe, [setting])


def test_model_without_parts_trains_and_embeds_with_global_head():
    model = create_fcformer("parts=0", "streams=single", "feature=full")
    labels = torch.arange(8) // 2
    images = torch.rand(8, 3, 64, 32)
    terms = model.loss(model(images, labels % 2), labels, torch.zeros(8, 1, 64, 32), load_recipe("tiny").loss)
    sum(terms.values()).backward()
    assert list(terms) == ["identity", "global_triplet", "visibility"]
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    features, visibilities = model.eval().extract_features(images, labels % 2)
    assert features.shape == (8, 64)
    assert visibilities.shape == (8, 1)


@pytest.mark.parametrize("setting", ["streams=dual", "feature=holistic"])
def test_load_recipe_rejects_setting_that_needs_parts(setting):
    with pytest.raises(InputError, match="parts"):
        load_recipe("fast", ["parts=0", setting])


def test_cosine_margin_raises_only_identity_loss():
    model = create_fcformer()
    labels = torch.arange(8) // 2
    outputs = model(torch.rand(16, 3, 64, 32), labels % 2)
    without_margin, with_margin = (
        model.compute_paper_losses(outputs, labels, load_recipe("tiny", [f"cosine_margin={margin}"]).loss)
        for margin in (0, 0.2)
    )
    assert [name for name in without_margin if with_margin[name] != without_margin[name]] == ["identity"]
    assert with_margin["identity"] > without_margin["identity"]


@pytest.mark.parametrize(("logit", "completes"), [(1, True), (-1, False)])
def test_occlusion_classifier_gates_decoder(logit, completes):
    model = create_fcformer("occlusion_classifier=true", "feature=completed").eval()
    inputs = (torch.rand(2, 3, 64, 32), torch.arange(2))
    model.occlusion_classifier.weight.data.zero_()
    model.occlusion_classifier.bias.data.fill_(logit)
    before = model.extract_features(*inputs).features
    model.decoder.output.weight.data.neg_()
    assert torch.equal(model.extract_features(*inputs).features, before) != completes


@pytest.mark.parametrize(
    ("settings", "grid"),
    [
        ("stride=11", (22, 11)),
        ("stride=12", (21, 10)),
        ("backbone=vit_base_patch14_dinov2", (18, 9)),
        ("backbone=resnet50", (16, 8)),
        ("backbone=mobilenetv4_conv_small", (16, 8)),
        ("backbone=mobilenetv4_conv_aa_medium", (16, 8)),
        ("backbone=resnet10t", (16, 8)),
    ],
)
def test_trunk_grid_size_and_stripes_cover_every_patch_once(settings, grid):
    with torch.device("meta"):
        model = create_fcformer(settings, recipe="paper")
        tokens = model.encode(torch.rand(2, 3, 256, 128), torch.arange(2))
    assert model.trunk.grid == grid
    assert tokens.shape[1] == model.trunk.prefix + grid[0] * grid[1]
    assert compute_stripe_masks(grid[0] * grid[1], 4).sum(dim=0).tolist() == [1] * (grid[0] * grid[1])


@pytest.mark.parametrize("name", ["resnet18", "resnet26d"])
def test_resnet_parts_equal_stripes_of_timm_feature_map(name):
    model = create_fcformer(f"backbone={name}").eval()
    images = torch.rand(2, 3, 64, 32)
    torch.manual_seed(0)
    resnet = timm.create_model(name, num_classes=0, output_stride=16).eval()
    for layer in resnet.modules():  # timm dilates the last stage, whereas the trunk only removes its stride
        if isinstance(layer, torch.nn.Conv2d) and layer.dilation != (1, 1):
            layer.dilation = layer.padding = (1, 1)
        elif hasattr(layer, "count_include_pad") and layer.stride in (1, (1, 1)):
            layer.kernel_size = (1, 1)
    expected = resnet.forward_features((images - model.mean) / model.std).mean(dim=3).mT
    torch.testing.assert_close(model.holistic_head.pool(model.encode(images, torch.arange(2))), expected)


@pytest.mark.parametrize("name", ["mobilenetv4_conv_small", "mobilenetv3_small_100"])
def test_mobilenet_parts_equal_stripes_of_timm_feature_map(name):
    model = create_fcformer(f"backbone={name}", "depth=0").eval()
    images = torch.rand(2, 3, 64, 32)
    torch.manual_seed(0)
    mobilenet = timm.create_model(name, num_classes=0).eval()
    [layer for layer in mobilenet.modules() if getattr(layer, "stride", None) == (2, 2)][-1].stride = (1, 1)
    expected = mobilenet.forward_features((images - model.mean) / model.std).mean(dim=3).mT
    torch.testing.assert_close(
        model.holistic_head.pool(model.encode(images, torch.arange(2))), expected, atol=0, rtol=1e-3
    )


@pytest.mark.parametrize(("patches", "sizes"), [(8, [8]), (8, [2, 2, 2, 2]), (10, [3, 2, 3, 2])])
@pytest.mark.parametrize("options", [{"qkv_bias": True}, {"qkv_bias": False, "init_values": 0.5}])
def test_attention_pooling_equals_timm_block_per_stripe(patches, sizes, options):
    torch.manual_seed(0)
    block = Block(16, 4, **options)
    norm = torch.nn.LayerNorm(16)
    tokens = torch.randn(3, 1 + patches, 16)
    parts = [torch.cat([tokens[:, :1], stripe], dim=1) for stripe in tokens[:, 1:].split(sizes, dim=1)]
    expected = torch.stack([norm(block(part))[:, 0] for part in parts], dim=1)
    torch.testing.assert_close(AttentionPartPooling(block, norm, 1, patches, len(sizes))(tokens), expected)


@pytest.mark.parametrize(
    "name",
    [
        "vit_tiny_patch16_224",
        "deit3_small_patch16_224",
        "vit_base_patch16_clip_224",
        "vit_small_patch14_dinov2",
        "vit_small_patch14_reg4_dinov2",
        "deit_tiny_distilled_patch16_224",
    ],
)
def test_initial_global_feature_equals_timm_class_token(name):
    model = create_fcformer(f"backbone={name}", "camera_weight=0").eval()
    images = torch.rand(2, 3, 64, 32)
    torch.manual_seed(0)
    vit = timm.create_model(name, img_size=(64, 32), patch_size=8, embed_dim=64, depth=3, num_heads=2, num_classes=0)
    mean, std = (torch.tensor(vit.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    actual = model.global_head(model.encode(images, torch.zeros(2, dtype=torch.int64))).raw[:, 0]
    torch.testing.assert_close(actual, vit.eval().forward_features((images - mean) / std)[:, 0], atol=1e-4, rtol=1e-4)


def test_paper_recipe_has_published_dimensions():
    with torch.device("meta"):
        model = create_fcformer(recipe="paper")
    assert len(model.trunk.stack.blocks) == 11
    assert model.decoder.prototypes.shape[1] == 89
    assert model.feature_size == 9984


def test_unknown_camera_uses_mean_embedding():
    model = create_fcformer().eval()
    image = torch.rand(1, 3, 64, 32)
    first, second, unknown = model.extract_features(
        image.expand(3, -1, -1, -1), torch.tensor([0, 1, UNKNOWN_CAMERA])
    ).features
    assert not torch.allclose(first, second, atol=1e-3)
    model.trunk.camera_embed.data[0] = model.trunk.camera_embed.mean(dim=0)
    torch.testing.assert_close(model.extract_features(image, torch.tensor([0])).features[0], unknown)


def test_drop_path_skips_expected_fraction_only_in_training():
    torch.manual_seed(0)
    stack = BlockStack([Block(8, 2), Block(8, 2)], drop_path=0.5)
    tokens = torch.randn(2000, 2, 8)
    first_only = stack.blocks[0](tokens)
    skipped = (stack(tokens) - first_only).abs().amax(dim=(1, 2)) < 1e-5
    assert skipped.float().mean().item() == pytest.approx(0.5 * 0.5, abs=0.03)
    torch.testing.assert_close(stack.eval()(tokens), stack.blocks[1](first_only))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("backbone=convnext_tinny", "model.backbone 'convnext_tinny'.*'convnext_tiny'"),
        ("backbone=mobilenetv3_large_100", "model.depth .*13 to 15"),
        ("backbone=hf-hub:someone/model", "model.backbone 'hf-hub:someone/model'"),
        ("backbone=vit_tiny_patch16_224.no_such_tag", "no_such_tag"),
        ("pooling=gem", "model.pooling .*vit_tiny_patch16_224"),
        ("stride=9", "model.stride 9"),
        ("parts=33", "model.image_size .*33 parts"),
        ("depth=1", "model.depth .*2, not 1"),
        ("heads=5", "timm .*vit_tiny_patch16_224"),
    ],
)
def test_fcformer_rejects_invalid_model_settings(override, message):
    with pytest.raises(InputError, match=message):
        create_fcformer(override)


def test_visibility_probe_passes_no_gradient_to_trunk():
    model = create_fcformer()
    model(torch.rand(8, 3, 64, 32), torch.zeros(4, dtype=torch.int64)).visibility_logits.sum().backward()
    assert {name.partition(".")[0] for name, p in model.named_parameters() if p.grad is not None} == {"visibility"}
