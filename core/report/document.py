"""report.json: writing it, and reading an earlier one."""

import json
import math
from pathlib import Path
from typing import Any

from ..amp.plan import Reason
from ..errors import InputError
from ..formats.files import inside_folder, read_bounded
from ..ir.model import Op, Program
from ..ir.ports import precision
from .survey import Json

REPORT_NAME = "report.json"
SCHEMA_VERSION = 1
_MOST_BYTES = 2**29
_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False)


def json_line(value: Any) -> str:
    """A number that is not finite becomes null."""
    try:
        return _ENCODER.encode(value)
    except ValueError:
        return _ENCODER.encode(_finite(value))


def json_text(document: Json) -> str:
    """One key a line, and one line for each item of a list, so that grep and diff work on it."""

    def entry(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n    " + ",\n    ".join(map(json_line, value)) + "\n  ]"
        return json_line(value)

    lines = (f"  {json.dumps(key)}: {entry(value)}" for key, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_report(folder: Path) -> Json | None:
    """The report of the conversion that wrote `folder`, or None if it holds none that is ours."""
    try:
        report = json.loads(read_bounded(folder / REPORT_NAME, _MOST_BYTES))
    except (InputError, ValueError, RecursionError):
        return None
    is_ours = isinstance(report, dict) and isinstance(report.get("schema_version"), int)
    return report if is_ours else None


def written_files(folder: Path) -> set[str]:
    """The files that an earlier conversion wrote into `folder`."""
    names = (read_report(folder) or {}).get("files")
    if not isinstance(names, list):
        return set()
    return {inside_folder(str(name), folder / REPORT_NAME).as_posix() for name in names}


def reported_reasons(report: Json, program: Program) -> dict[Op, Reason] | None:
    """Each op's reason, or None if the report is not about this program."""
    reasons = {}
    try:
        for op, entry in zip(program.numbered(), report["ops"], strict=True):
            if (op.type, precision(op)) != (entry["type"], entry["precision"]):
                return None
            if reason := entry["reason"]:
                reasons[op] = Reason(str(reason["code"]), str(reason["text"]))
    except (LookupError, TypeError, ValueError):
        return None
    return reasons
