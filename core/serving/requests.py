"""For a Python server: the raw columns of a request, as the feeds of an exported model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data.readers import Faults
from ..data.readers.columns import Header, arrow_cells
from ..data.schema import Schema
from ..data.slot_map import SlotMap
from ..errors import InputError
from ..formats.arrays import Lod, values_of
from ..formats.tensors import Array
from ..options import StrPath
from ..options.parsers import names_in_order
from ..recording.feed_arrays import lod_key
from .served_model import ServedModel


class Features:
    """Turns raw values into feeds, with the code and the transforms that training used."""

    def __init__(self, served: StrPath, slots: str | Sequence[str] = ()) -> None:
        """`served` is an export, or a conversion of one. `slots` are as `train --slots`."""
        self._schema: Schema = ServedModel.read(Path(served)).schema()
        self._slots = SlotMap(names_in_order(slots), self._schema)

    def __call__(self, columns: Mapping[str, Any]) -> dict[str, Array]:
        """Each column has a value for each sample: text, a number, a list of them, or None.

        Returns an array for each feed. The offsets of a ragged one are under NAME.lod.
        """
        names = [str(name) for name in columns]
        header, given = Header(Path("the request"), names, self._slots), list(columns.values())
        cells = {place: arrow_cells(names[place], given[place]) for place in header.used}
        lengths = {len(column) for column in cells.values()}
        if len(lengths) != 1 or 0 in lengths:
            cause = "the request's columns are empty, or of different lengths."
            raise InputError(cause, "Give each a value for every sample.")
        batch = header.samples(cells.__getitem__, lengths.pop(), faults := Faults()).batch()
        if faults:
            raise InputError(f"in sample {min(faults)} of the request, {faults[min(faults)]}.")
        feeds = {name: values_of(tensor) for name, tensor in batch.items()}
        for name, tensor in batch.items():
            if isinstance(tensor, Lod):
                feeds[lod_key(name, 0)] = np.array(tensor.offsets[0], np.int64)
        return feeds
