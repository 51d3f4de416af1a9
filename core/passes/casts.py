"""Carries out a plan: changes dtypes and attributes, and puts casts between the precisions."""

from collections import Counter

from msgspec import Struct, field

from ..amp.plan import Plan
from ..ir.build import FORWARD, LOSS, Builder
from ..ir.dtypes import FP32, SHORT
from ..ir.model import Block, Cell, Op, Program, Value
from ..ir.ports import compute_inputs
from ..ops import spec
from .widening import widen_weights


def apply_plan(program: Program, plan: Plan) -> None:
    """Rewrites `program` in place."""
    if not plan.target.computes_low:
        widen_weights(program, plan)
        return
    rewriter = _Rewriter(program, plan)
    rewriter.retype()
    rewriter.block(program.body, None)
    _scale_queries(program, plan, rewriter.builder)


def _scale_queries(program: Program, plan: Plan, builder: Builder) -> None:
    """Moves an attention's factor from its scores to its queries, where it fuses only so.

    A `scale` by 1 stays behind, which the runtime removes, so that every op keeps its number.
    """
    fused = (f for f in plan.fusions if f.scaled_late and plan.low_ops.issuperset(f.ops))
    scorings = {fusion.scaled_late[0]: fusion.scaled_late for fusion in fused}
    for block in program.blocks() if scorings else ():
        with builder.rewriting(block) as ops:
            for op in block.ops:
                if op in scorings:
                    op.inputs["x"] = [builder.scale(op.inputs["x"][0], _take_factor(scorings[op]))]
                ops.append(op)


def _take_factor(ops: tuple[Op, ...]) -> float:
    factor = 1.0
    for op in ops:
        for name in op.attrs.keys() & {"alpha", "scale"}:
            factor *= op.attrs[name]
            op.attrs[name] = 1.0
    return factor


class _Frame(Struct):
    """A block that is being rewritten."""

    owner: Op | None
    written: set[Cell]
    ops: list[Op] = field(default_factory=list)
    # The copies that values have in another dtype, by cell, so that a write can void them.
    copies: dict[Cell, dict[tuple[Value, str], Value]] = field(default_factory=dict)


