import contextlib
import gc
import os
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from support.posing import write_results
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

from fcformer.data.augment import AugmentParams
from fcformer.data.loader import BASELINES, Batch
from fcformer.models.factory import build_network
from fcformer.models.fcformer import FCFormer
from fcformer.models.network import ModelSpec, TrainingSource
from fcformer.recipes import load_recipe
from fcformer.training import execution
from fcformer.training.compiler import STEPS_BEFORE_CAPTURE
from fcformer.training.distributed import DistributedContext
from fcformer.training.objective import NetworkWithLoss
from fcformer.training.optimizer import compute_lr_schedule, create_optimizer, set_lr
from fcformer_io.errors import InputError
from oia.rendering.batch import BatchRenderer

EAGER_SETTINGS = ["precision=fp32", "compile=false", "cuda_graph=false", "checkpointing=false", "epochs=4"]
SMALL_MODEL = ["width=32", "depth=2"]


@pytest.fixture
def trainer(create_trainer):
    return lambda *overrides, **options: create_trainer(*EAGER_SETTINGS, *overrides, **options)


def compute_first_gradients(trainer):
    trainer.step()
    return torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()])


def train_to_end(trainer):
    while trainer.steps_left:
        trainer.step()
    return [epoch["loss"] for epoch in trainer.progress.metrics]


def measure_weight_change(trainer):
    """Train to the end, and return the change of the weights after the warm-up steps that precede a capture."""

    def flatten_weights():
        return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()]).cpu()

    for _ in range(STEPS_BEFORE_CAPTURE):
        trainer.step()
    before = flatten_weights()
    train_to_end(trainer)
    return flatten_weights() - before


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ("checkpointing=true", 1e-6),
        ("compile=true", 1e-3),
        ("compile=true checkpointing=true", 1e-3),
        ("precision=bf16", 0.3),  # rounding changes which triplets are hardest
        ("precision=fp16", 0.1),
    ],
)
def test_execution_modes_match_eager_gradients(trainer, overrides, tolerance):
    expected = compute_first_gradients(trainer("drop_path=0.3"))
    other = trainer("drop_path=0.3", *overrides.split())
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):  # scalar C++ compiles faster
        gradients = compute_first_gradients(other)
    if other._compiler.has_failed:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no compiler")
    assert (gradients - expected).norm() < tolerance * expected.norm()


def use_batch_renderer(training):
    training.loader._renderer.renders_per_image = False
    return training


