"""A model paired with a data set's test splits. `eval`, `stress`, `ablate` and the report share it."""

from functools import cached_property
from typing import Any

from fcformer.inference.model import LEAK_WARNING, LEAKS_UNCHECKED_WARNING, Model
from fcformer.inference.splits import OccludedCrops, embed_split
from fcformer.metrics.cmc import Labelled, check_scorable
from fcformer.metrics.matching import Matching
from fcformer_io.errors import format_truncated_list
from fcformer_io.logs import logger
from fcformer_io.reid import ReidData, Split
from oia.rendering.crop_paster import CropPaster


def select_unseen_tracks(dataset: ReidData, protocol: str | None, *models: Model) -> ReidData:
    """Move the training tracks of a video `dataset` into its test splits, if none of `models` was trained on it.

    `dataset` is returned unchanged if one of them was, if it is not video, or if `protocol` names a specific split.
    """
    full_dataset = dataset.with_all_identities_tested()
    if protocol or full_dataset is dataset:
        return dataset
    has_leak = any(model.is_trained_on(dataset) or model.find_leaked_identities(full_dataset) for model in models)
    return dataset if has_leak else full_dataset


class Evaluator[ModelType: Model]:
    """Embeds the query and gallery splits of `dataset` with `model`, and caches the features.

    The model receives camera labels only on a data set that it was trained on, since its camera embeddings are
    meaningless for other cameras.
    """

    def __init__(self, model: ModelType, dataset: ReidData) -> None:
        self.model = model
        self.dataset = dataset
        self.source = model.find_camera_source(dataset)
        """The index of `dataset` among the model's training data sets; None if the model cannot use its cameras."""
        self._queries: dict[tuple[int | None, CropPaster | None], Labelled] = {}
        self._galleries: dict[int | None, Labelled] = {}
        self._is_checked = False

    def check(self, query: Split | None = None) -> None:
        """Raise `InputError` if the splits cannot be scored, and warn once about identity leaks.

        It also warns of same-camera matches, a small gallery, and a model whose training identities are unknown.
        After one successful call it does nothing.

        Args:
            query: A sample of the query split to check instead of all of it.
        """
        if self._is_checked:
            return
        full_query, gallery = self.dataset.load_test_splits()
        check_scorable(full_query if query is None else query, gallery)
        self._is_checked = True
        if self.model.lacks_training_record:
            logger.warning(LEAKS_UNCHECKED_WARNING)
        if self.leaked_identities:
            warning = LEAK_WARNING.format(people_trained_on=len(self.leaked_identities))
            logger.warning(f"{warning} Score it without {format_truncated_list(self.leaked_identities)}.")

    def embed_query(self, use_cameras: bool = True, paster: CropPaster | None = None) -> Labelled:
        """Return the features [Q, D] and labels of the queries, after `paster`, if any, pastes occluders on them.

        The result is cached. Without `use_cameras`, the model receives no camera labels.
        """
        source = self.source if use_cameras else None
        if (source, paster) not in self._queries:
            split = self.dataset.load_test_splits()[0]
            occluded = OccludedCrops(split, paster) if paster else None
            self._queries[source, paster] = embed_split(self.model, split, source, occluded)
        return self._queries[source, paster]

    def embed_gallery(self, use_cameras: bool = True) -> Labelled:
        """Return the features [G, D] and labels of the gallery. If it is a subset of the queries, theirs are reused.

        The result is cached. Without `use_cameras`, the model receives no camera labels.
        """
        source = self.source if use_cameras else None
        if source not in self._galleries:
            rows = self.dataset.gallery_query_indices
            if rows is None:
                self._galleries[source] = embed_split(self.model, self.dataset.load_test_splits()[1], source)
            else:
                self._galleries[source] = self.embed_query(use_cameras).take(rows)
        return self._galleries[source]

    @cached_property
    def leaked_identities(self) -> list[str]:
        """The query identities that the model was trained on."""
        return self.model.find_leaked_identities(self.dataset)

    def collect_warnings(self) -> dict[str, Any]:
        """Return the caveats on this model's scores as JSON entries, such as {"same_camera_matches": True}.

        The others concern test identities that were or may have been trained on, and nearly constant features. A caveat
        that does not apply has no key.
        """
        warnings = {
            "same_camera_matches": Matching(*self.dataset.load_test_splits()).counts_same_camera,
            "people_trained_on": len(self.leaked_identities),
            "may_know_people": self.model.has_possible_track_leak(self.dataset),
            "leaks_unchecked": self.model.lacks_training_record,
            "collapsed_features": self.model.has_collapsed_features,
        }
        return {name: value for name, value in warnings.items() if value}
