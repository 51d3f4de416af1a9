"""An ONNX graph under construction, and one Paddle op as its translation sees it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from ...ir.model import Op
from ..tensors import Array, numpy_dtype

INT64 = "int64"
# As the end of a slice, it means "to the end of the axis".
LAST = 2**63 - 1

_ELEMENT_TYPES = {
    "bool": TensorProto.BOOL,
    "int8": TensorProto.INT8,
    "uint8": TensorProto.UINT8,
    "int16": TensorProto.INT16,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
    "float32": TensorProto.FLOAT,
    "float64": TensorProto.DOUBLE,
}
# Smaller tensors stay in the graph's own file, where shape inference can read them.
_LEAST_EXTERNAL_BYTES = 1024


class UntranslatableError(Exception):
    """Its text names what has no translation, such as "the op roi_align"."""


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: str
    # The elements of a constant that is not a weight.
    known: Array | None = None


def element_type(dtype: str | None) -> int:
    if dtype not in _ELEMENT_TYPES:
        raise UntranslatableError(f"a tensor of {dtype}")
    return _ELEMENT_TYPES[dtype]


def declaration(tensor: Tensor, shape: Sequence[int | str | None] | None = None) -> ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, element_type(tensor.dtype), shape)


class Graph:
    """Collects nodes. Every constant belongs to the outermost graph, which the inner ones see.

    Given `data_file`, it appends large tensors to that file and keeps only their places.
    """

    def __init__(self, data_file: Path | None = None) -> None:
        self.nodes: list[NodeProto] = []
        self._initializers: dict[str, TensorProto] = {}
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Tensor] = {}
        self._data_file = data_file
        self._numbers = count()

    def new_tensor(self, hint: str, dtype: str) -> Tensor:
        # The slash keeps these apart from the names of feeds, outputs and weights.
        return Tensor(f"/{hint}_{next(self._numbers)}", dtype)

    def add(
        self, op_type: str, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], **attrs: Any
    ) -> None:
        reads = [tensor.name if tensor else "" for tensor in inputs]
        writes = [tensor.name for tensor in outputs]
        name = f"{op_type}_{next(self._numbers)}"
        self.nodes.append(helper.make_node(op_type, reads, writes, name, **attrs))

    def node(
        self, op_type: str, x: Tensor, *more: Tensor | None, dtype: str | None = None, **attrs: Any
    ) -> Tensor:
        """Adds a node with one result, which has the dtype of `x` unless told."""
        result = self.new_tensor(op_type, dtype or x.dtype)
        self.add(op_type, [x, *more], [result], **attrs)
        return result

    @contextmanager
    def inner(self) -> Iterator[list[NodeProto]]:
        """Diverts new nodes into the list of a branch or of a loop's body."""
        outer, self.nodes = self.nodes, []
        try:
            yield self.nodes
        finally:
            self.nodes = outer

    def weight(self, name: str, array: Array) -> Tensor:
        stored = TensorProto(name=name, data_type=element_type(array.dtype.name), dims=array.shape)
        if self._data_file and array.nbytes >= _LEAST_EXTERNAL_BYTES:
            with self._data_file.open("ab") as file:
                place = {"location": self._data_file.name, "offset": file.tell()}
                place["length"] = file.write(array.tobytes())
            stored.data_location = TensorProto.EXTERNAL
            for key, value in place.items():
                stored.external_data.add(key=key, value=str(value))
        else:
            stored.raw_data = array.tobytes()
        self._initializers[name] = stored
        return Tensor(name, array.dtype.name)

    def constant(self, elements: Any, dtype: str = INT64) -> Tensor:
        with np.errstate(over="ignore"):
            array = np.asarray(elements).astype(numpy_dtype(dtype))
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = self.weight(self.new_tensor("constant", dtype).name, array).name
            self._constants[key] = Tensor(name, dtype, array)
        return self._constants[key]

    def with_number(self, op_type: str, x: Tensor, number: float) -> Tensor:
        return self.node(op_type, x, self.constant(number, x.dtype))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if x.dtype == dtype:
            return x
        if x.known is not None:
            return self.constant(x.known, dtype)
        return self.node("Cast", x, dtype=dtype, to=element_type(dtype))

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.known is not None and 0 not in shape:
            return self.constant(x.known.reshape(shape), x.dtype)
        return self.node("Reshape", x, self.constant(shape))

    def squeeze(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self.node("Squeeze", x, self.constant(axes)) if axes else x

    def unsqueeze(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self.node("Unsqueeze", x, self.constant(axes)) if axes else x

    def shape(self, x: Tensor, start: int = 0, end: int = LAST) -> Tensor:
        whole = self.node("Shape", x, dtype=INT64)
        if (start, end) == (0, LAST):
            return whole
        return self.node("Slice", whole, self.constant([start]), self.constant([end]))

    def integers(self, parts: Sequence[Tensor | int]) -> Tensor:
        """One int64 vector, such as a shape, from numbers and tensors of numbers."""
        tensors = [part if isinstance(part, Tensor) else self.constant(part) for part in parts]
        known = [tensor.known.reshape(-1) for tensor in tensors if tensor.known is not None]
        if len(known) == len(tensors):
            return self.constant([int(number) for numbers in known for number in numbers])
        vectors = [self.reshape(self.cast(tensor, INT64), [-1]) for tensor in tensors]
        return self.node("Concat", *vectors, axis=0) if len(vectors) > 1 else vectors[0]

    def finished(self, feeds: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> GraphProto:
        """The graph, less the nodes and constants that no output needs."""
        graph = helper.make_graph(self.nodes, "model", feeds, outputs)
        needed = _prune(graph)
        for name in [name for name in self._initializers if name in needed]:
            graph.initializer.append(self._initializers.pop(name))
        return graph


def _prune(graph: GraphProto) -> set[str]:
    """Removes the nodes that no output needs, and returns the names that the others read."""
    needed = {output.name for output in graph.output}
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if needed.isdisjoint(node.output):
            del graph.node[position]
            continue
        needed.update(node.input)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                needed |= _prune(attribute.g)
    return needed


@dataclass(frozen=True)
class Call:
    """An op and the tensors on its ports.

    A setting, such as an axis, is an attribute in one format and an operand in the other. The
    methods that read one take its name, and then the further ports that may override it.
    """

    op: Op
    tensors: dict[str, list[Tensor]]
    graph: Graph

    def __getitem__(self, port: str) -> Tensor:
        return self.tensors[port][0]

    def get(self, port: str) -> Tensor | None:
        return self[port] if self.tensors.get(port) else None

    def attr(self, name: str, default: Any = None) -> Any:
        found = self.op.attrs.get(name)
        return default if found is None else found

    def shape(self, port: str) -> tuple[int, ...]:
        """As the program declares it, with -1 for a size that is not fixed."""
        return self._declared(self.op.inputs[port][0].shape)

    def rank(self, port: str) -> int:
        return len(self.shape(port))

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self._declared(self.op.outputs[result_port(self.op)][0].shape)

    @property
    def result_dtype(self) -> str:
        return str(self.op.outputs[result_port(self.op)][0].dtype)

    def integers(self, name: str, *overrides: str) -> Tensor:
        if tensors := self._operands(name, *overrides):
            return self.graph.integers(tensors)
        return self.graph.constant(np.reshape(self.attr(name, ()), -1))

    def fixed_integers(self, name: str, *overrides: str) -> list[int]:
        known = self.integers(name, *overrides).known
        if known is None:
            raise self.refusal(f"its {name} computed while it runs")
        return [int(number) for number in known]

    def axis(self, default: int = 0) -> int:
        return next(iter(self.fixed_integers("axis")), default)

    def number(self, name: str, dtype: str, default: float = 0) -> Tensor:
        if tensors := self._operands(name):
            return self.graph.reshape(self.graph.cast(tensors[0], dtype), [])
        return self.graph.constant(self.attr(name, default), dtype)

    def refusal(self, detail: str) -> UntranslatableError:
        return UntranslatableError(f"the op {self.op.type} with {detail}")

    def _operands(self, name: str, *overrides: str) -> list[Tensor]:
        ports = (*overrides, name, f"@{name}")
        return next((self.tensors[port] for port in ports if self.tensors.get(port)), [])

    def _declared(self, shape: tuple[int, ...] | None) -> tuple[int, ...]:
        if shape is None:
            raise self.refusal("a tensor of unknown rank")
        return shape


def result_port(op: Op) -> str:
    """The port of the op's main result. Most others serve only the backward pass."""
    return next((port for port in ("out", "output", "y", "size") if port in op.outputs), "out")


# A translation returns what goes on the op's main port, or on each port.
Translation = Callable[[Graph, Call], Tensor | list[Tensor] | dict[str, list[Tensor]]]


class Translations(dict[str, Translation]):
    """By the kind of op."""

    def of(self, *kinds: str) -> Callable[[Translation], Translation]:
        def register(translation: Translation) -> Translation:
            self.update(dict.fromkeys(kinds, translation))
            return translation

        return register
