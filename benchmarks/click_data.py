"""Seeded click logs: a label, 26 ids that follow Zipf's law, and 13 numbers."""

from pathlib import Path

import numpy as np

SLOTS, DENSE, TABLE_ROWS, BATCH = 26, 13, 1_000_001, 1000
SLOT_ORDER = f"label,s1..s{SLOTS},dense"

_EXPONENT, _TELLING_SLOTS = 1.2, 6


def samples(count: int, seed: int) -> dict[str, np.ndarray]:
    """Each slot has popular ids of its own. Six slots and one number bear on the label."""
    world, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    rows, effects = world.permutation(TABLE_ROWS - 1) + 1, world.standard_normal(TABLE_ROWS)
    ranks = random.zipf(_EXPONENT, (count, SLOTS)) % len(rows)
    ids = rows[(ranks + np.arange(SLOTS) * (len(rows) // SLOTS)) % len(rows)]
    dense = random.random((count, DENSE)).round(4).astype(np.float32)
    logits = effects[ids[:, :_TELLING_SLOTS]].sum(1) + 2 * dense[:, 0] - 1
    label = (random.logistic(size=count) < logits).astype(np.int64)
    slots = {f"s{n + 1}": ids[:, n : n + 1] for n in range(SLOTS)}
    return {"label": label[:, None], **slots, "dense": dense}


def write_multislot(path: Path, feeds: dict[str, np.ndarray]) -> None:
    line = " ".join(["1 %d"] * (1 + SLOTS) + [str(DENSE)] + ["%.4f"] * DENSE)
    np.savetxt(path, np.hstack([*feeds.values()]), line)
