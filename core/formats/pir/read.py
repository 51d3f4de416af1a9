"""PIR JSON to the IR.

Ops that only declare, name, pack or unpack values are folded away, so that parameters, lists and
stored results look as they do in ProgramDesc. They are remembered as `Folded` for the writer.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from ... import ops as op_tables
from ...ir.model import Block, Cell, Op, Ports, Program, Value
from ..limits import JSON_ITEMS, Budget, MalformedError, too_large
from .json_types import VECTOR, Json, decode_attr, result_flags, typed_value

STORES = {"0.set_parameter": "parameter_name", "0.shadow_output": "output_name"}
DECLARATIONS = ("p", "0.parameter", "1.data")
CONTROL_FLOW = ("1.while", "1.if")


@dataclass(eq=False, slots=True)
class ValueSource:
    id: int | None
    type: Json


@dataclass(eq=False, slots=True)
class Folded:
    json: Json
    subject: ValueSource | None = None


@dataclass(eq=False, slots=True)
class OpSource:
    json: Json
    attrs: dict[str, Any]
    # The port of each operand and result in the file, and whether it is a list.
    inputs: list[tuple[str, bool]]
    outputs: list[tuple[str, bool]]


@dataclass(eq=False, slots=True)
class BlockSource:
    json: Json
    region: Json
    sequence: list[Folded | OpSource] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class ProgramSource:
    document: Json
    last_id: int
    used_ids: set[int]
    ascii_only: bool
    trailer: bytes


def read_pir(data: bytes) -> Program:
    Budget().spend(ops=data.count(b'"I":'))
    if sum(map(data.count, b"{[,")) > JSON_ITEMS:
        raise too_large("JSON items", JSON_ITEMS)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise MalformedError("its JSON does not parse") from error
    try:
        if document["base_code"]["magic"] != "pir":
            raise MalformedError("it is JSON, but not a PIR program")
        reader = _Reader()
        (region,) = document["program"]["regions"]
        body = reader.block(region, 0)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise MalformedError("it is JSON, but not laid out as a PIR program") from error
    last_id = max(map(abs, reader.seen), default=0)
    trailer = data[len(data.rstrip()) :]
    source = ProgramSource(document, last_id, reader.used, data.isascii(), trailer)
    return Program("pir", body, reader.inputs, source)


class _Reader:
    def __init__(self) -> None:
        self.budget = Budget()
        self.visible: dict[int, Value | list[Value]] = {}
        self.seen: set[int] = set()
        self.used: set[int] = set()
        self.inputs: list[Value] = []
        self.declared: dict[str, Value] = {}
        self.has_feeds = False

    def block(self, region: Json, depth: int) -> Block:
        self.budget.spend(blocks=1, depth=depth)
        if not region["blocks"]:
            return Block(source=BlockSource({}, region))
        (block_json,) = region["blocks"]
        self.budget.spend(ops=len(block_json["ops"]))
        outer_count = len(self.visible)
        args = [self._single(self._define(arg["#"], arg["TT"])) for arg in block_json["args"]]
        source = BlockSource(block_json, region)
        block = Block(args=args, source=source)
        for op_json in block_json["ops"]:
            if folded := self._fold(op_json):
                source.sequence.append(folded)
            else:
                block.ops.append(self._op(op_json, depth))
                source.sequence.append(block.ops[-1].source)
        while len(self.visible) > outer_count:
            self.visible.popitem()
        return block

    def _bind(self, number: int, meaning: Value | list[Value]) -> None:
        if type(number) is not int or number == 0 or number in self.seen:
            raise MalformedError(f"value {number!r} is defined twice, or is no number")
        self.budget.spend(values=len(meaning) if isinstance(meaning, list) else 1)
        self.seen.add(number)
        self.visible[number] = meaning

    def _define(self, number: int, type_json: Json) -> Value | list[Value]:
        meaning: Value | list[Value]
        if type_json["#"] == VECTOR:
            members = enumerate(type_json["D"])
            meaning = [_new_value(f"%{number}.{n}", None, member) for n, member in members]
        else:
            meaning = _new_value(f"%{number}", number, type_json)
        self._bind(number, meaning)
        return meaning

    def _use(self, operand: Json) -> Value | list[Value] | None:
        number = operand["%"]
        if number == 0:
            return None
        if number not in self.visible:
            raise MalformedError(f"an op uses value {number!r}, which is not defined before it")
        meaning = self.visible[number]
        self.budget.spend(values=len(meaning) if isinstance(meaning, list) else 1)
        self.used.add(number)
        return meaning

    def _single(self, meaning: Value | list[Value] | None) -> Value:
        if not isinstance(meaning, Value):
            raise MalformedError("a list of tensors, or nothing, stands where a tensor must")
        return meaning

    def _fold(self, op: Json) -> Folded | None:
        name = op["#"]
        if name in DECLARATIONS:
            return self._declare(op)
        if name == "0.combine":
            (result,) = op["O"]
            self._bind(result["%"], [self._member(self._use(operand)) for operand in op["I"]])
            return Folded(op)
        if name in ("0.split", "0.slice"):
            (operand,) = op["I"]
            members = self._use(operand)
            if not isinstance(members, list):
                raise MalformedError("an op unpacks what is not a list")
            for result, member in zip(op["O"], unpacked(op, members), strict=True):
                typed_value(member.cell, result["TT"])
                self._bind(result["%"], member)
            return Folded(op)
        return self._store(op) if name in STORES else None

    def _member(self, meaning: Value | list[Value] | None) -> Value:
        return Value(Cell("none"), None, form="none") if meaning is None else self._single(meaning)

    def _declare(self, op: Json) -> Folded:
        if op["#"] == "p":
            result, name, persistable = op["O"], op["A"][3], bool(op["OA"][0])
        else:
            (result,) = op["O"]
            name = attributes(op)["name" if op["#"] == "1.data" else "parameter_name"]
            persistable = any(result_flags(op, "persistable") or [op["#"] != "1.data"])
        if not isinstance(name, str):
            raise MalformedError("a parameter or a feed has no name")
        value = self._single(self._define(result["%"], result["TT"]))
        if persistable and name in self.declared:
            value.cell = self.declared[name].cell
        else:
            value.cell = Cell(name, persistable, op["#"] != "1.data")
            self.declared[name] = value
        self.inputs.append(value)
        self.has_feeds |= not (persistable or value.cell.is_parameter)
        return Folded(op, value.source)

    def _store(self, op: Json) -> Folded | None:
        """Folds an op that keeps a result for later runs, as startup programs do."""
        (operand,) = op["I"]
        value = self._single(self._use(operand))
        is_parameter = op["#"] == "0.set_parameter"
        if not value.name.startswith("%") or (self.has_feeds and not is_parameter):
            return None
        value.cell.name = str(attributes(op)[STORES[op["#"]]])
        value.cell.persistable, value.cell.is_parameter = True, is_parameter
        return Folded(op, value.source)

    def _op(self, op: Json, depth: int) -> Op:
        dialect, _, op_type = op["#"].partition(".")
        known = op_tables.pir_signature(op_type) if dialect == "1" else None
        if known and len(known.inputs) != len(op["I"]):
            known = None  # another release's layout: its operands cannot be named
        kind = known.kind if known else unknown_kind(op["#"])
        attrs = attributes(op)
        scope = str(attrs.pop("struct_name", ""))
        source = OpSource(op, dict(attrs), [], [])
        structural = op["#"] in (*CONTROL_FLOW, "2.yield", *STORES)
        inputs: Ports = {}
        for position, operand in enumerate(op["I"]):
            meaning = self._use(operand)
            if structural:
                port = "cond" if position == 0 and op["#"] in CONTROL_FLOW else "x"
                meaning = self._member(meaning)
            else:
                port = _port_name(known.inputs if known else (), position)
            _attach(inputs, source.inputs, port, meaning)
        blocks = [self.block(region, depth + 1) for region in op.get("regions", ())]
        if structural:
            kind = op_type
        if op["#"] in CONTROL_FLOW and not (blocks and "cond" in inputs):
            raise MalformedError(f"a {kind} op lacks its block or its condition")
        outputs: Ports = {}
        for position, result in enumerate(op["O"]):
            meaning = self._define(result["%"], result["TT"])
            if structural:
                port, meaning = "out", self._single(meaning)
            else:
                port = _port_name(known.outputs if known else (), position)
            is_absent = isinstance(meaning, Value) and meaning.form == "none" and not structural
            _attach(outputs, source.outputs, port, None if is_absent else meaning)
        for output, operand_port in known.inplace.items() if known else ():
            pairs = zip(outputs.get(output, ()), inputs.get(operand_port, ()), strict=False)
            for result_value, operand_value in pairs:
                result_value.cell = operand_value.cell
        if kind == "feed":
            outputs["out"][0].cell.name = str(attrs["name"])
            self.has_feeds = True
        result_flags(op, "persistable")
        return Op(kind, op_type or op["#"], inputs, outputs, attrs, scope, blocks, source)


def attributes(op: Json) -> dict[str, Any]:
    found = {attr["N"]: decode_attr(attr["AT"]) for attr in op["A"] if isinstance(attr["N"], str)}
    if len(found) < len(op["A"]):
        raise MalformedError("an attribute is repeated, or has no name")
    return found


def unpacked(op: Json, members: list[Value]) -> list[Value]:
    """The members of a list that a builtin `split` or `slice` gives numbers of their own."""
    return members if op["#"] == "0.split" else [members[attributes(op)["index"]]]


def unknown_kind(name: str) -> str:
    """An unknown op's kind, which must not be taken for a known op of another dialect."""
    op_type = name.partition(".")[2] or name
    return f"pir.{name}" if op_type in op_tables.known_names() else op_type


def _new_value(name: str, number: int | None, type_json: Json) -> Value:
    value = typed_value(Cell(name), type_json)
    value.source = ValueSource(number, type_json)
    return value


def _port_name(ports: tuple[op_tables.Port, ...], position: int) -> str:
    return ports[position].name if position < len(ports) else f"_{position}"


def _attach(
    ports: Ports, layout: list[tuple[str, bool]], port: str, meaning: Value | list[Value] | None
) -> None:
    layout.append((port, isinstance(meaning, list)))
    if meaning is not None:
        ports.setdefault(port, []).extend(meaning if isinstance(meaning, list) else [meaning])
