import numpy as np
import pytest

from ampify.core.errors import RunError
from ampify.core.execution.session import Rows, Session
from ampify.core.formats.programs import read_program
from ampify.core.ir.build import Builder
from ampify.core.ir.model import Program

from support.paths import FORMATS, training_programs
from support.text_programs import program_of


@pytest.mark.parametrize("format", FORMATS)
def test_a_value_is_fetched_before_its_variable_is_overwritten(format):
    program = program_of("x = feed([2])\nv = exp(x)\nv = log(v)\nfetch(v)", format)
    fetch = [op.output("out") for op in program.walk() if op.kind in ("exp", "log")]
    first, second = Session().run(program, {"x": np.zeros(2, "float32")}, fetch)
    assert (first.tolist(), second.tolist()) == ([1, 1], [0, 0])


def test_sessions_of_both_formats_keep_their_tensors_apart():
    sessions = {format: Session() for format in FORMATS}
    for number, (format, session) in enumerate(sessions.items()):
        session.run(read_program(training_programs("ctr", format)[1]))
        session.set("fc3.bias", session.get("fc3.bias") * 0 + number)
    assert [session.get("fc3.bias").item() for session in sessions.values()] == [0, 1]
    with pytest.raises(RunError, match="has no value"):
        Session().get("fc3.bias")


def test_selected_rows_are_fed_and_fetched():
    builder = Builder(Program("desc"))
    gradient = builder.input("g", "float32", [10, 1])
    gradient.form = "rows"
    doubled = builder.scale(gradient, 2.0)
    fed = Rows(np.array([7, 3]), np.ones((2, 1), "float32"), 10)
    (got,) = Session().run(builder.program, {"g": fed}, [doubled])
    assert (got.rows.tolist(), got.values.tolist(), got.height) == ([7, 3], [[2], [2]], 10)


def test_a_tensor_array_starts_each_run_empty():
    builder = Builder(Program("desc"))
    x, array = builder.input("x", "float32", [1]), builder.input("array", "float32", [1])
    array.form = "array"

    def length(of):
        return builder.call("array_length", builder.value("length", "int64", [1]), x=of)

    builder.call("array_write", written := array.again(), x=x, i=builder.full(0, "int64"))
    builder.call("array_write", twice := array.again(), x=x, i=length(written))
    session, fetch = Session(), [length(twice)]
    runs = [session.run(builder.program, {"x": np.ones(1, "float32")}, fetch) for _ in range(2)]
    assert [count.item() for (count,) in runs] == [2, 2]


def test_a_gradient_op_from_an_older_release_gets_its_newer_attributes():
    builder = Builder(Program("desc"))
    x, label, out_grad = (builder.input(name, "float32", [1]) for name in ("x", "label", "g"))
    x_grad = builder.value("x_grad", "float32", (1,))
    op = builder.op("kldiv_loss_grad", {"x_grad": x_grad}, x=x, label=label, out_grad=out_grad)
    op.attrs = {"reduction": "none"}  # log_target came with Paddle 3
    feeds = dict.fromkeys(("x", "label", "g"), np.full(1, 2, "float32"))
    assert Session().run(builder.program, feeds, [x_grad]) == [-4]
