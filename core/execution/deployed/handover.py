"""A model and its feeds, in the form in which a runtime takes them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from ...data.feeds import Feeds
from ...errors import CheckError, listed
from ...files.temporary import native_folder
from ...formats.arrays import values_of
from ...formats.programs import serialise_program
from ...formats.tensors import Array, numpy_dtype
from ...formats.weights import Weights
from ...formats.weights.streaming import write_weights
from ...formats.weights.vocabularies import vocabulary_names
from ...ir.conventions import conventions
from ...ir.dtypes import FP32, LOW
from ...ir.model import Program, Value


class LoadError(CheckError):
    """A runtime refuses a model's file."""


@contextmanager
def saved(program: Program, weights: Weights) -> Iterator[tuple[str, str]]:
    """The paths of the program and of one file with its weights, in the declared dtypes."""
    stored = program.persistables()
    records = {
        name: weights.records[name] for name in sorted({*stored, *vocabulary_names(program)})
    }
    lowered = {
        name: str(value.dtype)
        for name, value in stored.items()
        if value.dtype in LOW and records[name].dtype == FP32
    }
    with native_folder() as folder:
        path = folder / f"model{conventions(program).suffix}"
        params = path.with_suffix(".pdiparams")
        path.write_bytes(serialise_program(program))
        write_weights(Weights(records, weights.combined), lambda _: params, lowered)
        yield str(path), str(params) if records else ""


def typed_arrays(declared: Sequence[Value], feeds: Feeds) -> dict[str, Array]:
    """Each feed's values in the dtype that it is declared with."""
    with np.errstate(over="ignore"):
        return {
            feed.name: np.asarray(values_of(feeds[feed.name]), numpy_dtype(str(feed.dtype)), "C")
            for feed in declared
        }


class FileInterface:
    """Joins a program's feeds and outputs to a file's, by name, or by position if names differ.

    `feeds` are the file's, with their dtypes. Each of its `outputs` may have several names.
    """

    def __init__(
        self, program: Program, feeds: Mapping[str, str], outputs: Sequence[Collection[str]]
    ) -> None:
        ours = [feed.name for feed in program.feeds()]
        # An exporter may leave out a feed that nothing reads.
        sources = list(feeds) if feeds.keys() <= set(ours) else ours
        if len(sources) != len(feeds):
            raise _mismatch(f"takes {listed(list(feeds))}, and the original {listed(ours)}")
        self._feeds = list(zip(sources, feeds, map(numpy_dtype, feeds.values()), strict=True))
        wanted = [name for name, _ in program.fetches()]
        if len(outputs) != len(wanted):
            raise _mismatch(f"has {len(outputs)} outputs, and the original {len(wanted)}")
        places = {name: place for place, names in enumerate(outputs) for name in names}
        is_named_alike = all(name in places for name in wanted)
        self._order = [places[name] for name in wanted] if is_named_alike else range(len(wanted))

    def arrays(self, feeds: Feeds) -> dict[str, Array]:
        with np.errstate(over="ignore"):
            return {
                name: np.asarray(values_of(feeds[source]), dtype, "C")
                for source, name, dtype in self._feeds
            }

    def in_order(self, outputs: Sequence[Array]) -> list[Array]:
        return [outputs[place] for place in self._order]


def _mismatch(difference: str) -> CheckError:
    return CheckError(f"the file {difference}.", "Check that it was made from this model.")
