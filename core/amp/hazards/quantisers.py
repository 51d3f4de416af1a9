"""Rounding before a quantiser moves values across its bins."""

from ...ir.ports import category
from ..plan import Reason
from .survey import Findings, Survey


def quantised(survey: Survey) -> Findings:
    quantisers = [op for op in survey.flow.ops if category(op) == "quantize"]
    sources = [(node, op) for op in quantisers for node in survey.flow.sources(op)]
    for op, cause in survey.back_from(sources):
        yield op, Reason("quantised", "it feeds a quantiser, whose bins rounding would flip", cause)
