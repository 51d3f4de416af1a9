"""A push: the gradients that a trainer sends, how several add up, and how they travel narrow."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...execution.session import Rows
from ...formats.tensors import Array, numpy_dtype
from ...formats.weights.rounding import nearest
from ...ir.dtypes import FP16, LOW
from ...tables.replica import Changes
from ...tables.table import Table, Tensors
from ..gradients import Gradient, scaled

# A push's largest gradient is brought to just below 2 to this power: float16 ends at 2^16.
_TOP_EXPONENT, _MOST_EXPONENT = 15, 60


class Push(NamedTuple):
    """One trainer's gradients, times `scale`. `ids` says which rows a table's gradient holds."""

    gradients: Tensors
    ids: Tensors
    task: int = 0
    scale: float = 1.0
    overflow: bool = False
    # For each hash table, trained or not, how often the batch held each of its `ids`.
    tallies: Tensors = {}  # noqa: RUF012
    # Stored tensors that the update is to read, such as a federated client's count of steps.
    counters: Tensors = {}  # noqa: RUF012

    def only(self, names: Collection[str]) -> "Push":
        """The part that concerns those parameters."""
        gradients, ids, tallies = (
            {name: tensor for name, tensor in tensors.items() if name in names}
            for tensors in (self.gradients, self.ids, self.tallies)
        )
        return self._replace(gradients=gradients, ids=ids, tallies=tallies)

    def add_changes(self, table: str, changes: Changes, is_trained: bool) -> None:
        """Enters how far a replica's rows have moved, in place of their gradient."""
        if is_trained:
            self.ids[table], self.gradients[table] = changes.ids, changes.tensors[table]
        if changes.tally is not None:
            self.ids[table], self.tallies[table] = changes.ids, changes.tally

    def unscaled(self, tables: Mapping[str, Table]) -> dict[str, Gradient]:
        """The gradients in the form in which a program that holds the whole tables has them."""
        found: dict[str, Gradient] = dict(self.gradients)
        for name in self.ids.keys() & self.gradients.keys():
            found[name] = Rows(self.ids[name], self.gradients[name], tables[name].height)
        return {name: scaled(gradient, 1 / (self.scale or 1)) for name, gradient in found.items()}


def added(pushes: Sequence[Push]) -> Push:
    """The sum of some shares of a batch, or of its parameters. Low terms are added in fp32."""
    scale = min(push.scale for push in pushes)
    total = pushes[0]._replace(gradients={}, ids={}, tallies={}, scale=scale)
    for name in dict.fromkeys(name for push in pushes for name in (*push.gradients, *push.ids)):
        ids = [push.ids[name] for push in pushes if name in push.ids]
        gradients = [_at_scale(p, name, scale) for p in pushes if name in p.gradients]
        tallies = [push.tallies[name] for push in pushes if name in push.tallies]
        for terms, sums in ((gradients, total.gradients), (tallies, total.tallies)):
            if len(terms) > 1:
                terms = [t.astype(np.float32) if t.dtype.name in LOW else t for t in terms]
            with np.errstate(all="ignore"):
                if terms and ids:
                    total.ids[name], sums[name] = summed_rows(ids, terms)
                elif terms:
                    sums[name] = np.asarray(sum(terms[1:], terms[0]))
    return total


def _at_scale(push: Push, name: str, scale: float) -> Array:
    own = push.gradients[name]
    return own if push.scale == scale else np.asarray(scaled(own, scale / push.scale))


def summed_rows(rows: Sequence[Array], terms: Sequence[Array]) -> tuple[Array, Array]:
    """Each row once, with the sum of its terms."""
    if len(rows) == 1:
        return rows[0], terms[0]
    union = np.unique(np.concatenate(rows))
    total = np.zeros((len(union), *terms[0].shape[1:]), terms[0].dtype)
    for own, term in zip(rows, terms, strict=True):
        total[np.searchsorted(union, own)] += term
    return union, total


def summed_norms(parts: Sequence[Tensors]) -> Tensors:
    """A clip by norm needs the whole gradient's, and each holder of parameters has a part."""
    totals: Tensors = {}
    for name, part in (item for tensors in parts for item in tensors.items()):
        totals[name] = totals[name] + part if name in totals else part
    return totals


def narrowed(array: Array, dtype: str) -> Array:
    """A copy in the dtype in which it travels."""
    with np.errstate(over="ignore"):
        return nearest(array, numpy_dtype(dtype))


def narrowed_push(push: Push, wires: Mapping[str, str]) -> Push:
    """Each push gets a scale of its own, so that none overflows and no step is skipped."""
    dtypes = {name: wires[name] for name in push.gradients if name in wires}
    if not dtypes:
        return push
    halves = (push.gradients[name] for name, dtype in dtypes.items() if dtype == FP16)
    peak = max((float(np.abs(gradient).max(initial=0)) for gradient in halves), default=0)
    exponent = _TOP_EXPONENT - math.frexp(peak)[1] if 0 < peak < math.inf else 0
    factor = 2.0 ** min(exponent, _MOST_EXPONENT)
    with np.errstate(over="ignore"):
        gradients = {name: np.asarray(own * factor) for name, own in push.gradients.items()}
    gradients |= {name: narrowed(gradients[name], dtype) for name, dtype in dtypes.items()}
    return push._replace(gradients=gradients, scale=push.scale * factor)
