import numpy as np
import pytest

from ampify.core import InputError
from ampify.core.execution.session import Session
from ampify.core.formats.programs import read_program
from ampify.core.partition.placement import Shard
from ampify.core.partition.startup_parts import Startup

from support.planning import fixture_path


@pytest.fixture
def startup(format):
    return Startup(read_program(fixture_path("initialisers", format, "startup")))


def made(startup, name, shard):
    session, part = Session(), startup.part({name: shard})
    assert list(part.persistables()) == [name]
    session.run(part, fetch=[])
    return np.array(session.view(name))


def test_a_shard_of_listed_values_holds_its_own_rows(startup):
    whole = np.arange(48, dtype="float32").reshape(24, 2) / 48
    np.testing.assert_array_equal(made(startup, "listed", None), whole)
    np.testing.assert_array_equal(made(startup, "listed", Shard(1, 1, 24, 3)), whole[1::3])


def test_shards_of_a_seeded_table_are_repeatable_but_not_copies_of_each_other(startup):
    first, again, second = (made(startup, "seeded", Shard(n, n, 1000, 2)) for n in (0, 0, 1))
    assert first.shape == second.shape == (500, 4)
    assert (first == again).all()
    assert (first == second).mean() < 0.01


def test_an_orthogonal_matrix_cannot_be_made_in_parts(startup):
    assert [startup.can_slice(name) for name in ("normal", "hidden")] == [True, False]


def test_another_models_tensor_is_refused(startup, format):
    other = read_program(fixture_path("ctr", format, "main")).persistables()["fc1.weight"]
    with pytest.raises(InputError, match=r"does not create fc1\.weight"):
        startup.require(other)
