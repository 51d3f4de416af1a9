import pytest

from ampify.core import InputError
from ampify.core.ir.model import Cell
from ampify.core.partition.plan import LOCAL

from support.planning import kinds, planned

TWO = {"shop": "ids", "bank": "dense,label"}


def test_the_party_with_the_label_comes_first_and_has_the_loss(format):
    parts = planned("ctr", format, party=TWO).plan.cut.parts
    assert [(p.name, p.has_loss) for p in parts] == [("party-bank", True), ("party-shop", False)]


def test_each_party_reads_only_its_own_feeds(format):
    split = planned("ctr", format, party={"shop": "i*", "bank": "d*,label"}).split
    assert [set(split.feeds_of(part)) for part in split.plan.cut.parts] == [
        {"dense", "label"},
        {"ids"},
    ]


def test_each_party_makes_and_updates_its_own_parameters(format):
    job = planned("adam_lazy", format, party=TWO, min_block_size=1)
    assert [role.kind for role in job.plan.roles] == ["party", "party"]
    assert all(len(parameter.shards) == 1 for parameter in job.plan.parameters)
    shop, bank = (job.split.programs_of(f"party-{name}") for name in TWO)
    names = {parameter.name for parameter in job.plan.parameters}
    assert names & shop[f"{LOCAL}startup", 0].persistables().keys() == {"embedding.weight"}
    assert names - bank[f"{LOCAL}startup", 0].persistables().keys() == {"embedding.weight"}
    assert [kinds(own[f"{LOCAL}main", 0]).count("adam") for own in (shop, bank)] == [1, 6]


def test_a_parameter_that_no_op_reads_stays_with_those_it_is_made_of():
    job = planned("recurrent", party={"shop": "ids", "bank": "label"})
    unread = [p for p in job.plan.parameters if p.name not in job.plan.tasks[0].pulls]
    assert [p.shards[0].server for p in unread] == [job.placement("words").shards[0].server] == [1]


def test_the_notes_say_what_else_the_parties_share(format):
    assert "global norm" in planned("sgd_sparse_clip", format, party=TWO).notes
    assert "global norm" not in planned("ctr", format, party=TWO).notes


def test_two_parties_cannot_read_one_parameter():
    def share_a_bias(program):
        reshape, add = program.body.ops[1], program.body.ops[4]
        reshape.inputs["shape_tensor"] = add.inputs["y"]

    with pytest.raises(InputError, match=r"fc1\.bias is read by bank and shop"):
        planned("ctr", edit=share_a_bias, party=TWO)


def test_a_party_whose_feeds_no_op_reads_is_refused():
    def add_feed(program):
        program.inputs.append(program.feeds()[0].like(Cell("unread")))

    with pytest.raises(InputError, match="no op reads the feeds of idle"):
        planned("ctr", edit=add_feed, party=TWO | {"idle": "unread"})
