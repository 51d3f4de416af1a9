"""Returns ops to fp32 where lowering them would only cost casts."""

from collections import Counter
from collections.abc import Collection, Iterator

from ..ir.model import Op, Value
from ..ir.ports import has_trait
from .painting import Canvas, bind
from .plan import Reason


def trim(canvas: Canvas, ruled: Collection[Op]) -> None:
    """`ruled` are the ops that a rule keeps in fp32."""
    for island in list(_islands(canvas)):
        if not any(map(canvas.is_white, island)) and (cause := _neighbour(island, canvas, ruled)):
            text = f"it lies beside {cause.type} in float32, with no convolution or matmul to gain"
            for op in island:
                canvas.keep(op, Reason("saves-casts", text))
    tally = _Tally(canvas)
    for op in (*reversed(canvas.flow.ops), *canvas.flow.ops):
        if op in canvas.low and not canvas.is_white(op) and not canvas.flow.bound_to(op):
            tally.raise_if_cheaper(op)
    bind(canvas)


def _islands(canvas: Canvas) -> Iterator[list[Op]]:
    """The sets of low ops that are joined by tensors."""
    flow = canvas.flow
    seen: set[Op | Value] = set()
    for start in flow.ops:
        if start in canvas.low and start not in seen:
            seen.add(start)
            island = [start]
            for op in island:
                for node in flow.sources(op) + flow.outputs[op]:
                    if node not in seen:
                        seen.add(node)
                        beside = (*flow.readers.get(node, ()), *flow.writers.get(node, ()))
                        joined = dict.fromkeys(
                            o for o in beside if o in canvas.low and o not in seen
                        )
                        seen.update(joined)
                        island.extend(joined)
            yield island


def _neighbour(island: list[Op], canvas: Canvas, ruled: Collection[Op]) -> Op | None:
    """An fp32 op that writes what the island reads, or reads what it writes."""
    flow = canvas.flow
    before = {node: None for op in island for node in flow.inputs[op]}
    after = {node: None for op in island for node in flow.outputs[op]}
    beside = [node.producer for node in before] + [
        o for n in after for o in flow.readers.get(n, ())
    ]
    return next((op for op in beside if op is not None and op in ruled), None)


class _Tally:
    """Counts the casts that each node needs, as ops change sides."""

    def __init__(self, canvas: Canvas) -> None:
        self.canvas, self.flow = canvas, canvas.flow
        self.low_readers = Counter(node for op in canvas.low for node in self.flow.inputs[op])
        self.low_writers = Counter(node for op in canvas.low for node in self.flow.outputs[op])

    def casts(self, node: Value) -> int:
        reads, writes = self.low_readers[node], self.low_writers[node]
        has_high_reader = reads < len(self.flow.readers.get(node, ()))
        writers = len(self.flow.writers.get(node, ()))
        if self.canvas.can_change(node):
            if writers and writes == writers:
                return has_high_reader or node in self.flow.wanted_as_is
            if not writers and not has_high_reader and not self.canvas.is_wanted_as_is(node):
                return 0
        return writes + (reads > 0 and (writes == 0 or self.flow.groups.is_shared(node)))

    def raise_if_cheaper(self, op: Op) -> None:
        inputs, outputs = self.flow.inputs[op], self.flow.outputs[op]
        nodes = {*inputs, *outputs}
        before = sum(map(self.casts, nodes))
        # Casting what a lookup picks out is cheaper than casting the whole table.
        picks = op in self.canvas.free and has_trait(op, "moves") and any(map(self.casts, inputs))
        self.low_readers.subtract(inputs)
        self.low_writers.subtract(outputs)
        if sum(map(self.casts, nodes)) < before + picks:
            self.canvas.keep(op, Reason("saves-casts", "lowering it would only add casts"))
        else:
            self.low_readers.update(inputs)
            self.low_writers.update(outputs)
