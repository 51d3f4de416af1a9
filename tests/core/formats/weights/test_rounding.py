import numpy as np
import pytest

from ampify.core.formats.tensors import numpy_dtype
from ampify.core.formats.weights.rounding import balanced, nearest


@pytest.mark.parametrize("extra", [0.0, 65519.996, 65520.0, -np.inf, np.nan])
def test_every_float16_every_tie_and_their_neighbours_round_as_in_numpy(extra):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    points = np.concatenate([halves, (halves[:-1] + halves[1:]) / 2])
    near = [points, np.nextafter(points, np.float32(0)), np.nextafter(points, np.float32(1e9))]
    values = np.concatenate([*near, *(-side for side in near), np.float32([extra])])
    with np.errstate(all="ignore"):
        got = nearest(values, np.dtype(np.float16))
        assert got.tobytes() == values.astype(np.float16).tobytes()


def test_any_layout_is_rounded_into_an_array_of_its_own():
    whole = np.random.default_rng(0).normal(size=(60, 300)).astype(np.float32)
    for values in (whole.T, whole[:, ::3], whole[:0], whole[2, 3, ...], whole.astype(np.float64)):
        got = nearest(values, np.dtype(np.float16))
        np.testing.assert_array_equal(got, values.astype(np.float16), strict=True)
        assert got.flags.writeable


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("width", [9, 64, 1152])
def test_a_balanced_filter_has_neighbouring_values_whose_errors_cancel(dtype, width):
    filters = np.random.default_rng(0).normal(0, 0.1, (300, width)).astype(np.float32)
    low = numpy_dtype(dtype)
    got, plain = balanced(filters, low), filters.astype(low)
    assert abs(got.view(np.int16) - plain.view(np.int16)).max() == 1
    errors, usual = (rounded.astype(np.float64) - filters for rounded in (got, plain))
    assert (errors * usual <= 0)[got != plain].all()
    assert np.std(errors.sum(axis=1)) < 0.65 * np.std(usual.sum(axis=1))
    assert np.std(errors) < 1.2 * np.std(usual)


def test_balancing_leaves_exact_values_and_makes_no_infinity():
    filters = np.float32([[0, -0.0, 1, 1.0004], [65510, 65510, 65510, 1], [np.inf, np.nan, 0.1, 1]])
    assert balanced(filters, np.dtype("float16")).tobytes() == filters.astype("float16").tobytes()
