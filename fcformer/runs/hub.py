"""Runs on the Hugging Face hub, named like `hf://owner/name`."""

import os
import re
from pathlib import Path

from fcformer.runs import CALIBRATION_FILE, MODEL_FILE
from fcformer_io.errors import InputError
from fcformer_io.filenames import HUB_URL_PATTERN

_REPOSITORY = re.compile(r"([\w.-]+/[\w.-]+)(?:@([\w./-]+))?/?")


def resolve_run_path(run: str | os.PathLike[str]) -> Path:
    """Return `run` as a local path. For `hf://owner/name`, download the model from Hugging Face to its cache first.

    A malformed name, a failed download or a repository without a model raises `InputError`.
    """
    address = HUB_URL_PATTERN.fullmatch(os.fspath(run))
    if not address:
        return Path(run)
    repository = _REPOSITORY.fullmatch(address[1].replace("\\", "/"))
    if not repository:
        raise InputError(f"Cannot fetch hf://{address[1]}. Write hf://owner/name, or hf://owner/name@revision.")
    from huggingface_hub import snapshot_download

    try:
        directory = Path(
            snapshot_download(repository[1], revision=repository[2], allow_patterns=[MODEL_FILE, CALIBRATION_FILE])
        )
    except Exception as error:  # the hub's errors and its HTTP library's have no common base class
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot fetch hf://{address[1]}: {reason} Check its name. A private one needs `hf auth login`."
        ) from error
    if not (directory / MODEL_FILE).is_file():
        raise InputError(f"hf://{address[1]} has no {MODEL_FILE}. Upload the directory that `fcformer train` wrote.")
    return directory
