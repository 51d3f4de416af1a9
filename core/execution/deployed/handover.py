"""A model and its feeds, in the form in which a runtime takes them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ...data.feeds import Feeds
from ...formats.arrays import values_of
from ...formats.programs import serialise_program
from ...formats.streaming import write_weights
from ...formats.tensors import Array, numpy_dtype
from ...formats.vocabularies import vocabulary_names
from ...formats.weights import Weights
from ...ir.conventions import conventions
from ...ir.dtypes import FP32, LOW
from ...ir.model import Program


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
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model{conventions(program).suffix}")
        params = path.with_suffix(".pdiparams")
        path.write_bytes(serialise_program(program))
        write_weights(Weights(records, weights.combined), lambda _: params, lowered)
        yield str(path), str(params) if records else ""


def typed_arrays(program: Program, feeds: Feeds) -> dict[str, Array]:
    """Each feed's values in the dtype that `program` declares."""
    with np.errstate(over="ignore"):
        return {
            feed.name: np.asarray(values_of(feeds[feed.name]), numpy_dtype(str(feed.dtype)), "C")
            for feed in program.feeds()
        }
