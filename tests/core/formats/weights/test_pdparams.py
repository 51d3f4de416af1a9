import os
import pickle
import struct
import tempfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

from ampify.core.errors import InputError
from ampify.core.formats.weights.pdparams import read_checkpoint, read_contents, write_checkpoint

from support.damage import damaged_bytes, fuzzing

ARRAYS = {
    "weight": np.arange(6, dtype=np.float32).reshape(2, 3),
    "transposed": np.arange(6, dtype=np.float64).reshape(2, 3).T,
    "rate": np.array(0.5, np.float32),
    "flag": np.array([True]),
    "nothing": np.zeros((0, 2), np.int64),
}


def read(data, folder):
    path = Path(folder, "main.pdparams")
    path.write_bytes(data)
    return read_checkpoint(path)


def assert_same(got, expected):
    assert list(got) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


@pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])
@pytest.mark.parametrize("container", [dict, OrderedDict])
def test_every_pickle_protocol_is_read(protocol, container, tmp_path):
    assert_same(read(pickle.dumps(container(ARRAYS), protocol), tmp_path), ARRAYS)


def test_what_is_written_is_an_ordinary_pickle(tmp_path):
    path, low = tmp_path / "main.pdopt", np.array([1.5], ml_dtypes.bfloat16)
    write_checkpoint(path, [*ARRAYS.items(), ("low", low)])
    assert_same(pickle.loads(path.read_bytes()), ARRAYS | {"low": low.view(np.uint16)})
    assert_same(read_checkpoint(path), ARRAYS | {"low": low})


def test_paddles_name_tables_and_slices_are_understood(tmp_path):
    weight = ARRAYS["weight"]
    table = {
        "fc.weight@@.0": weight[0],
        "fc.weight@@.1": weight[1],
        "UnpackBigParamInfor@@": {
            "fc.weight": {"OriginShape": (2, 3), "slices": ["fc.weight@@.0", "fc.weight@@.1"]}
        },
        "StructuredToParameterName@@": {"fc.weight": "linear_0.w_0"},
    }
    assert_same(read(pickle.dumps(table, 2), tmp_path), {"linear_0.w_0": weight})


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Mischief:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match=r"would call \w+\.mkdir"):
        read(pickle.dumps({"weight": Mischief()}), tmp_path)
    assert not (tmp_path / "made").exists()


HOSTILE = {
    "empty": b"",
    "cut short": pickle.dumps(ARRAYS)[:-30],
    "no dict": pickle.dumps([1, 2]),
    "objects": pickle.dumps({"weight": np.array([None])}),
    "huge length": b"\x80\x04\x8e" + struct.pack("<Q", 2**50) + b".",
    "huge memo": b"\x80\x04Nr\xff\xff\xff\x7f.",
    "exponential key": b"\x80\x04}N" + b"q\x00h\x00\x86" * 200 + b"Ns.",
    "deep nesting": b"\x80\x04N" + b"\x85" * 200_000 + b".",
    "cycle": b"\x80\x04}q\x00\x8c\x01ah\x00s.",
    "exponential value": b"\x80\x04}\x8c\x01aN" + b"q\x00h\x00\x86" * 200 + b"s.",
    "endless": b"\x80\x04" + b"N" * 1_100_000 + b".",
    "repeated array": pickle.dumps(dict.fromkeys(map(str, range(999)), np.zeros(9999)), 2),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_pickle_is_bad_input(name, tmp_path):
    with pytest.raises(InputError, match=r"main\.pdparams is not a valid checkpoint"):
        read(HOSTILE[name], tmp_path)


@fuzzing
@given(damaged_bytes(pickle.dumps(ARRAYS, 4)))
def test_a_damaged_checkpoint_is_read_or_refused(data):
    with tempfile.TemporaryDirectory() as folder, suppress(InputError):
        assert all(isinstance(array, np.ndarray) for array in read(data, folder).values())


class Reduced:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def nested(protocol=4):
    """As paddle.save writes the tensors of a dynamic and of a static graph within a dict."""
    weight, rate = ARRAYS["weight"], ARRAYS["rate"]
    scheduler = {"last_epoch": 3, "last_lr": np.float64(0.5), "values": [0.5, 0.1]}
    table = {
        "ema": {"fc.weight": Reduced(tuple, (("linear_0.w_0", -weight),))},
        "model": {"fc.weight": Reduced(tuple, (("linear_0.w_0", weight),))},
        "optimizer": {"rate": Reduced(eval, ("data", {"data": rate})), "LR_Scheduler": scheduler},
        "epoch": 3,
        "losses": {1: 0.7},
    }
    return pickle.dumps(table, protocol)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_nested_checkpoint_is_read_and_what_describes_it_is_kept(protocol, tmp_path):
    path = tmp_path / "main.pdparams"
    path.write_bytes(nested(protocol))
    arrays, notes = read_contents(path, {"linear_0.w_0"})
    assert_same(arrays, {"linear_0.w_0": ARRAYS["weight"], "rate": ARRAYS["rate"]})

    write_checkpoint(path, arrays.items(), notes)
    assert_same(read_checkpoint(path), arrays)
    written = pickle.loads(path.read_bytes())
    assert written["fc.weight"] is written["linear_0.w_0"]
    assert written["StructuredToParameterName@@"] == {"fc.weight": "linear_0.w_0"}
    assert written["LR_Scheduler"] == {"last_epoch": 3, "last_lr": 0.5, "values": [0.5, 0.1]}
    assert (written["epoch"], written["losses"]) == (3, {1: 0.7})


def test_eval_is_admitted_only_as_paddles_wrapper(tmp_path):
    source = f"open({str(tmp_path / 'made')!r}, 'w')"
    with pytest.raises(InputError, match="would call eval"):
        read(pickle.dumps({"model": {"weight": Reduced(eval, (source,))}}), tmp_path)
    assert not (tmp_path / "made").exists()


@fuzzing
@given(damaged_bytes(nested()))
def test_a_damaged_nested_checkpoint_is_read_and_written_or_refused(data):
    with tempfile.TemporaryDirectory() as folder, suppress(InputError):
        path = Path(folder, "main.pdparams")
        path.write_bytes(data)
        arrays, notes = read_contents(path, {"linear_0.w_0"})
        write_checkpoint(path, arrays.items(), notes)
        assert isinstance(pickle.loads(path.read_bytes()), dict)
