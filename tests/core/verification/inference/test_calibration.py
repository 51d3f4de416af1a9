import numpy as np
import pytest

from ampify.core import CheckError, convert, verify

from support.in_process import in_process  # noqa: F401
from support.paths import FORMATS, SAMPLES
from support.text_programs import save_model

pytestmark = pytest.mark.parametrize("format", FORMATS)

AREA = """
    x = feed([-1, 2])
    a = weight([2, 2], [1., 0., 0., 1.])
    w = matmul(x, a)
    area = multiply(w, w)
    y = matmul(area, a)
    fetch(y)
"""
LOOP = """
    x = feed([-1, 2])
    a = weight([2, 2], [20., 0., 0., 20.])
    h = matmul(x, a)
    i = full(shape=[1], value=0.0)
    n = full(shape=[1], value=3.0)
    go = less_than(i, n)
    while go:
        product = matmul(h, a)
        h = assign(product)
        i = scale(i, bias=1.0)
        go = less_than(i, n)
    fetch(h)
"""


def inputs_of(tmp_path, *sizes):
    (folder := tmp_path / "inputs").mkdir()
    for number, size in enumerate(sizes):
        np.savez(folder / f"{number}.npz", x=size * np.random.default_rng(0).uniform(1, 2, (16, 2)))
    return folder


def offset_inputs(tmp_path, *offsets):
    (folder := tmp_path / "inputs").mkdir()
    for number, offset in enumerate(offsets):
        x = np.random.default_rng(number).uniform(1, 2, (16, 2))
        np.savez(folder / f"{number}.npz", x=x, offset=np.full_like(x, offset))
    return folder


def layers(count, fragile):
    """A chain of matmuls, one of which cancels an offset that is fed."""
    lines = ["x = feed([-1, 2])", "offset = feed([-1, 2])", "a = weight([2, 2], [0., 1., 1., 0.])"]
    for n in range(count):
        lines.append(f"h{n} = matmul({f'h{n - 1}' if n else 'x'}, a)")
        if n == fragile:
            lines += [f"up = add(h{n}, offset)", f"h{n} = subtract(up, offset)"]
    return "\n".join([*lines, f"fetch(h{count - 1})"])


@pytest.mark.parametrize(
    ("text", "size", "reason"),
    [(AREA, 300, "reaches"), (AREA, 1e-4, "stays below"), (LOOP, 1, "reaches")],
    ids=["overflow", "underflow", "loop"],
)
def test_what_any_input_file_puts_out_of_range_stays_fp32(tmp_path, format, text, size, reason):
    model, inputs = save_model(text, format, tmp_path / "model"), inputs_of(tmp_path, 0.1, size)
    convert(model, tmp_path / "blind", level="O2")
    assert not verify(model, tmp_path / "blind", inputs=inputs).passed

    report = convert(model, tmp_path / "out", level="O2", inputs=inputs).report
    assert any(reason in op["reason"]["text"] for op in report["ops"] if op["reason"])
    assert verify(model, tmp_path / "out", inputs=inputs).error == report["data"]["error"] < 1e-2


def test_the_search_keeps_only_what_is_sensitive_and_its_config_repeats_it(tmp_path, format):
    model, inputs = (
        save_model(layers(16, 11), format, tmp_path / "model"),
        offset_inputs(tmp_path, 500),
    )
    out, again = tmp_path / "out", tmp_path / "again"
    convert(model, tmp_path / "blind", level="O2")
    assert verify(model, tmp_path / "blind", inputs=inputs).error > 1e-2
    report = convert(model, out, level="O2", inputs=inputs, tolerance=2e-3).report
    assert report["coverage"] >= 15 / 16
    assert verify(model, out, inputs=inputs, tolerance=2e-3).passed

    convert(model, again, config=out / "ampify.toml")
    for name in (model.name, "inference.pdiparams", "ampify.toml"):
        assert (again / name).read_bytes() == (out / name).read_bytes()


def test_a_tolerance_out_of_reach_says_what_was_reached(tmp_path, format):
    model, inputs = save_model(AREA, format, tmp_path / "model"), inputs_of(tmp_path, 1)
    with pytest.raises(CheckError, match=r"the least reached was 0\.000\d"):
        convert(model, tmp_path / "out", inputs=inputs, tolerance=1e-7)
    assert not (tmp_path / "out").exists()


