import math

import numpy as np
import pytest

from ampify.core.verification.inference.measures import error


@pytest.mark.parametrize(
    ("got", "expected", "measured"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([1, 2, 3, 9], [1, 2, 3, 4], 0.25),
        ([1.0, math.nan], [1.0, 1.0], math.inf),
        ([1.0, -math.inf], [1.0, -math.inf], 0),
        ([1.0], [1.0, 1.0], math.inf),
        ([0.0], [0.0], 0),
        ([1.0], [0.0], math.inf),
        ([], [], 0),
    ],
)
def test_the_error_is_relative_and_a_new_nan_or_shape_is_infinite(got, expected, measured):
    assert error(np.array(got), np.array(expected)) == pytest.approx(measured)
