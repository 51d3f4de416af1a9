"""Every kind of shard lends its rows to an update in the same way."""

import numpy as np
import pytest
from msgspec import structs

from ampify.core.execution.session import Session
from ampify.core.tables.hash_shard import HashShard
from ampify.core.tables.replica import Replica
from ampify.core.tables.shard import DenseShard, Loan
from ampify.core.tables.table import table_of

from support.hash_tables import placement

IDS = np.arange(4, dtype=np.int64)
ROWS = np.float32([[0, 1], [10, 11], [20, 21], [30, 31]])


@pytest.fixture
def session():
    return Session()


@pytest.fixture(params=["dense", "hashed", "on disk", "replica"])
def shard(request, session, tmp_path):
    if request.param == "dense":
        session.set("table", ROWS)
        return DenseShard(session, ["table"])
    if request.param == "replica":
        replica = Replica(table_of(placement(width=2)))
        replica.add(IDS, {"table": ROWS})
        return replica
    table = placement(width=2)
    table = structs.replace(table, hashing=structs.replace(table.hashing, is_by_row=False))
    hashed = HashShard(table, 0, tmp_path / "rows" if request.param == "on disk" else None)
    hashed.load(IDS, {"table": ROWS})
    return hashed


def loan_of(*rows, **more):
    return Loan(np.array(rows, np.int64), np.ones((len(rows), 1), np.float32), **more)


def test_an_update_by_row_changes_just_the_lent_rows(shard, session):
    with shard.lend(session, loan_of(3, 1)) as places:
        assert session.view("table")[places].tolist() == ROWS[[3, 1]].tolist()
        session.view("table")[places] += [[3], [1]]
    assert (shard.pull(IDS) - ROWS)[:, 0].tolist() == [0, 1, 0, 3]


def test_an_update_of_every_row_reaches_those_without_a_gradient(shard, session):
    with shard.lend(session, loan_of(2, is_by_row=False)) as places:
        session.view("table")[:] += 1
        session.view("table")[places] += 5
    assert (shard.pull(IDS) - ROWS)[:, 0].tolist() == [1, 1, 6, 1]


def test_a_loan_of_no_rows_gives_the_optimizer_one_that_is_not_kept(shard, session):
    with shard.lend(session, loan_of()) as places:
        assert (len(places), len(session.view("table"))) == (0, 1)
        session.view("table")[:] = 99
    assert shard.pull(IDS).tolist() == ROWS.tolist()


def test_an_update_that_fails_changes_no_row(shard, session):
    with pytest.raises(ZeroDivisionError), shard.lend(session, loan_of(1)) as places:
        session.view("table")[places] = 99
        raise ZeroDivisionError
    assert shard.pull(IDS).tolist() == ROWS.tolist()


@pytest.mark.parametrize("is_written", [False, True])
def test_only_an_update_gives_a_new_key_its_row(session, is_written):
    hashed = HashShard(placement(), 0)
    with hashed.lend(session, loan_of(-5, is_written=is_written)):
        first = session.get("table")
    assert len(hashed) == is_written
    assert hashed.pull(np.int64([-5])).tolist() == first.tolist()