def test_compile_whole_matches_eager_gradients(trainer, monkeypatch):
    """Traced as on a GPU, forwards and backwards. Generating code for the trace would take minutes."""
    traced = []

    def record_graph(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    expected = compute_first_gradients(use_batch_renderer(trainer(*SMALL_MODEL)))
    whole = use_batch_renderer(trainer(*SMALL_MODEL, "compile=whole"))
    whole.loader.compile(whole._compiler.wrap)
    assert (compute_first_gradients(whole) - expected).norm() < 1e-4 * expected.norm()
    assert not whole._compiler.has_failed
    assert len(traced) == 2  # the views, and the model with its losses: neither has a graph break


def test_resnet_checkpointing_saves_memory_with_same_state(trainer):
    def measure_saved_bytes_and_state(checkpointing):
        training = trainer("backbone=resnet18", "streams=single", f"checkpointing={checkpointing}")
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
            training.step()
        return sum(kept), training.model.state_dict()

    all_bytes, expected = measure_saved_bytes_and_state("false")
    fewer_bytes, recomputed = measure_saved_bytes_and_state("true")
    assert fewer_bytes < 0.7 * all_bytes
    torch.testing.assert_close(recomputed, expected, rtol=0, atol=0)


@pytest.mark.parametrize("checkpointing", ["true", "false"])
@pytest.mark.parametrize(
    ("backbone", "frozen", "trained"),
    [
        (["depth=3"], ["pos_embed", "patch_embed.proj", "stack.blocks.0"], ["camera_embed", "stack.blocks.1"]),
        (["backbone=resnet18"], ["layers.0", "layers.4.0"], ["layers.4.1", "layers.5"]),
        (["backbone=mobilenetv3_large_100", "depth=13"], ["layers.0", "layers.2.0"], ["layers.2.1", "layers.2.12"]),
    ],
)
def test_frozen_blocks_freezes_only_stem_and_first_blocks(
    trainer, save_backbone, backbone, frozen, trained, checkpointing
):
    training = trainer(
        *backbone, save_backbone(*backbone), "streams=single", "frozen_blocks=1", f"checkpointing={checkpointing}"
    )
    before = {name: parameter.clone() for name, parameter in training.model.trunk.named_parameters()}
    training.step()
    moved = [
        f"{name}." for name, parameter in training.model.trunk.named_parameters() if not parameter.equal(before[name])
    ]
    assert [part for part in frozen + trained if any(name.startswith(f"{part}.") for name in moved)] == trained


def test_frozen_blocks_rejects_count_above_depth(trainer, save_backbone):
    with pytest.raises(InputError, match=r"tuning\.frozen_blocks is 3.* 2 blocks"):
        trainer("frozen_blocks=3", save_backbone())


def test_frozen_blocks_ignores_random_weights(trainer):
    assert all(parameter.requires_grad for parameter in trainer("frozen_blocks=1").model.trunk.parameters())


def test_mobilenet_decoder_is_smaller_than_trunk(trainer):
    model = trainer("backbone=mobilenetv3_large_100", "depth=13", "width=0", "heads=0").model
    decoder, trunk = (
        sum(parameter.numel() for parameter in part.parameters()) for part in (model.decoder, model.trunk)
    )
    assert decoder < trunk


@pytest.mark.cuda
@pytest.mark.parametrize("checkpointing", ["true", "false"])
@pytest.mark.parametrize(("optimizer", "compile_mode"), [("adamw", "true"), ("sgd", "true"), ("adamw", "whole")])
def test_cuda_graph_matches_step_without_graph(trainer, optimizer, compile_mode, checkpointing):
    """Compiled code has its own drop-path RNG, so both sides are compiled. Each replay must sample new masks."""
    settings = [f"optimizer={optimizer}", f"compile={compile_mode}", f"checkpointing={checkpointing}", "drop_path=0.3"]
    expected = measure_weight_change(trainer(*settings, device="cuda"))
    training = trainer(*settings, "cuda_graph=true", device="cuda")
    assert (measure_weight_change(training) - expected).norm() < 0.05 * expected.norm()
    assert not training._step.graph.has_failed
    assert not training._compiler.has_failed


@pytest.mark.cuda
@pytest.mark.parametrize("backbone", ["test_convnext", "vit_small_patch16_dinov3"])
def test_cuda_graph_matches_eager_step_for_pooled_trunk(trainer, backbone):
    settings = [f"backbone={backbone}", "parts=2", "people=2", "most_steps=6", "drop_path=0.3", "checkpointing=true"]
    expected = measure_weight_change(trainer(*settings, device="cuda"))
    training = trainer(*settings, "cuda_graph=true", device="cuda")
    assert (measure_weight_change(training) - expected).norm() < 0.2 * expected.norm()
    assert not training._step.graph.has_failed


@pytest.mark.cuda
def test_cuda_graph_matches_eager_step_for_distillation(trainer, run):
    settings = [f"teacher={run}", "pretrained=false", "people=4"]
    expected = measure_weight_change(trainer(*settings, recipe="small", device="cuda"))
    training = trainer(*settings, "cuda_graph=true", recipe="small", device="cuda")
    assert (measure_weight_change(training) - expected).norm() < 0.2 * expected.norm()
    assert not training._step.graph.has_failed


@pytest.mark.cuda
def test_failed_capture_falls_back_to_eager_step(trainer, monkeypatch, capsys):
    expected = measure_weight_change(trainer("drop_path=0.3", device="cuda"))
    training = trainer("drop_path=0.3", "cuda_graph=true", device="cuda")
    mean = DistributedContext.reduce_mean
    monkeypatch.setattr(
        DistributedContext, "reduce_mean", lambda self, values: mean(self, values) + 0 * values[0].item()
    )
    assert (measure_weight_change(training) - expected).norm() < 0.05 * expected.norm()
    assert "CUDA graph" in capsys.readouterr().err


@pytest.mark.cuda
def test_cuda_graph_is_freed_without_garbage_collection(trainer):
    training = trainer("cuda_graph=true", device="cuda")
    graph = weakref.ref(training._step.graph)
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        del training._step
        assert graph() is None


@pytest.mark.cuda
@pytest.mark.parametrize("occluder", list(BASELINES))
def test_baseline_occluder_causes_no_device_sync(trainer, occluder):
    batches = trainer(f"occluder={occluder}", device="cuda").loader.iter_batches(0)
    next(batches)
    with OperatorRecorder() as recorder:
        next(batches)
    assert "_local_scalar_dense.default" not in {name for name, _ in recorder.calls}
    assert len(recorder.calls) < 400


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_auto_execution_lowers_loss_and_follows_lr(trainer, device, optimizer, precision):
    automatic = ["compile=auto", "cuda_graph=auto", "drop_path=0.1", "image_size=32,16", *SMALL_MODEL]
    training = trainer(*automatic, f"optimizer={optimizer}", f"precision={precision}", device=device)
    first, *_, last = train_to_end(training)
    assert last < first
    for lr, moves in ((0.0, False), (1e-3, True)):
        before = training.model.trunk.pos_embed.clone()
        training._step(next(training.loader.iter_batches(0)), torch.tensor(lr, device=device))
        assert torch.equal(training.model.trunk.pos_embed, before) != moves


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        signature = [
            argument.shape if isinstance(argument, torch.Tensor) else argument
            for argument in arguments
            if not isinstance(argument, list | tuple)
        ]
        if function.namespace == "aten":
            self.calls.append((function.__name__, signature))
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize(
    "overrides",
    [
        ["precision=bf16", "drop_path=0.1"],
        ["optimizer=sgd", "checkpointing=true"],
        ["occlusion_classifier=true", "occluders=1,2"],
        ["streams=single", "backbone=resnet18"],
        ["streams=single", "backbone=mobilenetv3_large_100", "depth=13", "pooling=gem", "cosine_margin=0.1"],
        ["backbone=test_convnext", "parts=2", "drop_path=0.1", "checkpointing=true"],
        ["teacher={run}"],
        ["streams=single", "backbone=resnet10t", "network=frt", "triplet=plain", "pose={poses}", "width=0", "heads=0"],
    ],
)
def test_step_is_capturable_as_cuda_graph(trainer, overrides, market, run, tmp_path):
    """A graph replays fixed kernels, so no step may read the device, copy from the host, or differ from the last."""
    poses = write_results(tmp_path / "poses.json", market)
    training = use_batch_renderer(
        trainer(*(override.format(poses=poses, run=run) for override in overrides), "people=4")
    )
    batches = training._batches
    if overrides == ["teacher={run}"]:  # the host looks up its features, which is not part of the graph
        batches = iter([next(batches) for _ in range(3)])
    training._step(next(batches), torch.tensor(1e-3))
    records = []
    for lr in torch.tensor([1e-3, 1e-4]):
        with OperatorRecorder() as recorder:
            training._step(next(batches), lr)
        records.append(recorder.calls)
    assert records[0] == records[1]
    names = {name.partition(".")[0] for name, _ in records[0]}
    assert names & {"_fused_adamw_", "_fused_sgd_"}
    assert not names & {"_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "lift_fresh", "equal"}


def test_step_keeps_every_tensor_on_device(trainer):
    """The meta device stands in for a GPU: a tensor left on the CPU fails there too."""
    training = trainer("drop_path=0.1", "occlusion_classifier=true")
    model = training.model.to("meta")
    batch = torch.from_numpy(training.loader.planner.plan_epoch(0)[0]).to("meta")
    training.loader._renderer = BatchRenderer(training.loader._renderer._library, torch.device("meta"), realism=True)
    views, masks = training.loader.make_views(
        torch.empty(2 * len(batch), 64, 32, 3, dtype=torch.uint8, device="meta"), batch, 0
    )
    choices = AugmentParams.from_batch(batch)
    objective = NetworkWithLoss(model, load_recipe().loss, "fp32", DistributedContext(torch.device("meta")))
    sum(objective(Batch(views, choices.camera, choices.label, masks, None)).values()).backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_missing_compiler_falls_back_to_eager_steps(trainer, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "no-compiler"),)}):
        training = trainer(*SMALL_MODEL, "compile=true")
        training.time_first_steps()
    assert capsys.readouterr().err.count("torch.compile failed") == 1
    assert "eager" in str(training.execution)
    assert train_to_end(training) == train_to_end(trainer(*SMALL_MODEL))


