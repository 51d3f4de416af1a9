"""One server's hash table at 10 million keys: its speed, and its memory beyond the rows."""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from measure import print_table

from ampify.core.partition.hashed.spec import Hashing, Initialiser
from ampify.core.partition.placement import Placement, Shard
from ampify.core.tables.hash_shard import HashShard

WIDTH, BATCH, LOOKUPS = 8, 10_000, 5_000_000
# An odd factor gives distinct numbers distinct keys, all over the 64 bits.
_SPREAD = np.uint64(0xD1342543DE82EF95)


def keys_of(numbers: np.ndarray) -> np.ndarray:
    return (numbers.astype(np.uint64) * _SPREAD).view(np.int64)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def rate(action, batches: list[np.ndarray]) -> float:
    start = time.perf_counter()
    for batch in batches:
        action(batch)
    return sum(map(len, batches)) / (time.perf_counter() - start)


def measure(count: int, file: Path | None) -> list[str]:
    """The rows have Adam's two moments beside them."""
    hashing = Hashing(initialiser=Initialiser("uniform", (-1.0, 1.0)), fills=(0.0, 0.0))
    table = Placement("table", (1, WIDTH), "float32", True, ("m", "v"), (Shard(0, 0, 1),), hashing)
    shard, tally = HashShard(table, 0, file), np.ones((BATCH, 1), np.float32)
    before, start = peak_bytes(), time.perf_counter()
    for first in range(0, count, BATCH):
        shard.write_rows(keys_of(np.arange(first, first + BATCH)), {}, tally)
    inserts = count / (time.perf_counter() - start)
    beyond = (peak_bytes() - before) / count - (0 if file else 3 * 4 * WIDTH)
    assert len(shard) == count
    random = np.random.default_rng(0)
    numbers = [np.unique(random.integers(count, size=BATCH)) for _ in range(LOOKUPS // BATCH)]
    lookups = rate(shard.pull, list(map(keys_of, numbers)))
    del shard
    array = np.ones((count, WIDTH), np.float32)
    plain = rate(lambda rows: array.take(rows, axis=0), numbers)
    figures = f"{lookups:,.0f}", f"{lookups / plain:.2f}", f"{inserts:,.0f}", f"{beyond:.1f}"
    return ["--table-dir" if file else "memory", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10_000_000)
    count, rows = parser.parse_args().keys // BATCH * BATCH, []
    with tempfile.TemporaryDirectory() as scratch:
        for file in (None, Path(scratch, "rows")):
            with ProcessPoolExecutor(1) as fresh:
                rows.append(fresh.submit(measure, count, file).result())
    header = ["Rows in", "Look-ups a second", "Of a plain array's", "New keys a second"]
    print_table([*header, "Peak bytes a key, beyond its row and state"], rows)


if __name__ == "__main__":
    main()
