"""Makes one lookup of the many that a click model has in one table, and one gradient of theirs.

Each gradient op of a trainer fills a matrix of all the batch's rows, so their cost would grow with
the square of the number of slots.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from ..ir.build import BACKWARD, Builder
from ..ir.dataflow import readers, upstream
from ..ir.dtypes import LOW
from ..ir.edit import drop_unread_inputs, remove_ops
from ..ir.model import Op, Program, Value

_RESHAPES = ("reshape", "squeeze", "unsqueeze", "flatten")
_RESHAPE_GRADIENTS = tuple(f"{kind}_grad" for kind in _RESHAPES)


@dataclass(frozen=True)
class _Column:
    """An operand of a concat that is a lookup's result, however it was reshaped."""

    value: Value
    lookup: Op
    gradient: Op

    @property
    def ids(self) -> Value:
        return self.lookup.inputs["x"][0]


def fuse_lookups(program: Program, slots: Collection[str]) -> dict[str, list[str]]:
    """Of the feeds `slots`, returns those that must now be given side by side, under a new name."""
    joined: dict[str, list[str]] = {}
    for op in [op for op in program.body.ops if op.kind == "concat_grad"]:
        joined |= _join_neighbours(program, op, slots)
    for op in [op for op in program.body.ops if op.kind == "add_n"]:
        _merge_gradients(program, op)
    drop_unread_inputs(program)
    return joined


def _join_neighbours(program: Program, split: Op, slots: Collection[str]) -> dict[str, list[str]]:
    """`split` is the gradient op of a concat."""
    operands, gradients = split.inputs["x"], split.outputs.get("x_grad", [])
    if len(gradients) != len(operands) or not any(_lookup_behind(value) for value in operands):
        return {}
    read_by = readers(program)
    concat = next((op for op in read_by[operands[0]] if op.inputs.get("x") == operands), split)
    if concat.kind != "concat" or not _joins_columns(concat) or concat not in program.body.ops:
        return {}
    columns = {
        place: column
        for place, pair in enumerate(zip(operands, gradients, strict=True))
        if (column := _column(*pair, read_by)) and column.ids.name in slots
    }
    runs = groupby(range(len(operands)), lambda n: n in columns and _likeness(columns[n].lookup))
    joined = {}
    # From the last, so that the places of the others hold.
    for places in [list(run) for key, run in runs if key][::-1]:
        own = [columns[place] for place in places]
        if len(own) > 1 and (total := _common_sum(own, read_by)):
            ids = _join(program, own, concat, split, total, slice(places[0], places[-1] + 1))
            joined[ids.name] = [column.ids.name for column in own]
    return joined


def _joins_columns(concat: Op) -> bool:
    given = concat.input("axis") or concat.input("AxisTensor")
    maker = given.producer if given else None
    axis = (maker and maker.attrs.get("value")) if given else concat.attrs.get("axis")
    return axis in (1, 1 - len(concat.results()[0].shape or ()))


def _lookup_behind(value: Value) -> Op | None:
    op = value.producer
    while op and op.kind in _RESHAPES:
        op = op.inputs["x"][0].producer
    return op if op and op.kind == "embedding" else None


def _column(value: Value, gradient: Value, read_by: dict[Value, list[Op]]) -> _Column | None:
    while len(ops := read_by[gradient]) == 1 and ops[0].kind in _RESHAPE_GRADIENTS:
        gradient = ops[0].results()[0]
    lookup = _lookup_behind(value)
    if not (lookup and len(ops) == 1 and _is_dense_gradient(ops[0])):
        return None
    ids, rows = lookup.inputs["x"][0], lookup.results()[0]
    is_same = ops[0].inputs["x"] == [ids] and ops[0].inputs["weight"] == lookup.inputs["weight"]
    keeps_samples = _sample_size(ids) and _sample_size(value) == _sample_size(rows) != 0
    is_plain = not (ids.lod_level or ids.producer)
    return _Column(value, lookup, ops[0]) if is_same and keeps_samples and is_plain else None


def _sample_size(value: Value) -> int:
    """0 where it is not known."""
    return math.prod(max(dim, 0) for dim in value.shape[1:]) if value.shape else 0


def _is_dense_gradient(op: Op | None) -> bool:
    """In low precision, another order of summing would round otherwise."""
    results = op.results() if op and op.kind == "embedding_grad" else []
    return len(results) == 1 and results[0].form == "dense" and results[0].dtype not in LOW


def _likeness(op: Op) -> Hashable:
    ids = op.inputs["x"][0]
    return op.type, op.inputs["weight"][0], op.attrs.get("padding_idx"), ids.dtype, ids.lod_level


def _common_sum(columns: Sequence[_Column], read_by: dict[Value, list[Op]]) -> Op | None:
    found = {tuple(read_by[column.gradient.results()[0]]) for column in columns}
    ops = found.pop()
    is_one = not found and len(ops) == 1 and len({_likeness(c.gradient) for c in columns}) == 1
    return ops[0] if is_one and ops[0].kind == "add_n" else None


