import numpy as np
import pytest

from ampify.core.data.seeding import seeded_feeds
from ampify.core.execution import executor, segments
from ampify.core.execution.executor import Executor
from ampify.core.execution.session import Session
from ampify.core.formats.arrays import Lod
from ampify.core.formats.folders import load_program
from ampify.core.formats.weights import find_weights

from support.paths import FORMATS, SAMPLES
from support.text_programs import program_of


def parts_of(program, fetch=None, sizes=None):
    return segments.segments(program, fetch or [v for _, v in program.fetches()], sizes or {})


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["transformer", "loop"])
def test_a_program_gives_the_same_in_segments_run_after_run(name, format, monkeypatch):
    path, program = load_program(SAMPLES / name / format)
    weights, feeds = find_weights(program, path), next(iter(seeded_feeds(program, {})))
    whole = Executor().load(program, weights).run(feeds)
    monkeypatch.setattr(segments, "_MOST_OPS", 3)
    monkeypatch.setattr(executor, "_MOST_KEPT_SEGMENTS", 1)
    assert len(parts_of(program)) > 1
    runner = Executor().load(program, weights)
    for _ in range(2):
        np.testing.assert_equal(runner.run(feeds), whole)


@pytest.mark.parametrize("format", FORMATS)
def test_no_segment_of_a_long_chain_is_long(format):
    lines = ["x = feed([2])", "h = tanh(x)", *["h = add(h, x)"] * 1000, "fetch(h)"]
    program = program_of("\n".join(lines), format)
    assert max(len(part.program.body.ops) for part in parts_of(program)) < 400
    assert Session().run(program, {"x": np.array([0, 100], "float32")})[0].tolist() == [0, 100001]


def test_large_fetches_end_a_segment():
    program = program_of("x = feed([2])\na = exp(x)\nb = exp(a)\nc = exp(b)\nfetch(c)")
    fetch = [op.output("out") for op in program.walk() if op.kind == "exp"]
    parts = parts_of(program, fetch, dict.fromkeys(fetch, 2**25))
    assert [len(part.fetch) for part in parts] == [2, 1]


def test_offsets_cross_a_cut(monkeypatch):
    monkeypatch.setattr(segments, "_MOST_OPS", 1)
    text = "x = feed([-1, 1])\nh = relu(x)\ny, at = sequence_pool(h, pooltype='SUM')\nfetch(y)"
    fed = Lod(np.ones((3, 1), "float32"), ((0, 1, 3),))
    assert Session().run(program_of(text), {"x": fed})[0].tolist() == [[1], [2]]
