"""Hosts the roles as Ray actors, on a Ray of our own or on the user's cluster."""

import os
import site
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Lock
from typing import Any
from urllib.parse import urlsplit

from ...errors import AmpifyError, InputError, RunError
from ...execution.child import die_with_parent
from ...execution.failures import SEE_LOG, as_ampify_error
from ..tuning import choose_matmul_kernels, role_environment
from .host import EACH_STEP, Answer, Call, Handle, Hosted, LostError, bound
from .links import Endpoint, connect, listen
from .ray_resources import Demands, actor_options, check_offered, local_resources

_POLL_SECONDS = 1.0
# A role that answers no ping for this long is frozen, or its machine is gone.
_SILENT_SECONDS = 20
_START_SECONDS = 300
# The longest that one step, checkpoint or batch of a generator may take.
_STALL_SECONDS = 900
_CONNECT_SECONDS = _STOP_SECONDS = 5

_DIED = "its process or machine died"

_LOOPBACK = "127.0.0.1"
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_NO_STATISTICS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Ray would give each worker a process group of its own, which ending our child's would miss.
_ONE_PROCESS_GROUP = {"RAY_process_group_cleanup_enabled": "0"}
_LOCAL_SETTINGS = {
    # Ray would put messages above 100 KB into its object store, which costs more than copying.
    "max_direct_call_object_size": 2**22,
    "task_events_report_interval_ms": 0,
    "enable_metrics_collection": False,
}
# Ray's sockets lie some 75 characters deep in its folder, and a socket's path has at most 103.
_LONGEST_TEMPORARY_ROOT = 12
_RESTART = (
    "With --checkpoint, --resume goes on from the last one, and --max-restarts does so at once."
)


@contextmanager
def connected(address: str | None, demands: Demands) -> Iterator[None]:
    """Call it in a process of its own: it changes the environment, which Ray reads on import."""
    os.environ.update(_NO_STATISTICS)
    with ExitStack() as stack:
        settings = _joining(address) if address else stack.enter_context(_on_loopback(demands))
        import ray

        stack.callback(ray.shutdown)
        try:
            ray.init(log_to_driver=bool(os.environ.get("AMPIFY_DEBUG")), **settings)
        except Exception as error:
            raise _not_connected(address, error) from error
        check_offered(demands, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        yield


def _not_connected(address: str | None, error: Exception) -> RunError:
    if not address:
        return RunError(f"could not start Ray: {error}")
    if "token" in str(error).lower():
        return RunError(
            f"the Ray cluster at {address} and this machine do not have the same token.",
            "Set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head, or put that in "
            "~/.ray/auth_token.\nFor a cluster that has no token, set RAY_AUTH_MODE=disabled.",
        )
    is_version = "version" in str(error).lower()
    remedy = "Every node needs the same Python, Ray and ampify." if is_version else SEE_LOG
    return RunError(f"could not join the Ray cluster at {address}: {error}", remedy)


@contextmanager
def _on_loopback(demands: Demands) -> Iterator[dict[str, Any]]:
    """The settings, and the environment, with which a new Ray contacts no other machine."""
    root = tempfile.gettempdir()
    root = root if len(root) <= _LONGEST_TEMPORARY_ROOT else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ampify", dir=root, ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks the clouds' metadata services where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
        # Packages that were installed with --user must still be found once HOME has moved.
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
        os.environ.update(_LOOPBACK_ONLY | _NO_STATISTICS | _ONE_PROCESS_GROUP)
        os.environ.update(role_environment(), HOME=home, RAY_TMPDIR=home)
        yield {
            "address": "local",
            **local_resources(demands),
            "include_dashboard": False,
            "_node_ip_address": _LOOPBACK,
            "_system_config": _LOCAL_SETTINGS,
        }


def _joining(address: str) -> dict[str, Any]:
    settings = {"address": address, "runtime_env": {"env_vars": role_environment()}}
    if address == "auto":
        return settings
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"{address!r} is not a valid address.", "Give HOST:PORT of Ray's head.")
    try:
        # Ray itself would keep trying for minutes.
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        cause = f"no Ray cluster answers at {address}: {error.strerror or error}."
        raise RunError(cause, "Give the address that `ray start --head` printed.") from error
    if host in (_LOOPBACK, "localhost"):
        os.environ.update(_LOOPBACK_ONLY)
    return settings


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
            os.environ["HOME"] = home
        self.hosted = make()

    def forward(self, method: Callable[..., object], args: Any, kwargs: Any) -> object:
        return bound(self.hosted, method)(*args, **kwargs)

    def endpoint(self, name: str) -> Endpoint:
        import ray

        host = ray.util.get_node_ip_address()
        self._endpoint = self._endpoint or listen(host, partial(self.call, name))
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


