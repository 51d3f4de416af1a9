"""Hosts the roles as Ray actors, and notices when one is lost."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from threading import Lock
from typing import TYPE_CHECKING, Any

from ...errors import AmpifyError, RunError
from ...execution.child import die_with_parent
from ...execution.failures import as_ampify_error
from ..tuning import choose_matmul_kernels
from .host import EACH_STEP, Answer, Call, Handle, Hosted, LostError, bound
from .ray_connection import HOME_VARIABLE
from .ray_resources import Demands, Offer, Resources, actor_options

if TYPE_CHECKING:
    from .step_calls import Caller, Endpoint

_POLL_SECONDS = 1.0
# A role that answers no ping for this long is frozen, or its machine is gone.
_SILENT_SECONDS = 20
_START_SECONDS = 300
# How long a role waits for a node that the cluster has yet to add.
_SCALING_SECONDS = 900
# The longest that one step, checkpoint or batch of a generator may take.
_STALL_SECONDS = 900
_STOP_SECONDS = 5

_DIED = "its process or machine died"

_RESTART = (
    "With --checkpoint, --resume goes on from the last one, and --max-restarts does so at once."
)


class _Actor:
    """Returns errors, since Ray would wrap a raised one in a class and a traceback of its own."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._endpoint: Endpoint | None = None

    def call(self, name: str, work: Callable[["_Actor"], object]) -> object:
        try:
            with self._lock:
                return work(self)
        except AmpifyError as error:
            return error
        except Exception as error:
            known = as_ampify_error(error)
            return RunError(f"on {name}, {known.cause}", known.remedy)

    def become(self, make: Callable[[], object], home: str | None) -> None:
        # Ray asks an orphaned worker to leave, which one that is busy in native code never does.
        die_with_parent()
        choose_matmul_kernels()
        if home:
            os.environ[HOME_VARIABLE] = home
        self.hosted = make()

    def forward(self, method: Callable[..., object], args: Any, kwargs: Any) -> object:
        return bound(self.hosted, method)(*args, **kwargs)

    def endpoint(self, name: str) -> "Endpoint":
        import ray

        from .step_calls import listen

        def answer(method: Callable[..., object], argument: object) -> object:
            return self.call(name, lambda actor: actor.forward(method, [argument], {}))

        self._endpoint = self._endpoint or listen(ray.util.get_node_ip_address(), answer)
        return self._endpoint

    def ping(self) -> None:
        pass


def _lost(name: str, how: str) -> LostError:
    error = LostError(f"{name} was lost: {how}.", _RESTART)
    error.role = name
    return error


@dataclass(frozen=True, eq=False)
class _RayCall:
    name: str
    reference: Any
    began: float = field(default_factory=time.monotonic)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine has another clock."""
        return _RayCall, (self.name, self.reference)

    def result(self) -> Any:
        import ray

        try:
            answer = ray.get(self.reference)
        except ray.exceptions.RayError as error:
            is_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
            how = "its machine ran out of memory" if is_memory else _DIED
            raise _lost(self.name, how) from None
        if isinstance(answer, AmpifyError):
            raise answer
        return answer


@dataclass(frozen=True)
class _RayHandle:
    name: str
    actor: Any

    def call(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> Call[Any]:
        if method.__name__ in EACH_STEP and (caller := _caller_of(self)):
            return caller.call(method, *args)
        return self.send(partial(_Actor.forward, method=method, args=args, kwargs=kwargs))

    def send(self, work: Callable[[_Actor], object]) -> _RayCall:
        return _RayCall(self.name, self.actor.call.remote(self.name, work))

    def ping(self) -> _RayCall:
        return _RayCall(self.name, self.actor.ping.options(concurrency_group="ping").remote())


@cache
def _caller_of(role: _RayHandle) -> "Caller | None":
    """None where every call must go through Ray, as it must to be encrypted by Ray's TLS."""
    from .step_calls import connect

    if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
        return None
    return connect(role.send(partial(_Actor.endpoint, name=role.name)).result())


