"""`train` on one party's own folder: the common driver, with rows and checkpoints agreed on."""

from contextlib import closing, nullcontext
from dataclasses import replace

from ...data.batches import BatchSource
from ...data.data_files import find_data_files
from ...data.parties import epochs_ahead
from ...data.sources import Files
from ...errors import RunError
from ...options.train import TrainOptions
from ...partition.parties.party_split import PartySplit
from ...progress import Progress
from ...report.units import counted
from ..driver import Driver
from ..job import DataRequest, Job, StartingState, Workload, describe_split
from ..result import Details, TrainResult
from ..strategies.strategy import Strategy
from .matching import match_rows, read_own_rows
from .messages import PartySettings
from .party_strategy import PartyStrategy
from .peers import Peers

_DEFAULT_PRIVACY = 1.0


def describe_party(split: PartySplit, device: str) -> Job:
    job = describe_split(split, device)
    tensors = replace(job.tensors, is_one_partys=True)
    return replace(
        job, main=split.joined.program, tensors=tensors, has_loss=split.plan.part.has_loss
    )


def train_party(split: PartySplit, options: TrainOptions, progress: Progress) -> TrainResult:
    with closing(Peers(split.plan.party, options.connection, options.timeout)) as peers:
        return _PartyRun(split, peers, options, progress).result()


class _PartyRun:
    def __init__(
        self, split: PartySplit, peers: Peers, options: TrainOptions, progress: Progress
    ) -> None:
        self._split, self._peers, self._options, self._progress = split, peers, options, progress
        self._privacy = options.label_privacy
        if peers.leads and self._privacy is None:
            self._privacy = _DEFAULT_PRIVACY
        job = describe_party(split, options.device)
        self._job = replace(job, peers=peers, data_opener=self._open_matched)
        # How many rows of --data, and then of --eval-data, all parties have.
        self._matched: list[int] = []
        self._notes = list[str]()
        self._warnings = list[str]()
        self._bad_lines = 0
        # What is wrong on this side should not wait for the others, or for a long matching.
        if options.evaluation.eval_data:
            find_data_files(options.evaluation.eval_data)

    def result(self) -> TrainResult:
        result = Driver(self._job, self._start, self._options, self._progress).run()
        if self._peers.another_stops:
            raise RunError(
                f"another party was asked to stop, so all did, after step {result.last_step:,}.",
                "Run every party's command again with --resume.",
            )
        details = result.details | Details(matched_rows=self._matched[0])
        if self._options.evaluation.eval_data:
            details["matched_eval_rows"] = self._matched[-1]
        return replace(
            result,
            bad_lines=self._bad_lines,
            notes=[*result.notes, *self._notes],
            warnings=[*result.warnings, *self._warnings],
            details=details,
        )

    def _open_matched(self, request: DataRequest) -> BatchSource:
        """The rows that all parties have. The first request also waits for the others."""
        flag, names, size, reading, group = request
        schema = self._job.schema()
        # What looks like a label to a party without the loss is none.
        schema = schema if self._job.has_loss else replace(schema, labels={})
        schema = schema.with_key(group) if group else schema
        rows = read_own_rows(names, schema, size, reading, self._options.id_column)
        if not self._matched:
            self._peers.greet(
                "train", _settings(self._options), self._progress, label_privacy=self._privacy
            )
            self._bad_lines = rows.bad_lines
        keys, batching = match_rows(self._peers, rows, not self._privacy, flag, self._progress)
        self._matched.append(len(keys))
        if rows.bad_lines:
            self._warnings.append(f"skipped {counted(rows.bad_lines, 'bad line')} of {flag}")
        if left := len(rows.keys) - len(keys):
            self._notes.append(
                f"left out {counted(left, 'row')} of {flag} that not all parties have"
            )
        return rows.matched(keys, batching)

    def _start(self, workload: Workload, state: StartingState) -> nullcontext[Strategy]:
        assert isinstance(workload.data, Files)
        self._peers.check_place((workload.first, epochs_ahead(workload.data)))
        privacy = self._privacy or 0.0
        return nullcontext(
            PartyStrategy(self._job, self._split, self._peers, privacy, workload, state)
        )


def _settings(options: TrainOptions) -> PartySettings:
    reading, evaluation, state = options.reading, options.evaluation, options.state
    return PartySettings(
        batch_size=options.batch_size,
        data=bool(options.data),
        steps=options.steps,
        epochs=reading.epochs or (1 if options.steps is None else None),
        shuffle=reading.shuffle,
        seed=reading.seed,
        skip_unfinished=reading.skip_unfinished,
        eval_data=bool(evaluation.eval_data),
        eval_every=evaluation.eval_every,
        checkpoint=state.checkpoint is not None,
        checkpoint_every=state.checkpoint_every,
        resume=state.resumes,
        resume_from=state.resume_from,
    )
