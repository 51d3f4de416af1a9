import struct
from contextlib import suppress

import pytest
from hypothesis import given

from ampify import core
from ampify.core import InputError
from ampify.core.formats.desc.messages import VOCAB, ProgramDesc
from ampify.core.formats.programs import read_program
from ampify.core.formats.tensors import encode_tensor
from ampify.core.formats.weights import find_weights

from support.damage import damaged_bytes, fuzzing
from support.text_programs import save_model

MODEL = """
    x = feed([-1, 4])
    a = weight([4, 4])
    z = weight([4, 4])
    h = matmul(x, a)
    y = matmul(h, z)
    fetch(y)
"""
TOKENS = struct.pack("<Q", 2) + b"".join(
    struct.pack("<Q", len(token)) + token + struct.pack("<i", number)
    for number, token in enumerate([b"[UNK]", "模".encode()])
)


def with_vocabulary(folder, tokens=TOKENS, combined=True):
    path = save_model(MODEL, "desc", folder)
    arrays = dict(find_weights(read_program(path), path).arrays())
    message = ProgramDesc.FromString(path.read_bytes())
    message.blocks[0].vars.add(name="vocab", persistable=True).type.type = VOCAB
    path.write_bytes(message.SerializeToString())
    parts = {"a": encode_tensor(arrays["a"]), "vocab": tokens, "z": encode_tensor(arrays["z"])}
    path.with_suffix(".pdiparams").unlink()
    files = {"inference.pdiparams": b"".join(parts.values())} if combined else parts
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return path


@pytest.mark.parametrize("combined", [True, False])
def test_a_vocabulary_keeps_its_bytes_and_its_place_among_lowered_weights(combined, tmp_path):
    path = with_vocabulary(tmp_path / "model", combined=combined)
    written = core.convert(path, tmp_path / "out").output / path.name
    records = find_weights(read_program(written), written).records
    assert [record.dtype for record in records.values()] == ["float16", "uint8", "float16"]
    assert records["vocab"].read().tobytes() == TOKENS


@pytest.mark.parametrize("tokens", [TOKENS[:-1], struct.pack("<Q", 2**40), b"\1" + b"\0" * 7])
def test_a_cut_vocabulary_is_refused(tokens, tmp_path):
    path = with_vocabulary(tmp_path, tokens, combined=False)
    with pytest.raises(InputError, match="holds no vocabulary"):
        find_weights(read_program(path), path)


@fuzzing
@given(damaged_bytes(TOKENS))
def test_a_damaged_vocabulary_is_read_whole_or_refused(tmp_path_factory, tokens):
    path = with_vocabulary(tmp_path_factory.mktemp("model"), tokens, combined=False)
    with suppress(InputError):
        assert find_weights(read_program(path), path).records["vocab"].read().tobytes() == tokens
