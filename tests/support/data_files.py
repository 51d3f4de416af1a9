"""The same samples in each format of `--data`. A sample maps each slot to its values."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq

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
