"""`verify` for a split for Ray: its roles step in this process. Runs in a child."""

import math

from ...errors import InputError
from ...partition.federated.federated_plan import FederatedPlan
from ...partition.plan import TRAINER
from ...partition.split import Split
from ...partition.split_folder import read_split
from ...progress import Progress
from ...training.hosts.host import OneProcess
from ...training.model_files import Model, load_model
from ...training.options import TrainOptions
from ...training.roles.running import whole_tensors
from ...training.strategies.choice import split_backend
from .deviations import TrainingComparison
from .federated_replay import FederatedReplay
from .reference import switch_off_dropout
from .replay import Subject, TrainingTrial, compare


def compare_split(trial: TrainingTrial, progress: Progress) -> TrainingComparison:
    split, original = read_split(trial.converted), load_model(trial.original, trial.options)
    for program in (original.main, *split.programs.values()):
        switch_off_dropout(program)
    task = _task_of(split, original, trial)
    backend = split_backend(split, OneProcess(), TrainOptions(device=trial.device), task)
    init, is_geo = trial.read_init(backend), split.plan.mode == "geo"
    subject = Subject(backend, original, init.given, task, is_geo, rows=init.rows)
    is_federated = split.plan.mode == "federated"
    return compare(subject, trial, progress, FederatedReplay if is_federated else None)


def _task_of(split: Split, model: Model, trial: TrainingTrial) -> int:
    """Which of the split's main programs was made from this original."""
    original, graph = model.main, model.graph
    whole = {name: value.size for name, value in whole_tensors(split).items()}
    copies = split.plan.federation.local if isinstance(split.plan, FederatedPlan) else ()
    for table in (p for p in (*split.plan.parameters, *copies) if p.hashing):
        whole |= dict.fromkeys((table.name, *table.state), math.prod(table.shape))
    read = {value.cell for op in original.walk() for value in op.operands()}
    stored = [value for value in original.persistables().values() if value.cell in read]
    fits = all(whole.get(value.name) == value.size for value in stored if value.producer is None)
    trained = {p.name for p in graph.parameters if p.optimizer} if graph.seeds else None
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