def test_the_report_has_a_range_and_an_error_for_ops_inside_loops(format):
    sample = SAMPLES / "loop"
    report = convert(sample / format, dry_run=True, inputs=sample / "inputs.npz").report
    data = {entry["number"]: entry for entry in report["data"]["ops"]}
    inner = [data[op["number"]] for op in report["ops"] if op["block"] and "matmul" in op["type"]]
    assert inner
    assert all(0 < op["smallest"] < op["largest"] and 0 < op["error"] < 1e-2 for op in inner)


def test_data_alone_meets_the_default_tolerance(tmp_path, format):
    model, inputs = (
        save_model(layers(4, 2), format, tmp_path / "model"),
        offset_inputs(tmp_path, 500),
    )
    report = convert(model, tmp_path / "out", level="O2", inputs=inputs).report
    assert (report["data"]["tolerance"], report["data"]["held_out"]) == (1e-2, None)
    assert report["coverage"] >= 3 / 4
    assert verify(model, tmp_path / "out", inputs=inputs).passed


@pytest.mark.parametrize("size", [1, 1e5], ids=["cancels", "overflows"])
def test_a_model_with_nothing_left_to_lower_fails_naming_the_op(tmp_path, format, size):
    text = """
        x = feed([-1, 2])
        a = weight([2, 2], [1.0001, 0., 0., 1.0001])
        h = matmul(x, a)
        y = subtract(h, x)
        fetch(y)
    """
    model, inputs = save_model(text, format, tmp_path / "model"), inputs_of(tmp_path, size)
    with pytest.raises(CheckError, match=r"with op \d \(matmul\w*\) lowered"):
        convert(model, tmp_path / "out", inputs=inputs)


@pytest.mark.parametrize(("odd_one", "held_out"), [(0, 2), (7, 1)])
def test_every_file_is_judged_and_some_are_held_out(tmp_path, format, odd_one, held_out):
    model = save_model(layers(4, 2), format, tmp_path / "model")
    inputs = offset_inputs(tmp_path, *(500 * (n == odd_one) for n in range(8)))
    report = convert(model, tmp_path / "out", level="O2", inputs=inputs).report
    assert verify(model, tmp_path / "out", inputs=inputs).error == report["data"]["error"] < 1e-2
    assert report["data"]["held_out"]["files"] == held_out
    assert 0 < report["data"]["held_out"]["error"] <= report["data"]["error"]
    assert any("7.npz" in warning for warning in report["warnings"]) == (odd_one == 7)


def test_the_search_for_agreement_keeps_what_changes_answers(tmp_path, format):
    """The last layer adds the same large number to every class, which hides it from the error."""
    lines = ["x = feed([-1, 4])", "h0 = assign(x)"]
    for n in range(6):
        lines += [
            f"w{n} = weight([4, 4], {np.eye(4)[::-1].ravel().tolist()})",
            f"h{n + 1} = matmul(h{n}, w{n})",
        ]
    lines += [f"head = weight([4, 4], {(np.eye(4) + 64).ravel().tolist()})", "y = matmul(h6, head)"]
    model = save_model("\n".join([*lines, "fetch(y)"]), format, tmp_path / "model")
    np.savez(inputs := tmp_path / "x.npz", x=np.random.default_rng(0).uniform(1, 2, (400, 4)))
    given = {"dtype": "bfloat16", "inputs": inputs}
    unaided = convert(model, tmp_path / "unaided", min_agreement=0, **given).report
    assert unaided["data"]["agreement"] < 0.8
    assert not verify(model, tmp_path / "unaided", inputs=inputs).passed
    for least in (None, 0.95):
        out = tmp_path / f"out{least}"
        assert convert(model, out, min_agreement=least, **given).report["coverage"] == 6 / 7
        assert verify(model, out, inputs=inputs, min_agreement=least).passed


def test_data_overrules_a_caution_where_nothing_else_can_be_lowered(tmp_path, format):
    text = """
        x = feed([-1, 2])
        a = weight([2, 2], [1.01, 0., 0., 1.01])
        h = matmul(x, a)
        d = subtract(h, x)
        power = multiply(d, d)
        bank = weight([2, 2], [4000., 1000., 1000., 4000.])
        bands = matmul(power, bank)
        y = log(bands)
        fetch(y)
    """
    model, inputs = save_model(text, format, tmp_path / "model"), inputs_of(tmp_path, 1)
    report = convert(model, tmp_path / "out", inputs=inputs).report
    precisions = [op["precision"] for op in report["ops"] if "matmul" in op["type"]]
    assert precisions == ["float32", "float16"]
    assert verify(model, tmp_path / "out", inputs=inputs).passed
