"""Distances and spectra, whose smallest results are the ones that count."""

import numpy as np

CODES = np.random.default_rng(1).normal(0, 3, (8, 8))
ANGLES = np.outer(np.arange(32), np.arange(1, 9)) * 2 * np.pi / 32


def test_a_short_distance_survives_being_written_as_three_long_terms(check):
    result = check(
        f"""x = feed([8, 8])
        codes = weight([8, 8], {CODES.T.tolist()})
        lengths = weight([8], {(CODES**2).sum(axis=1).tolist()})
        q = square(x)
        own = sum(q, axis=[1], keepdim=True, as_shape=[8, 1])
        products = matmul(x, codes)
        twice = scale(products, scale=-2.0)
        part = add(twice, own)
        whole = add(part, lengths)
        y = log(whole)""",
        x=CODES + 0.1,
    )
    assert result.reasons("matmul") == ["cancellation"]


def test_the_weak_bins_of_a_spectrum_survive_its_logarithm(check):
    tones = np.cos(ANGLES).T + np.random.default_rng(0).normal(0, 1e-3, (8, 32))
    result = check(
        f"""x = feed([8, 32])
        cosines = weight([32, 8], {np.cos(ANGLES).tolist()})
        real = matmul(x, cosines)
        power = multiply(real, real)
        floor = scale(power, bias=1e-9)
        logs = log(floor)
        w = weight([8, 8])
        y = matmul(logs, w)""",
        x=tones,
    )
    assert result.reasons("matmul") == ["cancellation", "white-list"]


def test_a_layer_that_is_added_to_its_own_square_is_lowered(check):
    result = check(
        "x = feed([8, 8])\nw = weight([8, 8])\nh = matmul(x, w)\nq = square(h)\ny = add(h, q)"
    )
    assert result.report["coverage"] == 1
