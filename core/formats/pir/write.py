"""The IR to PIR JSON. Whatever is unchanged is copied from the document that was read."""

import json
from collections import defaultdict
from typing import Any

from ... import ops as op_tables
from ...ir.model import Block, Cell, Op, Ports, Program, Value
from .json_types import ANY_PLACE, NULL, Json, named, tag_of
from .read import DECLARATIONS, STORES, BlockSource, Folded, OpSource, ProgramSource
from .value_ids import Meaning, Values, absent, plain_op, scope_of, with_attrs

_NEW_DOCUMENT = {"base_code": {"magic": "pir", "trainable": True, "version": 4}, "program": {}}
_STRUCTURAL = ("while", "if", "yield", *(name[2:] for name in STORES))
_ON_ROWS = {
    "adam": "adam_dense_param_sparse_grad_",
    # Paddle's assign takes no SelectedRows, and by default this op multiplies by 1.
    "assign": "scale_sr",
    "clip_by_norm": "clip_by_norm_sr",
    "multiply": "multiply_sr",
    "scale": "scale_sr",
}


def write_pir(program: Program) -> bytes:
    source: ProgramSource | None = program.source
    document = source.document if source else _NEW_DOCUMENT
    region = _Writer(program).region(program.body, None)
    document = {**document, "program": {**document["program"], "regions": [region]}}
    ascii_only = source.ascii_only if source else True
    text = json.dumps(
        document, separators=(",", ":"), ensure_ascii=ascii_only, check_circular=False
    )
    return text.encode(errors="backslashreplace") + (source.trailer if source else b"")


class _Writer:
    def __init__(self, program: Program) -> None:
        self.values = Values(program)
        self.regions = 0

    def region(self, block: Block, owner: Op | None) -> Json:
        label, self.regions = self.regions, self.regions + 1
        source: BlockSource | None = block.source
        if source and not source.json and not block.ops:
            return source.region
        if owner is None:
            args, ops = self._contents(block), self.values.top
            self.values.finish([value for op in block.ops for value in op.results()])
        else:
            with self.values.nested() as ops:
                args = self._contents(block)
                if not source and not (block.ops and block.ops[-1].kind == "yield"):
                    cond = owner.inputs["cond"] if owner.kind == "while" else []
                    operands = [self.values.use(value) for value in cond]
                    ops.append(plain_op("2.yield", scope_of(owner), operands, []))
        ops = [op for op in ops if not self.values.is_orphan(op)]
        contents = {"#": f"block_{label}", **(source.json if source else {})}
        contents |= {"args": args, "ops": ops}
        return {"#": f"region_{label}", **(source.region if source else {}), "blocks": [contents]}

    def _contents(self, block: Block) -> list[Json]:
        """Emits the block's ops, and returns its arguments."""
        old_args = block.source.json.get("args", []) if block.source else []
        args = [
            self.values.define(arg, old_args[n] if n < len(old_args) else None, "#")
            for n, arg in enumerate(block.args)
        ]
        before, trailing = _folded_before(block)
        for op in block.ops:
            for folded in before.pop(op, ()):
                self.values.replay(folded)
            self._op(op)
        for folded in trailing:
            self.values.replay(folded)
        return args

    def _op(self, op: Op) -> None:
        source: OpSource | None = op.source
        op_type = type_for_operands(op)
        known = op_tables.pir_signature(op_type)
        if op.kind in _STRUCTURAL or (known and source and op.kind.startswith("pir.")):
            known = None
        original = source.json if source else plain_op(_dialect_name(op), [], [], [])
        is_known_anew = known and (source is None or original["#"] != f"1.{op_type}")
        if is_known_anew:
            original = {**original, "#": f"1.{op_type}"}
        operands = self._operands(op, known, original["I"])
        blocks = op.blocks
        if op.kind == "if" and len(blocks) == 1:
            blocks = [*blocks, Block()]
        regions = [self.region(block, op) for block in blocks]
        results, overwrites = self._results(op, known, original["O"])
        written = {**original, "A": _attrs(op, known), "I": operands, "O": results}
        if len(results) != len(original["O"]) or is_known_anew:
            written["OA"] = plain_op("", [], [], results)["OA"]
            if not overwrites and (flags := _stored_flags(op, results)):
                written["OA"].insert(0, named("persistable", "0.a_array", flags))
        if regions:
            written["regions"] = regions
        self.values.ops.append(written)
        for temporary, value, storage in overwrites:
            operand_numbers = [self.values.use(temporary), storage]
            stored = self.values.define(value)
            copy = plain_op("1.assign_out_", scope_of(op), operand_numbers, [stored])
            self.values.ops.append(copy)

    def _operands(
        self, op: Op, known: op_tables.PirSignature | None, old: list[Json]
    ) -> list[Json]:
        layout = _layout(op.inputs, op.source and op.source.inputs, known and known.inputs)
        operands = []
        for position, (port, meaning) in enumerate(layout):
            if meaning is not None:
                number = self.values.use(meaning, old[position]["%"] if position < len(old) else 0)
            elif known and (kind := _attribute_kind(known, port)) and not _was_absent(op, port):
                given = op.attrs.get(port, known.defaults.get(port))
                number = 0 if given is None else self.values.constant(given, kind, op)
            else:
                number = 0
            operands.append({"%": number})
        return operands

    def _results(
        self, op: Op, known: op_tables.PirSignature | None, old: list[Json]
    ) -> tuple[list[Json], list[tuple[Value, Value, int]]]:
        """The op's results, and those that must then be copied over a cell's earlier value."""
        outputs = op.outputs
        if op.kind == "fetch" and not outputs:
            outputs = {"out": [op.inputs["x"][0].like(Cell(""))]}
        overwrites = []

        def landing(port: str, value: Value) -> Value:
            if known and port in known.inplace:
                return value
            storage = self.values.storage(value.cell)
            if storage is None:
                return value
            overwrites.append((value.like(Cell("")), value, storage))
            return overwrites[-1][0]

        results = []
        layout = _layout(outputs, op.source and op.source.outputs, known and known.outputs)
        for position, (port, meaning) in enumerate(layout):
            original = old[position] if position < len(old) else None
            if meaning is None:
                results.append(self.values.define(absent(), original and {**original, "TT": NULL}))
            elif isinstance(meaning, list):
                results.append(self.values.define([landing(port, v) for v in meaning], original))
            else:
                results.append(self.values.define(landing(port, meaning), original))
        return results, overwrites


