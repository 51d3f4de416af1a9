"""What a table's `entry` says, and where its shows and clicks come from."""

from collections.abc import Callable, Sequence
from typing import TypedDict

from ...analysis.op_roles import constant
from ...errors import InputError
from ...ir.model import Op, Program, Value
from ...ir.ports import FILLS
from .spec import Source

_COPIES = ("assign", "cast", "lod_reset", "reshape", "share_data", "squeeze", "unsqueeze")
_SHOW, _CLICK = Source(1.0), Source(0.0)


class Entry(TypedDict, total=False):
    admit_count: int
    admit_probability: float
    show: Source
    click: Source


def entry_of(
    name: str,
    program: Program,
    lookups: Sequence[Op],
    counters: Sequence[Op],
    warn: Callable[[str], None],
) -> Entry:
    """`counters` are the cvm ops that read the table. A show-and-click entry wins over them."""
    texts = dict.fromkeys(str(op.attrs.get("entry") or "none") for op in lookups)
    texts.pop("none", None)
    entry, sources = Entry(), list[tuple[Source | None, Source | None]]()
    for text in texts:
        kind, _, given = text.partition(":")
        if kind == "show_click_entry" and (names := _two_names(given, program)):
            sources.append((_named(program, names[0], _SHOW), _named(program, names[1], _CLICK)))
            continue
        found = _admission(name, text, kind, given)
        if found.keys() & entry.keys():
            warn(f"the lookups of {name} have different entries, of which the first is honoured")
        entry = found | entry
    for pair in (op.inputs["cvm"][0] for op in counters):
        sources.append((_traced(pair, 0, _SHOW), _traced(pair, 1, _CLICK)))
    if sources:
        show, click = sources[0]
        if show is None or click is None:
            warn(
                f"the shows or clicks of {name} are computed, and not a feed's column, "
                "so an occurrence counts as one show or no click"
            )
        elif any(other != sources[0] for other in sources):
            warn(f"the lookups of {name} have different shows and clicks, of which the first count")
        entry |= Entry(show=show or _SHOW, click=click or _CLICK)
    return entry


def _admission(name: str, text: str, kind: str, given: str) -> Entry:
    try:
        if kind == "count_filter_entry" and 0 <= (count := int(given)) <= 2**53:
            return Entry(admit_count=count)
        if kind == "probability_entry" and 0 < (chance := float(given)) <= 1:
            return Entry(admit_probability=chance)
    except ValueError:
        pass
    raise InputError(
        f"{name} has the entry {text[:80]!r}, which ampify does not know.",
        "Build it with a CountFilterEntry, a ProbabilityEntry or a ShowClickEntry.",
    )


def _two_names(given: str, program: Program) -> tuple[str, str] | None:
    """Parts SHOW:CLICK. A name may hold a colon itself, so names that the program has win."""
    cuts = [(given[:n], given[n + 1 :]) for n, letter in enumerate(given[:1024]) if letter == ":"]
    known = {value.name for value in program.values()} if len(cuts) > 1 else set()
    return max(cuts, key=lambda names: len(known.intersection(names)), default=None)


def _named(program: Program, name: str, usual: Source) -> Source | None:
    """A feed that only the entry names is among no op's operands."""
    value = next((value for value in program.values() if value.name == name), None)
    return _traced(value, 0, usual) if value else Source(usual.default, name)


def _traced(value: Value, column: int, usual: Source) -> Source | None:
    """The feed's column or the constant that this column of `value` is a copy of, if any."""
    op = value.producer
    if op is None or op.kind == "feed":
        return None if value.cell.persistable else Source(usual.default, value.name, column)
    if op.kind in _COPIES:
        return _traced(op.inputs["x"][0], column, usual)
    if op.kind in FILLS and (number := constant(op, "value")) is not None:
        return Source(number)
    if op.kind in ("concat", "stack") and constant(op, "axis") in (1, -1):
        for part in op.inputs["x"]:
            width = (part.shape or (1,))[-1] if op.kind == "concat" else 1
            if column < width or width < 0:
                return _traced(part, column, usual)
            column -= width
    return None
