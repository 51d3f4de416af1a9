import pytest

from ampify.core.ir.completeness import undefined_values
from ampify.core.ir.listing import printable
from ampify.core.targets.check import type_faults

from support.text_programs import program_of

FEEDS = 'h = feed([4, 4], "float16")\nx = feed([4, 4])\n'


def faults(text, format="desc"):
    program = program_of(FEEDS + text, format)
    return [fault.describe(program.numbered()) for fault in type_faults(program)]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("y = matmul(h, x)", "mixes h (float16) and x (float32)"),
        ("y = concat([h, x])", "mixes"),
        ('y = relu(h, as_dtype="float32")', "mixes"),
        ('y = cast(x, dtype="float16", as_dtype="float32")', "has dtype=float16, but produces"),
        ('y = full(shape=[1], value=0.0, as_dtype="float16")\nz = add(y, x)', "mixes"),
        ("y = cholesky(h, upper=False)", "runs in float16, for which it has no GPU kernel"),
        ("y = instance_norm(h, h, x, epsilon=1e-5)", "needs scale in float32"),
    ],
)
def test_a_fault_is_named(text, problem, format):
    (fault,) = faults(text, format)
    assert problem in fault


def test_a_stale_in_dtype_is_a_fault():
    (fault,) = faults('y = cast(h, dtype="float32", in_dtype="float32")')
    assert fault == "op 2 (cast) has in_dtype=float32, but reads h (float16)"


def test_a_low_convolution_needs_cudnn():
    assert "use_cudnn" in faults("y = conv2d(h, h, use_cudnn=False)")[0]


def test_a_loop_must_carry_one_dtype():
    text = "go = less_than(x, x)\nwhile go:\n    x = relu(h)"
    assert "joins" in faults(text, "pir")[0]


def test_ports_with_a_dtype_of_their_own_are_no_fault(format):
    assert not faults("y = scale(h, scale=2.0)\nz = instance_norm(h, x, x, epsilon=1e-5)", format)


def test_a_workspace_may_be_declared_in_any_dtype():
    program = program_of(FEEDS + "y, a, b, c, d, space = batch_norm(x, x, x, x, x)")
    program.body.ops[-1].output("reserve_space").dtype = "float16"
    assert not type_faults(program)


def test_a_tensor_that_nothing_defines_is_found():
    program = program_of("x = feed([4])\ny = relu(x)\nz = tanh(y)\nfetch(z)")
    del program.body.ops[1]
    program.inputs.append(unwritten := program.body.ops[1].input("x"))
    unwritten.producer = None
    assert [value.name for value in undefined_values(program)] == ["y"]


def test_control_characters_are_spelt_out():
    assert printable("a\x1b[31m\n模型\u202e") == "a\\x1b[31m\\n模型\\u202e"
