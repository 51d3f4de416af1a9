"""Where a job starts: afresh, or from a checkpoint that any layout may have written."""

from dataclasses import dataclass, field

from ..data.sources import BatchSource
from ..errors import InputError
from ..formats.tensors import Array
from ..passes.masters import master_names
from ..passes.scaling import VARIABLES
from ..report.units import counted
from ..training.job import Job
from ..training.options import TrainOptions
from .init_files import no_hash_table
from .loading import Checkpoint
from .migrations import WholeCheckpoint
from .parameter_files import matching
from .run_folder import latest_checkpoint
from .saved_rows import SavedRows, rows_in_arrays


@dataclass(frozen=True)
class Start:
    step: int
    # Stands where the job goes on.
    data: BatchSource
    # The tensors that the driver hands out whole, and what the roles read for themselves.
    given: dict[str, Array]
    # What the driver loads into the hash tables.
    rows: list[SavedRows]
    checkpoint: Checkpoint | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def first_start(job: Job, options: TrainOptions, fresh: Start) -> Start:
    """A checkpoint is never overwritten unasked, and a resumed run never starts afresh."""
    root = options.checkpoint
    checkpoint = latest_checkpoint(root, job.tensors.weights) if root else None
    if checkpoint and not options.resume:
        remedy = "Go on from it with --resume, or name another folder."
        raise InputError(f"{root} holds a checkpoint already.", remedy)
    if options.resume and not checkpoint:
        raise InputError(f"{root} holds no checkpoint.", "Start without --resume.")
    return _resumed(job, checkpoint, fresh) if checkpoint else fresh


def restart(job: Job, options: TrainOptions, fresh: Start) -> Start:
    """From the last checkpoint, after a role was lost."""
    root = options.checkpoint
    checkpoint = latest_checkpoint(root, job.tensors.weights) if root else None
    return _resumed(job, checkpoint, fresh) if checkpoint else fresh


def _resumed(job: Job, checkpoint: Checkpoint, fresh: Start) -> Start:
    step, path = checkpoint.step, checkpoint.path
    checkpoint.check(job.tensors.stored)
    if keyed := next(filter(checkpoint.is_keyed, job.tensors.stored), None):
        raise no_hash_table(path, keyed)
    needed = (
        weight.name for weight in job.tensors.weights if weight.name not in job.tensors.constants
    )
    if name := next((name for name in needed if name not in checkpoint), None):
        cause = f"{path} is no checkpoint of this program: it lacks {name}."
        raise InputError(cause, "Name the folder that this program's training wrote.")
    position = checkpoint.position or fresh.data.after_steps(step, checkpoint.trainers)
    is_same = position.identity == fresh.data.identity
    notes = [] if is_same else ["the checkpoint is of other data, so this starts at its beginning"]
    # Loss scaling begins anew where the checkpoint had none, and masters follow their parameters.
    unneeded = {*VARIABLES.values(), *master_names(job.main).values(), *job.tensors.constants}
    new = [name for name in job.tensors.stored if name not in checkpoint and name not in unneeded]
    warnings = [
        f"the checkpoint lacks {counted(len(new), 'stored tensor')}, such as {name}, "
        "which began as in a new job"
        for name in new[:1]
    ]
    warnings += _private_warnings(job, checkpoint)
    data = fresh.data.resumed(position)
    given = {name: array for name, array in fresh.given.items() if name not in checkpoint}
    rows = [saved for saved in fresh.rows if saved.table not in checkpoint]
    if isinstance(checkpoint, WholeCheckpoint):
        given |= matching(checkpoint.arrays, job.tensors.stored, path)
        rows += filter(
            None, (rows_in_arrays(path, t, checkpoint.arrays) for t in job.tensors.hash_tables)
        )
        return Start(step, data, given, rows, None, notes, warnings)
    return Start(step, data, given, rows, checkpoint, notes, warnings)


def _private_warnings(job: Job, checkpoint: Checkpoint) -> list[str]:
    """A client's private parameter goes only to the client of its rank, and only as one."""
    ranks = set(range(len(job.trainers)))
    return [
        f"the checkpoint's {name} is private to its clients, so "
        f"{'for the others' if name in job.tensors.private else 'here'} it began as in a new job"
        for name in (weight.name for weight in job.tensors.weights)
        if (owners := checkpoint.owners(name))
        if name not in job.tensors.private or not ranks.issubset(owners)
    ][:1]
