"""Copying and pruning programs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from .dataflow import with_blocks
from .model import Block, Cell, Op, Ports, Program, Value


class Copier:
    """Copies ops, and remembers each copied value. Preset `values` to rewire what they read."""

    def __init__(self) -> None:
        self.cells: dict[Cell, Cell] = {}
        self.values: dict[Value, Value] = {}

    def value(self, value: Value) -> Value:
        copy = self.values.get(value)
        if copy is None:
            cell = value.cell
            if cell not in self.cells:
                self.cells[cell] = Cell(cell.name, cell.persistable, cell.is_parameter, cell.source)
            copy = self.values[value] = value.like(self.cells[cell])
            copy.source = value.source
        return copy

    def op(self, op: Op) -> Op:
        inputs = self._ports(op.inputs)
        blocks = [self.block(block) for block in op.blocks]
        outputs = self._ports(op.outputs)
        return Op(op.kind, op.type, inputs, outputs, dict(op.attrs), op.scope, blocks, op.source)

    def block(self, block: Block) -> Block:
        args = [self.value(arg) for arg in block.args]
        return Block([self.op(op) for op in block.ops], args, block.source)

    def program(self, program: Program) -> Program:
        inputs = [self.value(value) for value in program.inputs]
        return replace(program, inputs=inputs, body=self.block(program.body))

    def _ports(self, ports: Ports) -> Ports:
        return {port: [self.value(v) for v in values] for port, values in ports.items()}


def copy_program(program: Program) -> Program:
    return Copier().program(program)


def empty_like(program: Program) -> Program:
    """A program without ops that will be saved in the same format and version."""
    return Program(program.format, source=program.source)


def remove_ops(program: Program, ops: Iterable[Op]) -> None:
    doomed = set(ops)
    for block in program.blocks():
        block.ops[:] = [op for op in block.ops if op not in doomed]


def rewire(ops: Iterable[Op], replaced: Mapping[Value, Value]) -> None:
    for op in with_blocks(ops):
        op.replace_operands(lambda value: replaced.get(value, value))


def feeds_as_inputs(program: Program) -> None:
    """Removes the feed ops, whose values become plain inputs."""
    ops = [op for op in program.body.ops if op.kind == "feed"]
    for value in (value for op in ops for value in op.results()):
        value.producer = None
        program.inputs.append(value)
    remove_ops(program, ops)


def drop_unread_inputs(program: Program) -> None:
    """Forgets the feeds and stored tensors that no op touches any more."""
    touched = {v.cell for op in program.walk() for v in (*op.operands(), *op.results())}
    program.inputs[:] = [value for value in program.inputs if value.cell in touched]
