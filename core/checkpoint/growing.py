"""`--init --grow`: trained values in their places within a larger model."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..errors import InputError, listed
from ..formats.tensors import Array
from ..ir.model import Value
from ..partition.hashed.initialisers import initialiser_of
from ..partition.hashed.spec import Hashing, Initialiser
from ..partition.placement import Placement
from ..passes.rates import last_values
from ..tables.draws import Draws
from ..tables.usage import slices
from .lineage import InputColumns, ParameterRecord
from .pieces import KeyedRows
from .saved_rows import SavedRows
from .signature import Signature, TensorMatching

_VALUES_AT_ONCE = 2**20


class Growth:
    """New values come from the model's initialisers, except where zeros keep its scores as they
    were: in a layer's weights on new inputs, and in a new table that is only added to others."""

    def __init__(self, signature: Signature, matching: TensorMatching, seed: int) -> None:
        self._signature, self._matching, self._seed = signature, matching, seed
        self._made = {
            n: v for startup in signature.startups for n, v in last_values(startup).items()
        }
        # The parameters that changed, for the notes.
        self._changes: dict[str, str] = {}

    def fitted(self, saved_name: str, saved: Array, value: Value) -> Array:
        """A saved tensor as the program's `value`. A parameter's state grows as it does."""
        shape, owner = value.shape or (), self._matching.owner(saved_name)
        if (
            saved.ndim != len(shape)
            or not value.is_float
            or not (saved.size and value.size and shape)
        ):
            return saved
        before = self._matching.saved[owner] if owner else None
        after = self._signature.parameters.get(self._matching.places[owner]) if owner else None
        is_whole = before and after and (before.shape, after.shape) == (saved.shape, shape)
        if before and after and is_whole and _describes_rows(before) and _describes_rows(after):
            sources, targets = _input_rows(before.inputs, after.inputs)
        else:
            self._check_appended(saved, value)
            sources = targets = np.arange(min(len(saved), shape[0]))
        if saved.shape == shape and len(targets) == shape[0] and np.array_equal(sources, targets):
            return saved
        grown = self._initial(value, saved)
        kept = tuple(slice(min(sizes)) for sizes in zip(saved.shape[1:], shape[1:], strict=True))
        if _is_layer(self._signature.parameters.get(value.name)):
            grown[(slice(None), *kept)] = 0
        grown[(slice(None), *kept)][targets] = saved[(slice(None), *kept)][sources]
        if value.name in self._signature.parameters:
            self._note_change(value.name, saved.shape, shape)
        return grown

    def widened(self, rows: SavedRows, width: int, table: Placement) -> SavedRows:
        """A hash table's saved rows of that `width`, with the columns that a new key would get."""
        assert table.hashing
        new_width = table.shape[1]
        draws = Draws(table.name, table.hashing, new_width, self._seed)
        fills = dict(zip(table.state, table.hashing.fills, strict=True))
        self._note_change(table.name, (-1, width), (-1, new_width))

        def parts() -> Iterator[KeyedRows]:
            for part in rows.parts():
                columns = dict(part.columns)
                for name in columns.keys() & {table.name, *fills}:
                    wide = np.full((len(part.keys), new_width), fills.get(name, 0), table.dtype)
                    if name == table.name:
                        wide[:] = draws.first_rows(part.keys)
                    wide[:, :width] = columns[name][:, :new_width]
                    columns[name] = wide
                yield part._replace(columns=columns)

        return replace(rows, parts=parts)

    def zeroed_tables(self, new: Sequence[str]) -> list[str]:
        """Those of the `new` parameters that are tables whose zeros change no score, and still
        get a gradient."""
        parameters, summed = self._signature.parameters, self._signature.summed
        old_feeds = {feed for record in self._matching.saved.values() for feed in record.feeds}
        new_feeds = {feed for name in new for feed in parameters[name].feeds} - old_feeds
        return [name for name in new if summed.get(name, frozenset()) - new_feeds]

    def unread_tables(self, new: Sequence[str]) -> list[str]:
        """Those of the `new` parameters that are tables whose rows meet only a layer's zeros."""
        layers = self._signature.layers
        return [name for name in new if name in layers and layers[name] <= self._changes.keys()]

    def notes(self) -> Iterator[str]:
        if self._changes:
            yield f"resized: {listed([*self._changes.values()], 100)}"

    def _note_change(self, name: str, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        how = "in another order" if before == after else f"from {list(before)} to {list(after)}"
        self._changes[name] = f"{name} {how}"

    def _check_appended(self, saved: Array, value: Value) -> None:
        """Without a record of a layer's inputs, new ones may lie anywhere among them."""
        record = self._signature.parameters.get(value.name)
        if record and len(record.inputs) > 1 and (len(saved),) != record.shape[:1]:
            raise InputError(
                f"{self._matching.path} does not say which input each row of {value.name} is for.",
                "Save it again with the program that it was trained with: "
                "`train --init FILE --steps 0 --save NEW`.",
            )

    def _initial(self, value: Value, saved: Array) -> Array:
        """The same in every layout, since each row is drawn from the seed and its number."""
        shape, made = value.shape or (), self._made.get(value.name)
        initialiser = initialiser_of(made) if made else None
        if initialiser is None or (initialiser.kind == "listed" and made and made.shape != shape):
            is_parameter = value.name in self._signature.parameters
            initialiser = Initialiser("normal", (0.0, float(saved.std()) if is_parameter else 0.0))
        width = math.prod(shape[1:])
        draws = Draws(value.name, Hashing(initialiser=initialiser, fills=()), width, self._seed)
        initial = np.empty((shape[0], width), saved.dtype)
        for part in slices(shape[0], max(_VALUES_AT_ONCE // width, 1)):
            initial[part] = draws.first_rows(np.arange(part.start, part.stop, dtype=np.int64))
        return initial.reshape(shape)


def _describes_rows(record: ParameterRecord) -> bool:
    return bool(record.inputs) and (sum(s.width for s in record.inputs),) == record.shape[:1]


def _is_layer(record: ParameterRecord | None) -> bool:
    return bool(record and record.inputs and len(record.shape) == 2)


def _input_rows(
    before: Sequence[InputColumns], after: Sequence[InputColumns]
) -> tuple[Array, Array]:
    """The rows of a saved weight that have a place, and those places."""
    old, new = _spans(before), _spans(after)
    pairs = [(old.pop(key), new.pop(key)) for key in list(old) if key in new]
    # What an op such as a sum makes of all the slots has another label once there is one more.
    for (source, _), rows in old.items():
        alike = [key for key in new if _feeds_in(key[0]) >= _feeds_in(source)]
        pairs += [(rows, new.pop(key)) for key in alike[:1]]
    rows_paired = [pair for spans in pairs for pair in zip(*spans, strict=False)]
    sources, targets = np.array(rows_paired, np.int64).reshape(-1, 2).T
    return sources, targets


def _feeds_in(source: str) -> set[str]:
    return set(source.rpartition(":")[2].split("+"))


def _spans(segments: Sequence[InputColumns]) -> dict[tuple[str, int], range]:
    """The rows of each segment, by its source and by how many of that source came before it."""
    spans, seen, start = {}, Counter[str](), 0
    for segment in segments:
        spans[segment.source, seen[segment.source]] = range(start, start + segment.width)
        seen[segment.source] += 1
        start += segment.width
    return spans
