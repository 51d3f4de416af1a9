"""The ops through which a program reaches Paddle's servers."""

from collections.abc import Sequence

from ...ir.build import RPC, Builder
from ...ir.dtypes import FP32
from ...ir.model import Op, Value
from .fleet_plan import FleetPlan
from .table_config import SERVER_THREADS

LOOKUP = "distributed_lookup_table"
PUSH = "distributed_push_sparse"
SEND = "send"
LISTEN = "listen_and_serv"
NO_PADDING = -1

DISTRIBUTED_MODES = {"sync": 0, "async": 1, "geo": 3}


def look_up(
    builder: Builder, table_id: int, width: int, ids: Value, out: Value, padding: int
) -> Op:
    """`ids` is an int64 matrix, and `out` gets a row for each of its elements."""
    # The op reads no more of the table than its width.
    stub = builder.full(0, out=builder.value("ampify.width", FP32, (1, width)))
    return builder.op(
        LOOKUP,
        {"outputs": out},
        ids=ids,
        w=stub,
        table_id=table_id,
        padding_idx=padding,
        lookup_table_version="lookup_table_v2",
    )


def push_rows(builder: Builder, table_id: int, width: int, ids: Value, gradient: Value) -> Op:
    """`ids` is [1, N]: Paddle multiplies the gradient by the ids' first dimension."""
    return builder.op(
        PUSH,
        {"outputs": gradient.again()},
        ids=ids,
        shows=builder.full(1, shape=(1, 1)),
        clicks=builder.full(0, shape=(1, 1)),
        outputs=gradient,
        table_id=table_id,
        size=width,
        # Paddle's own sparse gradient includes the padding row too.
        padding_idx=NO_PADDING,
        use_cvm_op=False,
        slots=[0],
    )


def send(builder: Builder, table_id: int, gradients: Sequence[Value]) -> Op:
    return builder.op(
        SEND,
        {"out": []},
        x=list(gradients),
        send_varnames=[f"Dense@GRAD_{table_id}"],
        is_sparse=0,
        table_id=table_id,
        op_role=RPC,
    )


def listen(builder: Builder, plan: FleetPlan, index: int) -> Op:
    op = builder.op(
        LISTEN,
        {},
        endpoint=plan.endpoints[index],
        pserver_id=index,
        Fanin=plan.trainers,
        distributed_mode=DISTRIBUTED_MODES[plan.mode],
        rpc_get_thread_num=SERVER_THREADS,
        rpc_send_thread_num=SERVER_THREADS,
        rpc_prefetch_thread_num=SERVER_THREADS,
        op_role=RPC,
    )
    op.inputs["x"] = []
    return op
