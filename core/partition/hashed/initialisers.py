"""Reads a table's initialiser off its startup program, to apply it to one row at a time."""

import math

from msgspec import structs

from ...analysis.op_roles import constant
from ...ir.model import Op, Value
from ...ir.ports import listed_numbers
from .spec import Initialiser

_COPIES = ("assign", "cast", "share_data")


def initialiser_of(made: Value) -> Initialiser | None:
    """None if its rows depend on each other, as an orthogonal matrix's do."""
    op = made.producer
    if op is None:
        return None
    if op.kind in _COPIES:
        return initialiser_of(op.inputs["x"][0])
    if op.kind == "assign_value":
        numbers = tuple(map(float, listed_numbers(op) or op.attrs.get("fp64_values") or ()))
        is_whole = len(numbers) == made.size and all(map(math.isfinite, numbers))
        return Initialiser("listed", numbers) if is_whole else None
    found = _drawn(op)
    seed = op.attrs.get("seed")
    return found and structs.replace(found, seed=seed if isinstance(seed, int) else 0)


def _drawn(op: Op) -> Initialiser | None:
    def read(*names: str) -> tuple[float, ...]:
        numbers = [constant(op, name) for name in names]
        return tuple(n for n in numbers if n is not None and math.isfinite(n))

    if op.kind == "full":
        found = Initialiser("constant", read("value"))
    elif op.kind == "uniform" and not op.attrs.get("diag_num"):
        found = Initialiser("uniform", read("min", "max"))
    elif op.kind == "gaussian":
        found = Initialiser("normal", read("mean", "std"))
    elif op.kind == "truncated_gaussian_random" and len(moments := read("mean", "std")) == 2:
        # Paddle 2 cuts at two deviations, and Paddle 3 at the numbers a and b.
        mean, std = moments
        bounds = [(bound - mean) / (std or 1) for bound in read("a", "b")] or [-2.0, 2.0]
        found = Initialiser("truncated", (mean, std, *bounds))
    else:
        return None
    return found if found.fits(1) else None
