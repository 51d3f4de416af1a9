"""From a batch's ids to the slots that a program is fed."""

import numpy as np
import pytest

from ampify.core.partition.plan import Lookup
from ampify.core.tables.lookups import Lookups, distinct
from ampify.core.tables.table import table_of

from support.hash_tables import placement
from support.text_programs import program_of


def needs_of(user, item, padding=None):
    """Both feeds are looked up in one hash table."""
    main = program_of("""
        user_slots = feed([-1, 1])
        item_slots = feed([-1, 1])
        both = add(user_slots, item_slots)
        fetch(both)
    """)
    lookups = [Lookup("table", name, f"{name}_slots", padding) for name in ("user", "item")]
    batch = {"user": np.int64(user)[:, None], "item": np.int64(item)[:, None]}
    return Lookups({"table": table_of(placement())}, main, lookups, None, {}).needs(None, batch)


def test_an_id_of_two_lookups_gets_one_slot_and_is_counted_each_time():
    user, item = [2**62, -4, 2**62], [9, 2**62, -4]
    needs = needs_of(user, item)
    ids = needs.ids["table"]
    assert ids.tolist() == [-4, 9, 2**62]
    assert {name: ids[slots].ravel().tolist() for name, slots in needs.feeds.items()} == {
        "user_slots": user,
        "item_slots": item,
    }
    assert needs.tallies["table"].tolist() == [[2], [1], [3]]


def test_the_padding_id_takes_the_first_slot_and_counts_for_nothing():
    needs = needs_of([8, 5], [2, 5], padding=5)
    assert needs.ids["table"].tolist() == [5, 2, 8]
    assert needs.feeds["user_slots"].tolist() == [[2], [0]]
    assert needs.tallies["table"].tolist() == [[0], [1], [1]]


def test_a_padding_id_that_the_batch_lacks_is_pulled_but_not_pushed():
    needs = needs_of([8], [2], padding=5)
    assert needs.ids["table"].tolist() == [5, 2, 8]
    assert needs.used(needs.ids)["table"].tolist() == [2, 8]


@pytest.mark.parametrize("count", [0, 1, 255, 256])
@pytest.mark.parametrize("least", [0, 2**54 - 9, 2**55 - 9, 2**63 - 20, -9])
def test_distinct_is_unique_whether_or_not_the_positions_fit_beside_the_ids(count, least):
    ids = least + np.random.default_rng(0).integers(0, 18, count, np.int64)
    for got, expected in zip(distinct(ids), np.unique(ids, return_inverse=True), strict=True):
        assert got.tolist() == expected.tolist()
