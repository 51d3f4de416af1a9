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


def layers(count, fragile):
    """A chain of matmuls, one of which cancels a large offset."""
    lines = ["x = feed([-1, 2])", "a = weight([2, 2], [0., 1., 1., 0.])"]
    for n in range(count):
        lines.append(f"h{n} = matmul({f'h{n - 1}' if n else 'x'}, a)")
        if n == fragile:
            lines += [f"up = scale(h{n}, bias=500.0)", f"h{n} = scale(up, bias=-500.0)"]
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
    model, inputs = save_model(layers(16, 11), format, tmp_path / "model"), inputs_of(tmp_path, 1)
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