class _Rewriter:
    def __init__(self, program: Program, plan: Plan) -> None:
        self.program, self.plan = program, plan
        self.builder = Builder(program, scope=plan.target.scope)
        self.frames: list[_Frame] = []
        self.values = program.values()
        writes = Counter(value.cell for value in self.values)
        self.overwritten = {cell for cell, count in writes.items() if count > 1}
        # Nothing feeds, stores or computes these. A loop may declare one, unseen from outside.
        self.undefined = {v for v in program.inputs if not v.cell.persistable} - {*program.feeds()}

    def retype(self) -> None:
        plan, values = self.plan, self.values
        still_fp32 = {value.cell for value in values if value not in plan.low_values}
        renamed: dict[Cell, Cell] = {}
        for value in values:
            if value in plan.low_values:
                value.dtype = plan.dtype
                # A reused ProgramDesc variable has one dtype, so its low values move out.
                if value.cell in still_fp32:
                    if value.cell not in renamed:
                        renamed[value.cell] = self._low_cell(value)
                    value.cell = renamed[value.cell]

    def _is_written_once(self, value: Value) -> bool:
        return value.cell not in self.overwritten

    def _low_cell(self, value: Value) -> Cell:
        return self.builder.cell(f"{value.name}.{SHORT[self.plan.dtype]}")

    def block(self, block: Block, owner: Op | None) -> None:
        written = {v.cell for op in block.walk() for v in op.results()} if owner else set()
        written.update(arg.cell for arg in block.args)
        if owner and owner.kind != "if":
            self._void(written)
        frame = _Frame(owner, written)
        self.frames.append(frame)
        for op in block.ops:
            self._op(op, frame)
        self.frames.pop()
        block.ops[:] = frame.ops

    def _void(self, cells: set[Cell]) -> None:
        for frame in self.frames:
            for cell in cells & frame.copies.keys():
                del frame.copies[cell]

    def _op(self, op: Op, frame: _Frame) -> None:
        is_low = op in self.plan.low_ops
        op_role = op.attrs.get("op_role")
        self.builder.role = op_role & ~LOSS if isinstance(op_role, int) else FORWARD
        for port, values in op.inputs.items():
            op.inputs[port] = [self._operand(op, port, value, is_low) for value in values]
        if op in self.plan.swapped:
            op.inputs["x"], op.inputs["y"] = op.inputs["y"], op.inputs["x"]
        for block in op.blocks:
            self.block(block, op)
        frame.ops.append(op)
        for value in op.results() if self.overwritten else ():
            for around in self.frames:
                around.copies.pop(value.cell, None)
        if is_low:
            self._lower_results(op, frame)
        self._keep_attributes_true(op, is_low)

    def _operand(self, op: Op, port: str, value: Value, is_low: bool) -> Value:
        port_role = self.plan.role(op, port)
        if is_low and port_role == "compute":
            return self._as(value, self.plan.dtype) if value.dtype == FP32 else value
        if value not in self.plan.low_values or port_role == "any":
            return value
        if op.kind == "fetch" and not self.plan.keeps_io:
            for result in op.results():
                result.dtype = value.dtype
            return value
        return self._as(value, FP32)

    def _as(self, value: Value, dtype: str) -> Value:
        for frame in self.frames:
            if copy := frame.copies.get(value.cell, {}).get((value, dtype)):
                return copy
        if source := self._before_widening(value, dtype):
            return source
        frame = self._frame_for(value)
        with self.builder.into(frame.ops):
            copy = self.builder.cast(value, dtype)
        frame.copies.setdefault(value.cell, {})[value, dtype] = copy
        return copy

    def _before_widening(self, value: Value, dtype: str) -> Value | None:
        """Where the model itself widened a low tensor, that tensor: no need to cast it back."""
        widening = value.producer
        if widening is None or widening.kind != "cast" or widening.added:
            return None
        source = widening.input("x")
        if source is None or source.dtype != dtype:
            return None
        if not (self._is_written_once(source) and self._is_written_once(value)):
            return None
        return source

    def _frame_for(self, value: Value) -> _Frame:
        """The outermost block in which to cast: out of each loop that leaves the value alone."""
        depth = len(self.frames) - 1
        # What a branch leaves behind may be unset, and a loop that reads it may never run.
        may_be_unset = value.producer is not None and bool(value.producer.blocks)
        may_be_unset |= value in self.undefined
        while not may_be_unset and (owner := self.frames[depth].owner) and owner.kind == "while":
            if value.cell in self.frames[depth].written:
                break
            depth -= 1
        return self.frames[depth]

    def _lower_results(self, op: Op, frame: _Frame) -> None:
        """A result that must be stored in fp32 is produced low under another name, then cast."""
        dtype = self.plan.dtype
        for port, values in op.outputs.items():
            for position, value in enumerate(values):
                if value.dtype != FP32:
                    continue
                if port == "xshape" and self._is_written_once(value):
                    value.dtype = dtype
                elif self.plan.role(op, port) == "compute" or op.kind == "cast":
                    low = values[position] = value.like(self._low_cell(value), dtype)
                    low.producer = op
                    with self.builder.into(frame.ops):
                        self.builder.cast(low, FP32, out=value)
                    frame.copies[value.cell] = {(value, dtype): low}

    def _keep_attributes_true(self, op: Op, is_low: bool) -> None:
        if (known := spec(op.kind)) is None:
            return
        if is_low:
            for name in self.plan.target.switches(op, self.program.format, self.plan.dtype):
                op.attrs[name] = True
        if known.dtype_attr is None and "in_dtype" not in op.attrs:
            return
        x, out = op.input("x"), op.output("out")
        states_input = isinstance(op.attrs.get("in_dtype"), str) and (op.kind == "cast" or is_low)
        if states_input and x and x.dtype and not (out and out.cell is x.cell):
            op.attrs["in_dtype"] = x.dtype
        if known.dtype_attr is None:
            return
        declared = op.attrs.get(known.dtype_attr)
        if is_low and (declared == FP32 or not compute_inputs(op)):
            op.attrs[known.dtype_attr] = self.plan.dtype
        elif declared is None and not is_low and out and x in self.plan.low_values:
            op.attrs[known.dtype_attr] = out.dtype  # it took its dtype from x
