"""Construction of a network from its `ModelSpec`."""

from typing import Any

import msgspec

from fcformer.models.fcformer import FCFormer
from fcformer.models.frt import FRT
from fcformer.models.network import ModelSpec, Network
from fcformer.models.recovery.stages import RecoveryStages
from fcformer.recipes.settings import ModelSettings, RecoverySettings

_NETWORKS: dict[str, type[Network]] = {"fcformer": FCFormer, "frt": FRT}


def get_network_class(settings: ModelSettings) -> type[Network]:
    """Return `FCFormer` or `FRT`, as `settings.network` names."""
    return _NETWORKS[settings.network]


def build_network(spec: ModelSpec, backbone: Any = None) -> Network:
    """Build the FCFormer or FRT that `spec` describes, with untrained heads and any feature recovery modules.

    `backbone` comes from `Network.create_backbone`, and defaults to one with random weights.
    """
    network = get_network_class(spec.settings)(spec, backbone)
    if spec.recovery:
        add_recovery(network, spec.recovery)
    return network


def rebuild_network(network: Network) -> Network:
    """Return a new CPU network with the weights of `network`, and without its compilation and checkpointing settings.

    `network` is moved to the meta device to free its memory, and is unusable afterward.
    """
    rebuilt = build_network(network.spec)
    rebuilt.load_state_dict(network.state_dict())
    rebuilt.trained_crops = network.trained_crops
    network.to("meta")
    return rebuilt


def add_recovery(network: Network, settings: RecoverySettings) -> None:
    """Attach untrained feature recovery modules (FRT's graph matcher and transformer) to `network`, in place.

    `settings` is recorded in `network.spec`.
    """
    network.recovery = RecoveryStages(settings, len(network.part_names), network.part_width, network.spec.people)
    network.spec = msgspec.structs.replace(network.spec, recovery=settings)
