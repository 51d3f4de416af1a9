"""A program's casts and precisions as plain data: what `inspect` shows and the report stores."""

from collections.abc import Mapping, Sequence

from ..amp.plan import Reason
from ..ir.dataflow import readers
from ..ir.dtypes import LOW
from ..ir.model import Op, Ports, Program, Value
from ..ir.ports import contractions, precision
from .schema import (
    AddedOpEntry,
    BlockEntry,
    CastEntry,
    Explained,
    Mention,
    ReasonEntry,
    Survey,
    Surveys,
    Tensor,
)
from .schema import Json as Json


def describe_all(programs: Mapping[str, Program], reasons: Mapping[Op, Reason]) -> Surveys:
    """`programs` are the main programs, by their files' names."""
    first, *others = (_describe(name, program, reasons) for name, program in programs.items())
    low = sum(survey["contractions"]["low"] for survey in (first, *others))
    total = sum(survey["contractions"]["total"] for survey in (first, *others))
    return {
        **first,
        "coverage": low / total if total else 1.0,
        "contractions": {"low": low, "total": total},
        "other_programs": others,
    }


def each_program(surveys: Surveys) -> Sequence[Survey]:
    """Every program with its own coverage."""
    others = surveys["other_programs"]
    low = surveys["contractions"]["low"] - sum(s["contractions"]["low"] for s in others)
    total = surveys["contractions"]["total"] - sum(s["contractions"]["total"] for s in others)
    first = surveys.copy()
    first["coverage"] = low / total if total else 1.0
    first["contractions"] = {"low": low, "total": total}
    return [first, *others]


def _describe(name: str, program: Program, reasons: Mapping[Op, Reason]) -> Survey:
    """`reasons` explains the ops; the reason for each cast follows from its neighbours'."""
    numbers = program.numbered()
    blocks = {op: index for index, block in enumerate(program.blocks()) for op in block.ops}
    lines = {op: line for line, op in enumerate(program.walk(), len(program.inputs) + 1)}
    low, total = contractions(iter(lines))
    return {
        "program": name,
        "format": program.format,
        "coverage": low / total if total else 1.0,
        "contractions": {"low": low, "total": total},
        "feeds": [_tensor(value.name, value) for value in program.feeds()],
        "fetches": [_tensor(name, value) for name, value in program.fetches()],
        "blocks": _blocks(program, numbers, blocks),
        "casts": _casts(program, numbers, blocks, lines, reasons),
        "ops": [
            {"number": n, **_op(op, blocks[op], lines[op]), **_explained(reasons.get(op), numbers)}
            for op, n in numbers.items()
        ],
        "added_ops": [
            _op(op, blocks[op], line)
            for op, line in lines.items()
            if op not in numbers and op.kind != "cast"
        ],
    }


def count_casts(program: Program) -> int:
    return sum(op.kind == "cast" for op in program.walk())


def _tensor(name: str, value: Value) -> Tensor:
    return {"name": name, "dtype": value.dtype, "shape": list(value.shape or ())}


def _explained(reason: Reason | None, numbers: Mapping[Op, int]) -> Explained:
    if reason is None:
        return {"reason": None, "cause": None}
    entry: ReasonEntry = {"code": reason.code, "text": reason.text}
    if also := reason.also:
        cause = numbers.get(also.cause) if also.cause else None
        entry["also"] = {"code": also.code, "text": also.text, "cause": cause}
    return {"reason": entry, "cause": numbers.get(reason.cause) if reason.cause else None}


def _op(op: Op, block: int, line: int) -> AddedOpEntry:
    return {
        "type": op.type,
        "line": line,
        "block": block,
        "scope": op.scope,
        "precision": precision(op),
        "inputs": _names(op.inputs),
        "outputs": _names(op.outputs),
    }


def _names(ports: Ports) -> list[str]:
    names = []
    for values in ports.values():
        for value in values:
            names.append(value.cell.name)
    return names


def _mention(op: Op, numbers: Mapping[Op, int]) -> Mention:
    return {"number": numbers.get(op), "type": op.type}


def _blocks(
    program: Program, numbers: Mapping[Op, int], blocks: Mapping[Op, int]
) -> list[BlockEntry]:
    """For each block, the op that runs it and that op's block."""
    owners = (op for op in program.walk() for _ in op.blocks)
    inner = (BlockEntry(parent=blocks[op], op=_mention(op, numbers)) for op in owners)
    return [BlockEntry(parent=None, op=None), *inner]


def _casts(
    program: Program,
    numbers: Mapping[Op, int],
    blocks: Mapping[Op, int],
    lines: Mapping[Op, int],
    reasons: Mapping[Op, Reason],
) -> list[CastEntry]:
    results = {value for op in lines if op.kind == "cast" for value in op.results()}
    read_by, previous = readers(program, results), None
    casts: list[CastEntry] = []
    for op, line in lines.items():
        if op.kind == "cast":
            x, out = op.input("x"), op.output("out")
            consumers = read_by[out] if out else []
            casts.append(
                {
                    "place": {"block": blocks[op], "after_op": previous, "line": line},
                    "from": x.dtype if x else None,
                    "to": out.dtype if out else None,
                    "tensor": x.name if x else None,
                    "result": out.name if out else None,
                    "producer": _mention(x.producer, numbers) if x and x.producer else None,
                    "readers": [_mention(reader, numbers) for reader in consumers],
                    "added": op.added,
                    **_explained(_cast_reason(op, consumers, numbers, reasons), numbers),
                }
            )
        previous = numbers.get(op, previous)
    return casts


def _cast_reason(
    cast: Op, consumers: list[Op], numbers: Mapping[Op, int], reasons: Mapping[Op, Reason]
) -> Reason | None:
    """Names the fp32 side of a cast, which is what forces it."""
    x, out = cast.input("x"), cast.output("out")
    if not reasons or x is None or out is None:
        return None
    if not cast.added:
        return Reason("own-cast", "the model had this cast already")
    neighbours = [x.producer] if out.dtype in LOW else consumers
    for op in neighbours:
        if op in reasons and op and op in numbers and precision(op) not in LOW:
            text = f"op {numbers[op]} ({op.type}) stays float32: {reasons[op].text}"
            return Reason(reasons[op].code, text, op)
    if out.dtype in LOW and x.cell.persistable:
        return Reason("weight", f"{x.name} is stored in float32")
    if out.dtype in LOW and (x.producer is None or x.producer.kind == "feed") and x.form == "dense":
        return Reason("interface", f"{x.name} comes in as float32")
    if any(op.kind == "fetch" for op in consumers) or not (consumers or out.dtype in LOW):
        return Reason("interface", "the result goes out as float32")
    side = "it comes from {} in float32" if out.dtype in LOW else "{} takes it in float32"
    neighbour = neighbours[0]
    return Reason("fp32-port", side.format(neighbour.type if neighbour else "a loop"))
