"""Judges a conversion by what Paddle Inference's GPU passes make of it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..execution.gpu_passes import apply_gpu_passes
from ..formats.programs import parse_program, read_program
from ..progress import Progress
from ..report.verdict import PassesEntry
from ..targets import GPU
from ..targets.check import type_faults
from .comparison import Comparison, SavedModel

_FAULTS_SHOWN = 3


@dataclass
class PassFindings:
    entry: PassesEntry
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _Outcome:
    def __init__(self, model: SavedModel) -> None:
        self.run = run = apply_gpu_passes(model.path, model.weights)
        self.attentions = 0
        # One fault for each type of op, or for the pass that threw.
        self.faults = {"pass": run.failure} if run.failure else {}
        if run.program is not None:
            program = parse_program(run.program)
            self.attentions = sum(op.kind == "multihead_matmul" for op in program.walk())
            for fault in type_faults(program, GPU):
                subject = fault.op.type if fault.op else "the program"
                self.faults.setdefault(subject, f"{subject} {fault.problem}")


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
