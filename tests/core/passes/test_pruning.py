import numpy as np

from ampify.core.execution.session import Session
from ampify.core.passes.pruning import forward_pass

from support.text_programs import program_of


def test_dropout_along_an_axis_is_off(format):
    program = program_of(
        """
        x = feed([2, 4])
        larger = scale(x, scale=4.0)
        noise = uniform(shape=[2, 1], min=0.0, max=1.0, seed=0, dtype="float32", as_dtype="float32", as_shape=[2, 1])
        rate = full(shape=[1], value=0.75, dtype="float32", as_dtype="float32", as_shape=[1])
        is_kept = greater_equal(noise, rate)
        mask = cast(is_kept, dtype="float32", as_dtype="float32")
        y = multiply(larger, mask)
        fetch(y)
        """,  # noqa: E501
        format,
    )
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    [y] = Session("cpu").run(forward_pass(program, [program.fetches()[0][1]]), {"x": x})
    assert (y == x).all()
