"""Judges a conversion by what Paddle Inference's GPU passes make of it.

Some of the passes take time with the square of a program's length, so a long one goes through
them in pieces. These overlap, so that a pattern which one piece cuts lies whole in the next.

Not every pass can be applied: the CPU wheels lack ProgramDesc's embedding pass, and the GPU wheel
runs its convolution passes only with a device.
"""

import gc
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...execution.child import activity
from ...execution.gpu_passes import APPLYING_PASSES, Optimised, apply_gpu_passes
from ...execution.segments import cut_places
from ...formats.programs import parse_program, read_program, serialise_program
from ...formats.weights import Weights
from ...ir.build import Builder
from ...ir.conventions import conventions
from ...ir.dataflow import touched, upstream, written
from ...ir.edit import Copier
from ...ir.model import Block, Cell, Program, Value
from ...ir.ports import has_trait
from ...progress import Progress
from ...report.verdict import PassesEntry
from ...targets import GPU
from ...targets.check import type_faults
from ...targets.pass_lists import default_passes
from .comparison import Comparison
from .running import SavedModel

# The key of a fault in the passes themselves, beside those of the op types.
_PASSES = "passes"
_FAULTS_SHOWN = 3
# A program of up to this many ops stays whole.
_MOST_WHOLE = {"desc": 1500, "pir": 6000}
_PIECE = {"desc": 600, "pir": 2000}
# In ops. The longest pattern is a transformer's whole layer, of about 50.
_OVERLAP = 100
_TO_SOFTMAX = ("softmax", "assign", "cast", "dropout", "reshape", "scale")


@dataclass
class Outcome:
    """What the passes made of one model."""

    applied: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    attentions: int = 0
    # One for each type of op, and one if a pass threw or crashed.
    faults: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_crash(cls, cause: str) -> "Outcome":
        return cls(faults={_PASSES: cause})


def outcome_of(model: SavedModel) -> Outcome:
    """For a child process, which a pass may abort."""
    with activity(APPLYING_PASSES):
        program, outcome = read_program(model.path), Outcome()
        names = default_passes(program)
        if len(program.numbered()) <= _MOST_WHOLE[program.format]:
            _add(outcome, apply_gpu_passes(model.path, model.weights, names))
            return outcome
        pieces, previous_stop = _Pieces(program, model, names), 0
        for start, stop in pieces.spans():
            fused = _add(outcome, pieces.optimised(start, stop))
            if _PASSES in outcome.faults:
                break
            if fused and start < previous_stop:
                # What lies wholly in the overlap has been counted twice.
                outcome.attentions -= _add(Outcome(), pieces.optimised(start, previous_stop))
            previous_stop = stop
        return outcome


def _add(outcome: Outcome, run: Optimised) -> int:
    """Returns how many attentions the run fused."""
    outcome.applied, outcome.missing = run.applied, run.missing
    if run.program is None:
        outcome.faults[_PASSES] = str(run.failure)
        return 0
    program = parse_program(run.program)
    for fault in type_faults(program, GPU):
        subject = fault.op.type if fault.op else "the program"
        outcome.faults.setdefault(subject, f"{subject} {fault.problem}")
    fused = sum(op.kind == "multihead_matmul" for op in program.walk())
    outcome.attentions += fused
    return fused


