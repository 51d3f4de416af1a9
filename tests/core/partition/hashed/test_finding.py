import pytest

from ampify.core import InputError
from ampify.core.partition.hashed.spec import Initialiser

from support.planning import planned


def hashing(name, table="table", **flags):
    return planned(name, servers=2, **flags).placement(table).hashing


def with_entry(text):
    def edit(program):
        for op in program.walk():
            if "entry" in op.attrs:
                op.attrs["entry"] = text

    return edit


def test_an_entry_says_which_keys_are_admitted():
    found = [hashing(name) for name in ("plain", "count", "probability")]
    assert [(h.admit_count, h.admit_probability) for h in found] == [(1, 1), (3, 1), (1, 0.25)]


@pytest.mark.parametrize(
    ("name", "show", "has_counters"), [("show_click", "views", False), ("counters", "show", True)]
)
def test_shows_and_clicks_are_traced_to_their_feeds(name, show, has_counters):
    found = hashing(name)
    assert (found.show.feed, found.click.feed, found.has_counters) == (show, "click", has_counters)


@pytest.mark.parametrize("entry", ["count_filter_entry:-1", "probability_entry:2", "other:1"])
def test_an_unknown_entry_is_refused(entry):
    with pytest.raises(InputError, match="which ampify does not know"):
        hashing("count", edit=with_entry(entry))


def test_a_new_row_is_drawn_as_the_startup_program_would(format):
    job = planned("initialisers", format, servers=2, hash_tables="seeded,normal")
    assert job.placement("seeded").hashing.initialiser == Initialiser("uniform", (-1, 1), seed=7)
    assert job.placement("normal").hashing.initialiser == Initialiser("normal", (0, 2))


def test_no_server_starts_with_a_hash_tables_rows_or_their_state(format):
    job = planned("adam_lazy", format, servers=2, hash_tables="emb*")
    table = job.placement("embedding.weight")
    assert table.hashing.fills == (0, 0)
    assert all(
        s.persistables().keys().isdisjoint({table.name, *table.state}) for s in job.split.startups()
    )


@pytest.mark.parametrize(
    ("name", "glob", "cause"),
    [
        ("tied", "words", "reads all of it"),
        ("lamb_table", "words", "lamb.? needs all of it"),
        ("ctr", "fc1.*", "matches no table"),
    ],
)
def test_a_named_table_that_cannot_be_hashed_is_refused(name, glob, cause, format):
    with pytest.raises(InputError, match=cause):
        planned(name, format, servers=2, hash_tables=glob)
