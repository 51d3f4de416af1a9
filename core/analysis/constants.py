"""The ops that may be run again anywhere, and give the same."""

from ..ir.model import Op, Program
from ..ir.ports import category, has_trait


def is_repeatable(op: Op) -> bool:
    """Whether its results are plain tensors that follow from its operands alone."""
    results = op.results()
    is_plain = all(value.form == "dense" and not value.cell.persistable for value in results)
    return (
        bool(results and category(op)) and is_plain and not (op.blocks or has_trait(op, "random"))
    )


def constant_ops(program: Program) -> set[Op]:
    """Those of the outermost block that depend on no feed and no stored tensor."""
    found: set[Op] = set()
    for op in program.body.ops:
        if (
            is_repeatable(op)
            and op.kind != "feed"
            and all(v.producer in found for v in op.operands())
        ):
            found.add(op)
    return found
