"""Gives a trainer's program its whole tables back, so that it runs without servers."""

from ..ir.build import Builder
from ..ir.edit import Copier, copy_program
from ..ir.model import Cell, Program, Value
from ..ir.slicing import needed_ops
from .fleet.fleet_split import FleetSplit
from .fleet.remote_ops import LOOKUP
from .split import Split


def joined_main(split: Split, task: int = 0) -> Program:
    """A copy whose forward pass looks the batch's own ids up. The rest of it cannot run."""
    main = copy_program(split.mains()[task])
    if isinstance(split, FleetSplit):
        _look_up_locally(main, split)
    else:
        _look_up_by_id(main, split, task)
    return main


def _look_up_by_id(main: Program, split: Split, task: int) -> None:
    own = split.plan.tasks[task]
    shapes = {parameter.name: parameter.shape for parameter in split.plan.parameters}
    feeds = {feed.name: feed for feed in main.feeds()}
    ids_program = split.ids_program(task)
    ids = _add_ids(main, ids_program) if ids_program else {}
    lookups = {feeds[lookup.slots]: lookup for lookup in own.lookups}
    for op in (op for op in main.body.ops if op.kind == "embedding"):
        slots = op.inputs["x"][0]
        if slots.producer and slots.producer.added:
            slots = slots.producer.inputs["x"][0]  # from before it was given its offsets
        if lookup := lookups.get(slots):
            if lookup.ids not in ids and lookup.ids not in feeds:
                feeds[lookup.ids] = slots.like(Cell(lookup.ids))
                main.inputs.insert(main.inputs.index(slots), feeds[lookup.ids])
            op.inputs["x"] = [ids.get(lookup.ids) or feeds[lookup.ids]]
            op.inputs["weight"][0].shape = shapes[lookup.table]
            if lookup.padding is not None:
                op.attrs["padding_idx"] = lookup.padding


def _add_ids(main: Program, computing: Program) -> dict[str, Value]:
    """Puts the ops that compute the ids first, and returns the ids by name."""
    builder, copier = Builder(main), Copier()
    feeds = {feed.name: feed for feed in main.feeds()}
    for feed in computing.feeds():
        if feed.name not in feeds:
            feeds[feed.name] = feed.like(Cell(feed.name))
            main.inputs.append(feeds[feed.name])
        copier.values[feed] = feeds[feed.name]
    ops = needed_ops(computing.body.ops, (value for _, value in computing.fetches()))
    for value in (value for op in ops for value in op.results()):
        copier.values[value] = value.like(builder.cell("ids"))
    main.body.ops[:0] = map(copier.op, ops)
    return {name: copier.values[value] for name, value in computing.fetches()}


def _look_up_locally(main: Program, split: FleetSplit) -> None:
    builder = Builder(main, scope="")
    tables = {
        table.id: builder.input(table.name, "float32", (table.height, table.width), True)
        for table in split.plan.sparse
    }
    with builder.rewriting(main.body) as ops:
        for op in main.body.ops:
            if op.kind != LOOKUP:
                ops.append(op)
                continue
            table, padding = tables[op.attrs["table_id"]], op.attrs["padding_idx"]
            for ids, rows in zip(op.inputs["ids"], op.outputs["outputs"], strict=True):
                builder.call("embedding", rows, x=ids, weight=table, padding_idx=padding)
