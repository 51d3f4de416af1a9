"""Cuts a training program down to what a trainer runs: the passes, on its batch's rows."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...ir.build import BACKWARD, Builder, native_type
from ...ir.dataflow import readers
from ...ir.dtypes import FP32, LOW
from ...ir.edit import drop_unread_inputs, remove_ops
from ...ir.model import Op, Program, Value
from ...ir.slicing import sliced
from ...passes.pipeline import TrainingProgram
from ...passes.scaling import VARIABLES, batch_statistics, scale_seeds, unscale
from ...passes.snapshot import Snapshot
from ..embeddings import LOOKUP_GRADIENTS, Embedding, gradient_makers, open_height, padding_row
from ..plan import Lookup
from .update import unsound

LOSS_OUTPUT = "ampify.loss"


@dataclass(frozen=True)
class FoundLookups:
    entries: tuple[Lookup, ...]
    # Computes the ids, where they are not feeds as they stand.
    program: Program | None


def densify(name: str, gradient: Value) -> None:
    """Makes the lookups' gradient ops add up their rows in a dense tensor."""
    makers = gradient_makers(gradient)
    terms = [v for op in makers if op.kind not in LOOKUP_GRADIENTS for v in op.operands()]
    for value in (v for v in (gradient, *terms) if v.form == "rows"):
        op = value.producer
        if op is None or op not in makers:
            raise unsound(f"the gradient of {name} is sparse, and comes from no embedding")
        value.form = "dense"
        if op.kind == "embedding_sparse_grad":
            op.kind, op.type = "embedding_grad", native_type("embedding_grad", "pir")
        elif op.kind == "embedding_grad":
            # Paddle's sparse kernel, unlike its dense one, gives the padding row a gradient.
            op.attrs |= {"sparse": False, "padding_idx": -1}


def localise(program: Program, tables: Mapping[str, Embedding]) -> FoundLookups:
    """Each table shrinks to the batch's rows, and its lookups read their places among those."""
    lookups = read_slots(program, tables)
    for table in tables.values():
        for value in (table.value, *(v for op in table.gradient_ops for v in op.results())):
            open_height(value)
    return lookups


def read_slots(program: Program, tables: Mapping[str, Embedding]) -> FoundLookups:
    """Has each lookup read a feed of slots in place of its ids.

    A slot is a row's position among the pulled rows, in front of which stand the padding rows.
    """
    keys = {op: _key(name, op) for name, t in tables.items() for op in _indexed(t)}
    ids = list(dict.fromkeys(ids for _, ids, _ in keys.values()))
    ids_program, names = None, {value: value.name for value in ids}
    if any(value.producer for value in ids):
        ids_program, names = _ids_program(program, ids)
    builder = Builder(program)
    slots: dict[tuple[str, Value, int | None], Value] = {}
    entries = []
    with builder.rewriting(program.body) as ops:
        for op in program.body.ops:
            if (key := keys.get(op)) and key not in slots:
                name, given, padding = key
                fed = builder.input(f"{name}@SLOTS", str(given.dtype), given.shape or ())
                entries.append(Lookup(name, names[given], fed.name, padding))
                slots[key] = _with_sequences(builder, fed, given)
            ops.append(op)
    for op, (name, _, padding) in keys.items():
        op.inputs["x"] = [slots[keys[op]]]
        if padding is not None:
            paddings = {p for table, _, p in slots if table == name and p is not None}
            op.attrs["padding_idx"] = sorted(paddings).index(padding)
    return FoundLookups(tuple(entries), ids_program)


def _indexed(table: Embedding) -> list[Op]:
    return table.lookups + [op for op in table.gradient_ops if op.kind in LOOKUP_GRADIENTS]


def _key(table: str, op: Op) -> tuple[str, Value, int | None]:
    return table, op.inputs["x"][0], padding_row(op)


def _with_sequences(builder: Builder, slots: Value, ids: Value) -> Value:
    if not ids.lod_level:
        return slots
    return builder.call("lod_reset", ids.like(builder.cell(slots.name)), x=slots, y=ids)


def _ids_program(program: Program, ids: list[Value]) -> tuple[Program, dict[Value, str]]:
    part, sources = sliced(program, ids)
    builder, names = Builder(part), {}
    for value, source in zip(ids, sources, strict=True):
        out = builder.call("assign", source.like(builder.cell("ampify.ids")), x=source)
        builder.fetch(out)
        names[value] = out.name
    return part, names


def return_gradients(training: TrainingProgram, narrows: bool, checks_overflow: bool) -> None:
    """Has the program return the loss, the gradients and, if they are scaled, an overflow flag.

    With `narrows` the gradients travel low. Without `checks_overflow` the flag is always false.
    `training.sent` is left with what is returned.
    """
    program, graph, sent = training.main, training.graph, training.sent or {}
    builder, read_by = Builder(program, BACKWARD), readers(program)
    wire = training.precision.dtype if narrows and training.has_low_ops else None
    low = {name: _unwidened(gradient, read_by) for name, gradient in sent.items()}
    remove_ops(program, [g.producer for n, g in sent.items() if g.producer and low[n] is not g])
    wide = batch_statistics(graph)
    for name, gradient in low.items():
        is_cast = gradient.dtype == FP32 and gradient not in wide
        sent[name] = builder.cast(gradient, wire) if wire and is_cast else gradient
    flags = []
    if training.scales:
        scale_seeds(builder, graph, builder.input(VARIABLES["scale"], FP32, [1], True))
    if training.scales and not checks_overflow:
        # No part of a cut program has all the gradients, so each one's worker checks its own.
        flags.append(builder.full(0, "bool"))
    elif training.scales:
        # Small gradients would vanish on their way if they were unscaled here.
        checked, overflow = unscale(builder, dict.fromkeys(sent.values()), builder.full(1))
        sent |= {name: checked[gradient] for name, gradient in sent.items()}
        flags.append(overflow)
        Snapshot(builder, graph.forward).restore_if(overflow)
    builder.fetch(graph.seeds[0].loss, LOSS_OUTPUT)
    for value in (*sent.values(), *flags):
        builder.fetch(value, f"ampify.output.{len(builder.ops)}")
    drop_unread_inputs(program)


def _unwidened(gradient: Value, read_by: Mapping[Value, list[Op]]) -> Value:
    op = gradient.producer
    if op and op.added and op.kind == "cast" and not read_by[gradient]:
        source = op.inputs["x"][0]
        return source if source.dtype in LOW else gradient
    return gradient
