import json
import resource

import numpy as np
import pytest

from ampify import core
from ampify.core import InputError
from ampify.core.formats import limits
from ampify.core.formats.desc import attributes
from ampify.core.formats.desc.messages import ProgramDesc
from ampify.core.formats.programs import parse_program, read_program, serialise_program, source_line
from ampify.core.ir.edit import copy_program

from support.command import installed_ampify
from support.converting import convert_text
from support.paths import MANIFEST, ROOT, SAMPLES, TRAINING_FIXTURES, corpus_program
from support.running import run_model
from support.text_programs import program_of

OURS = [
    path
    for folder in (SAMPLES, TRAINING_FIXTURES)
    for path in sorted(folder.rglob("*"))
    if path.suffix in (".pdmodel", ".json")
]
SMALL = "x = feed([4])\ngo = less_than(x, x)\nif go:\n    x = relu(x)\nfetch(x)"


def assert_saves_unchanged(path):
    program = read_program(path)
    assert (
        serialise_program(program) == serialise_program(copy_program(program)) == path.read_bytes()
    )


@pytest.mark.parametrize("name", MANIFEST)
def test_a_corpus_program_saves_byte_for_byte(name):
    assert_saves_unchanged(corpus_program(name))


def test_our_own_programs_save_byte_for_byte():
    assert len(OURS) > 20
    for path in OURS:
        assert_saves_unchanged(path)


def test_no_committed_program_holds_a_call_stack():
    assert not [p.relative_to(ROOT) for p in OURS if b'File "' in p.read_bytes()]


def test_unknown_fields_pass_through_an_edit():
    message = ProgramDesc.FromString(serialise_program(program_of(SMALL)))
    unknown = b"\xfa\x07\x03new"
    message.blocks[0].ops[1].MergeFromString(unknown)
    program = parse_program(message.SerializeToString())
    program.body.ops[1].attrs["axis"] = 1
    assert unknown in serialise_program(program)


def test_a_nested_block_sees_its_owners_variables_whatever_parent_it_names():
    text = "x = feed([4])\ngo = less_than(x, x)\nif go:\n    h = relu(x)\n    if go:\n"
    message = ProgramDesc.FromString(serialise_program(program_of(f"{text}        x = relu(h)")))
    message.blocks[2].parent_idx = 0  # as Paddle's converter leaves it
    outer, inner = (
        op for op in parse_program(message.SerializeToString()).walk() if op.kind == "relu"
    )
    assert inner.operands() == outer.results()


def test_an_attribute_saved_in_the_wrong_type_can_still_be_set():
    program = program_of('x = feed([4])\ny = relu(x, op_role_var=["a"], note=3)')
    program.body.ops[1].attrs["note"] = ("a", "b")
    assert parse_program(serialise_program(program)).body.ops[1].attrs["note"] == ("a", "b")


def test_the_format_is_told_by_content(tmp_path):
    path = tmp_path / "model.pdmodel"
    path.write_bytes(b"\xef\xbb\xbf" + serialise_program(program_of(SMALL, "pir")))
    assert read_program(path).format == "pir"


def test_the_users_line_is_the_innermost_outside_paddle():
    stack = (
        '  File "train.py", line 9, in <module>',
        "    main()",
        '  File "net.py", line 4, in forward',
        "    y = relu(x)",
        '  File "site-packages/paddle/nn/functional.py", line 1, in relu',
        "    helper.append_op()",
    )
    program = program_of(f"x = feed([4])\ny = relu(x, op_callstack={list(stack)})")
    assert source_line(program.body.ops[1]) == "net.py:4: y = relu(x)"
    assert source_line(program.body.ops[0]) is None