def type_for_operands(op: Op) -> str:
    """Where ProgramDesc has one op for dense tensors and for SelectedRows, PIR may have two."""
    if op.kind not in _ON_ROWS:
        return op.type
    if any(value.form == "rows" for value in op.operands()):
        return op.type if op.type.startswith(_ON_ROWS[op.kind]) else _ON_ROWS[op.kind]
    if op.type == _ON_ROWS[op.kind]:
        return op_tables.pir_name(op.kind) or op.type
    return op.type


def _stored_flags(op: Op, results: list[Json]) -> tuple[bool, ...]:
    """Without this flag, Paddle frees what a startup program stores as soon as it ends."""
    is_stored = len(results) == 1 and any(value.cell.persistable for value in op.results())
    return (True,) if is_stored else ()


def _dialect_name(op: Op) -> str:
    return f"{2 if op.kind == 'yield' else 0 if f'0.{op.kind}' in STORES else 1}.{op.type}"


def _attribute_kind(known: op_tables.PirSignature, name: str) -> str | None:
    """For an operand that stands for an attribute."""
    return next((port.attribute for port in known.inputs if port.name == name), None)


def _was_absent(op: Op, port: str) -> bool:
    return op.source is not None and port not in op.attrs


def _layout(
    ports: Ports, as_read: list[tuple[str, bool]] | None, signature: Any
) -> list[tuple[str, Meaning | None]]:
    """The values at each position. Without a signature, each value has a position of its own."""
    if signature and as_read is not None and ports.keys() <= dict(as_read).keys():
        return [(port, _meaning(ports.get(port), is_list)) for port, is_list in as_read]
    if as_read is not None and (signature or len(dict(as_read)) == len(as_read)):
        slots = list(as_read)
        if not ports.keys() <= dict(slots).keys():
            slots += [(port.name, port.variadic) for port in (signature or ())[len(slots) :]]
    elif signature is not None:
        slots = [(port.name, port.variadic) for port in signature]
    else:
        slots = []
    if signature is None and (ports.keys() <= {"cond", "x", "out"}):
        return [(port, value) for port, values in ports.items() for value in values] or [
            (port, None) for port, _ in slots
        ]
    if unplaced := ports.keys() - dict(slots).keys():
        raise ValueError(f"PIR has no place for the ports {sorted(unplaced)}")
    return [(port, _meaning(ports.get(port), is_list)) for port, is_list in slots]


def _meaning(values: list[Value] | None, is_list: bool) -> Meaning | None:
    if values is None:
        return None
    return values if is_list or len(values) != 1 else values[0]


def _attrs(op: Op, known: op_tables.PirSignature | None) -> list[Json]:
    source: OpSource | None = op.source
    if source and op.attrs == source.attrs:
        return list(source.json["A"])
    as_operands = {port.name for port in known.inputs if port.attribute} if known else set()
    values = {name: value for name, value in op.attrs.items() if name not in as_operands}
    tags = dict(known.attrs) if known else {}
    if source:
        kept = [a for a in source.json["A"] if a["N"] in op.attrs or a["N"] not in source.attrs]
        attrs = with_attrs(kept, values)
        values = {name: value for name, value in values.items() if name not in source.attrs}
    else:
        attrs = []
        values.pop("op_role", None)
        defaults = {"place": ANY_PLACE, **(known.defaults if known else {})}
        if missing := tags.keys() - values.keys() - defaults.keys():
            raise ValueError(f"{op.type} needs the attributes {sorted(missing)}")
        values = {name: defaults.get(name) for name in tags} | values
        if op.scope:
            values["struct_name"] = op.scope
    return attrs + [named(n, tags.get(n) or tag_of(v), v) for n, v in values.items()]


def _folded_before(block: Block) -> tuple[dict[Op, list[Folded]], list[Folded]]:
    """The folded ops that stood before each op that is still in the block, and after the last.

    Declarations also go before the new ops that lead up to that op. Paddle's passes take the
    weights to be declared before whatever is computed, and some abort if they are not.
    """
    first_of_run: dict[OpSource, tuple[Op, Op]] = {}
    first: Op | None = None
    for op in block.ops:
        first = first or op
        if op.source is not None:
            first_of_run.setdefault(op.source, (first, op))
            first = None
    before: dict[Op, list[Folded]] = defaultdict(list)
    waiting: list[Folded] = []
    for entry in block.source.sequence if block.source else ():
        if isinstance(entry, Folded):
            waiting.append(entry)
        elif waiting and entry in first_of_run:
            first, op = first_of_run[entry]
            for folded in waiting:
                before[first if folded.json["#"] in DECLARATIONS else op].append(folded)
            waiting = []
    return before, waiting
