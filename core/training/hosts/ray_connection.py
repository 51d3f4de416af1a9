"""Starts a Ray of our own that contacts no other machine, or joins the user's cluster."""

import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from ...errors import InputError, RunError
from ...execution.failures import SEE_LOG
from ...files.temporary import native_folder
from ..tuning import role_environment
from .ray_resources import Demands, local_resources

# The variable that `~` stands for.
HOME_VARIABLE = "USERPROFILE" if os.name == "nt" else "HOME"
_CONNECT_SECONDS = 5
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


@contextmanager
def connected(address: str | None, demands: Demands) -> Iterator[None]:
    """Call it in a process of its own: it changes the environment, which Ray reads on import."""
    os.environ.update(_NO_STATISTICS)
    with ExitStack() as stack:
        settings = _joining(address) if address else stack.enter_context(_on_loopback(demands))
        import ray

        stack.callback(_shut_down)
        try:
            ray.init(log_to_driver=bool(os.environ.get("AMPIFY_DEBUG")), **settings)
        except Exception as error:
            raise _not_connected(address, error) from error
        yield


def _shut_down() -> None:
    import ray

    # Ray ends its processes with Ctrl-Break, and Python 3.11 raises this where Windows cannot send
    # it. The job's work is done by now, and those processes end with ours.
    with suppress(SystemError):
        ray.shutdown()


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
    is_too_deep = os.name == "posix" and len(tempfile.gettempdir()) > _LONGEST_TEMPORARY_ROOT
    with native_folder("/tmp" if is_too_deep else None) as home:
        # Without this file, Ray asks the clouds' metadata services where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
        # Packages that were installed with --user must still be found once HOME has moved.
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
        # Ray would make one itself, with a call that aborts under Wine.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        os.environ.update(_LOOPBACK_ONLY | _NO_STATISTICS | _ONE_PROCESS_GROUP)
        os.environ.update(role_environment() | {HOME_VARIABLE: str(home), "RAY_TMPDIR": str(home)})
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
