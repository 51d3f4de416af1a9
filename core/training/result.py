"""What `train` answers."""

from dataclasses import dataclass, field
from typing import TypedDict, cast


class MeanTraffic(TypedDict):
    """The mean for one trainer and step."""

    pull_bytes: int
    push_bytes: int


class TaskResult(TypedDict):
    """Of one task on the held-out data. A metric that does not apply to it is None."""

    # The log loss, or for a regression the mean squared error.
    loss: float | None
    auc: float | None
    gauc: float | None
    # The mean score over the mean label.
    calibration: float | None
    rmse: float | None
    mae: float | None


class Evaluation(TypedDict):
    """Of the held-out data, after the step `step`. Each metric is of the first task that has it."""

    step: int
    # The program's own.
    loss: float
    auc: float | None
    gauc: float | None
    calibration: float | None
    rmse: float | None
    mae: float | None
    # By the name of each task's label.
    aucs: dict[str, float | None]
    tasks: dict[str, TaskResult]
    samples: int
    bad_lines: int


class TableCounts(TypedDict):
    """The keys of a hash table at the end of the run."""

    rows: int
    rows_by_server: list[int]
    # Those that its entry has not admitted yet, and those that this run evicted.
    waiting: int
    evicted: int


class Details(TypedDict, total=False):
    """The keys that only some strategies report."""

    runtime: str
    mode: str
    servers: int
    trainers: int
    # The one role that this process played in a fleet job.
    role: str | None
    trainer_steps: list[int]
    restarts: int
    # With --patience: the step whose weights the job ended on, and whether it stopped early.
    best_step: int
    stopped_early: bool
    trainer_peak_bytes: int
    traffic: MeanTraffic
    # What stages or parties sent each other, as the mean for one batch.
    crossing_bytes: int
    # Of a party's own command: its name, and the rows that all parties have.
    party: str
    matched_rows: int
    matched_eval_rows: int
    # Of the label's owner: its noise, and how well what it sent tells its labels (0.5: not).
    label_privacy: float
    label_leak_auc: float | None
    tables: dict[str, TableCounts]
    # The share of the rows that steps needed which did not have to travel. None without a cache.
    cache_hit_rate: float | None
    # Of a federated job: its averagings, the clients that were lost, and whose private
    # parameters --save has.
    rounds: int
    dropped: list[int]
    client: int | None


class TrainReport(Details):
    passed: bool
    steps: int
    losses: list[float]
    first_step: int
    stopped: bool
    loss_scale: float | None
    skipped_steps: int
    bad_lines: int
    eval: Evaluation | None
    evals: list[Evaluation]
    samples: int
    emulated: bool
    seconds: float
    notes: list[str]
    warnings: list[str]
    failures: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    # One for each step of this run, averaged over the trainers. A party without the label has none.
    losses: list[float]
    steps: int = 0
    # The step at which this run began: 0 unless it resumed.
    first_step: int = 0
    # Whether SIGTERM or Ctrl-C ended it.
    stopped: bool = False
    # The scale at the end, and the number of steps that overflowed in this run.
    loss_scale: float | None = None
    skipped_steps: int = 0
    # The lines of the data that --max-bad-lines skipped.
    bad_lines: int = 0
    # The evaluation of --eval-data on the final weights, and each one of this run.
    eval: Evaluation | None = None
    evals: list[Evaluation] = field(default_factory=list)
    # How many samples all the trainers stepped through.
    samples: int = 0
    # Whether low precision ran on fp32 kernels with rounding.
    emulated: bool = False
    # The time in the steps, without start-up.
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: tuple[str, ...] = ()
    details: Details = field(default_factory=lambda: Details())

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def last_step(self) -> int:
        return self.first_step + self.steps

    @property
    def report(self) -> TrainReport:
        """What `--json` prints."""
        own = {name: held for name, held in vars(self).items() if name != "details"}
        head = {"passed": self.passed}
        return cast(TrainReport, {**head, **own, **self.details})
