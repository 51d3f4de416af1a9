"""Runs the user's optimizer on pushed gradients: on a server, or on a trainer's own copy."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from ...formats.tensors import Array, numpy_dtype
from ...partition.plan import OVERFLOW_FEED, SplitPlan, gradient_feed, rows_feed
from ...tables.shard import Loan
from ...tables.table import Tensors
from .pushes import Push, narrowed, summed_rows
from .role_state import RoleState


class Updater:
    """Its programs are the role's `main` and `norms` that have this prefix."""

    def __init__(self, plan: SplitPlan, state: RoleState, prefix: str = "") -> None:
        self._tasks, self._state, self._prefix = plan.tasks, state, prefix
        self._dtypes = {p.name: numpy_dtype(p.dtype) for p in plan.parameters}

    def pull(
        self, dtypes: Mapping[str, str], rows: Mapping[str, Array], trains: bool = True
    ) -> Tensors:
        """Each tensor in the dtype asked for: whole, or those rows of a table."""
        shards, session = self._state.shards, self._state.session
        return {
            name: narrowed(
                shards[name].pull(rows[name], trains) if name in rows else session.view(name), dtype
            )
            for name, dtype in dtypes.items()
        }

    def measure(self, pushes: Sequence[Push]) -> Tensors:
        """Its parts of the norms of the pushes' mean gradient, if the update clips by any."""
        task = pushes[0].task
        if not self._tasks[task].norms:
            return {}
        program = self._state.program(self._prefix + "norms", task)
        names = [name for name, _ in program.fetches()]
        if not names:
            return {}
        with self._feeding(pushes, is_update=False) as feeds:
            return dict(zip(names, self._state.session.run(program, feeds), strict=True))

    def apply(self, pushes: Sequence[Push], norms: Mapping[str, Array]) -> None:
        """Makes one update, from the mean of the pushes."""
        program = self._state.program(self._prefix + "main", pushes[0].task)
        overflow = np.array([any(push.overflow for push in pushes)])
        with self._feeding(pushes, is_update=True) as feeds:
            if program.body.ops:
                self._state.session.run(program, {**feeds, **norms, OVERFLOW_FEED: overflow})

    @contextmanager
    def _feeding(self, pushes: Sequence[Push], is_update: bool) -> Iterator[Tensors]:
        """The feeds for the mean gradient. Meanwhile each table's shard has lent its rows."""
        state, first = self._state, pushes[0]
        state.load(first.counters)
        feeds = {}
        for name in (name for name in first.gradients if name not in first.ids):
            terms = self._terms(name, pushes)
            with np.errstate(all="ignore"):
                feeds[gradient_feed(name)] = sum(terms[1:], terms[0])
        with ExitStack() as loans:
            for name in first.ids:
                ids = [push.ids[name].astype(np.int64, copy=False) for push in pushes]
                rows, tally = ids[0], None
                if name in first.tallies:
                    rows, tally = summed_rows(ids, [push.tallies[name] for push in pushes])
                if name not in first.gradients:
                    # A frozen hash table still admits and counts its keys.
                    if is_update:
                        state.shards[name].write_rows(rows, {}, tally)
                    continue
                with np.errstate(all="ignore"):
                    rows, gradient = summed_rows(ids, self._terms(name, pushes))
                loan = Loan(rows, tally, name in self._tasks[first.task].by_row, is_update)
                places = loans.enter_context(state.shards[name].lend(state.session, loan))
                if not len(rows):
                    # Paddle's optimizers do not count a step on an empty tensor.
                    places = np.zeros(1, np.int64)
                    gradient = np.pad(gradient, ((0, 1), (0, 0)))
                feeds[rows_feed(name)] = places.astype(np.int64, copy=False)
                feeds[gradient_feed(name)] = gradient
            yield feeds

    def _terms(self, name: str, pushes: Sequence[Push]) -> list[Array]:
        """Each push's share of the mean: unscaled, and in the parameter's own dtype."""
        dtype, terms = self._dtypes[name], []
        for push in pushes:
            term = push.gradients[name].astype(dtype, copy=False)
            divisor = push.scale * len(pushes)
            with np.errstate(all="ignore"):
                terms.append(
                    term if divisor == 1 else np.asarray(np.divide(term, divisor, dtype=dtype))
                )
        return terms
