"""Turns a sparse table's lookups into pulls, and their gradients into one push."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...errors import InputError
from ...ir.build import Builder
from ...ir.dtypes import FP32
from ...ir.model import Op, Program, Value
from ...passes.counters import counter_readers
from ..embeddings import SUMS, Embedding, lookups_of
from .fleet_plan import FleetTable
from .remote_ops import LOOKUP, NO_PADDING, look_up

_INT64 = "int64"


@dataclass(frozen=True)
class RowGradient:
    """`rows[n]` is a gradient of the row `ids[0, n]`."""

    ids: Value
    rows: Value


def check_complete(embedding: Embedding) -> None:
    for op in (*embedding.lookups, *embedding.gradient_ops):
        rows = op.output("out") if op.kind == "embedding" else op.input("out_grad")
        is_whole = op.input("x") and rows and type(op.attrs.get("padding_idx", 0)) is int
        if op.kind not in SUMS and not is_whole:
            cause = f"a {op.type} op of {embedding.value.name} is malformed."
            raise InputError(cause, "The program is damaged; save it again.")


def unhonoured(program: Program) -> Iterator[str]:
    """What the program asks of a hash table, which a table on Paddle's servers does not do."""
    lookups = lookups_of(program)
    counted = counter_readers(program, lookups)
    for name, ops in lookups.items():
        faults = {
            "takes only ids within its size": any(op.attrs.get("is_distributed") for op in ops),
            "ignores its entry": any((op.attrs.get("entry") or "none") != "none" for op in ops),
            "has its shows and clicks trained as weights": name in counted,
        }
        if found := [fault for fault, holds in faults.items() if holds]:
            yield f"here {name} {', and '.join(found)}; --runtime ray makes it a hash table"


class LookupRewriter:
    """Replaces embedding ops. Lookups of fed ids in one table become a single request."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._requests: dict[tuple[int, int], Op] = {}

    def replace(self, op: Op, table: FleetTable) -> None:
        ids, out = op.inputs["x"][0], op.outputs["out"][0]
        padding = op.attrs.get("padding_idx", NO_PADDING)
        is_matrix = ids.dtype == _INT64 and len(ids.shape or ()) == 2 and not ids.lod_level
        if not is_matrix or len(out.shape or ()) != 3:
            self._reshaped(table, ids, out, padding)
        elif ids.producer is not None:
            self._pull(table, ids, out, padding)
        elif request := self._requests.get((table.id, padding)):
            request.inputs["ids"].append(ids)
            request.set_output("outputs", *request.results(), out)
        else:
            self._requests[table.id, padding] = self._pull(table, ids, out, padding)

    def _pull(self, table: FleetTable, ids: Value, out: Value, padding: int) -> Op:
        return look_up(self._builder, table.id, table.width, ids, out, padding)

    def _reshaped(self, table: FleetTable, ids: Value, out: Value, padding: int) -> None:
        """Paddle's op takes only a matrix of int64 ids."""
        builder = self._builder
        rows = builder.value(f"{out.name}.rows", FP32, (1, -1, table.width))
        self._pull(table, _in_one_row(builder, ids), rows, padding)
        # Paddle 1.x's lookup_table drops the ids' last dimension, which is 1.
        kept = len(out.shape or ()) - 1
        shape = builder.value("ampify.shape", "int32", (len(ids.shape or ()),))
        builder.call("shape", shape, input=ids)
        sizes = [self._size(shape, axis) for axis in range(kept)]
        sizes.append(builder.full(table.width, "int32"))
        shaped = out.like(builder.cell(f"{out.name}.shaped")) if ids.lod_level else out
        _reshape(builder, rows, shaped, shape_tensor=sizes)
        if ids.lod_level:
            builder.call("lod_reset", out, x=shaped, y=ids, append=False)

    def _size(self, shape: Value, axis: int) -> Value:
        builder = self._builder
        size = builder.value("ampify.size", "int32", (1,))
        return builder.call("gather", size, x=shape, index=builder.full(axis, "int32"), axis=0)


def ids_looked_up(trainer: Program, table: FleetTable) -> Iterator[Value]:
    """The model's own tensors of ids, from before they were put in one row."""
    for op in trainer.walk():
        if op.kind == LOOKUP and op.attrs.get("table_id") == table.id:
            for ids in op.inputs.get("ids", ()):
                while ids.producer and ids.producer.added and ids.producer.operands():
                    ids = ids.producer.operands()[-1]
                yield ids


def row_gradient(builder: Builder, op: Op, table: FleetTable) -> RowGradient:
    """What the embedding's gradient op would have put into SelectedRows."""
    rows = builder.value(f"{table.name}@GRAD.rows", FP32, (-1, table.width))
    _reshape(builder, op.inputs["out_grad"][0], rows)
    return RowGradient(_in_one_row(builder, op.inputs["x"][0]), rows)


def concatenated(builder: Builder, parts: list[RowGradient]) -> RowGradient:
    if len(parts) == 1:
        return parts[0]
    ids = builder.call("concat", x=[part.ids for part in parts], axis=1)
    return RowGradient(ids, builder.call("concat", x=[part.rows for part in parts], axis=0))


def deduplicated(builder: Builder, gradient: RowGradient, out: Value) -> Value:
    """Puts each row into `out` once, as clipping needs them, and returns their ids."""
    flat, ids, first, places = (builder.value("ampify.ids", _INT64, (-1,)) for _ in range(4))
    _reshape(builder, gradient.ids, flat)
    builder.op(
        "unique",
        {"out": ids, "indices": first, "inverse": places},
        x=flat,
        dtype=_INT64,
        is_sorted=True,
        return_index=True,
        return_inverse=True,
    )
    # Without `overwrite`, scatter zeroes the rows that it adds to.
    blank = builder.call("gather", x=gradient.rows, index=first, axis=0)
    builder.call("scatter", out, x=blank, index=places, updates=gradient.rows, overwrite=False)
    return _in_one_row(builder, ids)


def _in_one_row(builder: Builder, ids: Value) -> Value:
    wide = ids if ids.dtype == _INT64 else builder.cast(ids, _INT64)
    row = _reshape(builder, wide, builder.value(f"{ids.name}.row", _INT64, (1, -1)))
    if not ids.lod_level:
        return row
    # The push would scale by the number of sequences. A sum has its first operand's LoD.
    zero = builder.full(0, _INT64, (1, 1))
    return builder.call("add", row.like(builder.cell(row.name)), x=zero, y=row, axis=-1)


def _reshape(builder: Builder, x: Value, out: Value, **given: list[Value]) -> Value:
    xshape = builder.value("ampify.xshape", x.dtype or FP32, (0, *(x.shape or ())))
    builder.op("reshape", {"out": out, "xshape": xshape}, x=x, shape=out.shape, **given)
    return out
