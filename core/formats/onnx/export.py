"""Walks a program's blocks, and turns its loops and branches into ONNX's."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from ...errors import listed
from ...ir.dataflow import with_blocks, written, yielded
from ...ir.dtypes import FP32, LOW
from ...ir.model import Block, Cell, Op, Program, Value
from ..tensors import numpy_dtype
from ..weights import Weights
from ..weights.streaming import as_written
from .detection_ops import DETECTION_OPS
from .graph import INT64, Call, Graph, Tensor, UntranslatableError, declaration, result_port
from .layer_ops import LAYER_OPS
from .math_ops import MATH_OPS
from .shape_ops import SHAPE_OPS

# The first with LayerNormalization, and the IR version that came with it.
_OPSET, _IR_VERSION = 17, 8
DATA_SUFFIX = ".data"
# A protobuf message holds 2 GiB, the graph included.
_MOST_INLINE_BYTES = 2**31 - 2**27

_TRANSLATIONS = MATH_OPS | SHAPE_OPS | LAYER_OPS | DETECTION_OPS
_STRUCTURAL = ("feed", "fetch", "yield", "if", "while", "select_input")


def check_ops(program: Program) -> None:
    """Refuses ops that have no translation. Others may yet lack one for some setting of theirs."""
    known = {*_TRANSLATIONS, *_STRUCTURAL}
    if missing := sorted({op.type for op in program.walk() if op.kind not in known}):
        raise UntranslatableError(f"the {'ops' if len(missing) > 1 else 'op'} {listed(missing)}")


def needs_data_file(program: Program) -> bool:
    """Whether the weights go into a second file, named as the model with DATA_SUFFIX added."""
    return sum(value.nbytes for value in program.persistables().values()) > _MOST_INLINE_BYTES


def write_onnx(
    program: Program, weights: Weights, path: Path, metadata: Mapping[str, str] | None = None
) -> None:
    """Each op keeps its precision. Raises UntranslatableError."""
    check_ops(program)
    data_file = path.with_name(path.name + DATA_SUFFIX) if needs_data_file(program) else None
    model = ModelProto(ir_version=_IR_VERSION, producer_name="ampify")
    model.opset_import.add(version=_OPSET)
    model.graph.CopyFrom(_Exporter(program, weights, Graph(data_file)).export())
    helper.set_model_props(model, dict(metadata or {}))
    path.write_bytes(model.SerializeToString())


def add_metadata(path: Path, metadata: Mapping[str, str]) -> None:
    """To a file that another exporter wrote."""
    model = ModelProto.FromString(path.read_bytes())
    helper.set_model_props(model, dict(metadata))
    path.write_bytes(model.SerializeToString())


def _interface(tensor: Tensor, value: Value) -> ValueInfoProto:
    """A feed's or an output's declaration, with a name for each size that is not fixed."""
    sizes = enumerate(value.shape or ())
    return declaration(tensor, [n if n >= 0 else f"{tensor.name}_{axis}" for axis, n in sizes])


def _reads(ops: Iterable[Op]) -> Counter[Cell]:
    return Counter(value.cell for op in with_blocks(ops) for value in op.operands())


class _Exporter:
    """Follows the program as it would run: `contents` is what each cell holds so far."""

    def __init__(self, program: Program, weights: Weights, graph: Graph) -> None:
        self.program, self.weights, self.graph = program, weights, graph
        self.contents: dict[Cell, Tensor] = {}
        self.reads = _reads(program.body.ops)

    def export(self) -> GraphProto:
        feeds = []
        for feed in self.program.feeds():
            tensor = self.contents[feed.cell] = Tensor(feed.name, str(feed.dtype))
            feeds.append(_interface(tensor, feed))
        for value in self.program.inputs:
            if value.name in self.weights.records and self.reads[value.cell]:
                self.contents[value.cell] = self._weight(value)
        self._block(self.program.body)
        outputs, taken = [], {*(feed.name for feed in feeds), *self.weights.records}
        for name, value in self.program.fetches():
            while name in taken:
                name += "_"
            taken.add(name)
            result = self._read(value)
            output = Tensor(name, result.dtype)
            self.graph.add("Identity", [result], [output])
            outputs.append(_interface(output, value))
        return self.graph.finished(feeds, outputs)

    def _weight(self, value: Value) -> Tensor:
        record, dtype = self.weights.records[value.name], str(value.dtype)
        # A search gives fp32 weights for a program that declares them low.
        array = as_written(record, dtype if dtype in LOW and record.dtype == FP32 else None)
        with np.errstate(over="ignore"):
            return self.graph.weight(value.name, array.astype(numpy_dtype(dtype), copy=False))

    def _read(self, value: Value) -> Tensor:
        if value.cell not in self.contents:
            maker = f", a side result of the op {value.producer.type}" if value.producer else ""
            raise UntranslatableError(f"the tensor {value.name}{maker}")
        return self.contents[value.cell]

    def _store(self, values: Sequence[Value], tensors: Sequence[Tensor]) -> None:
        self.contents.update(zip((value.cell for value in values), tensors, strict=True))

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if op.kind == "while":
                self._while(op)
            elif op.kind == "if":
                self._if(op)
            elif op.kind == "select_input":
                self._select(op)
            elif op.kind not in _STRUCTURAL:
                self._translate(op)

    def _translate(self, op: Op) -> None:
        if any(value.form == "array" for value in (*op.operands(), *op.results())):
            raise UntranslatableError(f"the op {op.type} on a tensor array")
        # These two hold no data: the cell that is overwritten, and dropout's random state.
        ports = (port for port in op.inputs if port not in ("output", "dropout_state_in"))
        tensors = {
            port: [self._read(value) for value in op.inputs[port] if value.form != "none"]
            for port in ports
        }
        results = _TRANSLATIONS[op.kind](self.graph, Call(op, tensors, self.graph))
        if not isinstance(results, dict):
            results = {result_port(op): results if isinstance(results, list) else [results]}
        for port, made in results.items():
            if port in op.outputs:
                self._store(op.outputs[port], made)

    def _overwritten(self, op: Op) -> list[Value]:
        """A value of each cell that the op's blocks write, and that outlives them."""
        inner = [each for block in op.blocks for each in block.ops]
        inside = _reads(inner)
        values = {value.cell: value for each in inner for value in written(each)}
        return [
            value
            for cell, value in values.items()
            if self.reads[cell] > inside[cell] or (inside[cell] and cell in self.contents)
        ]

    def _before(self, value: Value) -> Tensor:
        """What the cell holds, or a stand-in if only a block that may not run gives it anything."""
        if value.cell in self.contents:
            return self.contents[value.cell]
        zero = self.graph.constant(0, str(value.dtype))
        return self.graph.reshape(zero, [1] * len(value.shape or ()))

    def _condition(self, value: Value) -> Tensor:
        return self.graph.reshape(self.graph.cast(self._read(value), "bool"), [])

    def _subgraph(
        self, inputs: list[ValueInfoProto], body: Callable[[], list[Tensor]]
    ) -> tuple[GraphProto, list[str]]:
        """The graph of what `body` adds, and the dtypes of its results."""
        outer = dict(self.contents)
        with self.graph.inner() as nodes:
            results = [self.graph.node("Identity", result) for result in body()]
        self.contents = outer
        subgraph = helper.make_graph(nodes, "block", inputs, list(map(declaration, results)))
        return subgraph, [result.dtype for result in results]

    def _branches(
        self, condition: Tensor, then: Callable[[], list[Tensor]], other: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        then_graph, dtypes = self._subgraph([], then)
        else_graph, _ = self._subgraph([], lambda: list(map(self.graph.cast, other(), dtypes)))
        results = [self.graph.new_tensor("If", dtype) for dtype in dtypes]
        self.graph.add("If", [condition], results, then_branch=then_graph, else_branch=else_graph)
        return results

    def _if(self, op: Op) -> None:
        """A PIR branch yields its results. A ProgramDesc one has no `else`, and writes cells."""
        overwritten = self._overwritten(op)

        def branch(block: Block) -> list[Tensor]:
            self._block(block)
            return [*map(self._read, yielded(block)), *map(self._before, overwritten)]

        then, other = (*op.blocks, Block())[:2]
        condition = self._condition(op.inputs["cond"][0])
        results = self._branches(condition, lambda: branch(then), lambda: branch(other))
        returned = op.results() if yielded(then) else []
        self._store([*returned, *overwritten], results)

    def _select(self, op: Op) -> None:
        if len(op.inputs["x"]) != 2:
            raise UntranslatableError("a choice among more than two branches")
        other, then = map(self._read, op.inputs["x"])
        condition = self._condition(op.inputs["mask"][0])
        self._store(op.results(), self._branches(condition, lambda: [then], lambda: [other]))

    def _while(self, op: Op) -> None:
        """A PIR body yields its condition and next arguments. A ProgramDesc one writes cells."""
        body, cond = op.blocks[0], op.inputs["cond"][0]
        overwritten = self._overwritten(op)
        entering, leaving, starts = overwritten, overwritten, overwritten
        if ends := yielded(body):
            entering, leaving = [*body.args, *overwritten], [*op.results(), *overwritten]
            starts = [*op.inputs.get("x", []), *overwritten]
        initial = list(map(self._before, starts))
        carried = [self.graph.new_tensor("carried", tensor.dtype) for tensor in initial]

        def turn() -> list[Tensor]:
            self._store(entering, carried)
            self._block(body)
            again, *values = *(ends or [cond]), *overwritten
            pairs = zip(map(self._read, values), carried, strict=True)
            return [self._condition(again), *(self.graph.cast(t, like.dtype) for t, like in pairs)]

        counters = [self.graph.new_tensor("turn", INT64), self.graph.new_tensor("again", "bool")]
        inputs, read = [declaration(counter, []) for counter in counters], _reads(body.ops)
        for tensor, value in zip(carried, entering, strict=True):
            # OpenVINO needs the ranks. What no turn reads starts as a stand-in of any rank.
            has_rank = read[value.cell] and value.shape is not None
            inputs.append(
                declaration(tensor, [None] * len(value.shape or ()) if has_rank else None)
            )
        subgraph, _ = self._subgraph(inputs, turn)
        results = [self.graph.new_tensor("Loop", tensor.dtype) for tensor in initial]
        self.graph.add("Loop", [None, self._condition(cond), *initial], results, body=subgraph)
        self._store(leaving, results)
