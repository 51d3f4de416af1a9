"""The IR to ProgramDesc bytes. Whatever is unchanged is copied from the message that was read."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ... import ops as op_tables
from ...ir.dtypes import FP32
from ...ir.model import Block, Cell, Form, Op, Ports, Program, Value
from . import attributes
from .low_weights import stored_weights
from .messages import (
    DENSE,
    DTYPE_CODES,
    FEED_LIST,
    FETCH_LIST,
    FORM_CODES,
    RAW,
    STEP_SCOPES,
    OpDesc,
    ProgramDesc,
    VarType,
    tensor_of,
)
from .op_bytes import Bytes, join_ops
from .read import (
    CONTROL_FLOW,
    OpSource,
    ProgramSource,
    VarSource,
    referenced_blocks,
    signature,
)


def write_desc(program: Program) -> list[Bytes]:
    return _Writer(program).write()


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.source: ProgramSource | None = program.source
        self.message = ProgramDesc()
        self.index: dict[Block, int] = {}
        self.homes: dict[Cell, int] = {}
        self.types: dict[Cell, Value] = {}
        self.feeds = {value.cell for value in program.feeds()}
        # Variables that only ProgramDesc needs, which the IR leaves out: name and VarType.
        self.plumbing: dict[str, int] = {}
        declared = self.source.declared if self.source else []
        self.originals = {cell.source for cells in declared for cell in cells}
        # The cells that the source declares, as far as they have been seen.
        self.declared: set[Cell] = set()

    def write(self) -> list[Bytes]:
        if self.source:
            self.message.CopyFrom(self.source.outline)
        else:
            self.message.blocks.add(idx=0, parent_idx=-1)
            self.message.version.version = 0
        self.index[self.program.body] = 0
        for value in self.program.inputs:
            self._note(value, 0)
        self._survey(self.program.body)
        for weight, _ in stored_weights(self.program):
            self.types[weight.cell] = weight.like(weight.cell, FP32)
        ops = {index: list(map(self._op, block.ops)) for block, index in self.index.items()}
        self._declare()
        return join_ops(self.message, ops | (self.source.unreached if self.source else {}))

    def _survey(self, block: Block) -> None:
        """Numbers the blocks, and finds the one that must declare each cell."""
        index = self.index[block]
        for op in block.ops:
            for values in (*op.inputs.values(), *op.outputs.values()):
                for value in values:
                    if value.cell not in self.declared:
                        self._note(value, index)
            for inner in op.blocks:
                if self.source and inner.source in self.source.reached:
                    self.index[inner] = inner.source
                else:
                    self.index[inner] = len(self.message.blocks)
                    self.message.blocks.add(idx=self.index[inner], parent_idx=index)
                self._survey(inner)

    def _note(self, value: Value, index: int) -> None:
        cell = value.cell
        if value.form == "none":
            return
        self.types.setdefault(cell, value)
        if cell.source in self.originals:
            self.declared.add(cell)
            self.homes[cell] = cell.source.block
            return
        home = 0 if cell.persistable else self.homes.get(cell, index)
        while home != index:  # a block's parent has a smaller index
            home, index = min(home, index), self.message.blocks[max(home, index)].parent_idx
        self.homes[cell] = home

    def _op(self, op: Op) -> Bytes:
        source: OpSource | None = op.source
        if source and op.attrs == source.attrs and signature(op) == source.signature:
            return source.data
        message = OpDesc.FromString(source.data if source else b"")
        message.type = op.type
        known = None if op.type in CONTROL_FLOW else op_tables.desc_signature(op.type)
        if op.type in CONTROL_FLOW:
            self._control_flow(op, message)
        elif op.kind == "feed":
            _set_port(message.outputs, "Out", [value.name for value in op.results()])
            self._plumb(op, message.inputs, "X", "feed", FEED_LIST)
        elif op.kind == "fetch":
            _set_port(message.inputs, "X", [value.name for value in op.operands()])
            self._plumb(op, message.outputs, "Out", "fetch", FETCH_LIST)
        else:
            _set_ports(message.inputs, op.inputs, known.inputs if known else {})
            _set_ports(message.outputs, op.outputs, known.outputs if known else {})
        if source is None or op.attrs != source.attrs:
            _set_attrs(message, op, source.attrs if source else {}, known)
        if source is None:
            attributes.encode(message, "op_namescope", op.scope or "/")
        indices = [self.index[block] for block in op.blocks]
        if indices and indices != referenced_blocks(message.attrs):
            if op.type == "listen_and_serv":
                attributes.encode(message, "optimize_blocks", indices, attributes.BLOCKS)
            else:
                attributes.encode(message, "sub_block", indices[0], attributes.BLOCK)
        return bytes(message.SerializeToString())

    def _plumb(self, op: Op, ports: Any, port: str, name: str, var_type: int) -> None:
        if op.source is None or self.source is None:
            _set_port(ports, port, [name])
            self.plumbing[name] = var_type

    def _control_flow(self, op: Op, message: Any) -> None:
        _, cond_port, read_port = CONTROL_FLOW[op.type]
        block = op.blocks[0]
        inside = {self.index[b] for inner in block.walk() for b in inner.blocks}
        inside.add(self.index[block])

        def outer(values: list[Value]) -> list[str]:
            return [v.name for v in values if v.form != "none" and self.homes[v.cell] not in inside]

        read = outer([value for inner in block.walk() for value in inner.operands()])
        written = outer([value for inner in block.walk() for value in inner.results()])
        was_read, was_written = op.source.captured if op.source else (set(), set())
        _set_port(message.inputs, cond_port, [value.name for value in op.inputs["cond"]])
        _amend_port(message.inputs, read_port, was_read, read)
        _amend_port(message.outputs, "Out", was_written, written)
        scopes = f"ampify.scopes.{self.index[block]}"
        scope_port = "StepScopes" if op.kind == "while" else "Scope"
        self._plumb(op, message.outputs, scope_port, scopes, STEP_SCOPES)
        if op.source is None and op.kind == "if":
            attributes.encode(message, "is_scalar_condition", True)

    def _declare(self) -> None:
        live = {cell.source: cell for cell in self.types if cell in self.declared}
        added = {
            cell: home for cell, home in self.homes.items() if live.get(cell.source) is not cell
        }
        in_use = {(cell.name, home) for cell, home in self.homes.items()}
        for index, cells in enumerate(self.source.declared if self.source else []):
            variables = self.message.blocks[index].vars
            unused = []
            for position, (original, var) in enumerate(zip(cells, variables[:], strict=True)):
                if cell := live.get(original.source):
                    self._update_var(var, cell)
                else:
                    unused.append((position, original))
            for position, original in reversed(unused):
                if _is_gone(original) or (original.name, index) in in_use:
                    del variables[position]
        for cell, home in added.items():
            self._add_var(self.message.blocks[home].vars.add(name=cell.name), cell)
        top = self.message.blocks[0].vars
        if self.plumbing:
            present = {var.name for var in top}
            for name, var_type in self.plumbing.items():
                if name not in present:
                    top.add(name=name, persistable=var_type != STEP_SCOPES).type.type = var_type

    def _update_var(self, var: Any, cell: Cell) -> None:
        source: VarSource = cell.source
        value, old = self.types[cell], source.type
        if cell.name != source.name:
            var.name = cell.name
        if (cell.persistable, cell.is_parameter) != (source.persistable, source.is_parameter):
            _set_flags(var, cell)
        if value.form == "other":
            return
        if (value.dtype, value.shape, value.form) != (old.dtype, old.shape, old.form):
            _set_type(var, value)

    def _add_var(self, var: Any, cell: Cell) -> None:
        _set_flags(var, cell)
        if cell in self.feeds:
            var.need_check_feed = True
        if (value := self.types[cell]).form == "other":
            var.type.type = cell.source.type.code if cell.source else RAW
        else:
            _set_type(var, value)


def _set_flags(var: Any, cell: Cell) -> None:
    if var.persistable != cell.persistable:
        var.persistable = cell.persistable
    if var.is_parameter != cell.is_parameter:
        var.is_parameter = cell.is_parameter


def _set_type(var: Any, value: Value) -> None:
    var.type.CopyFrom(_var_type(value.dtype, value.shape, value.form, value.lod_level))


@lru_cache(maxsize=1024)
def _var_type(dtype: str | None, shape: tuple[int, ...] | None, form: Form, lod_level: int) -> Any:
    var_type = VarType(type=FORM_CODES[form])
    tensor = tensor_of(var_type)
    tensor.data_type = DTYPE_CODES[dtype or FP32]
    tensor.dims.extend(shape or ())
    if var_type.type == DENSE:
        var_type.lod_tensor.lod_level = lod_level
    return var_type


def _is_gone(cell: Cell) -> bool:
    """Whether a declared tensor that the IR no longer has was ever in it."""
    is_tensor = cell.source.type.form in FORM_CODES
    return is_tensor and (cell.source.used or cell.source.persistable)


def _set_ports(ports: Any, values: Ports, renames: Mapping[str, str]) -> None:
    pending = {port: given for port, given in values.items() if not port.startswith("@")}
    for port in ports:
        parameter = port.parameter
        names = [value.name for value in pending.pop(renames.get(parameter, parameter), ())]
        if port.arguments != names:
            port.arguments[:] = names
    if pending:
        native = {ours: theirs for theirs, ours in renames.items()}
        for name, given in pending.items():
            ports.add(parameter=native.get(name, name), arguments=[value.name for value in given])


def _set_port(ports: Any, parameter: str, names: list[str]) -> None:
    port = next((p for p in ports if p.parameter == parameter), None)
    (port or ports.add(parameter=parameter)).arguments[:] = names


def _amend_port(ports: Any, parameter: str, before: set[str], after: list[str]) -> None:
    """Follows a change in what a block touches. Paddle's own lists hold more, which stays."""
    listed = [name for port in ports if port.parameter == parameter for name in port.arguments]
    now = dict.fromkeys(after)
    if now.keys() != before or not any(port.parameter == parameter for port in ports):
        kept = [name for name in listed if name in now or name not in before]
        new = [name for name in now if name not in before]
        _set_port(ports, parameter, list(dict.fromkeys(kept + new)))


def _set_attrs(
    message: Any, op: Op, before: dict[str, Any], known: op_tables.DescSignature | None
) -> None:
    native = {ours: theirs for theirs, ours in known.attrs.items()} if known else {}
    # A gradient op has the attributes of its forward op.
    typed = op_tables.desc_signature(op.type.removesuffix("_grad")) or known
    types = {"op_role_var": attributes.STRINGS, **(typed.attr_types if typed else {})}
    for name, value in op.attrs.items():
        if name not in before or (before[name] is not value and before[name] != value):
            name = native.get(name, name)
            attributes.encode(message, name, value, types.get(name))
    removed = {native.get(name, name) for name in before if name not in op.attrs}
    for position in reversed(range(len(message.attrs) if removed else 0)):
        if message.attrs[position].name in removed:
            del message.attrs[position]
