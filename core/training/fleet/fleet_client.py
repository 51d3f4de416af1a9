"""A trainer's connection to Paddle's servers."""

import ctypes
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from ...execution.session import Session, load_paddle
from ...formats.tensors import Array
from ...ir.build import Builder
from ...ir.dtypes import FP32
from ...ir.model import Program, Value
from ...partition.fleet import remote_ops
from ...partition.fleet.fleet_plan import FleetPlan, FleetTable, host_and_port
from ...partition.fleet.table_config import MOST_MESSAGE_BYTES, table_config
from ...tables.table import Tensors, tables_of
from ..roles.pushes import Push

_BUFFER = "ampify.buffer"
_IDS = "ampify.buffer.ids"
# The communicator insists on these, though it is never started: only its barrier is used.
_COMMUNICATOR = (
    *("max_merge_var_num", "send_wait_times", "thread_pool_size", "send_queue_size"),
    *("independent_recv_thread", "min_send_grad_num_before_recv", "is_sgd_optimizer"),
)
# brpc's max_body_size and socket_max_unwritten_bytes.
_LIMITS = (
    "_ZN4brpc5fLU6419FLAGS_max_body_sizeE",
    "_ZN4brpc5fLI6432FLAGS_socket_max_unwritten_bytesE",
)


def allow_large_messages() -> None:
    """The wheels never hand the config's flags on to brpc, which then drops all above 64 MiB."""
    library = ctypes.CDLL(load_paddle().base.libpaddle.__file__)
    for symbol in _LIMITS:
        with suppress(ValueError):
            ctypes.c_int64.in_dll(library, symbol).value = MOST_MESSAGE_BYTES


def paddle_hosts(endpoints: Sequence[str]) -> list[str]:
    core = load_paddle().base.core
    return [
        core.PSHost(*host_and_port(endpoint), index).serialize_to_string()
        for index, endpoint in enumerate(endpoints)
    ]


class FleetClient:
    """Pushes wait in Paddle's queue until `flush`, except in async mode."""

    def __init__(self, plan: FleetPlan, endpoints: Sequence[str], rank: int, session: Session):
        core = load_paddle().base.core
        self._session, self._tables = session, tables_of(plan.parameters)
        self._numbers = {table.name: table.id for table in plan.tables}
        self._fleet = core.DistFleetWrapper()
        config, hosts = table_config(plan), paddle_hosts(endpoints)
        allow_large_messages()
        before = _listeners()
        self._fleet.init_worker(config, hosts, rank)
        for listener in _listeners() - before:
            _close(listener)
        settings = {f"communicator_{name}": "1" for name in _COMMUNICATOR} | {
            "trainers": str(plan.trainers),
            "trainer_id": str(rank),
            "need_global_step": "0",
            "barrier_table_id": str(plan.barrier_table),
            "pserver_endpoints": ",".join(endpoints),
        }
        self._communicator = core.DistCommunicator(
            "ASYNC", config, hosts, {}, {}, session.scope, settings
        )

    def pull_dense(self, table: FleetTable) -> None:
        """Overwrites the session's copies of a dense table's tensors."""
        self._fleet.pull_dense_params(self._session.scope, table.id, list(table.tensors))

    def store_dense(self, table: FleetTable) -> None:
        """Overwrites a dense table with the session's copies."""
        self._fleet.push_dense_params(self._session.scope, table.id, list(table.tensors))

    def read(self, table_id: int, size: int) -> Array:
        self._session.set(_BUFFER, np.zeros(size, np.float32))
        self._fleet.pull_dense_params(self._session.scope, table_id, [_BUFFER])
        values: Array = self._session.get(_BUFFER)
        return values

    def write(self, table_id: int, values: Array) -> None:
        self._session.set(_BUFFER, values.astype(np.float32))
        self._fleet.push_dense_params(self._session.scope, table_id, [_BUFFER])

    def send(self, table_id: int, gradient: Array) -> None:
        self._session.run(_sending(table_id), {_BUFFER: gradient.astype(np.float32)})

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        found = {}
        for name, own in ids.items():
            table = self._tables[name]
            program, rows = _pulling(self._numbers[name], table.width)
            # The servers would make up a row for any id.
            feeds = {_IDS: table.checked(own).reshape(1, -1)}
            found[name] = self._session.run(program, feeds, [rows])[0].reshape(-1, table.width)
        return found

    def push(self, push: Push) -> None:
        """A dense table goes by its first tensor's name, with its gradients laid end to end."""
        for name, gradient in push.gradients.items():
            if name in push.ids:
                feeds = {_IDS: push.ids[name].reshape(1, -1), _BUFFER: gradient.astype(np.float32)}
                self._session.run(_pushing(self._numbers[name], self._tables[name].width), feeds)
            else:
                self.send(self._numbers[name], gradient)

    def flush(self) -> None:
        """Takes at least 100 ms, which Paddle spends asleep."""
        self._fleet.client_flush()

    def barrier(self) -> None:
        """Has the synchronous tables apply what they were sent. It waits without a bound."""
        self._fleet.barrier(0)

    def stop_servers(self) -> None:
        self._fleet.stop_server()


@cache
def _sending(table_id: int) -> Program:
    builder = Builder(Program("desc"))
    remote_ops.send(builder, table_id, [builder.input(_BUFFER, FP32, (-1,))])
    return builder.program


@cache
def _pulling(table_id: int, width: int) -> tuple[Program, Value]:
    builder = Builder(Program("desc"))
    ids = builder.input(_IDS, "int64", (1, -1))
    rows = builder.value("rows", FP32, (1, -1, width))
    remote_ops.look_up(builder, table_id, width, ids, rows, remote_ops.NO_PADDING)
    return builder.program, rows


@cache
def _pushing(table_id: int, width: int) -> Program:
    builder = Builder(Program("desc"))
    ids = builder.input(_IDS, "int64", (1, -1))
    rows = builder.input(_BUFFER, FP32, (-1, width))
    remote_ops.push_rows(builder, table_id, width, ids, rows)
    return builder.program


def _listeners() -> set[int]:
    """This process's listening sockets."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with suppress(OSError):
            probe: Any = socket.socket(fileno=descriptor)
            if probe.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.add(descriptor)
            probe.detach()
    return found


def _close(listener: int) -> None:
    """Paddle's client listens on the host name's address, for messages that are never sent here.

    It has no setting against that. Its descriptor stays taken, since brpc still holds the number.
    """
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, listener)
    os.close(nothing)
