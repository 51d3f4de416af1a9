"""The text form of Paddle's PSParameter, from which servers and trainers make their tables."""

from collections.abc import Iterator
from typing import Any

from .fleet_plan import FleetPlan, FleetTable, Rule

CONFIG_NAME = "tables.prototxt"

Message = dict[str, Any]

MOST_MESSAGE_BYTES = 2_000_000_000

_FLAGS = {
    "max_body_size": MOST_MESSAGE_BYTES,
    "socket_max_unwritten_bytes": MOST_MESSAGE_BYTES,
    "pserver_async_push_dense_interval_ms": 1,
    "pserver_async_push_sparse_interval_ms": 1,
}
# A client holds its pushes back until it has 12 or is flushed. A synchronous step relies on
# that; an asynchronous one would diverge on their sum.
_ON_ARRIVAL = {
    "pserver_push_dense_merge_limit": 0,
    "pserver_push_sparse_merge_limit": 0,
    "pserver_max_async_call_num": 0,
}
SERVER_THREADS = 12
_PLAIN = frozenset(range(32, 127)).difference(b'"\\')


class _Enum(str):
    """Written without quotes."""


def table_config(plan: FleetPlan) -> str:
    tables = [(_sparse if t.sparse else _dense)(t, plan) for t in plan.tables]
    tables.append(_barrier(plan))
    if statistics := sum(plan.statistics.values()):
        tables.append(_sums(plan.statistics_table, "ampify.statistics", statistics, plan))
    tables += [
        _sums(plan.status_table(rank), f"ampify.status.{rank}", plan.status_size, plan)
        for rank in range(plan.trainers)
    ]
    service = {
        "server_class": "BrpcPsServer",
        "client_class": "BrpcPsClient",
        "service_class": "BrpcPsService",
        "start_server_port": 0,
        "server_thread_num": SERVER_THREADS,
    }
    flags = _FLAGS | (_ON_ARRIVAL if plan.mode == "async" else {})
    listed = {"downpour_table_param": tables}
    config = {
        "init_gflags": " ".join(f"-{name}={value}" for name, value in flags.items()),
        "server_param": {"downpour_server_param": listed | {"service_param": service}},
        "worker_param": {"downpour_worker_param": listed},
    }
    return "".join(f"{line}\n" for line in _lines(config))


def _sparse(table: FleetTable, plan: FleetPlan) -> Message:
    rule = _sparse_rule(table.rule)
    return {
        "table_id": table.id,
        "table_class": "MemorySparseTable",
        "shard_num": plan.servers,
        "type": _Enum("PS_SPARSE_TABLE"),
        "compress_in_save": False,
        "accessor": {
            "accessor_class": "SparseAccessor",
            "fea_dim": table.width + 2,
            "embedx_dim": table.width - 1,
            "embedx_threshold": 0,
            "ctr_accessor_param": {"nonclk_coeff": 1, "click_coeff": 1, "zero_init": False},
            "embed_sgd_param": rule,
            "embedx_sgd_param": rule,
        },
        "common": {"table_name": table.name, "trainer_num": plan.trainers},
    }


def _sparse_rule(rule: Rule) -> Message:
    # Every row is loaded at the start, so the servers never draw one themselves.
    shared = {"learning_rate": rule.rate, "initial_range": 0}
    if rule.optimizer == "sgd":
        return {"name": "SparseNaiveSGDRule", "naive": shared}
    decay = {"beta1_decay_rate": rule.beta1, "beta2_decay_rate": rule.beta2}
    return {"name": "SparseAdamSGDRule", "adam": shared | decay | {"ada_epsilon": rule.epsilon}}


def _dense(table: FleetTable, plan: FleetPlan) -> Message:
    part = plan.dense_part(table.size)
    stored = {"LearningRate": (1, table.rule.rate)}
    if table.rule.optimizer == "adam":
        stored |= {"Moment1": (part, 0), "Moment2": (part, 0)}
        stored |= {"Beta1Pow": (1, 1), "Beta2Pow": (1, 1)}
    message = _sums(table.id, f"dense.{table.id}", table.size, plan)
    common = message["common"]
    common |= {"name": table.rule.optimizer, "sync": plan.mode == "sync"}
    for name, (size, fill) in stored.items():
        common["params"].append(name)
        common["dims"].append(size)
        common["initializers"].append(f"fill_constant&{fill!r}")
    return message


def _sums(table_id: int, name: str, size: int, plan: FleetPlan) -> Message:
    """A dense table that adds up what it is sent. Clients pad every server's part alike."""
    return {
        "table_id": table_id,
        "table_class": "MemoryDenseTable",
        "shard_num": 256,
        "type": _Enum("PS_DENSE_TABLE"),
        "accessor": {"accessor_class": "CommMergeAccessor", "fea_dim": size, "embedx_dim": 1},
        "common": {
            "name": "sum",
            "table_name": name,
            "params": ["Param"],
            "dims": [plan.dense_part(size)],
            "initializers": ["fill_constant&0"],
            "trainer_num": plan.trainers,
            "sync": False,
        },
    }


def _barrier(plan: FleetPlan) -> Message:
    return {
        "table_id": plan.barrier_table,
        "table_class": "BarrierTable",
        "shard_num": 256,
        "type": _Enum("PS_OTHER_TABLE"),
        "accessor": {"accessor_class": "CommMergeAccessor", "fea_dim": 0, "embedx_dim": 0},
        "common": {"table_name": "barrier_table", "trainer_num": plan.trainers},
    }


def _lines(message: Message) -> Iterator[str]:
    for name, given in message.items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, dict):
                yield f"{name} {{"
                yield from (f"  {line}" for line in _lines(value))
                yield "}"
            else:
                yield f"{name}: {_literal(value)}"


def _literal(value: Any) -> str:
    if type(value) is str:
        data = value.encode(errors="backslashreplace")
        return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in data) + '"'
    return str(value).lower() if isinstance(value, bool) else str(value)
