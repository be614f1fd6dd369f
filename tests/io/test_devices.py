import os
from types import SimpleNamespace

import pytest
import torch

from fcformer.training.job import resolve_job
from fcformer_io import InputError
from fcformer_io.torch import devices


@pytest.fixture
def mock_gpu(tmp_path, monkeypatch):
    """A function that mocks a GPU that only `nvidia-smi` reports, and the CUDA version of PyTorch's build."""

    def install_mock(gpu_row, cuda):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpu_row}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        devices._warn_unusable_gpu.cache_clear()

    return install_mock


@pytest.mark.parametrize(
    ("gpu_row", "cuda", "message"),
    [
        ("RTX 4070, 581.57, 8.9", None, "built without CUDA. Run: .*/cu130"),
        ("RTX 4070, 560.94, 8.9", None, "built without CUDA. Run: .*/cu126"),
        ("A100, 535.183.01, 8.0", "13.0", "needs driver 580, and the driver is 535. Run: .*/cu126"),
        ("RTX 5090, 570.86.16, 12.0", "13.0", "driver 580 or later, and run: .*/cu130"),
        ("GTX 1080, 580.65.06, 6.1", "13.0", "no kernels .* 6.1. Run: .*/cu126"),
    ],
)
def test_pick_device_explains_unusable_gpu(mock_gpu, capsys, gpu_row, cuda, message):
    mock_gpu(gpu_row, cuda)
    assert devices.pick_device().type == "cpu"
    warning = capsys.readouterr().err
    assert gpu_row.partition(",")[0] in warning
    with pytest.raises(InputError, match=message) as error:
        devices.pick_device("cuda")
    assert str(error.value) in warning


def test_pick_device_skips_gpu_that_fails_test_kernel(mock_gpu, monkeypatch, capsys):
    def raise_kernel_error(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    mock_gpu("V100, 580.65.06, 7.0", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    assert devices.pick_device().type == "cpu"
    assert "cu126" in capsys.readouterr().err


def test_pick_device_is_silent_when_gpu_is_deselected(mock_gpu, monkeypatch, capsys):
    mock_gpu("A100, 535.183.01, 8.0", "13.0")
    devices.pick_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    devices.pick_device()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("device_type", "backbone"), [("cuda", "vit_base"), ("mps", "vit_tiny"), ("cpu", "vit_tiny")])
def test_default_recipe_is_large_only_on_cuda(project, device_type, backbone):
    job = resolve_job(SimpleNamespace(type=device_type))
    assert job.recipe.model.backbone.startswith(backbone)
