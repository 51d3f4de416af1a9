"""Steps a split's roles in this process, beside the original. Runs in a child."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from ...analysis.graph import TrainingGraph, analyse
from ...data.batches import Batch
from ...errors import InputError
from ...execution.emulation import is_emulated
from ...formats.folders import load_program
from ...ir.model import Program
from ...partition.folder import read_split
from ...partition.plan import TRAINER
from ...partition.split import Split
from ...partition.tables import store_densely
from ...progress import Progress
from ..comparison import TrainingComparison, TrainingTrial, measured, trial_batches
from ..parameter_files import read_init
from .hosting import OneProcess
from .reference import Reference, switch_off_dropout
from .team import Team, table_heights, whole_tensors
from .trainer import Assignment, step_seed


@dataclass(frozen=True)
class _Dealt:
    """Deals batches out to the trainers in turn."""

    all: list[Batch]

    def batches(self, rank: int, trainers: int, start: int, steps: int | None) -> Iterator[Batch]:
        return iter(self.all[rank::trainers])


def compare_split(trial: TrainingTrial, progress: Progress) -> TrainingComparison:
    split, (_, original) = read_split(trial.converted), load_program(trial.original)
    for program in (original, *split.programs.values()):
        switch_off_dropout(program)
    store_densely(original)
    graph = analyse(original)
    task, trainers = _task_of(split, original, graph, trial), split.plan.trainers
    assert graph is not None
    longer = replace(trial, steps=trial.steps * trainers)
    batches = trial_batches(longer, original, list(split.feeds().values()), table_heights(split))
    dealt = _Dealt(list(islice(batches, longer.steps)))
    team = Team(OneProcess(), split, Assignment(dealt, Path(), None, 0, trial.device, True))
    team.load(read_init(trial.init, whole_tensors(split)) if trial.init else {})
    team.begin(0)

    reference, stored = Reference(original, graph), original.persistables()
    start = {name: array for name, array in team.state() if name in stored}
    reference.session.update(start)
    found = TrainingComparison(emulated=is_emulated(trial.device, *split.programs.values()))
    with progress.task("Training both", trial.steps) as advance:
        for number in range(trial.steps):
            advance()
            steps = [own[0] for own in team.step([task]).values()]
            is_geo, overflows = split.plan.mode == "geo", [step.overflow for step in steps]
            if all(overflows) if is_geo else any(overflows):
                found.skipped += 1
                continue
            if trial.schedule:
                factor = trial.schedule.at(len(found.losses))
                rates = ((rate.name, start[rate.name]) for rate in graph.rates)
                reference.session.update((n, (r * factor).astype(r.dtype)) for n, r in rates)
            passes = []
            for rank in range(trainers):
                reference.session.seed(step_seed(0, rank, number + 1, task))
                passes.append(reference.gradients(dealt.all[number * trainers + rank]))
            losses, gradients = zip(*passes, strict=True)
            if is_geo:
                reference.apply_apart(
                    [None if o else g for o, g in zip(overflows, gradients, strict=True)]
                )
            else:
                reference.apply_mean(gradients)
            found.losses.append((sum(losses) / trainers, sum(s.loss for s in steps) / trainers))
    trained = list(split.plan.tasks[task].pushes)
    return measured(found, start, reference.tensors(trained), dict(team.parameters()))


def _task_of(
    split: Split, original: Program, graph: TrainingGraph | None, trial: TrainingTrial
) -> int:
    """Which of the split's main programs was made from this original."""
    whole = {name: value.size for name, value in whole_tensors(split).items()}
    read = {value.cell for op in original.walk() for value in op.operands()}
    stored = [value for value in original.persistables().values() if value.cell in read]
    fits = all(whole.get(value.name) == value.size for value in stored if value.producer is None)
    trained = {p.name for p in graph.parameters if p.optimizer} if graph and graph.seeds else None
    tasks = [n for n, task in enumerate(split.plan.tasks) if task.pushes.keys() == trained]
    if not (
        fits
        and tasks
        and {v.name for v in original.feeds() if v.cell in read} <= split.feeds().keys()
    ):
        cause = f"{trial.converted} is not a split of {trial.original}."
        raise InputError(cause, "Give a training program and its own conversion.")

    def likeness(task: int) -> int:
        ops = zip(
            split.program(TRAINER, "main", task).numbered(), original.numbered(), strict=False
        )
        return sum(ours.type == theirs.type for ours, theirs in ops)

    return max(tasks, key=likeness)
