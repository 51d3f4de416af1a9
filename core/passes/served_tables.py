"""Has an inference model take any id: it finds a hash table's rows, and guards other lookups.

Both are done with ops that any Predictor has.
"""

from collections.abc import Container, Iterator

import numpy as np

from ..formats.tensors import Array
from ..ir.build import Builder
from ..ir.model import Op, Program, Value

_INT = "int64"


def guard_lookups(model: Program, hash_tables: Container[str]) -> None:
    """Makes an id outside its table read a row of zeros.

    Paddle's own lookup fails on such an id, or with a `padding_idx` reads stray memory.
    """
    builder = Builder(model, scope="")
    for block in model.blocks():
        clamped: dict[tuple[Value, int], tuple[Value, Value]] = {}
        with builder.rewriting(block) as ops:
            for op in block.ops:
                table = op.input("weight") if op.kind == "embedding" else None
                if not (table and table.size and table.shape) or table.name in hash_tables:
                    ops.append(op)
                    continue
                key = (op.inputs["x"][0], table.shape[0])
                if key not in clamped:
                    clamped[key] = _clamped(builder, *key)
                ids, is_inside = clamped[key]
                op.inputs["x"] = [ids]
                ops.append(op)
                _zero_other_rows(builder, op, is_inside)


def _clamped(builder: Builder, ids: Value, height: int) -> tuple[Value, Value]:
    """The nearest ids that a table of that height has, and whether each is the given one."""
    dtype = str(ids.dtype)
    last = min(height - 1, int(np.iinfo(dtype).max))
    nearest = builder.call("maximum", x=ids, y=builder.full(0, dtype))
    nearest = builder.call("minimum", x=nearest, y=builder.full(last, dtype))
    is_inside = builder.value(f"{ids.name}.inside", "bool", ids.shape or ())
    return nearest, builder.call("equal", is_inside, x=nearest, y=ids)


def _zero_other_rows(builder: Builder, lookup: Op, is_inside: Value) -> None:
    """The masked rows keep the name of the lookup's result, by which it may be fetched."""
    out, shape = lookup.outputs["out"][0], is_inside.shape or ()
    rows = out.like(builder.cell(f"{out.name}.nearest"))
    lookup.set_output("out", rows)
    mask = builder.cast(is_inside, str(out.dtype))
    # The ids of Paddle's older lookup end in a dimension of 1 already.
    if len(shape) < len(out.shape or ()):
        column = builder.value(f"{mask.name}.column", str(out.dtype), (*shape, 1))
        mask = builder.call("unsqueeze", column, x=mask, axis=[len(shape)])
    builder.call("multiply", out, x=rows, y=mask)


def look_up_keys(model: Program, table: str, keys: Array) -> tuple[str, Array]:
    """Row `n + 1` of the table is to be that of `keys[n]`, which rise as int64, and row 0 zeros.

    Returns the new stored tensor, in which the model searches for each key.
    """
    builder = Builder(model, scope="")
    listed = np.insert(keys, 0, np.iinfo(np.int64).min)
    stored = builder.input(f"{table}.keys", _INT, listed.shape, persistable=True)
    stored.cell.is_parameter = True
    rows: dict[Value, Value] = {}
    lookups = set(_lookups(model, table))
    with builder.rewriting(model.body) as ops:
        for op in model.body.ops:
            if op in lookups:
                ids, weight = op.inputs["x"][0], op.inputs["weight"][0]
                rows[ids] = rows.get(ids) or _rows_of(builder, stored, ids)
                op.inputs["x"], weight.shape = [rows[ids]], (len(listed), *(weight.shape or ())[1:])
                if (padding := op.attrs.get("padding_idx", -1)) >= 0:
                    op.attrs["padding_idx"] = int(np.argmax(listed == padding))
            ops.append(op)
    return stored.name, listed


def _lookups(model: Program, table: str) -> Iterator[Op]:
    embeddings = (op for op in model.body.ops if op.kind == "embedding")
    return (op for op in embeddings if op.inputs["weight"][0].name == table)


def _rows_of(builder: Builder, listed: Value, ids: Value) -> Value:
    """The place of the last key that is not greater, or 0 if that is another key."""
    shape = ids.shape or ()

    def new(dtype: str = _INT, *more: int) -> Value:
        return builder.value(f"{ids.name}.row", dtype, (*shape, *more))

    keys = ids if ids.dtype == _INT else builder.cast(ids, _INT, new())
    after = builder.call(
        "searchsorted", new(), sorted_sequence=listed, values=keys, out_int32=False, right=True
    )
    one = builder.call("full_like", new(), x=after, value=1.0, dtype=_INT)
    places = builder.call("subtract", new(), x=after, y=one)
    index = builder.call("unsqueeze", new(_INT, 1), x=places, axis=[len(shape)])
    found = builder.call("gather_nd", new(), x=listed, index=index)
    is_held = builder.cast(builder.call("equal", new("bool"), x=found, y=keys), _INT, new())
    rows = builder.call("multiply", new(), x=places, y=is_held)
    if not ids.lod_level:
        return rows
    return builder.call("lod_reset", ids.like(builder.cell(rows.name), _INT), x=rows, y=ids)
