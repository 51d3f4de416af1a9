import pytest

from ampify import core
from ampify.core.passes.schedule import COUNTER

from support.federations import federated
from support.planning import kinds, planned


def test_no_servers_program_names_a_private_parameter(format, tmp_path):
    folder = federated("adam", format, tmp_path / "out", private="fc3.*")
    programs = [path.read_bytes() for path in folder.glob("server-*/*")]
    assert any(b"fc2.weight" in program for program in programs)
    assert not any(b"fc3" in program for program in programs)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"private": "fc4.*"}, "matches no parameter"),
        ({"private": "*"}, "share nothing"),
        ({"remote_tables": "fc1.weight"}, "matches no table"),
        ({"remote_tables": "embed*", "private": "embed*"}, "matches both"),
        ({"clients_per_round": 4}, "above the 3 of --trainers"),
        ({"mode": "async", "private": "fc3.*"}, "needs --mode federated"),
        ({"runtime": "fleet"}, "not for --runtime fleet"),
        ({"heter": True}, "no stage has a whole one"),
    ],
)
def test_what_cannot_be_federated_is_refused(options, why, tmp_path):
    with pytest.raises(core.InputError, match=why):
        federated("ctr", "desc", tmp_path / "out", **options)


def clients(name, format="desc", **flags):
    return planned(name, format, servers=2, trainers=3, mode="federated", **flags)


def test_clients_have_the_optimizer_and_servers_only_add(format):
    job = clients("adam", format)
    assert kinds(job.split.program("trainer", "local-main")).count("adam") == 7
    assert all(copy.state for copy in job.plan.federation.local)
    assert not any(parameter.state for parameter in job.plan.parameters)
    assert not any("adam" in kinds(job.split.server_program(n, "main")) for n in (0, 1))


def test_a_private_parameter_keeps_its_optimizers_state_private_too(format):
    plan = clients("adam", format, private="fc3.weight").plan
    (copy,) = (p for p in plan.federation.local if p.name == "fc3.weight")
    assert plan.private_tensors() == {"fc3.weight", *copy.state}
    assert not any("fc3.weight" in channel.tensors for channel in plan.channels(0))


def test_a_remote_table_is_updated_on_the_servers_and_no_client_holds_it(format):
    job = clients("adam_lazy", format, remote_tables="emb*")
    assert [(table.name, len(table.state)) for table in job.plan.remote] == [
        ("embedding.weight", 2)
    ]
    assert "embedding.weight" not in job.split.program("trainer", "local-startup").persistables()
    assert [kinds(job.split.server_program(n, "remote-main")).count("adam") for n in (0, 1)] == [
        1,
        1,
    ]


def test_a_schedules_counter_travels_with_a_push_to_a_remote_table(format):
    schedule = "exponential:gamma=0.9,decay_steps=2"
    assert clients("ctr", format, lr_schedule=schedule).plan.federation.counters == ()
    remote = clients("ctr", format, lr_schedule=schedule, remote_tables="emb*")
    assert COUNTER in remote.plan.federation.counters


@pytest.mark.parametrize(("private", "on_client"), [(None, 1), ("table", 3)])
def test_the_servers_admit_the_keys_of_a_table_that_they_average(private, on_client):
    job = clients("count", private=private)
    (copy,) = (p for p in job.plan.federation.local if p.name == "table")
    assert (job.placement("table").hashing.admit_count, copy.hashing.admit_count) == (3, on_client)