@dataclass(frozen=True, eq=False)
class _LinkCall:
    name: str
    link: Connection

    def result(self) -> Any:
        try:
            answer = self.link.recv()
        except (OSError, EOFError):
            raise _lost(self.name, _DIED) from None
        if isinstance(answer, AmpifyError):
            raise answer
        return answer


@dataclass(frozen=True)
class _RayHandle:
    name: str
    actor: Any

    def call(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> Call[Any]:
        work = partial(_Actor.forward, method=method, args=args, kwargs=kwargs)
        if method not in EACH_STEP or not (link := _link_to(self)):
            return self.send(work)
        # The loss of the role is told by the result, as for any call.
        with suppress(OSError):
            link.send(work)
        return _LinkCall(self.name, link)

    def send(self, work: Callable[[_Actor], object]) -> _RayCall:
        return _RayCall(self.name, self.actor.call.remote(self.name, work))

    def ping(self) -> _RayCall:
        return _RayCall(self.name, self.actor.ping.options(concurrency_group="ping").remote())


@cache
def _link_to(role: _RayHandle) -> Connection | None:
    return connect(role.send(partial(_Actor.endpoint, name=role.name)).result())


class RayHost:
    """Make it before Ray is `connected`, which moves HOME, and use it only while it is."""

    turn_seconds = 0.5

    def __init__(self, address: str | None, demands: Demands) -> None:
        self._home, self._demands = None if address else os.environ.get("HOME"), demands
        self._roles: list[_RayHandle] = []
        self._starts: list[_RayCall] = []
        self._pings: dict[str, _RayCall] = {}
        self._checked = 0.0

    def start(self, makers: Mapping[str, Callable[[], Hosted]]) -> list[Handle[Hosted]]:
        import ray

        self._ray = ray
        roles = self._placed(list(makers))
        self._roles += roles
        become = partial(_Actor.become, home=self._home)
        self._starts += [role.send(partial(become, make=makers[role.name])) for role in roles]
        return list(roles)

    def wait_until_ready(self) -> None:
        while starts := self._starts:
            starts.remove(call := self._wait(starts, _START_SECONDS, "it did not start"))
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
            nodes, roles = self._nodes(), [_RayHandle(name, self._actor(name)) for name in names]
            try:
                for role in roles if len(nodes) > 1 else ():
                    self._wait([role.ping()], _START_SECONDS, "it did not start").result()
            except LostError:
                for role in roles:
                    self._ray.kill(role.actor)
                if nodes <= self._nodes():
                    raise
            else:
                return roles

    def _nodes(self) -> set[str]:
        return {node["NodeID"] for node in self._ray.nodes() if node["Alive"]}

    def _actor(self, name: str) -> Any:
        # Ray puts an actor that reserves nothing on a random node, whatever its strategy.
        # A sliver of a CPU keeps it off nodes that offer none; a byte does where all are busy.
        declare = self._ray.remote(
            num_cpus=0.001 if self._ray.available_resources().get("CPU") else 0,
            memory=1,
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
        for role in self._roles if self._pings else ():
            ping = self._pings[role.name]
            if self._ray.wait([ping.reference], timeout=0)[0]:
                ping.result()
                self._pings[role.name] = role.ping()
            elif now - ping.began > _SILENT_SECONDS:
                raise _lost(role.name, f"it has not answered for {_SILENT_SECONDS} s")
