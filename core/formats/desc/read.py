"""ProgramDesc bytes to the IR."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from sys import intern
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from msgspec import Struct

from ... import ops as op_tables
from ...ir.model import Block, Cell, Form, Op, Ports, Program, Value
from ..limits import RANK, Budget, MalformedError
from . import attributes
from .early_fluid import upgrade_variable
from .low_weights import stored_weights
from .messages import DTYPES, EMPTY_NAME, FORMS, tensor_of
from .op_bytes import Bytes, parse_op, split_ops

# For each control-flow op: its kind, and its ports for the condition and for what the block reads.
CONTROL_FLOW = {
    "while": ("while", "Condition", "X"),
    "conditional_block": ("if", "Cond", "Input"),
    "conditional_block_infer": ("if", "Cond", "Input"),
}


class OpSource(Struct):
    data: Bytes
    attrs: dict[str, Any]
    # What `signature` gave for the op as it was read, if that says whether it has changed.
    signature: object = None
    # The names of outer variables that the op's blocks read, and those that they write.
    captured: tuple[set[str], set[str]] | None = None


class Declared(NamedTuple):
    """A variable's type. `code` is ProgramDesc's own number for its form."""

    dtype: str | None
    shape: tuple[int, ...] | None
    form: Form
    lod_level: int = 0
    code: int | None = None


class VarSource(Struct, eq=False):
    block: int
    type: Declared
    name: str = ""
    persistable: bool = False
    is_parameter: bool = False
    used: bool = False


class ProgramSource(Struct):
    # The program without its ops.
    outline: Any
    # For each block, the cells of its declarations in order.
    declared: list[list[Cell]]
    reached: set[int]
    # The ops of the blocks that no op runs.
    unreached: dict[int, list[Bytes]]


def read_desc(data: bytes) -> Program:
    try:
        return _Reader(data).read()
    except (DecodeError, UnicodeDecodeError) as error:
        raise MalformedError("its protobuf does not parse") from error


def signature(op: Op) -> object:
    """All that an op without blocks has besides its attributes."""
    parts: list[str | None] = [op.type]
    for ports in (op.inputs, op.outputs):
        for port, values in ports.items():
            parts += None, port
            for value in values:
                parts.append(value.cell.name)
        parts.append(None)
    return parts


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.budget = Budget()
        message, self.ops = split_ops(data, self.budget)
        if not self.ops:
            raise MalformedError("it has no blocks")
        self.message = message
        self.types: dict[bytes, Declared] = {}
        self.persistent: dict[str, Cell] = {}
        self.is_early_fluid = False
        self.declared = [self._declare(index, block) for index, block in enumerate(message.blocks)]
        self.scopes = [{cell.name: cell for cell in cells} for cells in self.declared]
        self.current: dict[Cell, Value] = {}
        self.inputs: list[Value] = []
        self.reached: set[int] = set()

    def read(self) -> Program:
        body = self._block(0, [], 0)
        # Early Fluid left the optimizer's state declared, and saved only what the ops read.
        for cell in () if self.is_early_fluid else self.persistent.values():
            if not cell.source.used and cell.source.type.form != "other":
                self.inputs.append(self._write(cell))
        unreached = {n: ops for n, ops in enumerate(self.ops) if n not in self.reached}
        source = ProgramSource(self.message, self.declared, self.reached, unreached)
        program = Program("desc", body, self.inputs, source)
        for weight, copy in stored_weights(program):
            weight.dtype = copy.dtype
        return program

    def _declare(self, index: int, block: Any) -> list[Cell]:
        if not block.HasField("idx") or block.idx != index:
            raise MalformedError(f"block {index} is not numbered {index}")
        if index and not 0 <= block.parent_idx < index:
            raise MalformedError(f"block {index} does not lie inside an earlier block")
        return [self._cell(index, var) for var in block.vars[:]]

    def _cell(self, index: int, var: Any) -> Cell:
        if not var.HasField("type"):
            upgrade_variable(var)
            self.is_early_fluid = True
        name, persistable = _text(var.name), var.persistable
        # Sub-blocks declare the weights that they use once more.
        if persistable and name in self.persistent:
            return self.persistent[name]
        # Most variables share their type with many others.
        spelt, is_parameter = var.type.SerializeToString(), var.is_parameter
        if spelt not in self.types:
            self.types[spelt] = _declared(name, var.type)
        source = VarSource(index, self.types[spelt], name, persistable, is_parameter)
        cell = Cell(name, persistable, is_parameter, source)
        if persistable:
            self.persistent[name] = cell
        return cell

    def _enclosing(self, index: int) -> Iterator[int]:
        """The blocks whose variables block `index` sees, innermost first."""
        while index >= 0:
            yield index
            block = self.message.blocks[index]
            if block.HasField("forward_block_idx") and 0 < block.forward_block_idx < index:
                yield block.forward_block_idx
            index = block.parent_idx if index else -1

    def _block(self, index: int, around: list[dict[str, Cell]], depth: int) -> Block:
        if not 0 <= index < len(self.declared):
            raise MalformedError(f"an op runs block {index}, which does not exist")
        if index in self.reached:
            raise MalformedError(f"block {index} contains itself, or belongs to two ops")
        self.budget.spend(depth=depth)
        self.reached.add(index)
        scopes = []
        for outer in self._enclosing(index):
            scopes.append(self.scopes[outer])
            self.budget.spend(depth=len(scopes) // 2)
        # Paddle's converter makes block 0 the parent of every block, however deep it runs.
        scopes += [scope for scope in around if not any(scope is seen for seen in scopes)]
        ops = [self._op(op, scopes, depth) for op in self.ops[index]]
        return Block(ops, source=index)

    def _find(self, name: str, scopes: list[dict[str, Cell]], port: str = "") -> Cell:
        for scope in scopes:
            if cell := scope.get(name):
                cell.source.used = True
                return cell
        # A DataLoader's queue lives in the process that built the program, and is not declared.
        if name != EMPTY_NAME and port != "blocking_queue":
            raise MalformedError(f"an op uses {name!r}, which the program does not declare")
        return Cell(name, source=VarSource(-1, Declared(None, None, "none")))

    def _read(self, cell: Cell) -> Value:
        if (value := self.current.get(cell)) is None:
            value = self._write(cell)
            if value.form != "none":
                self.inputs.append(value)
        return value

    def _write(self, cell: Cell) -> Value:
        dtype, shape, form, lod_level, _ = cell.source.type
        value = self.current[cell] = Value(cell, dtype, shape, form, lod_level)
        return value

    def _ports(
        self,
        ports: list[Any],
        renames: Mapping[str, str],
        scopes: list[dict[str, Cell]],
        access: Callable[[Cell], Value],
    ) -> Ports:
        found: Ports = {}
        for port in ports:
            if count := len(names := port.arguments):
                self.budget.spend_values(count)
                parameter = port.parameter
                # The IR keeps "@" for the attributes that name variables.
                if (key := renames.get(parameter) or _text(parameter)) in found or key[:1] == "@":
                    raise MalformedError(f"an op's port {parameter!r} is repeated or misnamed")
                values = found[key] = []
                for name in names[:]:
                    values.append(access(self._find(name, scopes, parameter)))
        return found

    def _op(self, data: Bytes, scopes: list[dict[str, Cell]], depth: int) -> Op:
        message = parse_op(data, self.budget)
        # Slices, since protobuf ends a loop over a field by raising, which costs more than a copy.
        saved, reads, writes = message.attrs[:], message.inputs[:], message.outputs[:]
        self.budget.spend(attributes=len(saved) + len(reads) + len(writes))
        # Shared strings keep a long program small, and every pass over it quick.
        op_type = intern(_text(message.type))
        if not op_type:
            raise MalformedError("an op has no type")
        known = None if op_type in CONTROL_FLOW else op_tables.desc_signature(op_type)
        attrs, references = attributes.decode(saved, known.attrs if known else {})
        scope = intern(str(attrs.pop("op_namescope", "")))
        source = OpSource(data, attrs.copy())
        indices = referenced_blocks(references) if references else []
        if op_type in CONTROL_FLOW:
            op = self._control_flow(message, indices, scopes, depth, source)
            op.attrs, op.scope = attrs, scope
            return op
        is_interface = op_type in ("feed", "fetch")
        if is_interface:
            reads, writes = self._without_holder(op_type, reads, writes, scopes)
        inputs = self._ports(reads, known.inputs if known else {}, scopes, self._read)
        for attr in references:
            if names := [attr.var_name] if attr.type == attributes.VAR else attr.vars_name:
                inputs[f"@{attr.name}"] = [self._read(self._find(name, scopes)) for name in names]
        blocks = [self._block(index, scopes, depth + 1) for index in indices] if indices else ()
        outputs = self._ports(writes, known.outputs if known else {}, scopes, self._write)
        kind = known.kind if known else unknown_kind(op_type)
        op = Op(kind, op_type, inputs, outputs, attrs, scope, blocks, source)
        if is_interface:
            _check_interface(op)
        elif not blocks:
            source.signature = signature(op)
        return op

    def _without_holder(
        self, op_type: str, reads: list[Any], writes: list[Any], scopes: list[dict[str, Cell]]
    ) -> tuple[list[Any], list[Any]]:
        """Leaves out the list that feed ops read and fetch ops fill, which PIR does not have."""
        ports = reads if op_type == "feed" else writes
        names = list(islice((name for port in ports for name in port.arguments), 2))
        if [self._find(name, scopes).source.type.form for name in names] != ["other"]:
            raise _not_joined(op_type)
        return ([], writes) if op_type == "feed" else (reads, [])

    def _control_flow(
        self,
        message: Any,
        indices: list[int],
        scopes: list[dict[str, Cell]],
        depth: int,
        source: OpSource,
    ) -> Op:
        kind, cond_port, _ = CONTROL_FLOW[message.type]
        names = [
            n for port in message.inputs if port.parameter == cond_port for n in port.arguments
        ]
        if len(indices) != 1 or not names:
            raise MalformedError(f"a {message.type} op lacks its block or its condition")
        inputs = {"cond": [self._read(self._find(name, scopes)) for name in names]}
        block = self._block(indices[0], scopes, depth + 1)

        def is_outer(cell: Cell) -> bool:
            return any(scope.get(cell.name) is cell for scope in scopes)

        ops = list(block.walk())
        written = {v.cell: None for op in ops for v in op.results() if is_outer(v.cell)}
        read = {v: None for op in ops for v in op.operands() if is_outer(v.cell)}
        source.captured = ({value.name for value in read}, {cell.name for cell in written})
        if kind == "while":
            inside = {v for op in ops for v in op.results()}
            inside.update(arg for op in ops for inner in op.blocks for arg in inner.args)
            # What the block reads of a cell that it also writes differs from turn to turn.
            entering = {v: v.again() for v in read if v.cell in written and v not in inside}
            inputs["x"], block.args = list(entering), list(entering.values())
            for op in ops:
                op.replace_operands(lambda value: entering.get(value, value))
        outputs = {"out": [self._write(cell) for cell in written]}
        return Op(kind, message.type, inputs, outputs, blocks=[block], source=source)


def _declared(name: str, var_type: Any) -> Declared:
    form = FORMS.get(var_type.type)
    if form is None:
        return Declared(None, None, "other", code=var_type.type)
    tensor = tensor_of(var_type)
    if len(tensor.dims) > RANK:
        raise MalformedError(f"{name!r} has more than {RANK} dimensions")
    dtype = DTYPES.get(tensor.data_type) if tensor.HasField("data_type") else None
    return Declared(dtype, tuple(tensor.dims), form, var_type.lod_tensor.lod_level, var_type.type)


def referenced_blocks(attrs: Any) -> list[int]:
    indices = []
    for attr in attrs:
        if attr.type == attributes.BLOCK:
            indices.append(attr.block_idx)
        elif attr.type == attributes.BLOCKS:
            indices.extend(attr.blocks_idx)
    return indices


def unknown_kind(op_type: str) -> str:
    """An unknown op's kind, which must not be taken for a known op of the other format."""
    return f"desc.{op_type}" if op_tables.spec(op_type) else op_type


def _check_interface(op: Op) -> None:
    sizes = [{port: len(values) for port, values in p.items()} for p in (op.inputs, op.outputs)]
    if sizes != ([{}, {"out": 1}] if op.type == "feed" else [{"x": 1}, {}]):
        raise _not_joined(op.type)


def _not_joined(op_type: str) -> MalformedError:
    return MalformedError(f"a {op_type} op does not join one tensor to the {op_type} list")


def _text(value: str | bytes) -> str:
    if isinstance(value, bytes):
        raise MalformedError("a name in it is not UTF-8")
    return value
