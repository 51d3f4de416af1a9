"""A server of a federation: updates the remote tables at once, and the rest after each round."""

from collections.abc import Mapping, Sequence

from ....formats.tensors import Array
from ....partition.federated.federated_plan import REMOTE, FederatedPlan
from ....tables.stores import HashStores
from ...roles.role_state import Store
from ...roles.server import Server


class AveragingServer(Server):
    def __init__(self, plan: FederatedPlan, store: Store, hashed: HashStores) -> None:
        super().__init__(plan, store.under(REMOTE), hashed)
        self._merging = Server(plan, store, hashed)

    def average(self, samples: Mapping[int, int]) -> None:
        """Adds the mean of those clients' waiting pushes, weighted by their samples."""
        total = sum(samples.values())
        for rank, count in samples.items():
            # `apply` divides each push by its scale and by their number.
            push, factor = self._pushes[rank], total / (count * len(samples))
            self._merging.receive(rank, push._replace(scale=push.scale * factor))
        self._merging.apply(list(samples), {})
        self._pushes.clear()

    def measure(self, ranks: Sequence[int]) -> dict[str, Array]:
        self._take_counters(ranks[0])
        return super().measure(ranks)

    def apply(self, ranks: Sequence[int], norms: Mapping[str, Array]) -> None:
        self._take_counters(ranks[0])
        super().apply(ranks, norms)

    def _take_counters(self, rank: int) -> None:
        for name, value in self._pushes[rank].counters.items():
            if name in self._store.stored:
                self._session.set(name, value)
