import re

import ml_dtypes
import numpy as np
import pytest

from ampify import core
from ampify.core import InputError
from ampify.core.formats.programs import read_program, serialise_program
from ampify.core.formats.tensors import encode_tensor, header
from ampify.core.formats.weights import find_weights
from ampify.core.formats.weights.streaming import peaks, write_weights

from support.running import run_model
from support.text_programs import save_model

MODEL = """
    x = feed([-1, 4])
    w = weight([4, 4])
    b = weight([4])
    a = matmul(x, w)
    y = add(a, b)
    fetch(y)
"""


def weights_of(path):
    return find_weights(read_program(path), path)


def one_file_a_weight(folder, rename=None):
    path = save_model(MODEL, "desc", folder)
    arrays = dict(weights_of(path).arrays())
    path.with_suffix(".pdiparams").unlink()
    program = read_program(path)
    for name, value in program.persistables().items():
        value.cell.name = (rename or {}).get(name, name)
        (folder / name).write_bytes(encode_tensor(arrays[name]))
    path.write_bytes(serialise_program(program))
    return path, arrays


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_weights_are_rounded_bit_for_bit_as_numpy_does(dtype, tmp_path):
    count = 5_000_003  # several chunks on several threads, and a ragged end
    path = save_model(f"w = weight([{count}], 0.0)\nfetch(w)", "desc", tmp_path)
    bits = np.random.default_rng(0).integers(0, 2**32, count, dtype=np.uint32)
    bits[::3] &= 0xFFFFF000  # ties
    bits[::7] &= 0xFFFF8000
    values = bits.view(np.float32)
    values[np.isnan(values)] = np.nan  # a NaN's spare bits mean nothing, and processors differ
    path.with_suffix(".pdiparams").write_bytes(encode_tensor(values))
    write_weights(weights_of(path), lambda name: tmp_path / "out", {"w": np.dtype(dtype).name})
    with np.errstate(all="ignore"):
        assert (tmp_path / "out").read_bytes() == encode_tensor(values.astype(dtype))


def test_a_peak_ignores_what_is_not_finite(tmp_path):
    path = save_model("w = weight([3], [-inf, -7.0, 2.0])\nfetch(w)", "desc", tmp_path)
    assert peaks(weights_of(path)) == {"w": 7}


def test_a_pir_parameter_that_is_not_persistable_is_neither_stored_nor_fed(tmp_path):
    path = save_model(MODEL, "pir", tmp_path)
    w = weights_of(path).records["w"].read()
    path.write_text(re.sub(r'("b"\].*?"OA":\[)1', r"\g<1>0", path.read_text(), count=1))
    path.with_suffix(".pdiparams").write_bytes(encode_tensor(w))
    assert [value.name for value in read_program(path).feeds()] == ["x"]
    assert np.allclose(run_model(path, {"x": np.eye(4, dtype="float32")})[0], w)


def test_one_file_a_weight_stays_that_way(tmp_path):
    path, arrays = one_file_a_weight(tmp_path / "in")
    output = core.convert(path, tmp_path / "out").output
    assert (output / "w").read_bytes() == encode_tensor(arrays["w"].astype("float16"))


@pytest.mark.parametrize("name", ["../w", "/etc/passwd", "a/../../w", "..\\w", "C:w", ""])
def test_a_weight_name_cannot_lead_out_of_the_folder(name, tmp_path):
    path, _ = one_file_a_weight(tmp_path / "in", {"w": name})
    with pytest.raises(InputError, match="outside its folder"):
        core.convert(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_weight_cannot_take_the_reports_name(tmp_path):
    path, _ = one_file_a_weight(tmp_path / "in", {"w": "report.json"})
    (path.parent / "w").rename(path.parent / "report.json")
    with pytest.raises(InputError, match="two files named"):
        core.convert(path, tmp_path / "out")


B, W = encode_tensor(np.zeros(4, "float32")), encode_tensor(np.zeros((4, 4), "float32"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "ends inside b"),
        ((B + W)[:-1], r"ends inside w \(needs 64 bytes, has 63\)"),
        (B + W + B, "bytes more than the program's weights"),
        (W + B, r"holds b as float32 \[4, 4\], but the program declares float32 \[4\]"),
        (encode_tensor(np.zeros(4, "float16")) + W, "holds b as float16"),
        (header("float32", (2**40, 2**20)), "ends inside b"),
        (b"\x00" * 4 + b"\xff" * 64, "holds no Paddle tensor"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_weights_that_are_not_the_programs_are_refused(data, cause, format, tmp_path):
    path = save_model(MODEL, format, tmp_path)
    path.with_suffix(".pdiparams").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        weights_of(path)
