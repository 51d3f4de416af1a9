"""Judges a conversion by what Paddle Inference's GPU passes make of it."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ...execution.gpu_passes import apply_gpu_passes
from ...formats.programs import parse_program, read_program, serialise_program
from ...ir.build import Builder
from ...ir.dataflow import touched, with_blocks
from ...ir.edit import drop_unread_inputs
from ...ir.model import Program
from ...progress import Progress
from ...report.verdict import PassesEntry
from ...targets import GPU
from ...targets.check import type_faults
from .comparison import Comparison
from .running import SavedModel

_FAULTS_SHOWN = 3
# Some of the passes take time with the square of the number of ops.
_MOST_OPS = {"desc": 1500, "pir": 6000}


@dataclass
class PassFindings:
    entry: PassesEntry
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _Outcome:
    def __init__(self, model: SavedModel) -> None:
        program = read_program(model.path)
        self.limit = _MOST_OPS[program.format]
        self.is_cut = len(program.numbered()) > self.limit
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, model.path.name) if self.is_cut else model.path
            if self.is_cut:
                _cut_short(program, self.limit)
                path.write_bytes(serialise_program(program))
            self.run = run = apply_gpu_passes(path, model.weights)
        self.attentions = 0
        # One fault for each type of op, or for the pass that threw.
        self.faults = {"pass": run.failure} if run.failure else {}
        if run.program is not None:
            program = parse_program(run.program)
            self.attentions = sum(op.kind == "multihead_matmul" for op in program.walk())
            for fault in type_faults(program, GPU):
                subject = fault.op.type if fault.op else "the program"
                self.faults.setdefault(subject, f"{subject} {fault.problem}")


def _cut_short(program: Program, count: int) -> None:
    """Ends it before op number `count`, with what the rest would have read as its outputs."""
    ops, numbers = program.body.ops, program.numbered()
    is_late = [any(numbers.get(inner, 0) >= count for inner in with_blocks([op])) for op in ops]
    end = is_late.index(True)
    read = {value for op in ops[end:] for value in touched(op)}
    del ops[end:]
    builder = Builder(program)
    for value in [value for op in ops for value in op.results() if value in read]:
        if value.form == "dense" and not value.cell.persistable:
            builder.fetch(value)
    drop_unread_inputs(program)


def judge_gpu_passes(original: SavedModel, converted: SavedModel) -> PassFindings:
    """Runs in a child process. What the original suffers too is not held against the conversion."""
    new = _Outcome(converted)
    may_attend = any(op.kind == "softmax" for op in read_program(original.path).walk())
    old = _Outcome(original) if new.faults or may_attend else None
    before = old.attentions if old else 0
    findings = PassFindings(
        {
            "applied": new.run.applied,
            "missing": new.run.missing,
            "fused_attentions": {"original": before, "converted": new.attentions},
        }
    )
    for subject, fault in list(new.faults.items())[:_FAULTS_SHOWN]:
        text = f"under Paddle Inference's default GPU passes, {fault}"
        if old and subject in old.faults:
            findings.warnings.append(f"{text}; the original fares no better")
        else:
            findings.failures.append(text)
    if new.attentions < before and not new.run.failure:
        findings.warnings.append(
            f"Paddle Inference fuses {new.attentions} attentions, and {before} in the original"
        )
    if new.is_cut:
        findings.warnings.append(
            f"Paddle Inference's GPU passes were applied only to the first {new.limit:,} ops"
        )
    return findings


def compare_and_judge(
    comparing: Callable[..., Comparison],
    original: SavedModel,
    converted: SavedModel,
    progress: Progress,
) -> Comparison:
    found = comparing(progress=progress)
    with progress.task("Applying the GPU passes"):
        passes = judge_gpu_passes(original, converted)
    found.gpu_passes = passes.entry
    found.failures += passes.failures
    found.warnings += passes.warnings
    return found