def test_backward_compile_failure_falls_back_to_eager_steps(trainer, monkeypatch, capsys):
    def fail(graph, inputs):
        raise RuntimeError("out of registers")

    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=fail)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()
    assert train_to_end(trainer(*SMALL_MODEL, "compile=true", "checkpointing=true")) == pytest.approx(
        train_to_end(trainer(*SMALL_MODEL)), rel=1e-3
    )
    assert "torch.compile failed" in capsys.readouterr().err


@pytest.mark.parametrize(("free_gib", "recomputes"), [(6, True), (8.8, False)])
def test_choose_execution_checkpoints_vit_base_in_low_memory(monkeypatch, free_gib, recomputes):
    monkeypatch.setattr(execution, "get_free_memory", lambda device: free_gib * 2**30)
    recipe = load_recipe("default", ["precision=bf16"])
    with torch.device("meta"):
        model = FCFormer(ModelSpec(recipe.model, 751, ()))
    context = DistributedContext(torch.device("cpu"))
    assert execution.choose_execution(model, recipe, context).checkpointing is recomputes


@pytest.mark.parametrize(
    ("recipe", "overrides", "precision", "measured_gib"),
    [
        ("default", [], "bf16", 7.18),
        ("fast", [], "bf16", 6.24),
        ("default", ["people=4"], "fp32", 3.82),
        ("default", ["backbone=resnet50"], "bf16", 6.14),
        ("frt", [], "bf16", 3.53),
        ("frt", ["people=4"], "fp32", 1.80),
    ],
)
def test_step_memory_estimate_is_near_profiled_peak(recipe, overrides, precision, measured_gib):
    settings = load_recipe(recipe, overrides)
    with torch.device("meta"):
        model = build_network(ModelSpec(settings.model, 40, ()))
    assert execution.estimate_step_memory(model, settings.batch.size, precision) / 2**30 == pytest.approx(
        measured_gib, rel=0.1
    )


