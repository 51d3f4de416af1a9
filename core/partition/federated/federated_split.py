"""A federated split, and the check that its programs fit its plan."""

from collections.abc import Iterator

from ..placement import arrays_of
from ..plan import LOCAL, TRAINER, gradient_feed, server_role
from ..servers.server_split import ServerSplit
from .federated_plan import REMOTE, FederatedPlan


class FederatedSplit(ServerSplit):
    plan: FederatedPlan

    def received(self, server: int) -> list[set[str]]:
        """A server's main program averages, so the remote tables' gradients go to another."""
        remote = {table.name for table in self.plan.remote}
        return [names - remote for names in super().received(server)]

    def mismatches(self) -> Iterator[str]:
        yield from super().mismatches()
        plan, federation = self.plan, self.plan.federation
        made = self.program(TRAINER, f"{LOCAL}startup").persistables()
        for copy in arrays_of(federation.local):
            for name in copy.tensors:
                if name not in made or made[name].shape != copy.shape:
                    yield f"{plan.file(TRAINER, f'{LOCAL}startup')} does not create {name}"
        known = {*self.on_trainers(), *(copy.name for copy in federation.local)}
        unknown = [n for n in federation.private if n not in known]
        unknown += [n for n in federation.counters if n not in made]
        yield from (f"no trainer has {name}" for name in unknown)
        updaters = {(TRAINER, LOCAL): [copy.name for copy in federation.local]}
        for server in range(plan.servers if plan.remote else 0):
            held = [table.name for table in plan.remote if table.shard_on(server)]
            updaters[server_role(server), REMOTE] = held
        for (role, prefix), held in updaters.items():
            for number, task in enumerate(plan.tasks):
                feeds = {feed.name for feed in self.program(role, f"{prefix}main", number).feeds()}
                taken = [name for name in task.pushes if gradient_feed(name) in feeds]
                if set(taken) != task.pushes.keys() & held:
                    yield f"{plan.file(role, f'{prefix}main', number)} takes other gradients"
