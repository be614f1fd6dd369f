# The public names. Type checkers read this file, and lazy-loader imports each name on its first use.

from ._search.calibrate import calibrate as calibrate
from ._search.search import search as search
from .evaluation.check import check as check
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.score_embeddings import score_embeddings as score_embeddings
from .evaluation.stress import stress as stress
from .figures.explain import explain as explain
from .figures.report import write_report as write_report
from .inference.embed import embed as embed
from .inference.embedder import Embedder as Embedder
from .inference.inputs import list_images as list_images
from .inference.loading import load as load
from .inference.model import Model as Model
from .inference.onnx_export import export as export
from .inference.poses import find_poses as find_poses
from .inference.third_party import Preprocessing as Preprocessing
from .metrics.centering import centre_cameras as centre_cameras
from .metrics.cmc import Labelled as Labelled
from .metrics.cmc import score as score
from .metrics.expansion import Expansion as Expansion
from .metrics.reranking import Reranking as Reranking
from .recipes import InputError as InputError
from .recipes.recovery import Recovery as Recovery
from .workflows.ablation.ablate import ablate as ablate
from .workflows.train import train as train
