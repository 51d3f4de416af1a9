"""Layers whose smallest results count, though they are rounded as coarsely as their terms."""

from collections.abc import Iterable, Iterator

from ...ir.model import Op, Value
from ...ir.ports import has_trait
from ..magnitudes import scalar
from ..plan import Reason
from .forward_pass import SUMS, Findings, ForwardPass, kinds
from .layers import is_layer

_LOGARITHMS = kinds("log log10 log2")
_COPIES = kinds("abs cast scale share_data")
# A power spectrum passes through these, and through a layer of fixed filters, to its logarithm.
_KEEPS_RATIOS = _COPIES | kinds("add clip maximum pow sqrt sum")


def cancellations(forward: ForwardPass) -> Findings:
    candidates = forward.of_kind(lambda op: op.kind in ("multiply", "pow", "square"))
    squares = {op for op in candidates if _is_square(op) and forward.data(op)}
    if squares and forward.computes_low:
        yield from _distances(squares, forward)
        yield from _spectra(squares, forward)


def _is_square(op: Op) -> bool:
    if op.kind == "multiply":
        return op.input("x") is op.input("y")
    return op.kind == "square" or scalar(op, "y") == 2


def _distances(squares: set[Op], forward: ForwardPass) -> Findings:
    """`|x|^2 - 2 x.y + |y|^2` is small where it matters, and its terms are not."""
    flow = forward.flow
    # For each node that holds sums of squares, the tensors that were squared.
    squared: dict[Value, set[Value]] = {}
    for op in flow.ops:
        sources = flow.sources[op]
        found = {root for node in sources for root in squared.get(node, ())}
        if op in squares:
            found = {_copied(node, forward)[0] for node in sources}
        elif not found or not (op.kind in SUMS or op.kind == "sum" or _is_copy(op)):
            continue
        squared.update(dict.fromkeys(flow.results[op], found))
        for node in sources if op.kind in SUMS else ():
            product, path = _copied(node, forward)
            layer = product.producer
            if not (layer and is_layer(layer) and layer in flow.sources):
                continue
            if any(_copied(operand, forward)[0] in found for operand in flow.sources[layer]):
                text = f"{forward.dtype} would lose a short distance, whose terms cancel"
                yield from _kept(layer, (*path, op), text)


def _spectra(squares: set[Op], forward: ForwardPass) -> Findings:
    """The logarithm of a layer's squared results, as in a log-mel front end."""
    flow, logged = forward.flow, set[Value]()
    for op in reversed(flow.ops):
        is_logged = not logged.isdisjoint(flow.results[op])
        if is_logged and op in squares:
            result, path = _copied(flow.sources[op][0], forward)
            if (layer := result.producer) and is_layer(layer) and layer in flow.sources:
                text = (
                    f"{forward.dtype} would lose the weak parts of a spectrum before its logarithm"
                )
                yield from _kept(layer, path, text)
        elif op.kind in _LOGARITHMS or (is_logged and _keeps_ratios(op)):
            logged.update(flow.sources[op])


def _keeps_ratios(op: Op) -> bool:
    is_filter_bank = is_layer(op) and not op.input("filter")
    return op.kind in _KEEPS_RATIOS or has_trait(op, "moves") or is_filter_bank


def _is_copy(op: Op) -> bool:
    return op.kind in _COPIES or (has_trait(op, "moves") and op.kind != "embedding")


def _copied(node: Value, forward: ForwardPass) -> tuple[Value, list[Op]]:
    """The node that this one is a rescaled or rearranged copy of, and the ops between them."""
    path: list[Op] = []
    while (op := node.producer) and op not in path and _is_copy(op) and op in forward.flow.sources:
        if len(data := forward.data(op)) != 1:
            break
        node = data[0]
        path.append(op)
    return node, path


def _kept(layer: Op, others: Iterable[Op], text: str) -> Iterator[tuple[Op, Reason]]:
    yield layer, Reason("cancellation", text)
    yield from ((op, Reason("cancellation", text, layer)) for op in others)
