"""Scores that a user ranks by. Between 0.99 and 1, float16 has 20 values and bfloat16 has 3."""

from ...ir.model import Op, Value
from ...ir.ports import category, has_trait
from ..plan import Reason
from .forward_pass import SUMS, Findings, ForwardPass, kinds
from .layers import is_layer

_PROBABILITIES = kinds("log_softmax logsigmoid sigmoid softmax")
# These give a score where they give one number or two, and else features.
_SQUASHES = kinds("hardsigmoid softsign stanh tanh")
_MOST_SCORES = 2
_RANKS = kinds("argmax argmin argsort kthvalue topk")


def scores(forward: ForwardPass) -> Findings:
    """Each last sigmoid or softmax, and all from there to an output or to an op that ranks."""
    lasts = forward.of_kind(lambda op: op.kind in _PROBABILITIES or op.kind in _SQUASHES)
    starts = {op for op in lasts if op.kind in _PROBABILITIES or _is_narrow(op)}
    if not (starts and forward.computes_low):
        return
    flow = forward.flow
    ranking = forward.of_kind(_ranks)
    ends = {*forward.ranked_outputs, *(node for op in ranking for node in flow.sources[op])}
    made_by = _scores(starts, _tail(ends, starts, forward), forward)
    path = [(op, made_by[n]) for op in ranking for n in flow.sources[op] if n in made_by]
    path += forward.back_from(((n, made_by[n]) for n in made_by if n in ends), made_by)
    for op, last in path:
        text = f"{forward.dtype} would tie the scores that {last.type} gives"
        yield op, Reason("score", text, None if op is last else last)
        if op in starts and (bias := _bias_before(op, forward)):
            yield bias, Reason("score", text, op)


def _is_narrow(op: Op) -> bool:
    shape = op.results()[0].shape or (1,)
    return len(shape) == 1 or 0 < shape[-1] <= _MOST_SCORES


def _ranks(op: Op) -> bool:
    return op.kind in _RANKS or (category(op) == "fp32" and "nms" in op.kind)


def _tail(ends: set[Value], starts: set[Op], forward: ForwardPass) -> list[Op]:
    """In order, the ops that lead to `ends` from a layer, a sigmoid or what a layer reads."""
    flow, tail = forward.flow, set[Op]()
    pending = [op for node in ends for op in forward.makers(node)]
    while pending:
        if (op := pending.pop()) in tail:
            continue
        tail.add(op)
        if op not in starts and not _makes_features(op):
            # What a later layer reads is a hidden activation, unless it is given out as it is.
            is_copy = has_trait(op, "moves") or op.kind == "scale"
            nodes = (
                node
                for node in flow.sources[op]
                if is_copy or node.producer in starts or not _is_hidden(node, forward)
            )
            pending += [maker for node in nodes for maker in forward.makers(node)]
    return [op for op in forward.passes if op in tail]


def _makes_features(op: Op) -> bool:
    return is_layer(op) or op.kind == "embedding"


def _is_hidden(node: Value, forward: ForwardPass) -> bool:
    readers = forward.flow.readers.get(node, ())
    return bool(forward.makers(node)) and any(map(is_layer, readers))


def _scores(starts: set[Op], tail: list[Op], forward: ForwardPass) -> dict[Value, Op]:
    """The nodes that hold scores, each with the op that made them.

    A gate is no score: it multiplies features, which come of a layer or go into one.
    """
    flow = forward.flow
    made_by: dict[Value, Op] = {}
    features: set[Value] = set()
    for op in tail:
        sources = flow.sources[op]
        last = op if op in starts else next((made_by[n] for n in sources if n in made_by), None)
        has_features = _makes_features(op) or any(
            node in features or (node not in made_by and _is_hidden(node, forward))
            for node in sources
        )
        if last and (op in starts or has_trait(op, "moves") or not has_features):
            made_by.update(dict.fromkeys(flow.results[op], last))
        elif has_features:
            features.update(flow.results[op])
    return made_by


def _bias_before(op: Op, forward: ForwardPass) -> Op | None:
    """A ranker's bias takes its few logits far from zero, where they would tie too."""
    x = op.input("x")
    adding = x.producer if x and _is_narrow(op) else None
    return adding if adding in forward.flow.inputs and adding and adding.kind in SUMS else None
