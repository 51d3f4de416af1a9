"""report.json: writing it, and reading an earlier one."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ..amp.plan import Reason
from ..errors import InputError
from ..files.inputs import inside_folder, read_bounded
from ..ir.model import Op, Program
from ..ir.ports import precision

REPORT_NAME = "report.json"
SCHEMA_VERSION = 1
_LINE_END = {"": 0}
_MOST_BYTES = 2**29
_ENCODER = msgspec.json.Encoder(enc_hook=lambda number: number.item())


def json_line(value: Any, is_spaced: bool = True) -> str:
    """In printable ASCII. A number that is not finite becomes null."""
    # msgspec takes a fifth of the time, and escapes only what JSON requires.
    with suppress(UnicodeEncodeError):
        line = _ENCODER.encode(value)
        if line.isascii() and b"\x7f" not in line:
            return (msgspec.json.format(line, indent=0) if is_spaced else line).decode()
    return json.dumps(_finite(value))


def json_text(document: Mapping[str, object]) -> str:
    """One key a line, and one line for each item of a list, so that grep and diff work on it."""

    def entry(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return f"[\n    {_one_a_line(value)}\n  ]"
        return json_line(value)

    lines = (f"  {json.dumps(key)}: {entry(value)}" for key, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _one_a_line(items: list[Any]) -> str:
    """Encodes them in one call, with a marker where each line ends. No string can spell that."""
    marked = [part for item in items for part in (item, _LINE_END)][:-1]
    return json_line(marked)[1:-1].replace(f", {json.dumps(_LINE_END)}, ", ",\n    ")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class _StoredReason(msgspec.Struct):
    code: str
    text: str
    also: "_StoredReason | None" = None
    # Only of a second reason: the first has its cause beside it.
    cause: int | None = None


class _StoredOp(msgspec.Struct):
    type: str
    precision: str | None
    reason: _StoredReason | None
    cause: int | None = None


class _StoredProgram(msgspec.Struct):
    program: str = ""
    ops: list[_StoredOp] = []


class StoredReport(_StoredProgram, kw_only=True):
    """What a later command takes from a report.json of any version."""

    schema_version: int
    files: list[str] = []
    other_programs: list[_StoredProgram] = []
    split: Any = None


def read_report(folder: Path) -> StoredReport | None:
    """The report of the conversion that wrote `folder`, or None if it holds none that is ours."""
    try:
        document = json.loads(read_bounded(folder / REPORT_NAME, _MOST_BYTES))
        return msgspec.convert(document, StoredReport)
    except (InputError, ValueError, RecursionError):
        return None


def written_files(folder: Path) -> set[str]:
    """The files that an earlier conversion wrote into `folder`."""
    report = read_report(folder)
    names = report.files if report else []
    return {inside_folder(name, folder / REPORT_NAME).as_posix() for name in names}


def reported_reasons(report: StoredReport, name: str, program: Program) -> dict[Op, Reason] | None:
    """Each op's reason, or None if what the report says of the file `name` is not this program."""
    stored = next((s.ops for s in (report, *report.other_programs) if s.program == name), None)
    if stored is None:
        return {}
    ops = list(program.numbered())
    if [(op.type, precision(op)) for op in ops] != [(op.type, op.precision) for op in stored]:
        return None
    numbered: dict[int | None, Op] = dict(enumerate(ops))

    def restored(reason: _StoredReason, cause: int | None) -> Reason:
        also = restored(reason.also, reason.also.cause) if reason.also else None
        return Reason(reason.code, reason.text, numbered.get(cause), also)

    return {
        op: restored(entry.reason, entry.cause)
        for op, entry in zip(ops, stored, strict=True)
        if entry.reason
    }
