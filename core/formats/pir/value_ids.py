"""Numbers PIR values while writing, and emits the ops that declare, pack and store them."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...ir.model import Cell, Op, Program, Value
from .json_types import (
    ANY_PLACE,
    CPU_PLACE,
    NULL,
    VECTOR,
    Json,
    decode_attr,
    encode_attr,
    named,
    tag_in_file,
    type_of,
)
from .read import DECLARATIONS, STORES, Folded, ProgramSource, unpacked

Meaning = Value | list[Value]


def absent() -> Value:
    return Value(Cell(""), None, form="none")


def plain_op(name: str, attrs: list[Json], operands: list[int], results: list[Json]) -> Json:
    flags = [named("stop_gradient", "0.a_array", (True,) * len(results))] if results else []
    return {"#": name, "A": attrs, "I": [{"%": n} for n in operands], "O": results, "OA": flags}


def scope_of(owner: Op) -> list[Json]:
    """The name scope for an op that spells out part of `owner`, so that both count as added."""
    return [named("struct_name", "0.a_str", owner.scope)] if owner.added else []


def with_attrs(attrs: list[Json], changes: dict[str, Any]) -> list[Json]:
    """`attrs` with new values for some of them, each in the type that it had."""
    return [
        {**attr, "AT": encode_attr(tag_in_file(attr["AT"]), changes[attr["N"]])}
        if attr["N"] in changes and changes[attr["N"]] != decode_attr(attr["AT"])
        else attr
        for attr in attrs
    ]


class Values:
    """Values keep the numbers that they were read with wherever they can."""

    def __init__(self, program: Program) -> None:
        source: ProgramSource | None = program.source
        self.keeps_numbers = source is not None
        self.last = source.last_id if source else 0
        self.was_used = source.used_ids if source else set()
        self.inputs = {value.source or value: value for value in program.inputs}
        self.taken: set[int] = set()
        self.used: set[int] = set()
        self.meanings: dict[int, Meaning] = {}
        self.numbers: dict[Value, int] = {}
        self.lists: dict[Value, int] = {}
        self.first: dict[Cell, int] = {}
        self.stored: set[Cell] = set()
        self.top: list[Json] = []
        self.ops = self.top
        self._declared: dict[Value, int] = {}
        self._feeds = deque(value for value in program.inputs if _is_feed(value))
        read = program.body.source.sequence if program.body.source else ()
        self._as_read = {
            folded.subject: folded.json
            for folded in read
            if isinstance(folded, Folded) and folded.json["#"] in DECLARATIONS
        }
        self._input_of = {value.cell: value for value in reversed(program.inputs)}

    @contextmanager
    def nested(self) -> Iterator[list[Json]]:
        """Collects a region's ops, and forgets its values afterwards."""
        outer, self.ops = self.ops, []
        tables: list[dict[Any, Any]] = [self.meanings, self.numbers, self.lists, self.first]
        sizes = [len(table) for table in tables]
        yield self.ops
        for table, size in zip(tables, sizes, strict=True):
            while len(table) > size:
                table.popitem()
        self.ops = outer

    def number(self, wanted: int | None = None, sign: int = 1) -> int:
        if not (self.keeps_numbers and wanted and wanted not in self.taken):
            self.last += 1
            wanted = sign * self.last
        self.taken.add(wanted)
        return wanted

    def define(self, meaning: Meaning, original: Json | None = None, key: str = "%") -> Json:
        """A result, or with the key "#" a block argument, that stands for `meaning`."""
        number = self.number(original[key] if original else None, -1 if key == "#" else 1)
        self.meanings[number] = meaning
        if isinstance(meaning, Value):
            self.numbers.setdefault(meaning, number)
            self.first.setdefault(meaning.cell, number)
        else:
            for member in meaning:
                self.lists.setdefault(member, number)
        return {**(original or {}), key: number, "TT": _type(meaning, original)}

    def use(self, meaning: Meaning, original: int = 0) -> int:
        """The operand for `meaning`: the one in the file if that still means the same."""
        if self.meanings.get(original) != meaning:
            original = self._single(meaning) if isinstance(meaning, Value) else self._pack(meaning)
        self.used.add(original)
        return original

    def storage(self, cell: Cell) -> int | None:
        """The value that already holds `cell`, if one does."""
        if cell in self._input_of:
            return self.use(self._input_of[cell])
        return self.first.get(cell)

    def constant(self, number: Any, kind: str, owner: Op) -> int:
        """The operand for an attribute that PIR takes as a tensor."""
        place = named("place", "1.a_place", CPU_PLACE)
        if kind == "intarray":
            name, value = "1.full_int_array", Value(Cell(""), "int64", (len(number),))
            attrs = [named("value", "0.a_array:0.a_i64", number)]
        else:
            dtype = "float32" if isinstance(number, float) else "int64"
            name, value = "1.full", Value(Cell(""), dtype, (1,))
            attrs = [named("shape", "1.a_intarray", (1,)), named("value", "0.a_f64", number)]
        attrs += [named("dtype", "1.a_dtype", value.dtype), place, *scope_of(owner)]
        self.ops.append(plain_op(name, attrs, [], [self.define(value)]))
        return self.use(value)

    def replay(self, folded: Folded) -> None:
        """Emits an op that the reader folded away, if what it refers to is still there."""
        op = folded.json
        if op["#"] in DECLARATIONS:
            value = self.inputs.get(folded.subject) if folded.subject else None
            if value is not None and value not in self._declared:
                self._declare(value, self.ops, op)
            return
        operands = [self.meanings.get(operand["%"]) for operand in op["I"]]
        if op["#"] == "0.combine":
            members = [member for member in operands if isinstance(member, Value)]
            if len(members) == len(operands):
                self.ops.append({**op, "O": [self.define(members, op["O"][0])]})
        elif isinstance(operands[0], list) and op["#"] not in STORES:
            pairs = zip(unpacked(op, operands[0]), op["O"], strict=False)
            self.used.add(op["I"][0]["%"])
            # A gradient that nothing needs is unpacked without a type.
            results = [self.define(absent() if r["TT"] == NULL else m, r) for m, r in pairs]
            self.ops.append({**op, "O": results})
        elif isinstance(operands[0], Value) and op["#"] in STORES:
            cell = operands[0].cell
            if cell.persistable and cell not in self.stored:
                self.stored.add(cell)
                self.ops.append({**op, "A": with_attrs(op["A"], {STORES[op["#"]]: cell.name})})

    def finish(self, results: list[Value]) -> None:
        """Declares the inputs that nothing read, and stores the results that must persist."""
        for value in self.inputs.values():
            if value not in self._declared:
                self._declare(value, self.top)
        for value in results:
            cell = value.cell
            if cell.persistable and cell not in self.stored and cell not in self._input_of:
                self.stored.add(cell)
                name = "0.set_parameter" if cell.is_parameter else "0.shadow_output"
                attrs = [named(STORES[name], "0.a_str", cell.name)]
                self.ops.append(plain_op(name, attrs, [self.use(value)], []))

    def is_orphan(self, op: Json) -> bool:
        """Whether this op packs a list that has lost its readers."""
        if op["#"] != "0.combine":
            return False
        return op["O"][0]["%"] in self.was_used and op["O"][0]["%"] not in self.used

    def _single(self, value: Value) -> int:
        if value.form == "none" and value not in self.numbers:
            return 0
        if value in self._declared:
            return self._declared[value]
        if value not in self.numbers and value in self.lists:
            members = self.meanings[self.lists[value]]
            assert isinstance(members, list)
            results = [self.define(member) for member in members]
            self.ops.append(plain_op("0.split", [], [self.lists[value]], results))
        if value in self.numbers:
            return self.numbers[value]
        if self.inputs.get(value.source or value) is value:
            return self._declare(value, self.top)
        # A value that a branch wrote is seen outside it through its cell.
        number = self.storage(value.cell)
        if number is None:
            raise ValueError(f"{value.name} is read before it is defined")
        return number

    def _pack(self, members: list[Value]) -> int:
        operands = [self.use(member) for member in members]
        result = self.define(members)
        self.ops.append(plain_op("0.combine", [], operands, [result]))
        return int(result["%"])

    def _declare(self, value: Value, ops: list[Json], original: Json | None = None) -> int:
        """Callers feed by the order of the declarations, so no feed overtakes another."""
        if _is_feed(value):
            while (earlier := self._feeds.popleft()) is not value:
                self._declaration(earlier, self.top, self._as_read.get(earlier.source))
            original = original or self._as_read.get(value.source)
        return self._declaration(value, ops, original)

    def _declaration(self, value: Value, ops: list[Json], original: Json | None) -> int:
        # Paddle crashes on SelectedRows that are declared as data.
        is_parameter = value.cell.is_parameter or value.form == "rows"
        is_compact = original["#"] == "p" if original else is_parameter
        old_result = None if original is None else original["O"] if is_compact else original["O"][0]
        result = self.define(value, old_result)
        if is_compact:
            op = original or {
                "#": "p",
                "A": [0, 1, 1, ""],
                "DA": [],
                "O": {},
                "OA": [1, 0, 1],
                "QA": [],
            }
            op = {**op, "A": [*op["A"][:3], value.name, *op["A"][4:]], "O": result}
        elif original:
            changes = {"name": value.name, "parameter_name": value.name}
            if result["TT"] != original["O"][0]["TT"]:
                changes |= {"dtype": value.dtype, "shape": value.shape}  # type: ignore[dict-item]
            op = {**original, "A": with_attrs(original["A"], changes), "O": [result]}
        else:
            op = plain_op("1.data", _data_attrs(value), [], [result])
            if value.cell.persistable:
                op["OA"].insert(0, named("persistable", "0.a_array", (True,)))
        ops.append(op)
        self._declared[value] = result["%"]
        return int(result["%"])


def _is_feed(value: Value) -> bool:
    return not (value.cell.persistable or value.cell.is_parameter)


def _data_attrs(value: Value) -> list[Json]:
    return [
        named("name", "0.a_str", value.name),
        named("shape", "1.a_intarray", value.shape),
        named("dtype", "1.a_dtype", value.dtype),
        named("place", "1.a_place", ANY_PLACE),
    ]


def _type(meaning: Meaning, original: Json | None) -> Json:
    if isinstance(meaning, list):
        return {"#": VECTOR, "D": [_type(member, None) for member in meaning]}
    was = original["TT"] if original else meaning.source.type if meaning.source else None
    return type_of(meaning, was)
