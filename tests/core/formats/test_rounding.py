import numpy as np
import pytest

from ampify.core.formats.rounding import Rounder


@pytest.mark.parametrize("extra", [0.0, 65519.996, 65520.0, -np.inf, np.nan])
def test_every_float16_every_tie_and_their_neighbours_round_as_in_numpy(extra):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    points = np.concatenate([halves, (halves[:-1] + halves[1:]) / 2])
    near = [points, np.nextafter(points, np.float32(0)), np.nextafter(points, np.float32(1e9))]
    values = np.concatenate([*near, *(-side for side in near), np.float32([extra])])
    with np.errstate(all="ignore"):
        got = Rounder(values.size + 7).rounded(values, np.dtype(np.float16))
        assert got.tobytes() == values.astype(np.float16).tobytes()
