"""A unified diff of two programs' listings, in time linear in their size."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from ..ir.listing import lines, printable
from ..ir.model import Program, Value

# Each line, with what tells the same op or input in a program that was rewritten.
Listing = list[tuple[object, str]]
Opcode = tuple[str, int, int, int, int]


def keyed_listing(program: Program) -> Listing:
    return [
        (subject.name if isinstance(subject, Value) else id(subject.source or subject), line)
        for subject, line in lines(program)
    ]


class _Aligned(SequenceMatcher[str]):
    """difflib's search is quadratic where most lines change, and we know which lines are whose."""

    def __init__(self, before: Listing, after: Listing) -> None:
        super().__init__(None, [], [])
        self._opcodes = list(_opcodes(before, after)) or [("equal", 0, 0, 0, 0)]

    def get_opcodes(self) -> list[Opcode]:  # type: ignore[override]
        return self._opcodes


def _opcodes(before: Listing, after: Listing) -> Iterator[Opcode]:
    positions = dict(zip(before, range(len(before)), strict=True))
    runs: list[list[int]] = []
    for j, entry in enumerate(after):
        i = positions.get(entry, -1)
        if runs and (i, j) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            runs[-1][2] += 1
        elif i >= (runs[-1][0] + runs[-1][2] if runs else 0):
            runs.append([i, j, 1])
    old = new = 0
    for i, j, length in (*runs, [len(before), len(after), 0]):
        if (old, new) != (i, j):
            yield "replace", old, i, new, j
        if length:
            yield "equal", i, i + length, j, j + length
        old, new = i + length, j + length


def unified_diff(name: str, before: Listing, after: Listing) -> str:
    text = []
    for hunk in _Aligned(before, after).get_grouped_opcodes():
        old, new = _span(hunk[0][1], hunk[-1][2]), _span(hunk[0][3], hunk[-1][4])
        text.append(f"@@ -{old} +{new} @@")
        for tag, i, i_end, j, j_end in hunk:
            if tag == "equal":
                text.extend(f" {line}" for _, line in before[i:i_end])
            else:
                text.extend(_changes(before[i:i_end], after[j:j_end]))
    header = [f"--- a/{printable(name)}", f"+++ b/{printable(name)}"] if text else []
    return "\n".join([*header, *text, ""])


def _changes(before: Listing, after: Listing) -> Iterator[str]:
    """Puts each op's new line right under its old one."""
    positions = {key: position for position, (key, _) in enumerate(before)}
    shown = 0
    for key, line in after:
        while shown <= positions.get(key, -1):
            yield f"-{before[shown][1]}"
            shown += 1
        yield f"+{line}"
    yield from (f"-{old}" for _, old in before[shown:])


def _span(start: int, stop: int) -> str:
    return f"{start + 1 if stop > start else start},{stop - start}"
