"""Which back end steps a split for Ray."""

from ...partition.cut.cut_split import CutSplit
from ...partition.federated.federated_split import FederatedSplit
from ...partition.split import Split
from ..hosts.host import Host
from ..options import TrainOptions
from ..roles.running import RayBackend
from .federated.averaging import FederatedBackend
from .pipeline.pipeline_strategy import CutBackend


def split_backend(
    split: Split, host: Host, options: TrainOptions, verified: int | None = None
) -> RayBackend:
    if isinstance(split, CutSplit):
        return CutBackend(split, host, options.device, verified, options.id_column)
    if isinstance(split, FederatedSplit):
        return FederatedBackend(split, host, options, verified)
    return RayBackend(split, host, options.device, verified)
