"""Saves what a user's generator of feeds yields, so that it can be read many times."""

import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..errors import InputError
from ..formats.user_functions import UserFunction
from ..progress import Progress
from ..recording.feed_arrays import npz_of

MOST_FEEDS = 10_000
MOST_BYTES = 2**32


def spool(
    function: UserFunction, model: str, names: list[str], folder: Path, progress: Progress
) -> None:
    """Writes one .npz for each item. A function that needs an argument is given `model`."""
    generate, number, size = function.load(), 0, 0
    with function.blamed():
        items = generate(model) if _needs_argument(generate) else generate()
    if isinstance(items, Mapping) or not isinstance(items, Iterable):
        cause = f"{function} returns a {type(items).__name__}, not a generator of feeds."
        raise InputError(cause, "Yield one dict of arrays for each run of the model.")
    iterator, end = iter(items), object()
    with progress.task("Making feeds") as advance:
        while True:
            with function.blamed():
                item = next(iterator, end)
            if item is end:
                break
            number += 1
            npz = _saved(item, names, f"feed {number} of {function}")
            size += len(npz)
            if number > MOST_FEEDS or size > MOST_BYTES:
                raise InputError(
                    f"{function} yields more than {MOST_FEEDS:,} feeds or {MOST_BYTES >> 30} GiB, "
                    "which is ampify's limit.",
                    "Make it stop earlier, as itertools.islice does.",
                )
            (folder / f"{number:05}.npz").write_bytes(npz)
            advance()
    if not number:
        raise InputError(f"{function} yields no feeds.", "Check that it finds its files.")


def _needs_argument(function: object) -> bool:
    assert callable(function)
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def _saved(item: object, names: list[str], origin: str) -> bytes:
    remedy = f"Yield a dict of arrays, with the keys {', '.join(names)}."
    if not isinstance(item, Mapping):
        tensors = item if isinstance(item, list | tuple) else [item]
        if len(tensors) != len(names):
            raise InputError(f"{origin} has {len(tensors)} items, not {len(names)}.", remedy)
        item = dict(zip(names, tensors, strict=True))
    try:
        return npz_of(item)
    except (TypeError, ValueError) as error:
        raise InputError(f"{origin} cannot be used: {error}.", remedy) from error
