"""Random valid programs, with loops, branches and reused names, under random options."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ampify import core

from support.converting import convert_text
from support.errors import emulation_error
from support.paths import FORMATS

NAMES = st.sampled_from("abcd")
# Each keeps values near 1, so that rounding errors stay small however they are chained.
SMOOTH = [
    "t = matmul({1}, w)\n{0} = tanh(t)",
    "{0} = matmul({1}, v)",
    "t = add({1}, {2})\n{0} = scale(t, scale=0.5)",
    "{0} = multiply({1}, k)",
    "{0} = softmax({1})",
    "{0} = sigmoid({1})",
    "{0} = assign({1})",
    "t = sigmoid({1})\nu = exp(t)\n{0} = scale(u, scale=0.3)",
    '{0} = cast({1}, dtype="float32")',
    "{0} = full(shape=[4, 4], value=0.5)",
    "{0} = transpose({1}, perm=[1, 0])",
    "t = sigmoid({1})\nu = scale(t, bias=1e-12)\n{0} = divide(t, u)",
    "t = scale({1}, scale=1e6)\n{0} = scale(t, scale=1e-6)",
]
HEAD = """\
x = feed([4, 4])
w = weight([4, 4])
v = weight([4, 4], [0.5, -0.2, 0.1])
k = weight([4], 0.9)
two = full(shape=[1], value=2.0, dtype="int64")
one = full(shape=[1], value=1.0, dtype="int64")
a = matmul(x, w)
b = sigmoid(x)
c = tanh(a)
d = full(shape=[4, 4], value=0.25)
"""


def indented(statements):
    return "".join(f"    {line}\n" for line in "\n".join(statements).splitlines())


@st.composite
def statements(draw, ops, depth=0):
    found = []
    for _ in range(draw(st.integers(1, 4))):
        shape = draw(st.sampled_from(["op"] * 3 + ["while", "if"] * (depth < 2)))
        if shape == "op":
            template = draw(st.sampled_from(ops))
            found.append(template.format(draw(NAMES), draw(NAMES), draw(NAMES)))
            continue
        body, i, go = draw(statements(ops, depth + 1)), f"i{depth}", f"go{depth}"
        if shape == "if":
            found.append(f"{go} = less_than({draw(st.sampled_from(['one, two', 'two, one']))})")
        else:
            found += [
                f'{i} = full(shape=[1], value=0.0, dtype="int64")',
                f"{go} = less_than({i}, two)",
            ]
            body += [f"{i} = scale({i}, bias=1.0)", f"{go} = less_than({i}, two)"]
        found.append(f"{shape} {go}:\n{indented(body)}")
    return found


@st.composite
def programs(draw, ops):
    fetches = [f"fetch({name})" for name in draw(st.lists(NAMES, min_size=1, unique=True))]
    return HEAD + "\n".join(draw(statements(ops)) + fetches)


OPTIONS = st.fixed_dictionaries(
    {"level": st.sampled_from(["OD", "O1", "O2"]), "promote": st.booleans()},
    optional={
        "no_params": st.just(True),
        "black_list": st.sampled_from(["tanh", "assign", "add"]),
        "white_list": st.sampled_from(["softmax", "exp"]),
    },
)


@settings(max_examples=150)
@given(
    programs(
        [
            *SMOOTH,
            "{0} = my_custom_op({1})",
            'h = cast({1}, dtype="float16")\n{0} = cast(h, dtype="float32")',
        ]
    ),
    st.sampled_from(FORMATS),
    st.sampled_from(["float16", "bfloat16"]),
    OPTIONS,
)
def test_the_result_is_well_typed_keeps_its_interface_and_is_final(text, format, dtype, options):
    with tempfile.TemporaryDirectory() as folder:
        result = convert_text(text, format, Path(folder), dtype=dtype, **options)
        before, after = core.inspect(result.original), core.inspect(result.path)
        assert after.failures == ()
        for key in ("feeds", "fetches"):
            assert after.report[key] == before.report[key]
        again = core.convert(result.path, Path(folder, "again"), dtype=dtype, **options).output
        assert (again / result.path.name).read_bytes() == result.path.read_bytes()


@settings(max_examples=60)
@given(programs(SMOOTH), st.sampled_from(FORMATS), OPTIONS.filter(lambda o: "no_params" not in o))
def test_the_result_computes_what_the_original_does(text, format, options):
    feeds = {"x": np.random.default_rng(0).normal(size=(4, 4)).astype("float32")}
    with tempfile.TemporaryDirectory() as folder:
        assert emulation_error(convert_text(text, format, Path(folder), **options), feeds) < 2e-2
