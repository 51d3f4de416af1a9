"""What rounding its weights costs a text recogniser, on rendered lines that are hard to read.

python benchmarks/rounding.py RECOGNISER [--files N]

RECOGNISER is a PaddleOCR model for lines of 32 by 320 pixels, such as its English v2 CRNN.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from measure import print_table
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from ampify import core
from ampify.core.execution.executor import Executor
from ampify.core.formats.folders import load_program
from ampify.core.formats.weights import Weights, require_weights

WORDS = (Path(__file__).parent / "trained" / "sentences.txt").read_text("utf-8").split()
HEIGHT, WIDTH, LINES_A_FILE = 32, 320, 6
HEADER = ("Weights", "Size", "Error, rms", "Files over 1e-2", "Lines changed")


def rendered(random: np.random.Generator) -> np.ndarray:
    """A few words and a number: small, faint, blurred and noisy."""
    text = f"{' '.join(random.choice(WORDS, 3))} {random.integers(9999)}"
    size = int(random.integers(9, 20))
    font = ImageFont.load_default(size)
    image = Image.new(
        "L", (int(font.getlength(text)) + 8, size + 10), int(random.integers(150, 256))
    )
    ImageDraw.Draw(image).text((4, 3), text, font=font, fill=int(random.integers(110)))
    image = image.filter(ImageFilter.GaussianBlur(random.uniform(0, 0.9)))
    width = min(WIDTH, image.width * HEIGHT // image.height)
    noise = random.normal(0, random.uniform(0, 8), (3, HEIGHT, width))
    pixels = (np.asarray(image.resize((width, HEIGHT))) + noise).clip(0, 255) / 127.5 - 1
    return np.pad(pixels, [(0, 0), (0, 0), (0, WIDTH - width)]).astype("float32")


def to_nearest(weights: Weights) -> Weights:
    records = {
        name: record.holding(record.read().astype("float16").astype("float32"))
        for name, record in weights.records.items()
        if len(record.shape) > 1 and record.dtype == "float32"
    }
    return replace(weights, records=weights.records | records)


def outputs(model: Path, batches: list[np.ndarray], is_rounded: bool = False) -> list[np.ndarray]:
    path, program = load_program(model)
    weights = require_weights(program, path)
    runner = Executor().load(program, to_nearest(weights) if is_rounded else weights)
    return [runner.run({program.feeds()[0].name: batch})[0] for batch in batches]


def texts(scores: list[np.ndarray]) -> list[list[int]]:
    best = np.concatenate(scores).argmax(axis=-1)
    return [line[(line != 0) & (line != np.r_[0, line[:-1]])].tolist() for line in best]


def figures(got: list[np.ndarray], expected: list[np.ndarray]) -> list[object]:
    pairs = zip(got, expected, strict=True)
    errors = np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])
    changed = sum(a != b for a, b in zip(texts(got), texts(expected), strict=True))
    return [f"{np.sqrt(np.mean(errors**2)):.1e}", (errors > 1e-2).sum(), changed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recogniser", type=Path)
    parser.add_argument("--files", type=int, default=100)
    given, random = parser.parse_args(), np.random.default_rng(0)
    batches = [
        np.array([rendered(random) for _ in range(LINES_A_FILE)]) for _ in range(given.files)
    ]
    expected = outputs(given.recogniser, batches)
    nearest = outputs(given.recogniser, batches, is_rounded=True)
    rows = [["Every matrix and filter rounded to nearest", "", *figures(nearest, expected)]]
    for target in ("cpu", "gpu"):
        with tempfile.TemporaryDirectory() as folder:
            totals = core.convert(given.recogniser, folder, target=target).report["totals"]
            size = totals["weight_bytes_after"] / totals["weight_bytes_before"]
            got = outputs(Path(folder), batches)
        rows.append([f"`--target {target}`", f"{size:.3f}", *figures(got, expected)])
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
