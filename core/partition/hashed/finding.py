"""Which of a program's tables are hash tables, and all that the program says of each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ...analysis.graph import Parameter, TrainingGraph
from ...analysis.op_roles import is_optimizer
from ...errors import InputError, did_you_mean
from ...ir.dataflow import with_blocks
from ...ir.dtypes import LOW
from ...ir.model import Op, Program, Value
from ...passes.counters import counter_readers
from ...passes.pipeline import TrainingProgram
from ...passes.rates import filled_numbers, last_values
from ..elementwise import is_elementwise, updates_by_row
from ..embeddings import Embedding, find_tables, lookups_of
from ..placement import Placement, Shard
from .entries import entry_of
from .initialisers import initialiser_of
from .spec import Hashing


@dataclass(frozen=True)
class FoundHashTable:
    embedding: Embedding
    # The optimizer's tensors that have a row for each key.
    state: tuple[str, ...]
    hashing: Hashing

    def placement(self) -> Placement:
        """In one process, which is then server 0."""
        value = self.embedding.value
        shape, dtype = value.shape or (), str(value.dtype)
        shards = (Shard(0, 0, shape[0]),)
        return Placement(value.name, shape, dtype, True, self.state, shards, self.hashing)


class _ObstacleError(Exception):
    pass


def find_hash_tables(
    program: Program,
    graph: TrainingGraph,
    startup: Program | None,
    globs: Sequence[str],
    warnings: list[str],
    refused: Mapping[str, str] | None = None,
) -> dict[str, FoundHashTable]:
    """A table that `globs` names is refused if it cannot be hashed. One that only the program
    declares as a hash table then stays a plain one, with a warning.

    `refused` says why some tables cannot be pulled by row, as other programs may show.
    """
    lookups = lookups_of(program)
    counters = counter_readers(program, lookups)
    named = {name for name in lookups if _matches(name, globs)}
    declared = {n for n, ops in lookups.items() if any(o.attrs.get("is_distributed") for o in ops)}
    wanted = [name for name in lookups if name in named or name in declared or name in counters]
    tables, reasons = find_tables(program, graph) if wanted else ({}, {})
    reasons, found = {**reasons, **(refused or {})}, {}
    for name in wanted:
        try:
            if name in reasons or name not in tables:
                raise _ObstacleError(reasons.get(name, "it is not sparse=True"))
            found[name] = _hash_table(
                tables[name], program, graph, startup, counters.get(name), warnings
            )
        except _ObstacleError as obstacle:
            if name in named:
                cause = f"{name} cannot be a hash table, since {obstacle}."
                raise InputError(cause, "Mend that, or leave it out of --hash-tables.") from None
            warnings.append(f"{name} is no hash table and keeps its size, since {obstacle}")
    return found


def keep_hash_tables(training: TrainingProgram) -> None:
    """In one process the program stays as it is, and `train` finds these tables again."""
    main, globs = training.main, training.update_options.hash_tables
    check_globs(globs, [main])
    found = find_hash_tables(main, training.graph, training.startup, globs, training.warnings)
    for name, table in found.items():
        training.pinned.append(table.embedding.value)
        training.notes.append(hashing_note(name, table.hashing))
        if not table.hashing.is_by_row:
            training.warnings.append(slow_update(name))


def hashing_note(name: str, hashing: Hashing) -> str:
    parts = [f"{name} is a hash table, and takes any 64-bit key"]
    if hashing.admit_count > 1:
        parts.append(f"a key gets a row once it has occurred {hashing.admit_count:,} times")
    if hashing.admit_probability < 1:
        parts.append(f"each occurrence admits a key with the chance {hashing.admit_probability:g}")
    if hashing.has_counters:
        parts.append("columns 0 and 1 count its shows and clicks")
    return "; ".join(parts)


def slow_update(name: str) -> str:
    return (
        f"the update changes every row of {name} in each step, so it slows as the table grows; "
        "--table-optimizer gives it one that changes only the batch's"
    )


def check_globs(globs: Sequence[str], programs: Iterable[Program]) -> None:
    names = list(dict.fromkeys(name for program in programs for name in lookups_of(program)))
    for glob in globs:
        if not any(_matches(name, [glob]) for name in names):
            known = f"The tables are {', '.join(names[:8])}." if names else "It has no embedding."
            cause = f"--hash-tables {glob} matches no table of the program."
            raise InputError(cause, did_you_mean(glob, names) + known)


def _matches(name: str, globs: Sequence[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)


def _hash_table(
    table: Embedding,
    program: Program,
    graph: TrainingGraph,
    startup: Program | None,
    counters: list[Op] | None,
    warnings: list[str],
) -> FoundHashTable:
    value, name = table.value, table.value.name
    made = last_values(startup).get(name) if startup else None
    if startup is None or made is None:
        raise _ObstacleError("no --startup program has its initialiser")
    if value.dtype in LOW:
        raise _ObstacleError(f"it is stored in {value.dtype}")
    if (initialiser := initialiser_of(made)) is None:
        raise _ObstacleError("its initialiser makes all of it at once")
    if counters and (value.shape or (0, 0))[1] < 2:
        raise _ObstacleError("it lacks the two columns that continuous_value_model reads")
    trained = [p for p in graph.parameters if p.name == name and p.optimizer]
    held = (v for p in trained for port, v in p.state.items() if not port.endswith("_pow"))
    state = tuple(dict.fromkeys(v.name for v in held if v.shape == value.shape))
    fills = filled_numbers(startup)
    if unfilled := [tensor for tensor in state if tensor not in fills]:
        raise _ObstacleError(f"{unfilled[0]} does not start at one number")
    is_read = _check_update(table, graph, trained)
    hashing = Hashing(
        initialiser=initialiser,
        fills=tuple(fills[tensor] for tensor in state),
        is_by_row=not is_read and all(map(_is_by_row, trained)),
        has_counters=bool(counters),
        **entry_of(name, program, table.lookups, counters or (), warnings.append),
    )
    return FoundHashTable(table, state, hashing)


def _check_update(table: Embedding, graph: TrainingGraph, trained: list[Parameter]) -> bool:
    """Returns whether more than its optimizer reads the table, as weight decay does."""
    shape, is_read = table.value.shape, False
    for op in (p.optimizer for p in trained if p.optimizer):
        if not (op.kind.startswith("merged_") or is_elementwise(op, shape)):
            raise _ObstacleError(f"{op.type} needs all of it, unless --table-optimizer is given")
    own: set[Value | None] = {table.gradient}
    for op in with_blocks(graph.update):
        reads = any(value.cell is table.value.cell for value in op.operands())
        if op.blocks or is_optimizer(op) or (own.isdisjoint(op.operands()) and not reads):
            continue
        is_read |= reads
        results = [value for value in op.results() if value.shape == shape]
        if kept := [value for value in results if value.cell.persistable]:
            raise _ObstacleError(f"the update keeps {kept[0].name} beside it")
        own.update(results)
    return is_read


def _is_by_row(parameter: Parameter) -> bool:
    op = parameter.optimizer
    assert op
    return updates_by_row(op, op.inputs["grad"][parameter.position])
