"""The same samples in each format of `--data`. A sample maps each slot to its values."""

import gzip
import pickle

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ampify.core.data.batches import open_data
from ampify.core.data.position import Position
from ampify.core.ir.model import Cell, Value
from ampify.core.options.train import ReadingOptions

ID = Value(Cell("id"), "int64", (-1, 1))
COUNT = 230
TEXT_FORMATS = ("slots", "slots-reversed", "multislot", "csv")
FORMATS = (*TEXT_FORMATS, "parquet")


def text_of(samples, format):
    def line(sample):
        if format == "csv":
            return ",".join(" ".join(map(str, values)) for values in sample.values())
        if format == "multislot":
            return " ".join(str(word) for v in sample.values() for word in (len(v), *v))
        form = "{}:{}" if format == "slots" else "{1}:{0}"
        return " ".join(form.format(name, v) for name, values in sample.items() for v in values)

    header = [",".join(samples[0])] if format == "csv" else []
    return "\n".join([*header, *map(line, samples)]) + "\n"


def write_samples(path, samples, format):
    path.parent.mkdir(parents=True, exist_ok=True)
    if format == "parquet":
        columns = {name: [sample[name] for sample in samples] for name in samples[0]}
        is_float = {n: any(isinstance(v, float) for r in c for v in r) for n, c in columns.items()}
        types = {n: pa.list_(pa.float64() if is_float[n] else pa.uint64()) for n in columns}
        pq.write_table(pa.table(columns, pa.schema(types)), path, row_group_size=50)
    else:
        data = text_of(samples, format).encode()
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def samples_of(arrays, rows=None):
    """The rows of an .npz."""
    lists = {name: array.reshape(len(array), -1)[:rows].tolist() for name, array in arrays.items()}
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def uneven_files(folder, format="slots"):
    """Samples that are nothing but their numbers, up to COUNT."""
    folder.mkdir(exist_ok=True)
    for name, own in {"p-1": range(3), "p-2.gz": range(3, 200), "p-10": range(200, COUNT)}.items():
        if format == "npz":
            np.savez(folder / f"{name}.npz", id=np.array(own))
        else:
            write_samples(folder / name, [{"id": [n]} for n in own], format)
    return folder


def opened(*names, size=8, feed=ID, **options):
    """As a trainer in another process gets it."""
    source = open_data(list(map(str, names)), [feed], size, options=ReadingOptions(**options))
    return pickle.loads(pickle.dumps(source))


def ids(batches):
    return [n for batch in batches for n in batch["id"].ravel().tolist()]


def stored(position):
    """As it comes back from a checkpoint."""
    position = Position.from_json(msgspec.json.decode(msgspec.json.encode(position)))
    assert position
    return position
