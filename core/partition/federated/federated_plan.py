"""The plan of a federated split: which parameters are averaged, private or remote."""

from msgspec import Struct

from ..placement import Count, Placement
from ..plan import TRAINER, ProgramKey, SplitPlan, check_parameters, check_roles, update_keys

# The prefix of the programs with which a server updates the remote tables.
REMOTE = "remote-"


class ClientLayout(Struct, frozen=True):
    # The parameters of which each client has a whole copy, with the state of its own optimizer.
    local: tuple[Placement, ...]
    # Those among them, and among a trainer's other stored tensors, that are never averaged.
    private: tuple[str, ...]
    # What the update counts in, as for a schedule. A push to a remote table brings its client's.
    counters: tuple[str, ...]
    clients_per_round: Count


class FederatedPlan(SplitPlan, frozen=True, kw_only=True):
    """A private parameter has no shards, and an averaged one has no state on the servers."""

    federation: ClientLayout

    @property
    def remote(self) -> list[Placement]:
        local = {parameter.name for parameter in self.federation.local}
        return [parameter for parameter in self.parameters if parameter.name not in local]

    @property
    def averaged(self) -> list[Placement]:
        local = {parameter.name for parameter in self.federation.local}
        return [p for p in self.parameters if p.name in local and p.shards]

    def private_tensors(self) -> set[str]:
        """With their optimizer's state."""
        private = set(self.federation.private)
        return private.union(*(p.state for p in self.federation.local if p.name in private))

    def program_keys(self, role: str) -> list[ProgramKey]:
        keys = super().program_keys(role)
        if self.remote and role != TRAINER:
            for number, task in enumerate(self.tasks):
                keys += update_keys(number, task, REMOTE)
        return keys

    def checked(self) -> "FederatedPlan":
        own, placed = self.federation, {p.name: p for p in self.parameters}
        if self.mode != "federated" or not 1 <= own.clients_per_round <= self.trainers:
            raise ValueError("its mode must be federated, with some of its trainers in each round")
        check_roles(self)
        if not self.k_steps or self.cache:
            raise ValueError("federated mode has k_steps, and no cache")
        for copy in own.local:
            p = placed.get(copy.name)
            if not p or _kind(p) != _kind(copy) or p.state:
                raise ValueError(f"the clients' {copy.name} is not the one among its parameters")
            if bool(p.shards) == (p.name in own.private):
                raise ValueError(f"{p.name} must be either private or on the servers")
        if unfit := [p.name for p in self.remote if not p.sparse or p.name in own.private]:
            raise ValueError(f"{unfit[0]} cannot be a remote table")
        copies = {p.name: p for p in own.local}
        shared_or_private = [p if p.shards else copies.get(p.name, p) for p in self.parameters]
        check_parameters(shared_or_private, self.servers, self.tasks)
        check_parameters([*own.local, *self.remote], self.servers, self.tasks)
        if any([shard.server for shard in p.shards] != [0] for p in own.local):
            raise ValueError("a client must hold each of its parameters whole")
        return self


def _kind(parameter: Placement) -> tuple[object, ...]:
    return parameter.shape, parameter.dtype, parameter.sparse, bool(parameter.hashing)
