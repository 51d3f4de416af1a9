"""Where a job starts: afresh, or from a checkpoint that any layout may have written."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..data.position import Position
from ..data.sources import BatchSource
from ..errors import InputError
from ..formats.tensors import Array
from ..passes.scaling import VARIABLES
from ..passes.schedule import COUNTER
from ..report.units import counted
from .init_files import no_hash_table
from .lineage import NO_ROWS, Link
from .loading import Checkpoint
from .records import StepRecord
from .run_folder import RunFolder
from .saved_rows import SavedRows
from .signature import StoredTensors, TensorMatching, check_transforms


@dataclass(frozen=True)
class Start:
    step: int
    # Stands where the job goes on.
    data: BatchSource
    # The tensors that the driver hands out whole.
    given: dict[str, Array]
    # What the driver loads into the hash tables.
    rows: list[SavedRows]
    # What the roles read for themselves, and what the next delta of each of its tables follows.
    checkpoint: Checkpoint | None = None
    links: dict[str, Link] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # As in a `StepRecord`.
    untrained: frozenset[str] = frozenset()
    untrained_clients: frozenset[int] = frozenset()


def resumed(
    run: RunFolder, record: StepRecord, tensors: StoredTensors, fresh: Start, trainers: int
) -> Start:
    """The learning rates are the program's, whatever the checkpoint was trained with."""
    saved, settings = run.open(record, tensors.weights), tensors.signature.settings
    check_transforms(record.features, record.model, tensors.signature, run.root)
    places = TensorMatching(record.model, tensors.signature, run.root)
    places.check(saved.__contains__)
    checkpoint = saved.renamed(lambda name: None if name in settings else places.name_of(name))
    _check_fit(checkpoint, tensors, has_constants=record.model is not None)

    position = checkpoint.position or Position.after_steps(record.step, checkpoint.trainers)
    data = fresh.data.resumed(position)

    given = {name: array for name, array in fresh.given.items() if name not in checkpoint}
    if COUNTER in tensors.stored and COUNTER not in checkpoint:
        # A schedule that is new to the job counts the updates that the job has made.
        given[COUNTER] = np.full(tensors.stored[COUNTER].shape or (), record.step, np.int64)
    rows = [rows for rows in fresh.rows if rows.table not in checkpoint]
    # All the rows of a table that was a plain one are new to a delta.
    links = {
        table.name: Link() if checkpoint.is_keyed(table.name) else Link(NO_ROWS)
        for table in tensors.hash_tables
        if table.name in checkpoint
    }
    links |= {own: link for name, link in record.links.items() if (own := places.name_of(name))}
    notes, new_clients = [*data.notes, *places.notes()], _new_clients(checkpoint, tensors, trainers)
    notes += [f"client {rank} is new, and starts its private parameters" for rank in new_clients]
    return Start(
        record.step,
        data,
        given,
        rows,
        checkpoint,
        links,
        notes,
        warnings=list(_new_state(checkpoint, tensors)),
        untrained=frozenset(filter(None, map(places.name_of, record.untrained))),
        untrained_clients=frozenset([*record.untrained_clients, *new_clients]),
    )


def _check_fit(checkpoint: Checkpoint, tensors: StoredTensors, has_constants: bool) -> None:
    checkpoint.check(tensors.stored)
    if keyed := next(filter(checkpoint.is_keyed, tensors.stored), None):
        raise no_hash_table(checkpoint.path, keyed)
    spared = () if has_constants else tensors.constants
    weights = (weight.name for weight in tensors.weights if weight.name not in tensors.constants)
    needed = [*weights, *(name for name in tensors.learned() if name not in spared)]
    if name := next((name for name in needed if name not in checkpoint), None):
        raise InputError(
            f"{checkpoint.path} is no checkpoint of this program: it lacks {name}.",
            "Name the folder that this program's training wrote. If the model has grown, start "
            "from that one with --init --grow.",
        )


def _new_state(checkpoint: Checkpoint, tensors: StoredTensors) -> Iterator[str]:
    """What is no part of the model, such as the state of another optimizer."""
    # Loss scaling begins anew where the checkpoint had none, and masters follow their parameters.
    signature = tensors.signature
    unneeded = {*VARIABLES.values(), COUNTER, *signature.masters, *signature.settings}
    unneeded.update(tensors.constants)
    if new := [name for name in tensors.stored if name not in checkpoint and name not in unneeded]:
        yield (
            f"the checkpoint lacks {counted(len(new), 'stored tensor')}, such as {new[0]}, "
            "which began as in a new job"
        )


def _new_clients(checkpoint: Checkpoint, tensors: StoredTensors, trainers: int) -> list[int]:
    """A client's private parameter goes only to the client of its rank, and only as one."""
    new = set[int]()
    for name in (weight.name for weight in tensors.weights):
        owners, is_private = checkpoint.owners(name), name in tensors.private
        if owners and not is_private:
            raise InputError(
                f"in {checkpoint.path} each client has its own {name}, and here there is one.",
                "Resume with the same --private parameters. Or start a new job from the first "
                "client's with --init.",
            )
        if owners:
            new.update(rank for rank in tensors.clients(trainers) if rank not in owners)
    return sorted(new)