class RayHost:
    """Make it before Ray is `connected`, which moves HOME, and use it only while it is."""

    turn_seconds = 0.5

    def __init__(self, address: str | None, demands: Demands) -> None:
        self._home, self._demands = None if address else os.environ.get(HOME_VARIABLE), demands
        self._roles: list[_RayHandle] = []
        self._starts: list[_RayCall] = []
        self._pings: dict[str, _RayCall] = {}
        self._checked = 0.0

    def start(self, makers: Mapping[str, Callable[[], Hosted]]) -> list[Handle[Hosted]]:
        import ray

        self._ray = ray
        if not self._roles:
            self._offer = self._current_offer()
            self._offer.check(self._demands)
        roles = self._placed(list(makers))
        self._roles += roles
        become = partial(_Actor.become, home=self._home)
        self._starts += [role.send(partial(become, make=makers[role.name])) for role in roles]
        return list(roles)

    def wait_until_ready(self) -> None:
        while starts := self._starts:
            call = self._wait_for_start(starts)
            starts.remove(call)
            call.result()
        self._pings = {role.name: role.ping() for role in self._roles}

    def first(self, calls: Sequence[Any]) -> Call[Answer]:
        return self._wait(calls, _STALL_SECONDS, "it did not finish a step")

    def release(self, name: str) -> None:
        for role in [role for role in self._roles if role.name == name]:
            self._ray.kill(role.actor)
            self._roles.remove(role)
        self._starts[:] = [call for call in self._starts if call.name != name]

    def stop(self) -> None:
        """Waits for their end: Ray kills later, and not at all if it is shut down first."""
        for role in self._roles:
            self._ray.kill(role.actor)
        end = time.monotonic() + _STOP_SECONDS
        for role in self._roles:
            with suppress(self._ray.exceptions.RayError):
                while (left := end - time.monotonic()) > 0:
                    self._ray.get(role.ping().reference, timeout=left)
        self._roles, self._starts, self._pings = [], [], {}

    def _placed(self, names: list[str]) -> list[_RayHandle]:
        """Ray gives actors to a lost node until it notices the loss, which must cost no restart."""
        while True:
            nodes = self._nodes()
            roles = [_RayHandle(name, self._actor(name)) for name in names]
            try:
                if len(nodes) > 1:
                    for role in roles:
                        self._wait_for_start([role.ping()]).result()
            except LostError:
                for role in roles:
                    self._ray.kill(role.actor)
                if nodes <= self._nodes():
                    raise
            else:
                return roles

    def _nodes(self) -> set[str]:
        return {node["NodeID"] for node in self._ray.nodes() if node["Alive"]}

    def _current_offer(self) -> Offer:
        ray, most = self._ray, len(self._demands)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        possible: list[Resources] = []
        # Ray has no public way to ask how far a cluster may grow. Its own libraries use this one.
        if config := ray._private.state.state.get_cluster_config():
            for group in config.node_group_configs:
                is_unbounded = group.max_count < 0
                count = len(nodes) + most if is_unbounded else group.max_count
                possible += [dict(group.resources)] * min(count, len(nodes) + most)
        return Offer(nodes, possible, ray.available_resources().get("CPU", 0))

    def _wait_for_start(self, calls: Sequence[_RayCall]) -> _RayCall:
        if self._offer.may_grow:
            return self._wait(calls, _SCALING_SECONDS, "the cluster added no node that started it")
        return self._wait(calls, _START_SECONDS, "it did not start")

    def _actor(self, name: str) -> Any:
        # Ray puts an actor that reserves nothing on a random node, so it reserves at least a byte.
        # But no more than it must: an autoscaler may not know how much memory its nodes have.
        cpus = self._offer.cpus_for_each(self._demands)
        declare = self._ray.remote(
            num_cpus=cpus,
            memory=None if cpus else 1,
            scheduling_strategy="SPREAD",
            concurrency_groups={"ping": 1},
        )
        # `ps` and Ray's dashboard show an actor under the name of its class.
        actor = declare(type(name, (_Actor,), {}))
        return actor.options(**actor_options(self._demands[name])).remote()

    def _wait(self, calls: Sequence[_RayCall], seconds: int, failure: str) -> _RayCall:
        by_reference = {call.reference: call for call in calls}
        while True:
            ready, _ = self._ray.wait(list(by_reference), timeout=_POLL_SECONDS)
            if time.monotonic() - self._checked > _POLL_SECONDS:
                self._check_pings()
            if ready:
                return by_reference[ready[0]]
            for call in calls:
                if time.monotonic() - call.began > seconds:
                    raise _lost(call.name, f"{failure} in {seconds} s")

    def _check_pings(self) -> None:
        self._checked = now = time.monotonic()
        if not self._pings:  # the roles are still starting
            return
        for role in self._roles:
            ping = self._pings[role.name]
            if self._ray.wait([ping.reference], timeout=0)[0]:
                ping.result()
                self._pings[role.name] = role.ping()
            elif now - ping.began > _SILENT_SECONDS:
                raise _lost(role.name, f"it has not answered for {_SILENT_SECONDS} s")
