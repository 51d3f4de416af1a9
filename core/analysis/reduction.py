"""How the loss of a batch follows from the losses of its parts."""

from typing import Literal

from ..ir.dataflow import touched, written
from ..ir.model import Program, Value

Reduction = Literal["mean", "sum"]

_LINEAR = frozenset(
    """add add_n assign cast concat flatten reshape scale squeeze stack subtract
    unsqueeze""".split()  # noqa: SIM905
)
_OVER_ELEMENTS: dict[str, Reduction] = {"mean": "mean", "mean_all": "mean", "sum": "sum"}
# The losses that reduce by themselves say how in this attribute.
_ATTRIBUTE = "reduction"
# A term that no batch bears on, such as a penalty, is its own mean.
_FIXED: Reduction = "mean"


def loss_reduction(program: Program, loss: Value) -> Reduction | None:
    """None where it is neither the mean nor the sum of a term for each sample."""
    fed = set(program.feeds())
    per_sample = {feed for feed in fed if feed.size != 1}
    reduced: dict[Value, Reduction | None] = {}
    for op in program.body.ops:
        if fed.isdisjoint(read := touched(op)):
            continue
        fed.update(results := written(op))
        totals = [reduced.get(v) for v in read if v in fed and v not in per_sample]
        if not per_sample.isdisjoint(read):
            how = _OVER_ELEMENTS.get(op.kind) or _OVER_ELEMENTS.get(str(op.attrs.get(_ATTRIBUTE)))
            for value in results:
                if value.size is None or (value.size != 1 and not _drops_batch(read[0], value)):
                    per_sample.add(value)
                else:
                    reduced[value] = how
        elif op.kind == "divide" and totals == ["sum", "sum"]:
            # A masked mean. It is exact where each part has the same share of unmasked terms.
            reduced[results[0]] = "mean"
        elif op.kind in _LINEAR or op.kind in _OVER_ELEMENTS:
            has_terms = op.kind in ("add", "add_n", "subtract")
            totals += [_FIXED for v in read if has_terms and v not in fed]
            reduced |= dict.fromkeys(results, totals[0] if len(set(totals)) == 1 else None)
        elif totals[1:] == [] and (
            op.kind == "multiply" or (op.kind == "divide" and read[0] in fed)
        ):
            reduced[results[0]] = totals[0]
    # The gradient of a loss with a number for each sample starts from ones, as their sum's does.
    return "sum" if loss in per_sample else reduced.get(loss)


def _drops_batch(operand: Value, result: Value) -> bool:
    return operand.size is None and result.size is not None
