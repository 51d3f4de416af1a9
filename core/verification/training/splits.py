"""`verify` for a split: its roles step together in this process. Runs in a child.

Whatever its mode, a trial goes in lockstep, so that the original can repeat each step.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ...errors import InputError
from ...partition.cut.cut_split import CutSplit
from ...partition.federated.federated_split import FederatedSplit
from ...partition.placement import hash_tables_of
from ...partition.split import Split
from ...partition.split_folder import read_split
from ...progress import Progress
from ...training.hosts.host import OneProcess, ask_all
from ...training.job import Job, StartingState, Step, Workload, describe_split
from ...training.model_files import TrainingModel, load_model
from ...training.roles.trainer import Trainer, WorkerSetup
from ...training.strategies.federated.averaging import (
    FederatedAveraging,
    Participation,
    describe_federation,
)
from ...training.strategies.geo import geo_trainer
from ...training.strategies.on_servers import OnServers, SyncStrategy
from ...training.strategies.pipeline.pipeline_strategy import PipelineStrategy, describe_pipeline
from ...training.strategies.row_cache import CachingTrainer
from ...training.strategies.strategy import Deployment, IsStopping
from .deviations import TrainingComparison
from .federated_replay import FederatedReplay
from .reference import switch_off_dropout
from .replay import Stepped, Subject, TrainingTrial, compare

_Start = Callable[[Workload, StartingState], Stepped]


def compare_split(trial: TrainingTrial, progress: Progress) -> TrainingComparison:
    split = read_split(trial.converted)
    original = load_model(trial.original, trial.options, split.transforms)
    for program in (original.main, *split.programs.values()):
        switch_off_dropout(program)
    job = _describe(split, trial.device)
    task, init = _task_of(split, job, original, trial), trial.read_init(job)
    start, is_geo = _in_lockstep(split, job, task), split.plan.mode == "geo"
    subject = Subject(job, start, original, init.given, task, is_geo, rows=init.rows)
    is_federated = isinstance(split, FederatedSplit)
    return compare(subject, trial, progress, FederatedReplay if is_federated else None)


def _describe(split: Split, device: str) -> Job:
    if isinstance(split, FederatedSplit):
        return replace(describe_federation(split, device), round_steps=1)
    if isinstance(split, CutSplit):
        return replace(describe_pipeline(split, device, None), lockstep=True)
    return describe_split(split, device)


def _in_lockstep(split: Split, job: Job, task: int) -> _Start:
    host, plan = OneProcess(), split.plan
    if isinstance(split, FederatedSplit):
        everyone = Participation(seed=0, clients_per_round=plan.trainers)
        return partial(FederatedAveraging, Deployment(job, split, host), participation=everyone)
    if isinstance(split, CutSplit):
        return partial(PipelineStrategy, Deployment(job, split, host))
    deployment = Deployment(job, split, host)
    if plan.cache or plan.mode == "geo":
        return partial(
            _MergingEachStep, deployment, CachingTrainer if plan.cache else geo_trainer, task
        )
    return partial(SyncStrategy, deployment, tasks=[task])


class _MergingEachStep(OnServers):
    """Trainers that update a copy of their own, and all merge it after every step of one task."""

    def __init__(
        self,
        deployment: Deployment[Split],
        make_trainer: Callable[[WorkerSetup], Trainer],
        task: int,
        workload: Workload,
        start: StartingState,
    ) -> None:
        super().__init__(deployment, workload, start, make_trainer)
        self._task, self._reached = task, workload.first

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        while self._reached != until:
            answers = ask_all(self._host, self._trainers, Trainer.compute, self._task, True)
            self.settle()
            if not (steps := [step for step in answers if step]):
                return
            self._reached += 1
            yield steps


def _task_of(split: Split, job: Job, model: TrainingModel, trial: TrainingTrial) -> int:
    """Which of the split's main programs was made from this original."""
    original, graph = model.main, model.graph
    whole = {name: value.size for name, value in job.tensors.stored.items()}
    copies = split.plan.federation.local if isinstance(split, FederatedSplit) else ()
    for table in hash_tables_of((*split.plan.parameters, *copies)):
        whole |= dict.fromkeys(table.tensors, math.prod(table.shape))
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
        ops = zip(split.mains()[task].numbered(), original.numbered(), strict=False)
        return sum(ours.type == theirs.type for ours, theirs in ops)

    return max(tasks, key=likeness)
