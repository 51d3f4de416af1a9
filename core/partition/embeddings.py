"""Finds the embedding tables of which a trainer needs only its batch's rows."""

from dataclasses import dataclass

from ..analysis.graph import TrainingGraph
from ..ir.dataflow import readers, upstream, with_blocks
from ..ir.model import Cell, Op, Program, Value
from ..ir.ports import category, has_trait

LOOKUP_GRADIENTS = ("embedding_grad", "embedding_sparse_grad")
# These only repack SelectedRows, which a split hands on as a dense matrix of distinct rows.
ROW_PLUMBING = ("merge_selected_rows", "get_tensor_from_selected_rows")
SUMS = ("add_n", "grad_add")


@dataclass(frozen=True)
class Embedding:
    value: Value
    lookups: list[Op]
    # The lookups' gradient ops, and the sums that join their results into `gradient`.
    gradient_ops: list[Op]
    gradient: Value | None


def find_tables(
    program: Program, graph: TrainingGraph
) -> tuple[dict[str, Embedding], dict[str, str]]:
    """The sparse tables that can be pulled by row, and why each other one cannot."""
    read_by, update = readers(program), set(with_blocks(graph.update))
    passes = {*graph.forward, *graph.backward}
    gradients = {p.name: p.gradient for p in graph.parameters}
    weights = [op.input("weight") for op in program.walk() if _is_sparse_lookup(op)]
    tables, refused = {}, {}
    for value in dict.fromkeys(v for v in weights if v and v.cell.persistable):
        uses = [op for op in read_by[value] if op not in update]
        gradient = gradients.get(value.name)
        makers = gradient_makers(gradient) if gradient else set()
        table = Embedding(
            value,
            [op for op in uses if op.kind == "embedding"],
            [op for op in graph.backward if op in makers],
            gradient,
        )
        if reason := _obstacle(table, uses, passes):
            refused[value.name] = reason
        else:
            tables[value.name] = table
    return tables, refused


def lookups_of(program: Program) -> dict[str, list[Op]]:
    """The embedding ops that read each stored table, sparse or not."""
    found: dict[str, list[Op]] = {}
    for op in program.walk():
        if op.kind == "embedding" and (table := op.input("weight")) and table.cell.persistable:
            found.setdefault(table.name, []).append(op)
    return found


def gradient_makers(gradient: Value) -> set[Op]:
    """The lookups' gradient ops and the sums from which `gradient` comes."""
    sums = upstream([gradient], lambda op: op.kind in SUMS)
    terms = [gradient, *(value for op in sums for value in op.operands())]
    return sums | {v.producer for v in terms if v.producer and v.producer.kind in LOOKUP_GRADIENTS}


def open_height(value: Value) -> None:
    """Lets a table hold any number of rows. Paddle loads no parameter of such a shape."""
    value.shape = (-1, *(value.shape or ())[1:])
    if value.cell.persistable and (value.cell.is_parameter or value.cell.source):
        value.source, value.cell = None, Cell(value.name, persistable=True)


def padding_row(op: Op) -> int | None:
    padding = op.attrs.get("padding_idx", -1)
    return padding if isinstance(padding, int) and padding >= 0 else None


def _is_sparse_lookup(op: Op) -> bool:
    return op.kind == "embedding" and bool(op.attrs.get("sparse") or op.attrs.get("is_distributed"))


def _obstacle(table: Embedding, uses: list[Op], passes: set[Op]) -> str | None:
    if not (table.value.size and table.value.is_float) or len(table.value.shape or ()) != 2:
        return "it is not a matrix of floats with a known size"
    if any(
        not op.input("x") or not op.inputs["x"][0].dtype for op in uses if "embedding" in op.kind
    ):
        return "a lookup has no ids"
    for op in uses:
        if op not in passes:
            return "it is read inside a loop or a branch"
        if op.kind != "embedding" and op not in table.gradient_ops:
            return f"{op.type} reads all of it"
    terms = [v for op in table.gradient_ops if op.kind in SUMS for v in op.operands()]
    if any(v and v.producer not in table.gradient_ops for v in (table.gradient, *terms)):
        return "its gradient does not come from its lookups alone"
    for op in upstream(op.inputs["x"][0] for op in table.lookups):
        reads_stored = any(value.cell.persistable for value in op.operands())
        if reads_stored or op.blocks or has_trait(op, "random") or category(op) is None:
            return "its ids do not follow from the batch alone"
    return None
