"""All that one run of `train` loads and saves: its start, its checkpoints and its saved files."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec import structs

from ..data.position import Position
from ..data.sources import BatchSource
from ..errors import InputError
from ..files.output import remove_folder
from ..formats.streamed import Streamed
from ..formats.tensors import Array
from ..options.train import DEFAULT_KEPT, StateOptions
from ..tables.sharded import ShardedTable
from .hash_tables import DeltaChain, load_rows
from .init_files import read_start
from .lineage import ORIGIN, Origin
from .parameter_files import only_finite, write_save
from .records import HeldOutMetrics, RunSummary, Status, StepRecord
from .resuming import Start, resumed
from .run_folder import RunFolder
from .signature import StoredTensors


class SavingRoles(Protocol):
    """What saved state asks of the running job, between two of its steps."""

    @property
    def hash_tables(self) -> Sequence[ShardedTable]: ...

    def parameters(self) -> Iterator[tuple[str, Array]]:
        """Each one but the hash tables, whole and in fp32."""

    def save(self, folder: Path) -> None:
        """Has each role write its part of a checkpoint there."""

    def client(self) -> int | None:
        """Of a federation: whose private parameters `parameters` has given."""

    def trained_clients(self) -> Collection[int]:
        """Of a federation: those that have trained since the roles started."""


class CheckpointPeers(Protocol):
    """The other commands of a job, each of which keeps its own part of every checkpoint."""

    # The same for all of them, and new in each run.
    session: str

    def latest_in_common(self, records: Sequence[StepRecord]) -> StepRecord: ...

    def wait_until_all_have_saved(self, step: int) -> None: ...


class Reached(NamedTuple):
    """How far a run has come."""

    step: int
    position: Position
    summary: RunSummary


class JobState:
    """Every file is checked on construction, and nothing is written before the first checkpoint."""

    def __init__(
        self,
        tensors: StoredTensors,
        options: StateOptions,
        data: BatchSource,
        trainers: int,
        growth_seed: int | None,
        peers: CheckpointPeers | None = None,
    ) -> None:
        self._peers = peers
        self._tensors, self._options, self._trainers = tensors, options, trainers
        self._run = RunFolder(options.checkpoint) if options.checkpoint else None
        # The checkpoint that this run wrote last, or else the one that it went on from.
        self._last, self._has_written = self._resumed_record(), False
        # With --patience: the state whose held-out metric is the best so far.
        self.best: StepRecord | None = None
        self._best_run: RunFolder | None = None
        inherited = self._last.keep if self._last else None
        self._keep = options.keep_checkpoints or inherited
        self.init = init = read_start(options.init, tensors, growth_seed)
        is_started = options.init and init.untrained.isdisjoint(tensors.private)
        self._fresh = Start(
            0,
            data,
            init.given,
            init.rows,
            untrained=frozenset(init.untrained),
            untrained_clients=frozenset(() if is_started else tensors.clients(trainers)),
        )

    def _resumed_record(self) -> StepRecord | None:
        """A checkpoint is never overwritten unasked, and a resumed run never starts afresh."""
        run, options = self._run, self._options
        if run is None:
            return None
        if self._peers and options.resumes:
            step, records = options.resume_from, run.records()
            offered = [r for r in records if (r.is_current if step is None else r.step == step)]
            return self._peers.latest_in_common(offered)
        if options.resume_from is not None:
            return run.at(options.resume_from)
        latest = run.latest()
        if latest and not options.resume:
            remedy = "Go on from it with --resume, or name another folder."
            raise InputError(f"{run.root} holds a checkpoint already.", remedy)
        if options.resume and not latest:
            which = " that passed --min-auc" if run.records() else ""
            raise InputError(f"{run.root} holds no checkpoint{which}.", "Start without --resume.")
        return latest

    def start(self) -> Start:
        """Where the run begins, or begins again after it has lost a role."""
        if self._run and self._last:
            return resumed(self._run, self._last, self._tensors, self._fresh, self._trainers)
        return self._fresh

    @contextmanager
    def keeping_best(self, data: tuple[str, ...]) -> Iterator[None]:
        """Meanwhile `keep_as_best` has a folder. A run that is cut short leaves it to the next."""
        if self._run is None:
            with tempfile.TemporaryDirectory(prefix="ampify-") as scratch:
                self._best_run = RunFolder(Path(scratch))
                yield
            return
        self._best_run, last = RunFolder(self._run.best_folder), self._last
        best = self._best_run.latest()
        goes_on = self._options.resume and last and last.status == "unfinished"
        if goes_on and best and best.run and best.run.data == data:
            self.best = best
        else:
            remove_folder(self._best_run.root)
        yield

    def keep_as_best(self, roles: SavingRoles, reached: Reached) -> None:
        assert self._best_run
        record, earlier = self._record(roles, reached, finishes=False), self.best
        self.best = self._best_run.write(record, roles.save, self._tensors.constants)
        if earlier:
            self._best_run.remove(earlier)

    def best_start(self) -> Start:
        assert self.best and self._best_run
        if self.has_ended_before(self.best.step):
            # A role was lost after the best state had become the run's last checkpoint.
            return self.start()
        return resumed(self._best_run, self.best, self._tensors, self._fresh, self._trainers)

    def load_tables(self, roles: SavingRoles, start: Start) -> None:
        """Completes the start, once the roles have taken their tensors."""
        tables, options = roles.hash_tables, self._options
        load_rows(tables, start.rows)
        self._start, self._chain = start, DeltaChain(tables, start.links)
        if options.checkpoint or options.save_delta or self._best_run:
            self._chain.begin()
        if start.checkpoint:
            start.checkpoint.close()
        # Otherwise the checkpoint may hold what this program has no place for, such as the state
        # of another optimizer.
        self._resumed_whole = not start.warnings

    def has_ended_before(self, step: int) -> bool:
        """Whether the job stands where an earlier run has finished."""
        return bool(self._last and self._last.step == step and self._last.status != "unfinished")

    def note_save(self) -> None:
        """Before the last checkpoint of a run that is about to write --save or --save-delta."""
        options = self._options
        if options.save_delta or (options.save and options.checkpoint):
            self._chain.note_save()

    def write_checkpoint(self, roles: SavingRoles, reached: Reached, finishes: bool) -> None:
        """It replaces this run's earlier one. Those of other runs stay, up to the limit."""
        run, last = self._run, self._last
        if run is None:
            return
        record = self._record(roles, reached, finishes)
        is_rewritten = last is not None and last.step == reached.step and not self._has_written
        if last and is_rewritten:
            # A run without a step of its own adds nothing to the history.
            awaits_gate = last.awaits_gate if last.is_current else record.awaits_gate
            record = structs.replace(record, awaits_gate=awaits_gate, run=last.run or record.run)
        self._last = run.write(record, roles.save, self._tensors.constants)
        if self._peers:
            # Until then, the earlier checkpoint is the last that all of them have.
            self._peers.wait_until_all_have_saved(reached.step)
        if last:
            is_replaced = self._has_written or (is_rewritten and self._resumed_whole)
            self._follow(run, last, is_replaced)
        self._has_written = True
        if finishes:
            remove_folder(run.best_folder)
        self._prune()

    def _record(self, roles: SavingRoles, reached: Reached, finishes: bool) -> StepRecord:
        return StepRecord(
            3,
            reached.step,
            data=reached.position.to_json(),
            status="finished" if finishes or self.has_ended_before(reached.step) else "unfinished",
            awaits_gate=self._options.min_auc is not None,
            keep=self._keep,
            model=self._tensors.signature.parameters,
            features=dict(self._tensors.signature.transforms),
            links=self._chain.links(),
            run=reached.summary,
            session=self._peers.session if self._peers else "",
            untrained=tuple(sorted(self._untrained(reached.step))),
            untrained_clients=tuple(sorted(self._untrained_clients(roles))),
        )

    def _untrained(self, step: int) -> frozenset[str]:
        return self._start.untrained if step == self._start.step else frozenset()

    def _untrained_clients(self, roles: SavingRoles) -> frozenset[int]:
        return self._start.untrained_clients.difference(roles.trained_clients())

    def _follow(self, run: RunFolder, earlier: StepRecord, is_replaced: bool) -> None:
        """Makes the new checkpoint the one after `earlier`, and sets aside those between them."""
        *others, _ = run.records()
        names = [other.folder for other in others]
        if earlier.folder not in names:
            return
        for later in others[names.index(earlier.folder) + 1 :]:
            if later.is_current:
                run.update(structs.replace(later, status="rolled back"))
        if is_replaced:
            run.remove(earlier)
        elif not earlier.is_current:
            run.update(structs.replace(earlier, status="finished"))

    def record_verdict(self, metrics: HeldOutMetrics, passed: bool) -> None:
        """Notes the final evaluation in the last checkpoint. If that fails --min-auc, the job goes
        back to the last state that needed no gate, or passed it."""
        run, last = self._run, self._last
        if run is None or last is None:
            return
        status: Status = last.status if passed or not last.awaits_gate else "rejected"
        awaits_gate = last.awaits_gate and self._options.min_auc is None
        summary = last.run and structs.replace(last.run, eval=metrics)
        if status == "rejected":
            for other in reversed([r for r in run.records()[:-1] if r.is_current]):
                if not other.awaits_gate:
                    break
                run.update(structs.replace(other, status="rejected", awaits_gate=False))
        self._last = structs.replace(last, status=status, awaits_gate=awaits_gate, run=summary)
        run.update(self._last)
        self._prune()

    def _prune(self) -> None:
        run, last = self._run, self._last
        assert run and last
        if last.status != "unfinished" and not last.awaits_gate:
            # So that a step names one checkpoint.
            for other in run.records():
                if other.step == last.step and other.folder != last.folder and not other.is_current:
                    run.remove(other)
        run.prune(self._keep or DEFAULT_KEPT, spared=() if last.is_current else [last.folder])

    def fallback(self) -> str:
        """Says which state a run that failed --min-auc leaves in use."""
        if self._run is None:
            return ""
        if latest := self._run.latest():
            return f"--resume and export use the checkpoint of step {latest.step:,}"
        return f"{self._run.root} has no checkpoint to go on from"

    def save_files(self, roles: SavingRoles, step: int, with_counts: bool) -> None:
        """Writes --save and --save-delta. `with_counts` adds each key's shows, clicks and age."""
        for path, is_delta in ((self._options.save, False), (self._options.save_delta, True)):
            if path:
                dense = only_finite(roles.parameters(), self._tensors.constants, path)
                tables = self._chain.saved_arrays(path, is_delta, with_counts)
                write_save(path, chain(dense, tables, self._origin(roles, step, is_delta)))

    def _origin(
        self, roles: SavingRoles, step: int, is_delta: bool
    ) -> Iterator[tuple[str, Array | Streamed]]:
        """Made last, since only then is the client known."""
        links = self._chain.links() if is_delta else None
        signature = self._tensors.signature
        model, features = signature.parameters, dict(signature.transforms)
        client, untrained = roles.client(), self._untrained(step)
        if client in self._untrained_clients(roles):
            untrained = untrained.union(self._tensors.private)
        origin = Origin(1, step, model, client, links, features, tuple(sorted(untrained)))
        yield ORIGIN, origin.to_array()
