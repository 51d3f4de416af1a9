"""How far a conversion's results are from the original's."""

import numpy as np

from .running import run_model


def relative_error(got, expected):
    assert got.shape == expected.shape
    assert np.isfinite(got[np.isfinite(expected)]).all()
    got, expected = got.astype("float64"), expected.astype("float64")
    return np.linalg.norm(got - expected) / max(np.linalg.norm(expected), 1e-300)


def emulation_error(conversion, feeds):
    pairs = zip(
        run_model(conversion.path, feeds), run_model(conversion.original, feeds), strict=True
    )
    return max(relative_error(got, expected) for got, expected in pairs)
