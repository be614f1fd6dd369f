import hashlib
import io
import pickle
import shlex
import struct
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.processes import run_python
from torchvision.models import detection

from fcformer_io.errors import InputError
from fcformer_io.torch import weights
from fcformer_io.torch.rcnn import read_rcnn_weights


class CreatesMarkerFile:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


def write_legacy_pickle(file, **extras):
    checkpoint = {"state_dict": {"module.weight": torch.arange(3.0)}, "rank1": np.float32(0.9), **extras}
    torch.save(checkpoint, file, _use_new_zipfile_serialization=False)


def write_legacy_tar(file):
    def serialize(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    members = {
        "storages": serialize(1, (1, "cpu", torch.FloatStorage)) + struct.pack("<q3f", 3, 0, 1, 2) + serialize([]),
        "tensors": serialize(1, (2, 1, None)) + struct.pack("<4q", 1, 3, 1, 0),
        "pickle": b"(dVweight\nP2\ns.",  # {"weight": the tensor whose persistent ID is 2}
    }
    with tarfile.open(file, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.fixture
def published(tmp_path):
    """A legacy checkpoint at a file URL, named by its hash as torchvision's are."""
    write_legacy_pickle("source.pth")
    digest = hashlib.sha256(Path("source.pth").read_bytes()).hexdigest()
    file = Path("source.pth").rename(tmp_path / f"model-{digest[:8]}.pth")
    return SimpleNamespace(url=file.as_uri(), file=file, digest=digest)


@pytest.mark.parametrize("write_checkpoint", [write_legacy_pickle, write_legacy_tar])
def test_legacy_format_error_gives_a_working_conversion(write_checkpoint):
    write_checkpoint("OLD.pth")
    with pytest.raises(weights.LegacyFormatError, match=r"OLD\.pth.*1\.6") as error:
        read_rcnn_weights(Path("OLD.pth"))
    run_python(shlex.split(str(error.value).partition(": python ")[2])).check_returncode()
    assert weights.read_state_dict(Path("NEW.pth"))["weight"].tolist() == [0, 1, 2]


def test_untrusted_legacy_checkpoint_is_never_unpickled():
    write_legacy_pickle("model.pth", extra=CreatesMarkerFile())
    with pytest.raises(weights.LegacyFormatError):
        weights.read_state_dict(Path("model.pth"))
    assert not Path("unpickled").exists()


def test_trusted_legacy_checkpoint_loads_downloaded_or_by_path(published, monkeypatch, capsys):
    monkeypatch.setattr(weights, "_TRUSTED_SHA256", {published.digest})
    assert weights.read_state_dict(published.file)["weight"].tolist() == [0, 1, 2]
    assert weights.download_state_dict(published, "the model", "--weights")["weight"].tolist() == [0, 1, 2]
    assert capsys.readouterr().out == ""

    published.file.unlink()
    assert list(weights.download_state_dict(published, "the model", "--weights")) == ["weight"]
    write_legacy_pickle(Path("torch/hub/checkpoints", published.file.name), extra=CreatesMarkerFile())
    with pytest.raises(InputError, match=f"SHA-256.*{published.file.name}.*--weights"):
        weights.download_state_dict(published, "the model", "--weights")
    assert not Path("unpickled").exists()


def test_matching_hash_prefix_is_not_enough_to_unpickle(published):
    with pytest.raises(weights.LegacyFormatError):
        weights.download_state_dict(published, "the model", "--weights")


def test_trusted_hashes_match_torchvision_file_names():
    assert detection.KeypointRCNN_ResNet50_FPN_Weights.COCO_V1.url.endswith(f"-{weights.KEYPOINT_RCNN_SHA256[:8]}.pth")
    assert detection.MaskRCNN_ResNet50_FPN_Weights.COCO_V1.url.endswith(f"-{weights.MASK_RCNN_V1_SHA256[:8]}.pth")
