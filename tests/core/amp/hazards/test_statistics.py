"""Saved means and variances tell how large a layer's result is."""

import pytest

from support.converting import convert_text

CONV = "strides=[1, 1], paddings=[0, 0], dilations=[1, 1], groups=1, data_format='NCHW'"


def network(first, second, variance, mean=0.0, between="n = assign(b)"):
    return f"""
x = feed([2, 4, 3, 3])
u = weight([4, 4, 1, 1], [{first}, -0.7 * {first}, 0.3 * {first}])
w = weight([4, 4, 1, 1], [{second}, 0.6 * {second}, -0.9 * {second}])
v = weight([4, 4, 1, 1])
mean = weight([4], {mean})
variance = weight([4], {variance})
gamma = weight([4], 1.0)
beta = weight([4], 0.5)
a = conv2d(x, u, {CONV})
r = relu(a)
b = conv2d(r, w, {CONV})
{between}
z, mean, variance, m, s = batch_norm(n, mean, variance, gamma, beta, is_test=True, epsilon=1e-5,
    momentum=0.9, data_format="NCHW", use_global_stats=True, trainable_statistics=False)
y = conv2d(z, v, {CONV})
""".replace("\n\n", "\n")


def test_a_layer_whose_variance_overflows_stays_fp32_up_to_its_norm(check):
    result = check(network(1, 300, 4e9, between="n = relu(b)"), x=200)
    assert result.reasons("conv2d") == ["white-list", "statistics", "white-list"]
    assert result.reasons("batch_norm") == ["statistics"]


@pytest.mark.parametrize(("second", "variance"), [(1, 4e9), (0.01, 4e5)])
def test_so_does_the_layer_before_where_the_filter_cannot_explain_it(second, variance, check):
    result = check(network(300, second, variance), x=200)
    assert result.reasons("conv2d") == ["statistics", "statistics", "white-list"]


def test_a_mean_far_from_zero_would_take_the_bits_of_the_differences(check):
    shift = "shift = weight([1], 200.0)\nn = add(b, shift)"
    assert check(network(1, 1, 1.0, 200.0, shift)).reasons("add") == ["statistics"]


@pytest.mark.parametrize(("dtype", "variance"), [("float16", 1e4), ("bfloat16", 4e9)])
def test_statistics_within_range_change_nothing(dtype, variance, format, tmp_path):
    text = network(1, 30, variance) + "fetch(y)"
    assert convert_text(text, format, tmp_path, dtype=dtype).report["coverage"] == 1


@pytest.mark.parametrize(("mean", "precision"), [(1.0, "bfloat16"), (200.0, "float32")])
def test_a_norm_is_not_folded_where_its_statistics_are_a_hazard(mean, precision, format, tmp_path):
    text = network(1, 1, 1.0, mean, between="").replace("(n,", "(b,") + "fetch(y)"
    result = convert_text(text, format, tmp_path, dtype="bfloat16")
    assert result.precisions("conv2d") == ["bfloat16", precision, "bfloat16"]
    assert result.precisions("batch_norm") == [precision] * (precision == "float32")


def test_a_frozen_norm_that_is_written_out_is_seen(check):
    text = """
        x = feed([8, 4])
        w = weight([4, 4], [300.0, -200.0, 100.0])
        variance = weight([4], 4e9)
        h = matmul(x, w)
        guarded = scale(variance, bias=1e-3)
        factor = rsqrt(guarded)
        z = multiply(h, factor)
        beta = weight([4])
        n = add(z, beta)
        v = weight([4, 4])
        y = matmul(n, v)
    """
    assert check(text, x=200).reasons("matmul") == ["statistics", "white-list"]
