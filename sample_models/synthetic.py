"""Seeded data with a learnable signal, and seeded starting parameters."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

Arrays = dict[str, np.ndarray]

TABLE_ROWS, SLOTS, DENSE_WIDTH = 1000, 6, 8
IMAGE_SIDE, IMAGE_CLASSES = 12, 4
VOCABULARY, SEQUENCE_LENGTH, SEQUENCE_CLASSES = 32, 12, 4
AD_IDS, AD_DENSE_WIDTH = {"user": 200, "ad": 100, "site": 20}, 3
SERIES_LENGTH, SERIES_WIDTH = 6, 4


def clicks(rows: int, seed: int = 0) -> Arrays:
    """Clicks that depend on the dense features and on ids, of which a few are frequent."""
    rng = np.random.default_rng(seed)
    popularity = rng.permutation(1 / np.arange(1, TABLE_ROWS + 1))
    ids = rng.choice(TABLE_ROWS, (rows, SLOTS), p=popularity / popularity.sum()).astype("int64")
    dense = rng.normal(size=(rows, DENSE_WIDTH)).astype("float32")
    score = rng.normal(size=TABLE_ROWS)[ids].sum(1) + dense @ np.linspace(-2, 2, DENSE_WIDTH)
    label = score + rng.logistic(size=rows) > np.median(score)
    return {"ids": ids, "dense": dense, "label": label.astype("float32")[:, None]}


def ad_lines(rows: int, seed: int) -> str:
    """Slot text. Every seed has the same tastes; some lines lack `site`, and none needs `hour`."""
    tastes, rng = np.random.default_rng(0), np.random.default_rng(seed)
    ids = {slot: rng.integers(1, count, rows) for slot, count in AD_IDS.items()}
    ids["site"][rng.random(rows) < 0.1] = 0
    dense = rng.normal(size=(rows, AD_DENSE_WIDTH)).round(1)
    score = sum(tastes.normal(size=count)[ids[slot]] for slot, count in AD_IDS.items())
    clicked = score + dense @ [0.8, -0.5, 0.2] + rng.logistic(size=rows) > 2
    hours = rng.integers(24, size=rows)
    lines = []
    for row in range(rows):
        words = [f"click:{clicked[row]:d}", f"hour:{hours[row]}"]
        words += [f"{slot}:{own[row]}" for slot, own in ids.items() if own[row]]
        lines.append(" ".join([*words, *(f"dense:{value:g}" for value in dense[row])]) + "\n")
    return "".join(lines)


def stripes(rows: int, seed: int = 0) -> Arrays:
    """Noisy images of stripes, labelled with their direction."""
    rng = np.random.default_rng(seed)
    label = rng.integers(IMAGE_CLASSES, size=(rows, 1), dtype="int64")
    angle = (label * np.pi / IMAGE_CLASSES)[:, :, None, None]
    y, x = np.mgrid[:IMAGE_SIDE, :IMAGE_SIDE]
    frequency = rng.uniform(0.8, 1.6, angle.shape)
    phase = rng.uniform(0, 2 * np.pi, angle.shape)
    image = np.sin(frequency * (x * np.cos(angle) + y * np.sin(angle)) + phase)
    image += rng.normal(size=image.shape)
    return {"image": image.astype("float32"), "label": label}


def sequences(rows: int, seed: int = 0) -> Arrays:
    """Tokens labelled with their commonest residue modulo 4. Padding is random, so masks matter."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(VOCABULARY, size=(rows, SEQUENCE_LENGTH), dtype="int64")
    mask = np.arange(SEQUENCE_LENGTH) < rng.integers(4, SEQUENCE_LENGTH + 1, size=(rows, 1))
    counts = [((tokens % SEQUENCE_CLASSES == k) & mask).sum(1) for k in range(SEQUENCE_CLASSES)]
    label = np.argmax(counts, axis=0).astype("int64")[:, None]
    return {"tokens": tokens, "mask": mask.astype("float32"), "label": label}


def series(rows: int, seed: int = 0) -> Arrays:
    """Series labelled with the channel whose even steps most exceed its odd steps."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, SERIES_LENGTH, SERIES_WIDTH)).astype("float32")
    label = (values[:, ::2].sum(1) - values[:, 1::2].sum(1)).argmax(1)
    return {"series": values, "label": label.astype("int64")[:, None]}


def starting_parameters(shapes: Mapping[str, Sequence[int]]) -> Arrays:
    """Values that depend only on each name and shape, and so not on Paddle's version."""
    return {name: _starting_value(name, tuple(shapes[name])) for name in sorted(shapes)}


def _starting_value(name: str, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, name.endswith((".scale", ".variance")), dtype="float32")
    fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    deviation = 0.3 if "embedding" in name else fan_in**-0.5
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return rng.normal(0, deviation, shape).astype("float32")
