"""Which back end steps a split for Ray."""

from ...partition.cut.cut_split import CutSplit
from ...partition.federated.federated_split import FederatedSplit
from ...partition.split import Split
from ..options import TrainOptions
from .backend import RayBackend
from .cut.backend import CutBackend
from .federated.backend import FederatedBackend
from .hosting import Host


def split_backend(
    split: Split, host: Host, options: TrainOptions, verified: int | None = None
) -> RayBackend:
    if isinstance(split, CutSplit):
        return CutBackend(split, host, options.device, verified, options.id_column)
    if isinstance(split, FederatedSplit):
        return FederatedBackend(split, host, options, verified)
    return RayBackend(split, host, options.device, verified)
