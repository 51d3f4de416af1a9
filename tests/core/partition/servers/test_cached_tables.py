import pytest

from ampify.core import InputError

from support.planning import kinds, planned


def cached(name, format="desc", **flags):
    return planned(name, format, servers=2, mode="async", cache_rows=50, **flags)


def test_only_trainers_that_share_a_table_need_a_staleness():
    staleness = [cached("ctr", trainers=trainers).plan.cache.staleness for trainers in (1, 2)]
    assert staleness == [None, 100]


def test_a_trainer_updates_cached_rows_alone_and_makes_none_of_their_state(format):
    job = cached("adam_lazy", format, trainers=2)
    table = job.placement("embedding.weight")
    update, startup = (
        job.split.program("trainer", f"local-{stem}") for stem in ("main", "startup")
    )
    assert kinds(update).count("adam") == 1
    assert {
        table.name,
        *table.state,
    } == update.persistables().keys() - startup.persistables().keys()


def test_an_update_of_every_row_can_be_cached_by_one_trainer_only(format):
    assert cached("adam_sparse", format).plan.cache.tables == ("embedding.weight",)
    with pytest.raises(InputError, match="which each trainer would repeat"):
        cached("adam_sparse", format, trainers=2)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("count", "the counts that its server keeps"),
        ("lamb_table", "needs all of it"),
        ("sgd_dense", "no sparse table"),
    ],
)
def test_a_cache_that_would_hold_nothing_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        cached(name)
