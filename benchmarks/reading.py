"""How fast `train` reads each data format, against a Python loop over the same text.

python benchmarks/reading.py [--samples N]

A sample is a label, 26 ids and 13 floats. Rates are by CPU time, so they are those of one core.
"""

import argparse
import gzip
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ampify.core.data.batches import open_data
from ampify.core.ir.model import Cell, Value
from ampify.core.options.train import ReadingOptions

SLOTS, DENSE, BATCH, DISTINCT = 26, 13, 1000, 20_000
NAMES = ["label", *(f"s{n}" for n in range(SLOTS))]
FEEDS = [Value(Cell(name), "int64", (-1, 1)) for name in NAMES]
FEEDS.append(Value(Cell("dense"), "float32", (-1, DENSE)))
LINES = {
    "multislot": "1 %d " * len(NAMES) + f"{DENSE}" + " %.4f" * DENSE,
    "slots": " ".join([f"{name}:%d" for name in NAMES] + ["dense:%.4f"] * DENSE),
    "slots-reversed": " ".join([f"%d:{name}" for name in NAMES] + ["%.4f:dense"] * DENSE),
    "csv": ",".join(["%d"] * len(NAMES) + ["%.4f"] * DENSE),
}


def write_files(folder, repeats):
    random = np.random.default_rng(0)
    ids = random.integers(0, 1_000_000, (DISTINCT, len(NAMES)))
    ids[:, 0] %= 2
    dense = random.random((DISTINCT, DENSE)).round(4)
    for name, line in LINES.items():
        text = "".join(line % tuple(row) + "\n" for row in np.hstack([ids, dense]).tolist())
        header = ",".join(NAMES + [f"dense_{n}" for n in range(DENSE)]) + "\n"
        (folder / name).write_text(header * (name == "csv") + text * repeats)
        if name == "multislot":
            (folder / "multislot.gz").write_bytes(gzip.compress(text.encode(), 6) * repeats)
    table = pa.table({**dict(zip(NAMES, ids.T, strict=True)), "dense": list(dense)})
    pq.write_table(pa.concat_tables([table] * repeats), folder / "parquet", DISTINCT)


def opened(paths, **options):
    options = ReadingOptions(slots=[feed.name for feed in FEEDS], **options)
    return open_data(list(map(str, paths)), FEEDS, BATCH, options=options)


def counted_and_read(paths, **options):
    yield from opened(paths, **options).batches()


def python_batches(path):
    """What a team's own generator does with MultiSlot."""
    with path.open() as file:
        while lines := [line.split() for _, line in zip(range(BATCH), file, strict=False)]:
            ids = np.array([words[1 : 2 * len(NAMES) : 2] for words in lines], np.uint64)
            dense = np.array([words[-DENSE:] for words in lines], np.float32)
            yield {"label": ids[:, :1], "ids": ids[:, 1:], "dense": dense}


def rate(batches):
    began = time.process_time()
    return sum(len(batch["label"]) for batch in batches) / (time.process_time() - began)


def peak_megabytes(paths):
    tracemalloc.start()
    rate(counted_and_read(paths))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200_000)
    repeats = max(parser.parse_args().samples // DISTINCT, 1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_files(folder, repeats)
        text = folder / "multislot"
        loop = rate(python_batches(text))
        cases = {name: ([folder / name], {}) for name in (*LINES, "parquet", "multislot.gz")}
        cases["multislot, --shuffle"] = [text], {"shuffle": True}
        cases["multislot.gz, --shuffle"] = [folder / "multislot.gz"], {"shuffle": True}
        readings = {name: counted_and_read(paths, **own) for name, (paths, own) in cases.items()}
        for trainers in (2, 16):
            # The driver counts the samples, once for all trainers.
            readings[f"multislot, one of {trainers} trainers"] = opened([text]).batches(0, trainers)
        print(f"{'multislot, Python loop':32} {loop:10,.0f} lines/s")
        for name, batches in readings.items():
            lines = rate(batches)
            print(f"{name:32} {lines:10,.0f} lines/s  {lines / loop:4.1f} times the loop")
        began = time.process_time()
        lines = opened([text]).rows / (time.process_time() - began)
        print(f"{'multislot, counting alone':32} {lines:10,.0f} lines/s")
        copies = [folder / f"copy-{n}" for n in range(10)]
        for copy in copies:
            copy.hardlink_to(text)
        small, large = peak_megabytes([text]), peak_megabytes(copies)
        print(f"peak of arrays and text: {small:.0f} MB, and {large:.0f} MB for ten times the data")


if __name__ == "__main__":
    main()
