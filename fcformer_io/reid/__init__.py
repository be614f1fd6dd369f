"""Find a re-ID data set, list its crops, and split it. Published and custom layouts are supported."""

from fcformer_io.reid.crops import Split
from fcformer_io.reid.dataset import ReidData
from fcformer_io.reid.discovery import find_data
from fcformer_io.reid.names import (
    GALLERY_DIRECTORY,
    QUERY_DIRECTORY,
    TRAIN_DIRECTORY,
    normalize_identity,
    parse_identity,
)

__all__ = [
    "GALLERY_DIRECTORY",
    "QUERY_DIRECTORY",
    "TRAIN_DIRECTORY",
    "ReidData",
    "Split",
    "find_data",
    "normalize_identity",
    "parse_identity",
]
