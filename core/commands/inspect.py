"""`inspect`: a program's casts and precisions, whoever converted it."""

from dataclasses import dataclass
from pathlib import Path

from ..analysis.anatomy import is_training
from ..formats.folders import load_program
from ..ir.check import type_faults
from ..ir.model import Program
from ..options import ConvertOptions, StrPath
from ..partition.cluster import is_fleet, is_split, main_program
from ..report.document import REPORT_NAME, read_report, reported_reasons
from ..report.gates import gate_failures
from ..report.survey import Json, describe


@dataclass(frozen=True)
class InspectResult:
    """`report` has the keys that report.json has for a program; `failures`, gates and types."""

    report: Json
    failures: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.failures


def inspect(
    model: StrPath, *, max_casts: int | None = None, min_coverage: float | None = None
) -> InspectResult:
    """Lists and type-checks a saved program. Writes nothing."""
    gates = ConvertOptions(max_casts=max_casts, min_coverage=min_coverage)
    path, program = load_program(main_program(Path(model)))
    reasons, warnings = None, []
    of_split = is_split(Path(model))
    folder = Path(model) if of_split else path.parent
    earlier, name = read_report(folder), path.relative_to(folder).as_posix()
    if earlier is not None and earlier.get("program") == name:
        reasons = reported_reasons(earlier, program)
        if reasons is None:
            warnings.append(f"{REPORT_NAME} is about another program, so its reasons are not shown")
    numbers = program.numbered()
    faults = [fault.describe(numbers) for fault in type_faults(program)]
    report: Json = {"program": name, "warnings": warnings, "type_faults": faults}
    if of_split:
        report["split"] = _split(folder, (earlier or {}).get("split"))
    elif training := _training(program):
        report["training"] = training
    survey = describe(program, reasons or {})
    failures = [f"ill-typed: {fault}" for fault in faults] + gate_failures(survey, gates)
    return InspectResult(report | survey, tuple(failures))


def _split(folder: Path, reported: object) -> Json:
    from ..partition.fleet.folder import read_folder
    from ..partition.fleet.section import split_section
    from ..partition.modes import reported_estimate
    from ..partition.servers.folder import read_split
    from ..partition.servers.section import described_again

    if not is_fleet(folder):
        return described_again(read_split(folder), reported)
    fleet = read_folder(folder)
    return split_section(fleet.layout, fleet.main, reported_estimate(reported))


def _training(program: Program) -> Json | None:
    if not is_training(program):
        return None
    from ..report.training import training_section

    return training_section(program)
