import numpy as np
import pytest

from ampify.core.data.feeds import checked_files, read_feeds
from ampify.core.data.seeding import index_limits, parse_shapes, seeded_batches, seeded_feeds
from ampify.core.errors import InputError

from support.text_programs import program_of

TEXT = """
    image = feed([-1, 4])
    ids = feed([-1, 1], "int64")
    table = weight([5, 4])
    flat = reshape(ids, shape=[-1])
    rows = embedding(flat, table)
    fetch(rows)
"""
GOOD = {"image": np.ones((2, 4)), "ids": np.ones((3, 1), "int32"), "ids.lod": np.array([0, 1, 3])}


@pytest.fixture
def program():
    program = program_of(TEXT)
    program.feeds()[1].lod_level = 1
    return program


def test_float64_and_offsets_are_accepted(program, tmp_path):
    np.savez(tmp_path / "x.npz", **GOOD)
    feeds = read_feeds(tmp_path / "x.npz", program.feeds())
    assert feeds["image"].dtype == np.float32
    assert (feeds["ids"].values.dtype, feeds["ids"].offsets) == (np.int64, ((0, 1, 3),))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": None}, "lacks the feed image"),
        ({"imgae": np.ones(1)}, "Did you mean image"),
        ({"image": np.ones((2, 5))}, r"shape \[2, 5\]"),
        ({"image": np.ones((2, 4), "uint8")}, "as uint8"),
        ({"ids.lod": None}, "lacks the offsets"),
        ({"ids.lod": np.array([0, 4])}, "rise from 0 to 3"),
    ],
)
def test_wrong_inputs_are_refused_with_the_expected_feeds(program, tmp_path, change, cause):
    np.savez(tmp_path / "x.npz", **{k: v for k, v in (GOOD | change).items() if v is not None})
    with pytest.raises(InputError, match=cause) as refusal:
        read_feeds(tmp_path / "x.npz", program.feeds())
    assert "image: float32 [-1, 4]" in refusal.value.remedy


def test_seeded_ids_lie_in_their_table_and_shapes_are_as_asked(program):
    feeds = next(seeded_feeds(program, parse_shapes(["image=9,4"], program.feeds())))
    assert feeds["image"].shape == (9, 4)
    assert set(feeds["ids"].values.flat) == set(range(5))
    assert len(feeds["ids"].offsets[0]) == 10


def test_seeded_batches_differ_and_have_a_sequence_for_each_row(program):
    batches = seeded_batches(program.feeds(), index_limits(program), {}, 6)
    first, second = next(batches), next(batches)
    assert first["image"].shape == (6, 4)
    assert len(first["ids"].offsets[0]) == 7
    assert not np.array_equal(first["image"], second["image"])


def test_a_label_that_is_cast_to_floats_is_binary():
    program = program_of("""
        x = feed([-1, 1])
        label = feed([-1, 1], "int64")
        length = feed([-1, 1], "int64")
        target = cast(label, dtype="float32")
        loss = log_loss(x, target)
        fetch(loss)
    """)
    assert index_limits(program) == {"label": 2}


@pytest.mark.parametrize("word", ["9,4", "image=9,5", "image=0,4", "imag=9,4", "image=nine"])
def test_a_shape_that_cannot_be_is_refused(program, word):
    with pytest.raises(InputError, match="The model expects"):
        parse_shapes([word], program.feeds())


def test_a_feed_of_text_is_refused_by_name(program):
    program.feeds()[1].dtype = None
    with pytest.raises(InputError, match="the feed ids takes text"):
        checked_files(None, program.feeds())
