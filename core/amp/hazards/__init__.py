"""Reasons to keep ops in fp32 that show in the dataflow around them, without any data."""

from collections.abc import Mapping

from ...ir.model import Op
from ..plan import Reason
from ..policy import Setting
from .angles import large_angles
from .cancellation import cancellations
from .coordinates import coordinates
from .epsilons import epsilons
from .forward_pass import ForwardPass
from .indices import index_arithmetic
from .long_sums import long_sums
from .norm_bounds import NormBounds
from .offsets import offsets
from .overflow import large_values, tiny_values
from .quantisers import quantised
from .raw_inputs import raw_inputs
from .scores import scores
from .squares import squares
from .statistics import strains
from .unbounded import wide_results

__all__ = ["CAUTION_CODES", "WORST_CASE_CODES", "ForwardPass", "Hazards"]

# No list overrides these. An op's reason is the first that is found.
_HAZARDS = (quantised, strains, large_values, epsilons, tiny_values, coordinates, large_angles)
# The user's white list overrides these.
_CAUTIONS = (squares, offsets, raw_inputs, long_sums, cancellations, scores)
CAUTION_CODES = ("square", "offset", "raw-input", "long-sum")
# These allow for the worst data, so where there is data, what it shows decides instead.
WORST_CASE_CODES = ("norm-bound", "cancellation")
# Below O2 these follow by themselves, since an op that reads fp32 runs in it.
_CAUTIONS_AT_O2 = (wide_results, index_arithmetic)


class Hazards:
    """Found once, and asked for under each setting that the planner tries."""

    def __init__(self, forward: ForwardPass) -> None:
        self._firm, self._cautions, self._at_o2 = (
            [finding for hazard in group for finding in hazard(forward)]
            for group in (_HAZARDS, _CAUTIONS, _CAUTIONS_AT_O2)
        )
        self._bounds = NormBounds(forward)

    def behind(self, ruled: Mapping[Op, Reason]) -> dict[Op, Reason]:
        """The `ruled` reasons, each with the hazard that no list overrides, where there is one."""
        firm = {op: reason for op, reason in reversed(self._firm) if op in ruled}
        return {**ruled, **{op: ruled[op]._replace(also=firm[op]) for op in firm}}

    def reasons(self, settings: Mapping[Op, Setting]) -> dict[Op, Reason]:
        bounded = self._bounds.findings(lambda layer: settings[layer].listed != "white")
        at_o2 = (f for f in self._at_o2 if settings[f[0]].level == "O2" or settings[f[0]].fused)
        heeded = (
            f for f in (*bounded, *self._cautions, *at_o2) if settings[f[0]].listed != "white"
        )
        return dict(reversed([*self._firm, *heeded]))
