"""--clamp-masks replaces constants that only mask a softmax, and no others."""

import numpy as np
import pytest

from ampify import core

from support.converting import convert_text
from support.errors import emulation_error
from support.paths import SAMPLES
from support.running import run_model

LOWEST = float(np.finfo("float32").min)
X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
MASK = np.array([[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]], "float32")
PADDING = "k = scale(mask, scale=1e9, bias=-1e9)\n"
STORED = "k = weight([3, 4], [0.0, 0.0, -1e9])\nm = add(s, k)"


@pytest.fixture
def convert(format, tmp_path):
    def run(masking, ending="p = softmax(m)", **options):
        start = "x = feed([3, 4])\nmask = feed([3, 4])\nw = weight([4, 4])\ns = matmul(x, w)"
        text = f"{start}\n{masking}\n{ending}\nv = weight([4, 4])\ny = matmul(p, v)\nfetch(y)"
        text = "\n".join(map(str.strip, text.split("\n")))
        return convert_text(
            text, format, tmp_path, **{"level": "O2", "clamp_masks": True} | options
        )

    return run


@pytest.mark.parametrize(
    "masking",
    [
        f"{PADDING}m = add(s, k)",
        f"off = scale(mask, scale=-1.0, bias=1.0)\nk = scale(off, scale={LOWEST})\nm = add(k, s)",
        """off = scale(mask, scale=-1.0, bias=1.0)
        huge = weight([1], 1e30)
        k = multiply(off, huge)
        m = subtract(s, k)""",
        """half = full(shape=[1], value=0.5)
        keep = greater_than(mask, half)
        never = full(shape=[3, 4], value=-1e9)
        m = where(keep, s, never)""",
        f"""{PADDING}
        never = full(shape=[3, 4], value={LOWEST})
        zero = full(shape=[3, 4], value=0.0)
        late = equal(mask, zero)
        causal = where(late, never, zero)
        both = add(k, causal)
        m = add(s, both)""",
        STORED,
    ],
)
def test_a_mask_is_clamped_however_it_is_spelt(masking, convert):
    result = convert(masking)
    assert result.precisions("softmax") == ["float16"]
    assert {abs(mask["after"]) for mask in result.report["masks"]} == {1e4}
    assert emulation_error(result, {"x": X, "mask": MASK}) < 5e-3
    assert np.isfinite(run_model(result.path, {"x": X, "mask": 0 * MASK})).all()


@pytest.mark.parametrize(
    ("masking", "ending"),
    [
        ("m = scale(s, scale=1e9)", "p = softmax(m)"),
        ("r = relu(s)\nk = scale(r, scale=-1e9)\nm = add(s, k)", "p = softmax(m)"),
        ("k = scale(x, scale=-1e9)\nm = add(s, k)", "p = softmax(m)"),
        ("k = scale(mask, scale=1e9)\nm = add(s, k)", "p = softmax(m)"),
        ("m = scale(s, bias=-1e9)", "p = softmax(m)"),
        (f"{PADDING}j = scale(k, scale=1e-8)\nm = add(s, j)", "p = softmax(m)"),
        (f"{PADDING}j = add(s, k)\nm = scale(j, scale=10.0)", "p = softmax(m)"),
        (f"{PADDING}m = add(s, k)", "p = log_softmax(m, axis=-1)"),
        (f"{PADDING}m = add(s, k)", "p = softmax(m)\nfetch(m)"),
        (f"{PADDING}m = add(s, k)", "q = softmax(m)\np = multiply(q, k)"),
    ],
)
def test_a_constant_that_may_be_more_than_a_mask_is_left(masking, ending, convert):
    report = convert(masking, ending).report
    assert report["masks"] == []
    assert any("--clamp-masks changed nothing" in note for note in report["notes"])


def test_nothing_is_clamped_unasked(convert):
    result = convert(STORED, clamp_masks=False)
    assert "masks" not in result.report
    assert result.reasons("softmax") == ["large-value"]


def test_each_mask_is_reported(convert):
    report = convert(STORED).report
    assert report["masks"] == [{"op": None, "name": "k", "before": -1e9, "after": -1e4}]
    assert "clamped a softmax mask from -1e+09 to -10000 in k" in report["notes"]


def test_a_weight_that_is_not_written_is_not_clamped(convert):
    assert convert(STORED, no_params=True).report["masks"] == []


def test_bfloat16_needs_only_the_lowest_float_clamped(convert):
    assert convert(STORED, dtype="bfloat16").report["masks"] == []
    masking = f"k = scale(mask, scale={-LOWEST})\nj = scale(k, bias={LOWEST})\nm = add(s, j)"
    result = convert(masking, dtype="bfloat16")
    assert result.precisions("softmax") == ["bfloat16"]
    assert emulation_error(result, {"x": X, "mask": MASK}) < 2e-2


def test_inputs_are_judged_against_the_model_before_it_was_clamped(convert, tmp_path):
    np.savez(tmp_path / "empty.npz", x=10 * X, mask=0 * MASK)
    with pytest.raises(core.CheckError) as failure:
        convert(f"{PADDING}m = add(s, k)", inputs=tmp_path / "empty.npz")
    assert "--clamp-masks" in failure.value.remedy


def test_a_training_program_is_refused():
    with pytest.raises(core.InputError, match="--clamp-masks is for inference"):
        core.convert(SAMPLES / "ctr/pir/main.json", dry_run=True, clamp_masks=True)


def encoder(mask, ending):
    heads = "\n".join(
        f"""w{n} = weight([8, 8])
        b{n} = weight([8])
        m{n} = matmul(x, w{n})
        a{n} = add(m{n}, b{n})
        r{n} = reshape(a{n}, shape=[2, 4, 2, 4])
        {n} = transpose(r{n}, perm=[0, 2, 1, 3], as_shape=[2, 2, 4, 4])"""
        for n in "qkv"
    )
    text = f"""x = feed([2, 4, 8])
        mask = feed([2, 4])
        {heads}
        keys = reshape(mask, shape=[2, 1, 1, 4])
        {mask}
        scaled = scale(q, scale=0.5)
        s = matmul(scaled, k, transpose_y=True)
        masked = add(s, bias)
        p = softmax(masked)
        mixed = matmul(p, v)
        t = transpose(mixed, perm=[0, 2, 1, 3], as_shape=[2, 4, 2, 4])
        h = reshape(t, shape=[2, 4, 8])
        tokens = reshape(mask, shape=[2, 4, 1])
        kept = multiply(h, tokens)
        {ending}"""
    return "\n".join(map(str.strip, text.split("\n")))


@pytest.mark.parametrize(
    ("mask", "ending", "is_clamped"),
    [
        ("bias = scale(keys, scale=1e9, bias=-1e9)", "fetch(kept)", True),
        ("bias = scale(keys, scale=1e9, bias=-1e9)", "fetch(kept)\nfetch(h)", False),
        ("bias = scale(keys, scale=-1e9)", "fetch(kept)", False),
    ],
)
def test_unasked_a_mask_is_clamped_only_if_no_output_shows_it(
    mask, ending, is_clamped, format, tmp_path
):
    result = convert_text(encoder(mask, ending), format, tmp_path)
    assert bool(result.report.get("masks")) == is_clamped
    (fusion,) = result.report["fusions"]
    assert fusion["fuses"] == is_clamped
    assert is_clamped or "--clamp-masks" in fusion["why"]
    x = np.random.default_rng(0).normal(size=(2, 4, 8)).astype("float32")
    masks = np.float32([[1, 1, 0, 0], [0, 0, 0, 0]])
    assert emulation_error(result, {"x": x, "mask": masks}) < 5e-3
