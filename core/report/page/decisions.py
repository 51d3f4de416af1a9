"""Why ops stayed in float32, what that costs in casts, and how to change it."""

from collections import Counter, defaultdict
from typing import TypedDict

from ...ir.dtypes import FP32
from ..grouping import fp32_groups, reason_titles
from ..remedies import Remedies, Remedy, merged
from ..schema import Report
from ..survey import each_program
from .markup import Html, joined, listed, option, section, table, tag
from .opening import asks_for_low, computes_low

_NO_DECISION = Remedy("No option of their own: they have the dtype of the tensors they handle.")


class RemedyPlaces(TypedDict):
    """For one program: each op's and each cast's place in the list of remedies."""

    ops: list[int]
    casts: list[int]


class Decisions:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.places: list[RemedyPlaces] = []
        self._numbers: dict[Remedy | None, int] = {None: 0}
        # By reason code, of the fp32 ops and of the casts.
        self._of_ops: dict[str, list[Remedy]] = defaultdict(list)
        self._of_casts: dict[str, list[Remedy]] = defaultdict(list)
        self._casts = Counter[str]()
        for program in each_program(report):
            remedies = Remedies(report, program)
            of_ops = list(map(remedies.of_op, program["ops"]))
            of_casts = list(map(remedies.of_cast, program["casts"]))
            self.places.append({"ops": self._placed(of_ops), "casts": self._placed(of_casts)})
            for op, remedy in zip(program["ops"], of_ops, strict=True):
                if remedy and op["reason"] and op["precision"] == FP32:
                    self._of_ops[op["reason"]["code"]].append(remedy)
            for cast, remedy in zip(program["casts"], of_casts, strict=True):
                code = cast["reason"]["code"] if cast["reason"] else "none"
                self._casts[code] += 1
                if remedy:
                    self._of_casts[code].append(remedy)

    def _placed(self, remedies: list[Remedy | None]) -> list[int]:
        return [self._numbers.setdefault(remedy, len(self._numbers)) for remedy in remedies]

    def remedies(self) -> list[tuple[str, str] | None]:
        """Each one's sentence and option, for the page's scripts."""
        return [remedy and (remedy.sentence, remedy.option) for remedy in self._numbers]

    def section(self) -> Html:
        """Every fp32 op and every cast is in one row, so that the totals are the page's."""
        groups = {group.code: group.types for group in fp32_groups(self.report)}
        groups |= {code: Counter() for code in self._casts if code not in groups}
        if not asks_for_low(self.report) or not groups:
            return Html()
        ops = sum(types.total() for types in groups.values())
        found = table(
            ["#Ops", "Reason", "#Casts", "How to change it"],
            (self._row(code, types) for code, types in groups.items()),
            [f"{ops:,}", "in all", f"{self._casts.total():,}", ""],
        )
        title = "What stayed in float32" if computes_low(self.report) else "What was rounded"
        hint = (
            "Convert again with the option. It lifts that one reason, and another may still hold "
            "the op. Then check the result with ampify verify."
        )
        return section("kept", title, tag("p", hint, class_="muted"), found)

    def _row(self, code: str, types: Counter[str]) -> list[str]:
        names = [
            name if count == 1 else f"{name} ({count:,})" for name, count in types.most_common()
        ]
        to_ops = f"#to=ops&precision=&reason={code}&opsFilter=&opsPage="
        to_casts = f"#to=casts&castReason={code}&castsFilter=&castsPage="
        title = tag("a", reason_titles().get(code, code), href=to_ops if types else to_casts)
        casts = self._casts[code]
        remedies = merged(self._of_ops.get(code) or self._of_casts[code])
        return [
            f"{types.total():,}",
            joined([title, tag("small", listed(names)) if names else ""]),
            tag("a", f"{casts:,}", href=to_casts) if casts else "0",
            _remedies(remedies),
        ]


def _remedies(counts: Counter[Remedy]) -> Html:
    lines = []
    for remedy, count in counts.most_common() or [(_NO_DECISION, 0)]:
        scope = tag("b", f"{count:,} of them. ") if len(counts) > 1 else ""
        flags = [" ", option(remedy.option)] if remedy.add else []
        lines.append(tag("div", scope, remedy.sentence, *flags, class_="remedy"))
    return joined(lines)
