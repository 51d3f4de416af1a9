import numpy as np

from ampify.core.formats.programs import read_program, serialise_program
from ampify.core.passes.serving import make_servable

from support.serving import served
from support.text_programs import save_model


def test_the_predictor_overwrites_no_tensor_that_another_op_reads(tmp_path):
    path = save_model(
        """
        x = feed([-1, 4])
        w = weight([4], 2.0)
        rows = multiply(x, w)
        squares = square(rows)
        out = subtract(rows, squares)
        fetch(out)
        """,
        "pir",
        tmp_path,
    )
    make_servable(program := read_program(path))
    path.write_bytes(serialise_program(program))
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    np.testing.assert_array_equal(served(tmp_path, {"x": x})[0], 2 * x - 4 * x * x)
