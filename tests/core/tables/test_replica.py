"""A trainer's own copy of some rows."""

import numpy as np
import pytest

from ampify.core.tables.replica import Replica
from ampify.core.tables.table import table_of

from support.hash_tables import placement

PLAIN, HASHED = table_of(placement(width=1, hashing=None)), table_of(placement(width=1))


def ids(*numbers):
    return np.array(numbers, np.int64)


def rows(*numbers):
    return np.float32(numbers)[:, None]


def holding(table=PLAIN, **options):
    """Each row starts as its id."""
    replica = Replica(table, **options)
    replica.add(ids(7, 3, 9), {"table": rows(7, 3, 9)})
    return replica


def changed(changes, name="table"):
    return dict(zip(changes.ids.tolist(), changes.tensors[name][:, 0].tolist(), strict=True))


def test_rows_go_by_their_ids_and_each_missing_one_is_named_once():
    replica = holding()
    assert replica.pull(ids(9, 7)).tolist() == [[9], [7]]
    assert replica.missing(ids(4, 3, 4, 1)).tolist() == [1, 4]


def test_a_delta_is_the_movement_since_the_row_was_last_given_back():
    replica = holding()
    replica.write_rows(ids(3, 9), {"table": rows(3.5, 8)}, None)
    assert changed(replica.take_changes()) == {3: 0.5, 9: -1}
    assert changed(replica.take_changes()) == {}
    replica.write_rows(ids(3), {"table": rows(5.5)}, None)
    assert changed(replica.take_changes()) == {3: 2}


@pytest.mark.parametrize(("gives_deltas", "expected"), [(True, 1), (False, 4)])
def test_the_optimizers_state_starts_at_zero_and_goes_back_whole(gives_deltas, expected):
    replica = holding(state=["moment"], gives_deltas=gives_deltas)
    assert replica.read_rows(ids(3))["moment"].tolist() == [[0]]
    replica.write_rows(ids(3), {"table": rows(4), "moment": rows(0.25)}, None)
    changes = replica.take_changes()
    assert (changed(changes), changed(changes, "moment")) == ({3: expected}, {3: 0.25})


def test_removing_a_row_keeps_the_changes_of_the_one_that_takes_its_place():
    replica = holding()
    replica.write_rows(ids(7, 9), {"table": rows(8, 11)}, None)
    assert changed(replica.take_changes(ids(7, 3))) == {7: 1}
    replica.remove(ids(7))
    replica.add(ids(5), {"table": rows(5)})
    assert changed(replica.take_changes()) == {9: 2}
    assert replica.pull(ids(3, 5, 9)).tolist() == [[3], [5], [11]]


def test_a_hash_tables_counts_add_up_and_go_back_once():
    replica = holding(HASHED)
    for count in (2, 3):
        replica.write_rows(ids(9), {}, rows(count))
    assert replica.take_changes().tally.tolist() == [[5]]
    replica.write_rows(ids(9), {}, rows(1))
    assert replica.take_changes().tally.tolist() == [[1]]


def test_uses_fade_and_a_spared_row_is_the_last_to_go():
    replica = holding()
    for _ in range(4):
        replica.pull(ids(3))
    replica.halve_uses()
    uses = replica.uses(spared=ids(9, 100))
    assert dict(zip(replica.ids().tolist(), uses, strict=True)) == {7: 0, 3: 2, 9: np.inf}
