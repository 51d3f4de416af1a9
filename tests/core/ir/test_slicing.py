import numpy as np

from ampify.core.ir.build import Builder
from ampify.core.ir.slicing import needed_ops, remove_makers, sliced

from support.planning import feed_names, kinds
from support.running import run_program
from support.text_programs import program_of

TWO_RESULTS = """
    x = feed([2])
    y = feed([2])
    shared = exp(x)
    a = tanh(shared)
    b = add(shared, y)
    fetch(a)
    fetch(b)
"""


def results(program):
    return [value for _, value in program.fetches()]


def test_a_slice_computes_its_values_from_only_their_feeds(format):
    program = program_of(TWO_RESULTS, format)
    before = kinds(program)
    part, (a,) = sliced(program, results(program)[:1])
    Builder(part).fetch(a)
    x = np.array([0.5, -1], "float32")
    assert feed_names(part) == {"x"}
    np.testing.assert_allclose(run_program(part, {"x": x})[0], np.tanh(np.exp(x)), rtol=1e-6)
    assert kinds(program) == before


def test_a_kept_op_brings_what_it_reads():
    program = program_of(TWO_RESULTS, "pir")
    needed = needed_ops(program.body.ops, [], kept=program.body.ops[-1:])
    assert [op.kind for op in needed] == ["exp", "add", "fetch"]


def test_a_branch_needs_what_its_cell_held_before():
    program = program_of("""
        x = feed([2])
        go = feed([1], "bool")
        h = sin(x)
        h = exp(x)
        if go:
            h = tanh(x)
        fetch(h)
    """)
    needed = needed_ops(program.body.ops, results(program))
    assert [op.kind for op in needed if op.kind != "feed"] == ["exp", "if"]


def test_removing_a_values_makers_spares_those_that_another_needs():
    program = program_of(TWO_RESULTS, "pir")
    a, b = results(program)
    remove_makers(program, [a], kept=[b])
    assert kinds(program) == ["exp", "add", "fetch", "fetch"]
