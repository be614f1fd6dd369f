"""Train, score and use FCFormer and FRT, person re-identification models for occluded people."""

from typing import TYPE_CHECKING

from fcformer_io import InputError
from fcformer_io.lazy import lazy_names

if TYPE_CHECKING:
    from fcformer.ablation.study import ablate
    from fcformer.checking.checker import check
    from fcformer.exporting import export
    from fcformer.figures.explaining import explain
    from fcformer.figures.report import write_report
    from fcformer.frt.options import Recovery
    from fcformer.pose.survey import find_poses
    from fcformer.retrieval.embedder import Embedder, load
    from fcformer.retrieval.embeddings import score_embeddings
    from fcformer.retrieval.evaluation import evaluate
    from fcformer.retrieval.expansion import Expansion
    from fcformer.retrieval.inputs import list_images
    from fcformer.retrieval.metrics import Labelled, score
    from fcformer.retrieval.reranking import Reranking
    from fcformer.retrieval.saving import embed
    from fcformer.searching.calibrating import calibrate
    from fcformer.searching.finder import search
    from fcformer.stressing.foreign import Preprocessing
    from fcformer.stressing.trial import stress
    from fcformer.training.run import train

__all__ = [
    "Embedder",
    "Expansion",
    "InputError",
    "Labelled",
    "Preprocessing",
    "Recovery",
    "Reranking",
    "ablate",
    "calibrate",
    "check",
    "embed",
    "evaluate",
    "explain",
    "export",
    "find_poses",
    "list_images",
    "load",
    "score",
    "score_embeddings",
    "search",
    "stress",
    "train",
    "write_report",
]
__getattr__ = lazy_names(
    __name__,
    {
        "ablate": "ablation.study",
        "calibrate": "searching.calibrating",
        "check": "checking.checker",
        "embed": "retrieval.saving",
        "Embedder": "retrieval.embedder",
        "evaluate": "retrieval.evaluation",
        "Expansion": "retrieval.expansion",
        "explain": "figures.explaining",
        "export": "exporting",
        "find_poses": "pose.survey",
        "Labelled": "retrieval.metrics",
        "list_images": "retrieval.inputs",
        "load": "retrieval.embedder",
        "Preprocessing": "stressing.foreign",
        "Recovery": "frt.options",
        "Reranking": "retrieval.reranking",
        "score": "retrieval.metrics",
        "score_embeddings": "retrieval.embeddings",
        "search": "searching.finder",
        "stress": "stressing.trial",
        "train": "training.run",
        "write_report": "figures.report",
    },
)
