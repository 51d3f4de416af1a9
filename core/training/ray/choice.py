"""Which back end steps a split for Ray."""

from ...partition.cut.split import CutSplit
from ...partition.split import Split
from ..options import TrainOptions
from .backend import RayBackend
from .cut.backend import CutBackend
from .hosting import Host


def split_backend(
    split: Split, host: Host, options: TrainOptions, verified: int | None = None
) -> RayBackend:
    if isinstance(split, CutSplit):
        return CutBackend(split, host, options.device, verified, options.id_column)
    return RayBackend(split, host, options.device, verified)
