"""Returns ops to fp32 where lowering them would only cost casts."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain

from ..ir.model import Op, Value
from ..ir.ports import has_trait
from .plan import Reason
from .propagation import Assignment, bind


def trim(assignment: Assignment, ruled: Collection[Op]) -> None:
    """`ruled` are the ops that a rule keeps in fp32."""
    for island in list(_islands(assignment)) if ruled else ():
        if not any(map(assignment.is_white, island)) and (
            cause := _neighbour(island, assignment, ruled)
        ):
            text = f"it lies beside {cause.type} in float32, with no convolution or matmul to gain"
            for op in island:
                assignment.keep(op, Reason("saves-casts", text, cause))
    tally = _Tally(assignment)
    for op in (*reversed(assignment.flow.ops), *assignment.flow.ops):
        may_gain = op in tally.beside_casts and op in assignment.low
        if may_gain and not assignment.is_white(op) and op not in assignment.flow.bound:
            tally.raise_if_cheaper(op)
    _lower_lookups(assignment, ruled)
    bind(assignment)


def _lower_lookups(assignment: Assignment, ruled: Collection[Op]) -> None:
    """A weight that low ops read is stored low if the others only pick fewer bytes out of it."""
    flow = assignment.flow
    for node, readers in flow.readers.items():
        if not node.cell.persistable or flow.writers.get(node):
            continue
        high = [op for op in readers if op not in assignment.low]
        if not 0 < len(high) < len(readers):
            continue
        can_store = assignment.can_change(node) and not assignment.is_wanted_as_is(node)
        only_pick = all(
            has_trait(op, "moves") and op not in ruled and flow.inputs[op] == [node] for op in high
        )
        picked = sum(_least_size(out) for op in high for out in flow.outputs[op])
        if can_store and only_pick and picked < _least_size(node):
            text = f"casting what it picks out of {node.name} costs less than casting all of that"
            for op in high:
                del assignment.kept[op]
                assignment.low[op] = Reason("saves-casts", text)


def _least_size(value: Value) -> int:
    return math.prod(abs(dim) for dim in value.shape or ())


def _islands(assignment: Assignment) -> Iterator[list[Op]]:
    """The sets of low ops that are joined by tensors."""
    flow = assignment.flow
    seen: set[Op | Value] = set()
    for start in flow.ops:
        if start in assignment.low and start not in seen:
            seen.add(start)
            island = [start]
            for op in island:
                for node in flow.sources[op] + flow.outputs[op]:
                    if node not in seen:
                        seen.add(node)
                        beside = (*flow.readers.get(node, ()), *flow.writers.get(node, ()))
                        joined = dict.fromkeys(
                            o for o in beside if o in assignment.low and o not in seen
                        )
                        seen.update(joined)
                        island.extend(joined)
            yield island


def _neighbour(island: list[Op], assignment: Assignment, ruled: Collection[Op]) -> Op | None:
    """An fp32 op that writes what the island reads, or reads what it writes."""
    flow = assignment.flow
    before = {node: None for op in island for node in flow.inputs[op]}
    after = {node: None for op in island for node in flow.outputs[op]}
    beside = [node.producer for node in before] + [
        o for n in after for o in flow.readers.get(n, ())
    ]
    return next((op for op in beside if op is not None and op in ruled), None)


class _Tally:
    """Counts the casts that each node needs, as ops change sides."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment, self.flow = assignment, assignment.flow
        flow, low = self.flow, assignment.low
        self.low_readers = Counter(chain.from_iterable(map(flow.inputs.__getitem__, low)))
        self.low_writers = Counter(chain.from_iterable(map(flow.outputs.__getitem__, low)))
        # Only these can save a cast by changing sides.
        self.beside_casts: set[Op] = set()
        self._noted: set[Value] = set()
        high = [op for op in flow.ops if op not in low]
        self._note(node for op in high for node in flow.inputs[op] + flow.outputs[op])
        self._note({*assignment.fixed, *flow.written_as_is, *flow.wanted_as_is, *flow.cast_from})

    def _note(self, nodes: Iterable[Value]) -> None:
        """Takes note of nodes that something has or wants in fp32. No other needs a cast."""
        for node in set(nodes) - self._noted:
            self._noted.add(node)
            self.beside_casts.update(self.flow.readers.get(node, ()))
            self.beside_casts.update(self.flow.writers.get(node, ()))

    def casts(self, node: Value) -> int:
        reads, writes = self.low_readers[node], self.low_writers[node]
        has_high_reader = reads < len(self.flow.readers.get(node, ()))
        writers = len(self.flow.writers.get(node, ()))
        if self.assignment.can_change(node):
            if writers and writes == writers:
                return has_high_reader or node in self.flow.wanted_as_is
            if not writers and not has_high_reader and not self.assignment.is_wanted_as_is(node):
                return 0
        return writes + (reads > 0 and (writes == 0 or self.flow.groups.is_shared(node)))

    def raise_if_cheaper(self, op: Op) -> None:
        inputs, outputs = self.flow.inputs[op], self.flow.outputs[op]
        nodes = {*inputs, *outputs}
        before = sum(map(self.casts, nodes))
        # Casting what a lookup picks out is cheaper than casting the whole table.
        picks = (
            op in self.assignment.free and has_trait(op, "moves") and any(map(self.casts, inputs))
        )
        self.low_readers.subtract(inputs)
        self.low_writers.subtract(outputs)
        if sum(map(self.casts, nodes)) < before + picks:
            cause = _neighbour([op], self.assignment, self.assignment.kept)
            self.assignment.keep(
                op, Reason("saves-casts", "lowering it would only add casts", cause)
            )
            self._note(nodes)
        else:
            self.low_readers.update(inputs)
            self.low_writers.update(outputs)