def refusal(data, tmp_path):
    (tmp_path / "model").write_bytes(data)
    with pytest.raises(InputError) as caught:
        read_program(tmp_path / "model")
    assert str(tmp_path / "model") in caught.value.cause
    assert caught.value.remedy
    return caught.value.cause


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x08\x07\x12\x07pytorch", "ONNX"),
        (b"\x80\x04\x95", "pickle"),
        (b"PK\x03\x04", "archive"),
        (b"<!DOCTYPE html>", "HTML"),
        (b'{"name": "package"}', "not laid out as a PIR program"),
        (b'{"a":' * 100_000, "does not parse"),
        (b"some notes", "does not parse"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_called_what_it_is(data, cause, tmp_path):
    assert cause in refusal(data, tmp_path)


def test_a_cut_program_is_refused(format, tmp_path):
    data = serialise_program(program_of(SMALL, format))
    assert "not a valid Paddle program" in refusal(data[: len(data) // 2], tmp_path)


def _own_parent(message):
    message.blocks[1].parent_idx = 1


def _runs_itself(message):
    message.blocks[1].ops.append(message.blocks[0].ops[2])


def _undeclared(message):
    message.blocks[1].ops[0].inputs[0].arguments[0] = "nowhere"


def _fetches_into_a_tensor(message):
    message.blocks[0].ops[-1].outputs[0].arguments[0] = "x"


def _feeds_through_another_port(message):
    message.blocks[0].ops[0].outputs[0].parameter = "x"


def _untyped(message):
    message.blocks[0].vars[0].ClearField("type")


def _port_twice(message):
    op = message.blocks[0].ops[1]
    op.outputs.append(op.outputs[0])


def _reserved_port(message):
    message.blocks[0].ops[1].outputs[0].parameter = "@Out"


def _missing_block(message):
    del message.blocks[1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (_own_parent, "does not lie inside"),
        (_runs_itself, "contains itself"),
        (_undeclared, "does not declare"),
        (_fetches_into_a_tensor, "does not join one tensor"),
        (_feeds_through_another_port, "does not join one tensor"),
        (_port_twice, "port 'Out' is repeated"),
        (_reserved_port, "port '@Out' is repeated or misnamed"),
        (_missing_block, "does not exist"),
        (_untyped, "has no type"),
    ],
)
def test_a_malformed_program_desc_is_refused(damage, cause, tmp_path):
    message = ProgramDesc.FromString(serialise_program(program_of(SMALL)))
    damage(message)
    assert cause in refusal(message.SerializeToString(), tmp_path)


@pytest.mark.parametrize("names", [7, (7,), ("not UTF-8",)])
def test_role_vars_that_are_no_names_are_refused(names, tmp_path):
    message = ProgramDesc.FromString(serialise_program(program_of(SMALL)))
    attributes.encode(message.blocks[0].ops[1], "op_role_var", names)
    data = message.SerializeToString().replace(b"not UTF-8", b"\xff" * 9)
    assert "not a list of names" in refusal(data, tmp_path)


def test_role_vars_that_are_no_names_are_refused_in_pir_too(tmp_path):
    program = program_of(SMALL, "pir")
    program.body.ops[0].attrs["op_role_var"] = (7,)
    assert "not a list of names" in refusal(serialise_program(program), tmp_path)


@pytest.mark.parametrize("name", ["name", []])
def test_a_pir_attribute_without_a_name_of_its_own_is_refused(name, tmp_path):
    document = json.loads(serialise_program(program_of(SMALL, "pir")))
    attrs = document["program"]["regions"][0]["blocks"][0]["ops"][-1]["A"]
    attrs.append({**attrs[0], "N": name})
    assert "is repeated, or has no name" in refusal(json.dumps(document).encode(), tmp_path)


def test_an_undefined_pir_value_is_refused(tmp_path):
    document = json.loads(serialise_program(program_of(SMALL, "pir")))
    document["program"]["regions"][0]["blocks"][0]["ops"][1]["I"][0]["%"] = 999
    assert "not defined" in refusal(json.dumps(document).encode(), tmp_path)


@pytest.mark.parametrize(
    ("limit", "cause"), [("OPS", "ops"), ("NESTING", "nested"), ("VALUES", "tensors")]
)
def test_a_program_past_a_limit_is_refused(limit, cause, format, tmp_path, monkeypatch):
    data = serialise_program(program_of(SMALL, format))
    monkeypatch.setattr(limits, limit, 0)
    assert cause in refusal(data, tmp_path)


@pytest.mark.parametrize(
    ("start", "item"),
    [(b"\n\x04\x08\x00\x10\x00", b"\n\x00"), (b'{"a":[', b"[],")],
    ids=["desc", "pir"],
)
def test_a_file_that_would_expand_is_refused_before_it_is_parsed(start, item, tmp_path):
    (tmp_path / "model").write_bytes(start + item * 11_000_000)

    def cap_memory():
        resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))

    done = installed_ampify("inspect", tmp_path / "model", preexec_fn=cap_memory)
    assert done.code == 2
    assert "ampify's limit" in done.err


def test_a_block_that_no_op_runs_is_kept():
    message = ProgramDesc.FromString(serialise_program(program_of(SMALL)))
    del message.blocks[0].ops[2]
    data = message.SerializeToString()
    assert serialise_program(parse_program(data)) == data


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_feeds_keep_their_order_when_a_later_one_is_cast_first(keep_io_types, format, tmp_path):
    text = """
        q = feed([4, 4])
        ref = feed([4, 4])
        x = feed([4, 4])
        a = matmul(x, x)
        b = matmul(a, q)
        c = add(b, ref)
        fetch(c)
    """
    conversion = convert_text(text, format, tmp_path, level="O2", keep_io_types=keep_io_types)
    for path in (conversion.original, conversion.path):
        assert [feed.name for feed in read_program(path).feeds()] == ["q", "ref", "x"]


def _as_early_fluid(var, persistable_field, tensor_field):
    tensor = var.type.lod_tensor.SerializeToString()
    record = bytes([0x0A, len(var.name), *var.name.encode(), 0x10, var.type.type - 6])
    record += bytes([persistable_field << 3, var.persistable])
    var.ParseFromString(record + bytes([tensor_field << 3 | 2, len(tensor)]) + tensor)


@pytest.mark.parametrize("fields", [(5, 3), (3, 4)], ids=["january", "february"])
def test_a_model_of_early_2018_converts_as_todays_does(fields, tmp_path):
    text = "x = feed([-1, 4])\nw = weight([4, 4])\ny = matmul(x, w)\nfetch(y)"
    today = convert_text(text, "desc", tmp_path)
    message = ProgramDesc.FromString(today.original.read_bytes())
    unsaved = message.blocks[0].vars.add()
    unsaved.CopyFrom(next(var for var in message.blocks[0].vars if var.name == "w"))
    unsaved.name = "velocity_0"
    for var in message.blocks[0].vars:
        _as_early_fluid(var, *fields)
    today.original.write_bytes(message.SerializeToString())
    old = core.convert(today.original, tmp_path / "old")
    assert old.report["coverage"] == 1
    feeds = {"x": np.ones((2, 4), "float32")}
    assert np.array_equal(run_model(old.output, feeds), run_model(today.path, feeds))