def test_lr_schedule_warms_up_then_follows_cosine():
    schedule = compute_lr_schedule(load_recipe("default", ["lr=1", "warmup_share=0.1"]).optim, 101)
    np.testing.assert_allclose(schedule[[0, 5, 10, 55, 100]], [0.01, 0.505, 1, 0.501, 0.002], rtol=1e-5)


def test_paper_sgd_doubles_bias_lr():
    layers = torch.nn.Sequential(torch.nn.Linear(1, 1))
    for parameter in layers.parameters():
        parameter.data = torch.zeros_like(parameter)
        parameter.grad = torch.ones_like(parameter)
    optimizer = create_optimizer(layers, load_recipe("paper").optim, capturable=False)
    set_lr(optimizer, torch.tensor(0.5))
    optimizer.step()
    assert layers[0].weight.item() == (-0.5)
    assert layers[0].bias.item() == (-1)


def test_layer_decay_scales_lr_by_block():
    recipe = load_recipe("tiny", ["layer_decay=0.5"])
    model = FCFormer(ModelSpec(recipe.model, 4, (TrainingSource(None, ("1", "2")),)))
    groups = create_optimizer(model, recipe.optim, capturable=False).param_groups
    factors = {id(parameter): group["lr_factor"] for group in groups for parameter in group["params"]}
    expected = {
        "trunk.patch_embed.proj.weight": 0.125,
        "trunk.pos_embed": 0.125,
        "trunk.stack.blocks.0.attn.qkv.weight": 0.25,
        "trunk.stack.blocks.1.mlp.fc1.weight": 0.5,
        "trunk.camera_embed": 1,
        "decoder.stack.blocks.0.attn.qkv.weight": 1,
        "global_head.reader.block.attn.qkv.weight": 1,
        "global_head.classifier.weight": 10,
    }
    assert {name: factors[id(model.get_parameter(name))] for name in expected} == expected
