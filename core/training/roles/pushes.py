"""Narrows what travels between roles that compute in fp32."""

import math
from collections.abc import Mapping

import numpy as np

from ...formats.rounding import Rounder
from ...formats.tensors import Array, numpy_dtype
from ...ir.dtypes import FP16
from ...tables.table import Push

# A push's largest gradient is brought to just below 2 to this power: float16 ends at 2^16.
_TOP_EXPONENT, _MOST_EXPONENT = 15, 60


def narrowed(array: Array, dtype: str) -> Array:
    """A copy."""
    if array.dtype != np.float32 or dtype != FP16:
        return array.astype(numpy_dtype(dtype))
    with np.errstate(over="ignore"):
        return Rounder(array.size).rounded(array.ravel(), numpy_dtype(dtype)).reshape(array.shape)


def narrowed_push(push: Push, wires: Mapping[str, str]) -> Push:
    """Each push gets a scale of its own, so that none overflows and no step is skipped."""
    dtypes = {name: wires[name] for name in push.gradients if name in wires}
    if not dtypes:
        return push
    halves = (push.gradients[name] for name, dtype in dtypes.items() if dtype == FP16)
    peak = max((float(np.abs(gradient).max(initial=0)) for gradient in halves), default=0)
    exponent = _TOP_EXPONENT - math.frexp(peak)[1] if 0 < peak < math.inf else 0
    factor = 2.0 ** min(exponent, _MOST_EXPONENT)
    with np.errstate(over="ignore"):
        gradients = {name: np.asarray(own * factor) for name, own in push.gradients.items()}
    gradients |= {name: narrowed(gradients[name], dtype) for name, dtype in dtypes.items()}
    return push._replace(gradients=gradients, scale=push.scale * factor)
