"""`inspect`: a program's casts and precisions, whoever converted it, or a run's checkpoints."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from ..amp.plan import Reason
from ..analysis.graph import is_training
from ..checkpoint.run_folder import RunFolder
from ..errors import InputError
from ..formats.folders import is_split, load_program
from ..ir.model import Op, Program
from ..options import StrPath
from ..options.config_file import configured_target
from ..options.convert import TARGETS, GateOptions
from ..options.declaration import Options, flag_name, nested, option
from ..options.parsers import Choice
from ..partition.split_folder import main_programs, read_split
from ..report.document import REPORT_NAME, StoredReport, read_report, reported_reasons
from ..report.gates import gate_failures
from ..report.schema import Inspection, Sections
from ..report.survey import describe_all
from ..targets import Target, target_named, target_of
from ..targets.check import type_faults
from .model_folders import FolderResult, find_models, opened


@dataclass(frozen=True)
class InspectResult:
    """`report` has the keys that report.json has for a program; `failures`, gates and types."""

    report: Inspection
    failures: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.failures


class CheckpointEntry(TypedDict):
    step: int
    path: str
    status: str
    # What --resume goes on from, and what `export` takes of the run's folder.
    resumed: bool
    exported: bool
    # Of the run that wrote it. None where an earlier release did.
    data: list[str] | None
    first_step: int | None
    samples: int | None
    loss: float | None
    time: str | None
    eval: dict[str, Any] | None


class CheckpointsReport(TypedDict):
    checkpoints: list[CheckpointEntry]


@dataclass(frozen=True)
class InspectRunResult:
    """The checkpoints in a folder of `train --checkpoint`, oldest first."""

    report: CheckpointsReport
    failures: tuple[str, ...] = ()
    passed: bool = True


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Options):
    target: str | None = option(
        None, Choice(TARGETS), "Where it will run.", shown="the folder's own"
    )
    gates: GateOptions = nested(GateOptions)


def inspect(
    model: StrPath, **options: Any
) -> InspectResult | FolderResult[InspectResult] | InspectRunResult:
    """Lists and type-checks a saved program, or each in a folder of several; or lists the
    checkpoints of a run. Writes nothing."""
    settings = InspectOptions.of(**options)
    gates, chosen = settings.gates, target_named(settings.target) if settings.target else None
    if (run := RunFolder(Path(model))).exists():
        if given := settings.changed():
            cause = f"{flag_name(given[0])} is for a program, and {model} holds checkpoints."
            raise InputError(cause, "Leave the option out.")
        return InspectRunResult({"checkpoints": _checkpoints(run)})
    with opened(Path(model)) as path:
        if several := find_models(path):
            return several.each(lambda _, one: _inspected(one, chosen, gates))
        return _inspected(path, chosen, gates)


def _checkpoints(run: RunFolder) -> list[CheckpointEntry]:
    records = run.records()
    current = [record for record in records if record.is_current]
    judged = [record for record in current if not record.awaits_gate]
    entries = []
    for record in records:
        summary = msgspec.to_builtins(record.run) or {}
        entry = CheckpointEntry(
            step=record.step,
            path=str(run.root / record.folder),
            status="awaiting --min-auc"
            if record.awaits_gate and record.is_current
            else record.status,
            resumed=record in current[-1:],
            exported=record in judged[-1:],
            data=list(record.run.data) if record.run else None,
            first_step=summary.get("first_step"),
            samples=summary.get("samples"),
            loss=summary.get("loss"),
            time=summary.get("time"),
            eval=summary.get("eval"),
        )
        entries.append(entry)
    return entries


def _inspected(model: Path, target: Target | None, gates: GateOptions) -> InspectResult:
    of_split = is_split(model)
    loaded = dict(map(load_program, main_programs(model) if of_split else [model]))
    folder = model if of_split else next(iter(loaded)).parent
    programs = {path.relative_to(folder).as_posix(): program for path, program in loaded.items()}
    earlier = read_report(folder)
    reasons, warnings = _reasons(earlier, programs) if earlier else ({}, [])
    first = next(iter(loaded.values()))
    own = target_named(configured_target(folder)) if of_split else target_of(first, folder)
    judge = target or own
    faults = _type_faults(programs, judge)
    sections = _sections(next(iter(programs.values())), folder if of_split else None, earlier)
    surveys = describe_all(programs, reasons)
    failures = [f"ill-typed: {fault}" for fault in faults] + gate_failures(surveys, gates)
    report: Inspection = {
        "target": judge.name,
        "target_runtime": judge.runtime,
        "warnings": warnings,
        "type_faults": faults,
        **sections,
        **surveys,
    }
    return InspectResult(report, tuple(failures))


def _reasons(
    report: StoredReport, programs: dict[str, Program]
) -> tuple[dict[Op, Reason], list[str]]:
    found = [reported_reasons(report, name, program) for name, program in programs.items()]
    stale = f"{REPORT_NAME} is about another program, so its reasons are not shown"
    reasons = {op: reason for each in found for op, reason in (each or {}).items()}
    return reasons, [stale] if None in found else []


def _type_faults(programs: dict[str, Program], target: Target) -> list[str]:
    faults = []
    for name, program in programs.items():
        numbers, place = program.numbered(), f"{name}: " if len(programs) > 1 else ""
        faults += [place + fault.describe(numbers) for fault in type_faults(program, target)]
    return faults


def _sections(program: Program, split: Path | None, earlier: StoredReport | None) -> Sections:
    if split:
        from ..report.split_section import described_again

        return {"split": described_again(read_split(split), earlier and earlier.split)}
    if is_training(program):
        from ..report.training_section import training_section

        return {"training": training_section(program)}
    return {}
