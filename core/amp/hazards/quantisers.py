"""Rounding before a quantiser moves values across its bins."""

from ...ir.ports import category
from ..plan import Reason
from .forward_pass import Findings, ForwardPass


def quantised(forward: ForwardPass) -> Findings:
    quantisers = forward.of_kind(lambda op: category(op) == "quantize")
    sources = [(node, op) for op in quantisers for node in forward.flow.sources[op]]
    for op, cause in forward.back_from(sources):
        yield op, Reason("quantised", "it feeds a quantiser, whose bins rounding would flip", cause)
