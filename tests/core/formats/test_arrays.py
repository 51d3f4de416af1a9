import io
import zipfile

import numpy as np
import pytest

from ampify.core.errors import InputError
from ampify.core.formats import limits
from ampify.core.formats.arrays import array_files, read_arrays


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_come_back_as_saved(tmp_path, save):
    saved = {
        "a/b.lod": np.arange(3),
        "columns": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "big_endian": np.array([1, 2], ">i4"),
        "scalar": np.array(True),
        "empty": np.zeros((0, 2)),
    }
    save(tmp_path / "x.npz", **saved)
    found = read_arrays(tmp_path / "x.npz")
    assert found.keys() == saved.keys()
    assert all(np.array_equal(found[name], saved[name]) for name in saved)
    assert found["big_endian"].dtype == np.int32


def test_a_pickle_is_refused(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.array([{}]))
    with pytest.raises(InputError, match="pickled objects"):
        read_arrays(tmp_path / "x.npz")


def test_a_header_that_claims_more_than_it_holds_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(16))
    with pytest.raises(InputError, match="that it claims"):
        read_arrays(tmp_path / "x.npz")


def test_an_archive_that_expands_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION", 2**16)
    np.savez_compressed(tmp_path / "x.npz", x=np.zeros(2**18))
    with pytest.raises(InputError, match="would expand"):
        read_arrays(tmp_path / "x.npz")


def test_damage_anywhere_is_an_input_error(tmp_path):
    path, refused = tmp_path / "x.npz", 0
    np.savez_compressed(path, x=np.arange(4))
    whole = path.read_bytes()
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + b"\xff" + whole[position + 1 :])
        try:
            read_arrays(path)
        except InputError:
            refused += 1
    assert refused > len(whole) // 3


def test_a_folder_without_arrays_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"holds no \.npz"):
        array_files(tmp_path)