class _Pieces:
    def __init__(self, program: Program, model: SavedModel, passes: list[str]) -> None:
        self._program, self._model, self._passes = program, model, passes
        self._ops = program.body.ops
        self._last_reads = {v: place for place, op in enumerate(self._ops) for v in touched(op)}

    def spans(self) -> Iterator[tuple[int, int]]:
        places = [0, *cut_places(self._program, self._ops), len(self._ops)]
        length, start, stop = _PIECE[self._program.format], 0, 0
        while stop < len(self._ops):
            start = places[max(bisect_right(places, stop - _OVERLAP) - 1, 0)]
            stop = places[min(bisect_left(places, stop + length), len(places) - 1)]
            yield start, stop

    def optimised(self, start: int, stop: int) -> Optimised:
        piece, weights = self._piece(start, stop), self._model.weights
        stored = piece.persistables()
        records = {name: weights.records[name] for name in stored if name in weights.records}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, self._model.path.name)
            path.write_bytes(serialise_program(piece))
            return apply_gpu_passes(path, Weights(records, weights.combined), self._passes)

    def _piece(self, start: int, stop: int) -> Program:
        """Those ops, fed what earlier ones make, with what later ones read as their outputs."""
        program, ops, copier = self._program, self._ops[start:stop], Copier()
        made = dict.fromkeys(value for op in ops for value in written(op))
        read = dict.fromkeys(value for op in ops for value in touched(op))
        earlier = [value for value in read if value.producer and value not in made]
        inputs = [copier.value(value) for value in program.inputs if value in read]
        if conventions(program).declares_variables:
            # Its source would bring along every variable of the whole program.
            piece = Program(program.format, inputs=inputs)
            builder = Builder(piece)
            for column, value in enumerate(earlier):
                builder.call("feed", copier.value(value), col=column)
        else:
            # The source keeps the order of the weights' declarations, on which passes rely.
            body = Block(source=program.body.source)
            piece = Program(program.format, inputs=inputs, body=body, source=program.source)
            for number, value in enumerate(earlier):
                copier.values[value] = value.like(Cell(f"ampify.fed.{number}"))
                piece.inputs.append(copier.values[value])
        piece.body.ops += map(copier.op, ops)
        builder = Builder(piece)
        for value in (value for op in ops for value in op.results()):
            if self._is_handed_on(value, stop):
                builder.fetch(copier.value(value))
        return piece

    def _is_handed_on(self, value: Value, stop: int) -> bool:
        is_plain = value.form == "dense" and not value.cell.persistable
        return is_plain and self._last_reads.get(value, 0) >= stop


@dataclass
class PassFindings:
    entry: PassesEntry
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add_to(self, found: Comparison) -> Comparison:
        found.gpu_passes = self.entry
        found.failures += self.failures
        found.warnings += self.warnings
        return found


def _may_attend(program: Program) -> bool:
    """Whether a matmul reads a softmax's result."""
    read = (v for op in program.walk() if has_trait(op, "contraction") for v in op.operands())
    return any(op.kind == "softmax" for op in upstream(read, lambda op: op.kind in _TO_SOFTMAX))


def judge_gpu_passes(
    original: SavedModel,
    converted: SavedModel,
    apply: Callable[[SavedModel], Outcome] = outcome_of,
) -> PassFindings:
    """What the original suffers too is not held against the conversion."""
    new = apply(converted)
    old = apply(original) if new.faults or _may_attend(read_program(original.path)) else Outcome()
    findings = PassFindings(
        {
            "applied": new.applied,
            "missing": new.missing,
            "fused_attentions": {"original": old.attentions, "converted": new.attentions},
        }
    )
    # The conversion's own faults come first, so that none is left out for one that it inherits.
    faults = sorted(new.faults.items(), key=lambda item: item[0] in old.faults)
    for subject, fault in faults[:_FAULTS_SHOWN]:
        text = f"under Paddle Inference's default GPU passes, {fault}"
        if subject in old.faults:
            findings.warnings.append(f"{text}; the original fares no better")
        else:
            findings.failures.append(text)
    if new.attentions < old.attentions and _PASSES not in new.faults:
        findings.warnings.append(
            f"Paddle Inference fuses {new.attentions} attentions, "
            f"and {old.attentions} in the original"
        )
    return findings


def compare_and_judge(
    comparing: Callable[..., Comparison],
    original: SavedModel,
    converted: SavedModel,
    progress: Progress,
) -> Comparison:
    found = comparing(progress=progress)
    gc.collect()  # the comparison's executors, which hold most of the memory
    with progress.task("Applying the GPU passes"):
        return judge_gpu_passes(original, converted).add_to(found)
