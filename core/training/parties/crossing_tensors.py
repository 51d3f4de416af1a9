"""Sending tensors to another party, and checking those that it sends against the plan."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...execution.session import Tensor
from ...formats.arrays import Lod, lod_offsets
from ...formats.tensors import Array, numpy_dtype
from ...ir.dtypes import FP32, LOW
from ...partition.cut.cut_plan import Crossing
from ...partition.parties.party_split import PREFIX
from ..hosts.greeting import SMALL_BYTES
from ..hosts.tls_connections import violation
from .messages import Crossed, Tensors
from .peers import Peers

# The limit for a tensor whose size the plan leaves open, such as a batch of sequences.
_MOST_RAGGED_BYTES = 2**28


def send_tensors(peers: Peers, peer: str, number: int, tensors: Mapping[str, Tensor]) -> None:
    def crossed(tensor: Tensor) -> Crossed:
        if isinstance(tensor, Lod):
            return Crossed(tensor.values, [np.array(level, np.int64) for level in tensor.offsets])
        assert isinstance(tensor, np.ndarray)
        return Crossed(tensor, [])

    peers.send(peer, Tensors(number, {name: crossed(tensor) for name, tensor in tensors.items()}))


@dataclass(frozen=True)
class ExpectedTensors:
    """What the other parties owe this one of a micro-batch."""

    crossings: Sequence[Crossing]
    ragged: Collection[str]
    number: int
    samples: int
    # Otherwise no gradient crosses, and all is in fp32.
    trains: bool

    def received(self, peers: Peers) -> Iterator[dict[str, Array | Lod]]:
        """Message by message, each once it has been checked."""
        for peer in peers.partners:
            incoming = (c for c in self.crossings if c.source == PREFIX + peer)
            owed = {c.name: c for c in incoming if self.trains or not c.is_gradient}
            while owed:
                most_bytes = SMALL_BYTES + sum(map(self._most_bytes, owed.values()))
                message = peers.receive(peer, Tensors, most_bytes)
                names = message.tensors.keys()
                if message.micro_batch != self.number or not names or not names <= owed.keys():
                    raise violation(peer, "a tensor that the plan does not have at this point")
                yield {n: self._checked(peer, owed.pop(n), message.tensors[n]) for n in names}

    def _dtype(self, crossing: Crossing) -> str:
        return FP32 if crossing.dtype in LOW and not self.trains else crossing.dtype

    def _shape(self, crossing: Crossing) -> tuple[int, ...]:
        by_sample = crossing.shape[:1] == (-1,) and crossing.name not in self.ragged
        return (self.samples, *crossing.shape[1:]) if by_sample else crossing.shape

    def _most_bytes(self, crossing: Crossing) -> int:
        shape = self._shape(crossing)
        if -1 in shape:
            return _MOST_RAGGED_BYTES
        return math.prod(shape) * numpy_dtype(self._dtype(crossing)).itemsize

    def _checked(self, peer: str, crossing: Crossing, given: Crossed) -> Array | Lod:
        dtype = self._dtype(crossing)
        shape = self._shape(crossing)
        values = given.values
        # Paddle gives a scalar with or without a dimension.
        sizes, found = shape or (1,), values.shape or (1,)
        fits = len(sizes) == len(found) and all(
            size in (-1, own) for size, own in zip(sizes, found, strict=True)
        )
        if values.dtype.name != dtype or not fits:
            raise violation(peer, f"a tensor {crossing.name} that is not {dtype}{list(shape)}")
        if not given.offsets:
            return values.copy()
        levels, rows = [], found[0]
        for level in reversed(given.offsets):
            offsets = lod_offsets(level, rows) if crossing.name in self.ragged else None
            if offsets is None:
                raise violation(peer, f"a tensor {crossing.name} whose offsets do not fit its rows")
            levels.append(offsets)
            rows = len(offsets) - 1
        return Lod(values.copy(), tuple(reversed(levels)))
