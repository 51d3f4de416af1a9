"""The ops that give the same result on a tensor's shards as on the whole."""

from ..analysis.op_roles import constant
from ..ir.model import Op, Value

_ELEMENTWISE = frozenset(
    """abs add add_n assign assign_out cast clip divide elementwise_pow exp fill_zeros_like
    full_like get_tensor_from_selected_rows grad_add greater_equal greater_than less_equal
    less_than log maximum merge_selected_rows minimum multiply pow reciprocal rsqrt scale
    share_data sign sqrt square subtract tanh where

    adadelta adagrad adam adamax adamw decayed_adagrad ftrl momentum nadam proximal_gd radam
    rmsprop rprop sgd""".split()  # noqa: SIM905
)
_KEEP_ZERO = frozenset(
    """abs assign cast clip_by_norm get_tensor_from_selected_rows merge_selected_rows multiply
    share_data sign sqrt square tanh""".split()  # noqa: SIM905
)


def is_elementwise(op: Op, shape: tuple[int, ...] | None) -> bool:
    """Whether each element of a result of `shape` follows from that of each operand."""
    tensors = (v for v in (*op.operands(), *op.results()) if v.form != "none")
    return op.kind in _ELEMENTWISE and all(v.shape == shape or v.size == 1 for v in tensors)


def updates_by_row(optimizer: Op, gradient: Value) -> bool:
    """Whether the optimizer leaves alone the rows of a table that the gradient does not have."""
    if optimizer.kind in ("sgd", "adagrad"):
        return True
    return is_lazy(optimizer, gradient) and optimizer.kind != "adamw"  # AdamW decays every row


def is_lazy(optimizer: Op, gradient: Value) -> bool:
    """Whether it moves the state of only those rows that a sparse gradient has."""
    asks_for_it = optimizer.attrs.get("lazy_mode") or optimizer.kind == "ftrl"
    return gradient.form == "rows" and bool(asks_for_it)


def is_total(op: Op) -> bool:
    """Whether the op's one number is the sum of what it gives for each shard."""
    return op.kind in ("squared_l2_norm", "sum", "l1_norm") and op.results()[0].size == 1


def keeps_zero(op: Op) -> bool:
    """Whether rows of zeros in the op's one tensor operand stay zeros, and change nothing else."""
    if op.kind == "scale":
        return not op.attrs.get("bias") and "bias" not in op.inputs
    if op.kind == "clip":
        least, most = constant(op, "min"), constant(op, "max")
        return least is not None and most is not None and least <= 0 <= most
    if op.kind == "divide":
        return op.inputs["y"][0].size == 1
    return op.kind in _KEEP_ZERO or is_total(op)
