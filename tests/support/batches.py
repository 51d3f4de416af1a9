"""Generators for `--data`, over the CTR sample's rows."""

import time
from pathlib import Path

import numpy as np

BATCH = 32


def in_order(rank, trainers):
    with np.load(Path(__file__).parents[2] / "sample_models" / "ctr" / "data.npz") as file:
        arrays = dict(file)
    for start in range(rank * BATCH, len(arrays["ids"]), trainers * BATCH):
        yield {name: array[start : start + BATCH] for name, array in arrays.items()}


def unequal(rank, trainers):
    for _, batch in zip(range(8 - 5 * rank), in_order(rank, trainers), strict=False):
        yield batch


def one_overflows(rank, trainers):
    """In the third step, trainer 1 gets a number that float16 cannot hold."""
    for step, batch in enumerate(in_order(rank, trainers)):
        yield batch | {"dense": batch["dense"] * 1e6} if (rank, step) == (1, 2) else batch


def wrong_ids(rank, trainers):
    yield from (batch | {"ids": batch["ids"] + 1000} for batch in in_order(rank, trainers))


def pausing(rank, trainers):
    """Before its 13th step, trainer 0 makes `paused` and waits while the test leaves it there."""
    for step, batch in enumerate(in_order(rank, trainers)):
        if (rank, step) == (0, 12) and not Path("resumed").exists():
            Path("paused").touch()
            while not Path("resumed").exists():
                time.sleep(0.05)
        yield batch
