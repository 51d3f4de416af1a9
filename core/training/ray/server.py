"""A parameter server: hands out its shards, and runs its programs on the pushed gradients."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...formats.tensors import Array, numpy_dtype
from ...partition.plan import OVERFLOW_FEED, SplitPlan, gradient_feed, rows_feed
from ..checkpoints import Checkpoint
from ..pieces import write_pieces
from ..tables import Push, Tensors
from .store import Store


@dataclass
class Request:
    """All that a trainer asks of a server in one message, in the order in which it is done."""

    rank: int
    push: Push | None = None
    # Whether to answer with the server's parts of the push's norms.
    measures: bool = False
    # If given, the push is applied with them.
    norms: Tensors | None = None
    # What to pull, and which rows of a table's shard.
    dtypes: dict[str, str] = field(default_factory=dict)
    rows: Tensors = field(default_factory=dict)
    # In training, a key that a push would admit at once reads its first row, and not zeros.
    trains: bool = True

    @property
    def is_empty(self) -> bool:
        return self.push is None and self.norms is None and not self.dtypes


class Server:
    def __init__(self, plan: SplitPlan, store: Store) -> None:
        self._plan, self._store, self._session = plan, store, store.session
        self._placed = {parameter.name: parameter for parameter in plan.parameters}
        self._pushes: dict[int, Push] = {}

    def serve(self, request: Request) -> Tensors:
        if request.push:
            self.receive(request.rank, request.push)
        if request.measures:
            return self.measure([request.rank])
        if request.norms is not None:
            self.apply([request.rank], request.norms)
        return self.pull(request.dtypes, request.rows)

    def pull(self, dtypes: Mapping[str, str], rows: Mapping[str, Array]) -> Tensors:
        """Each tensor in the dtype asked for: whole, or those of its rows."""
        view = self._session.view
        return {
            name: view(name).take(rows[name], axis=0).astype(numpy_dtype(dtype), copy=False)
            if name in rows
            else view(name).astype(numpy_dtype(dtype))
            for name, dtype in dtypes.items()
        }

    def receive(self, rank: int, push: Push) -> None:
        self._pushes[rank] = push

    def measure(self, ranks: Sequence[int]) -> Tensors:
        """This server's parts of the norms of those trainers' mean gradient."""
        pushes = [self._pushes[rank] for rank in ranks]
        program = self._store.program("norms", pushes[0].task)
        names = [name for name, _ in program.fetches()]
        parts = self._session.run(program, self._feeds(pushes)) if names else []
        return dict(zip(names, parts, strict=True))

    def apply(self, ranks: Sequence[int], norms: Mapping[str, Array]) -> None:
        """Makes one update, from the mean of what those trainers pushed."""
        pushes = [self._pushes.pop(rank) for rank in ranks]
        program = self._store.program("main", pushes[0].task)
        feeds = {**self._feeds(pushes), **norms}
        feeds[OVERFLOW_FEED] = np.array([any(push.overflow for push in pushes)])
        if program.body.ops:
            with self._sparing_first_rows(pushes):
                self._session.run(program, feeds)

    def read(self, name: str, start: int, stop: int | None) -> Array:
        return np.atleast_1d(self._session.view(name))[start:stop].copy()

    def write(self, name: str, start: int, values: Array) -> None:
        np.atleast_1d(self._session.view(name))[start : start + len(values)] = values

    def save(self, path: Path) -> None:
        write_pieces(path, self._store.pieces())

    def restore(self, checkpoint: Checkpoint) -> None:
        self._store.restore(checkpoint)

    def _feeds(self, pushes: list[Push]) -> Tensors:
        feeds = {}
        for name in pushes[0].gradients:
            dtype = numpy_dtype(self._placed[name].dtype)
            with np.errstate(all="ignore"):
                terms = [
                    np.divide(push.gradients[name], push.scale * len(pushes), dtype=dtype)
                    for push in pushes
                ]
                if name in pushes[0].ids:
                    rows = [push.ids[name] for push in pushes]
                    feeds[rows_feed(name)], feeds[gradient_feed(name)] = _merged(rows, terms)
                else:
                    feeds[gradient_feed(name)] = sum(terms[1:], terms[0])
        return feeds

    @contextmanager
    def _sparing_first_rows(self, pushes: list[Push]) -> Iterator[None]:
        """A lazy optimizer must not move the row that stands in where no rows were pushed."""
        by_row = self._plan.tasks[pushes[0].task].by_row
        tables = [name for name in by_row if name in pushes[0].ids]
        idle = [name for name in tables if not any(len(push.ids[name]) for push in pushes)]
        tensors = (tensor for name in idle for tensor in (name, *self._placed[name].state))
        before = {name: self.read(name, 0, 1) for name in tensors}
        yield
        for name, row in before.items():
            self.write(name, 0, row)


def _merged(rows: list[Array], terms: list[Array]) -> tuple[Array, Array]:
    """Each row once, with the sum of its gradients."""
    if not any(map(len, rows)):
        # Paddle's optimizers do not count a step on an empty tensor.
        return np.zeros(1, np.int64), np.zeros((1, *terms[0].shape[1:]), terms[0].dtype)
    if len(rows) == 1:
        return rows[0], terms[0]
    union = np.unique(np.concatenate(rows))
    total = np.zeros((len(union), *terms[0].shape[1:]), terms[0].dtype)
    for own, term in zip(rows, terms, strict=True):
        total[np.searchsorted(union, own)] += term
    return union, total


def start_server(plan: SplitPlan, files: Mapping[str, bytes], role: str, seed: int) -> Server:
    return Server(plan, Store(plan, files, role, seed))