def _join(
    program: Program, columns: list[_Column], concat: Op, split: Op, total: Op, places: slice
) -> Value:
    builder, first = Builder(program), columns[0]
    count = sum(_sample_size(column.ids) for column in columns)
    width = sum((column.value.shape or ())[1] for column in columns)
    # Paddle's older lookup wants a last dimension of 1, and the newer does not mind it.
    ids = builder.input(f"{first.ids.name}.joined", str(first.ids.dtype), (-1, count, 1))
    table = first.lookup.inputs["weight"][0]
    gained = len(first.lookup.results()[0].shape or ()) - len(first.ids.shape or ())
    shape = (-1, count, *[1] * gained, *(table.shape or ())[1:])
    with builder.into([]) as forward:
        rows = _again(builder, first.lookup, builder.value("ampify.rows", str(table.dtype), shape))
        forward[-1].inputs["x"] = [ids]
        wide = _reshaped(builder, rows, (-1, width, *(first.value.shape or ())[2:]))
    wide_gradient = wide.like(builder.cell(f"{wide.name}@GRAD"))
    concat.inputs["x"][places] = split.inputs["x"][places] = [wide]
    gradients = list(split.outputs["x_grad"])
    gradients[places] = [wide_gradient]
    split.set_output("x_grad", *gradients)
    with builder.into([]) as backward, builder.in_role(BACKWARD):
        narrow = _reshaped(builder, wide_gradient, shape)
        term = _again(builder, first.gradient)
        backward[-1].inputs |= {"x": [ids], "out_grad": [narrow]}
    ops = program.body.ops
    ops[ops.index(concat) : ops.index(concat)] = forward
    program.body.insert_after({split: backward})
    _replace_terms(total, [column.gradient for column in columns], term)
    _remove_unread(program, [v for c in columns for v in (c.value, *c.gradient.results())])
    return ids


def _merge_gradients(program: Program, total: Op) -> None:
    """Whatever became of the lookups' results, their gradients can be stacked."""
    makers = [v.producer for v in total.operands() if v.producer and _is_dense_gradient(v.producer)]
    if len(makers) < 2:
        return
    read_by, last = readers(program), {value.cell: value for value in program.values()}
    alike: dict[Hashable, list[Op]] = defaultdict(list)
    for op in makers:
        if read_by[op.results()[0]] == [total] and all(last[v.cell] is v for v in op.operands()):
            alike[_likeness(op)].append(op)
    builder = Builder(program, BACKWARD)
    for ops in (ops for ops in alike.values() if len(ops) > 1):
        width = (ops[0].inputs["weight"][0].shape or ())[1]
        with builder.into([]) as added:
            ids = _stacked(builder, [op.inputs["x"][0] for op in ops], 1)
            rows = _stacked(builder, [op.inputs["out_grad"][0] for op in ops], width)
            term = _again(builder, ops[0])
            added[-1].inputs |= {"x": [ids], "out_grad": [rows]}
        place = program.body.ops.index(total)
        program.body.ops[place:place] = added
        _replace_terms(total, ops, term)
        remove_ops(program, ops)


def _again(builder: Builder, op: Op, out: Value | None = None) -> Value:
    """The result of a copy of `op`."""
    ((port, (old,)),) = op.outputs.items()
    out = out or old.like(builder.cell(old.name))
    copy = Op(op.kind, op.type, {**op.inputs}, {port: [out]}, {**op.attrs}, op.scope, [], op.source)
    builder.ops.append(copy)
    return out


def _reshaped(builder: Builder, value: Value, shape: Sequence[int]) -> Value:
    if value.shape == tuple(shape):
        return value
    out = builder.value("ampify.reshaped", str(value.dtype), shape)
    return builder.call("reshape", out, x=value, shape=list(shape))


def _stacked(builder: Builder, values: Sequence[Value], width: int) -> Value:
    parts = [_reshaped(builder, value, (-1, width)) for value in values]
    out = builder.value("ampify.stacked", str(values[0].dtype), (-1, width))
    return builder.call("concat", out, x=parts, axis=0)


def _replace_terms(total: Op, makers: Collection[Op], term: Value) -> None:
    (port,) = total.inputs
    total.inputs[port] = [term, *(v for v in total.inputs[port] if v.producer not in makers)]


def _remove_unread(program: Program, ends: Iterable[Value]) -> None:
    """Removes the lookups and reshapes that led to `ends`, unless some other op needs them."""
    kinds = ("embedding", "embedding_grad", *_RESHAPES, *_RESHAPE_GRADIENTS)
    old = upstream(ends, lambda op: op.kind in kinds)
    read = (value for op in program.walk() if op not in old for value in op.operands())
    remove_ops(program, old - upstream(read, old.__contains__))
