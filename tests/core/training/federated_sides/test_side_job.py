"""The server and three clients, each in a process and a folder of its own, over TLS."""

import numpy as np
import pytest

from ampify import core
from ampify.core.training.federated_sides import round_messages as messages
from ampify.core.training.federated_sides.secure_sum import PublicKeys
from ampify.core.training.hosts.tls_connections import PeerLostError, ProtocolError

from support.certificates import write_certificate
from support.federations import (
    ROWS,
    SIDES,
    apart,
    client_rows,
    federated,
    federation,
    leaving,
    move_apart,
    plain_averaging,
    replacing,
    side_options,
    train_clients,
    train_sides,
)
from support.hash_tables import keyed_ctr
from support.parties import run_here
from support.paths import SAMPLES
from support.splitting import DATA, INIT, equal, latest_checkpoint, load, train_here

HEAD, TABLE = ("fc3.bias", "fc3.weight"), "embedding.weight"
# The third client's data ends within the first round, so with --steps all read theirs again.
JOB = {"init": INIT, "clients": {"data": "own.npz"}}


def saved(root, side):
    return load(root / side / "saved.npz")


def shared(parameters, private=HEAD):
    return {name: array for name, array in parameters.items() if name not in private}


@pytest.mark.parametrize(
    ("format", "options"),
    [("desc", {}), ("pir", {"servers": 1, "clients_per_round": 2, "level": "O2"})],
)
def test_it_ends_on_the_weights_of_the_trial(format, options, tmp_path):
    root = federation(tmp_path, format=format, private=HEAD, **options)
    held_out = {"data": "own.npz", "eval_data": str(DATA), "eval_every": 4, "log": "log"}
    server, *clients = train_sides(root, steps=10, **JOB | {"clients": held_out})
    for rank, side in enumerate(SIDES[1:]):
        trial, expected = train_clients(root / "out", steps=10, client=rank)
        assert apart(saved(root, side), expected) < (1e-2 if options else 1e-4)
        assert equal(saved(root, "server"), shared(saved(root, side)))
        assert len(clients[rank].losses) == trial.details["trainer_steps"][rank]
        assert [found["step"] for found in clients[rank].evals] == [4, 8, 10]
        assert (clients[rank].steps, clients[rank].warnings) == (10, [])
    assert (server.steps, server.samples, server.details["rounds"]) == (10, trial.samples, 3)
    assert (server.warnings, server.details["dropped"]) == ([], [])
    assert np.mean(server.losses) == pytest.approx(np.mean(trial.losses), abs=0.01)


def test_each_side_needs_only_its_own_part_of_init(tmp_path):
    root, whole = federation(tmp_path, private=HEAD), load(INIT)
    np.savez(on_server := root / "shared.npz", **shared(whole))
    np.savez(on_clients := root / "head.npz", **{name: whole[name] for name in HEAD})
    clients = {"data": "own.npz", "init": on_clients}
    _, _, _, lacking = train_sides(
        root,
        steps=4,
        init=on_server,
        clients=clients,
        timeout=3,
        **{"client-2": {"init": on_server}},
    )
    assert "lacks fc3" in lacking.cause
    train_sides(root, steps=4, init=on_server, clients=clients)
    assert apart(saved(root, "client-0"), train_clients(root / "out", steps=4)[1]) < 1e-4


def test_batch_norms_statistics_are_summed_and_the_server_scores_its_own_data(tmp_path):
    sample = SAMPLES / "cnn_train"
    root = move_apart(federated("cnn_train", "pir", tmp_path / "out", k_steps=2))
    for rank in range(3):
        rows = {name: array[rank::3] for name, array in load(sample / "data.npz").items()}
        np.savez(root / f"own-{rank}.npz", **rows)
    job = {"steps": 4, "batch_size": 8, "init": sample / "init.npz"}
    data, held_out = str(root / "own-{client}.npz"), {"eval_data": str(sample / "data.npz")}
    server, *_ = train_sides(root, clients={"data": data}, server=held_out, **job)
    trial, expected = train_here(root / "out", data=data, **held_out, **job)
    found, first = saved(root, "server"), load(sample / "init.npz")
    assert found.keys() == expected.keys()
    assert any("variance" in n and not np.allclose(found[n], first[n]) for n in first)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-5, err_msg=name)
    assert server.eval["loss"] == pytest.approx(trial.eval["loss"], rel=1e-4)


def test_others_read_their_data_again_until_the_last_client_has_finished(tmp_path):
    root = federation(tmp_path, k_steps=2)
    server, *clients = train_sides(root, **JOB)
    assert [result.warnings for result in (server, *clients)] == [[]] * 4
    assert (server.steps, clients[0].samples) == (10, ROWS[0])
    assert server.samples == sum(client.samples for client in clients)
    assert any("read its data again" in note for own in clients[1:] for note in own.notes)

    expected, job = saved(root, "server"), {"checkpoint": "run", "checkpoint_every": 2}
    train_sides(root, server=leaving(messages.Survivors, 11), **job | JOB)
    resumed = train_sides(root, resume=True, clients=JOB["clients"], **job)
    assert (resumed[0].first_step, equal(saved(root, "server"), expected)) == (8, True)
    retried = train_sides(root, resume=True, clients=JOB["clients"], **job)
    assert [result.steps for result in retried] == [0] * 4


def test_with_epochs_the_last_client_with_data_is_not_summed_alone(tmp_path):
    root = federation(tmp_path)
    server, first, *_ = train_sides(root, checkpoint="run", epochs=1, **JOB)
    expected = plain_averaging("adam_lazy", "desc", [(0, 1, 2), (0, 1)])[0]
    assert apart(saved(root, "server"), expected) < 1e-4
    assert server.samples == sum(ROWS) - 44
    assert "client-0 had data left" in server.warnings[0]
    assert "44 samples did not reach the shared model" in first.warnings[0]
    np.savez(root / "next.npz", **{name: rows[-200:] for name, rows in load(DATA).items()})
    next_day = train_sides(root, checkpoint="run", resume=True, clients={"data": "../next.npz"})
    assert {(result.first_step, *result.warnings) for result in next_day} == {(8,)}
    assert next_day[0].samples == 3 * 200


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Its first job has every process import Paddle, so that later ones may have short timeouts."""
    root = federation(tmp_path_factory.mktemp("plain"), "ctr", k_steps=1)
    assert [result.steps for result in train_sides(root, steps=1, **JOB)] == [1] * 4
    return root


def after(*rounds):
    return plain_averaging("ctr", "desc", rounds, k=1)[0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (leaving(messages.Ready), "has stopped"),
        (leaving(messages.Keys), "has stopped"),
        (leaving(messages.Sealed), "has stopped"),
        (leaving(messages.Masked), "has stopped"),
        (leaving(messages.Revealed, 1), "has stopped"),
        (replacing(messages.Keys, keys=PublicKeys(bytes(32), bytes(32))), "a public key"),
        (replacing(messages.Sealed, shares={0: b"short"}), "a malformed"),
        (replacing(messages.Sealed, shares={}), "shares for other clients"),
        (replacing(messages.Masked, words=np.zeros(5, np.int64)), "an update that is not"),
        (replacing(messages.Masked, words=np.zeros(2**18, np.int64)), "where at most"),
        (replacing(messages.Revealed, 1, shares={}), "shares of other clients"),
    ],
)
def test_a_client_that_leaves_or_sends_nonsense_does_not_stop_the_round(fault, cause, plain):
    server, first, gone, _ = train_sides(plain, steps=3, **JOB | {"client-1": fault})
    assert apart(saved(plain, "server"), after((0, 1, 2), (0, 2), (0, 2))) < 1e-4
    assert (server.details["dropped"], server.details["rounds"], first.warnings) == ([1], 3, [])
    assert cause in server.warnings[0]
    assert isinstance(gone, core.RunError)


@pytest.mark.parametrize("kind", [messages.Sealed, messages.Masked, messages.Revealed])
def test_a_round_with_too_few_survivors_changes_nothing(kind, plain):
    faults = {"client-1": leaving(kind), "client-2": leaving(kind)}
    server, first, *_ = train_sides(plain, steps=2, **JOB | faults)
    assert apart(saved(plain, "server"), after((0, 1, 2))) < 1e-4
    assert (server.details["rounds"], len(server.losses)) == (1, 1)
    assert "in 1 round too few clients" in server.warnings[-1]
    assert "32 samples did not reach" in first.warnings[0]


def test_a_client_whose_update_is_too_large_for_the_sum_sends_none(plain, tmp_path):
    rows = client_rows()[1]
    np.savez(tmp_path / "extreme.npz", **rows | {"dense": rows["dense"] * 1e20})
    own = {"client-1": {"data": str(tmp_path / "extreme.npz")}}
    _, _, gone, _ = train_sides(plain, steps=1, **JOB | own)
    assert isinstance(gone, core.CheckError) and "too far for the secure sum" in gone.cause
    assert apart(saved(plain, "server"), after((0, 2))) < 1e-4


@pytest.mark.slow
def test_the_server_stops_when_too_few_clients_come_back(plain):
    own = {"client-1": leaving(messages.Keys), "server": {"timeout": 3}}
    server, first, *_ = train_sides(plain, steps=3, min_clients=3, **JOB | own)
    assert "a sum needs 3 clients, and after 3 s the server has 2. client-1 has" in server.cause
    assert isinstance(server, PeerLostError) and isinstance(first, PeerLostError)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (replacing(messages.Average, 1, tensors={}), "other tensors than the plan shares"),
        (replacing(messages.Average, 1, step=7), "an average out of turn"),
        (replacing(messages.Survivors, 1, clients=[0]), "server sent"),
    ],
)
def test_a_client_refuses_what_the_server_should_not_send(fault, cause, plain):
    _, *clients = train_sides(plain, server=fault, steps=2, **JOB)
    (refusal,) = (result for result in clients if isinstance(result, ProtocolError))
    assert cause in refusal.cause


@pytest.mark.slow
@pytest.mark.usefixtures("plain")
def test_a_client_that_differs_is_refused_and_the_others_go_on(tmp_path):
    root = federation(tmp_path, "ctr", k_steps=1)
    job = {"steps": 1, "server": {"timeout": 3}} | JOB

    def refusal(**own):
        server, first, _, last = train_sides(root, **job, **{"client-2": own})
        assert (server.details["dropped"], first.steps) == ([2], 1)
        return last

    assert "client-2 has --seed 1; server has --seed 0" in refusal(seed=1).cause
    assert "certificate of client-2 is used with --client 1" in refusal(client=1).cause
    write_certificate(root, "stranger", subject="client-2")
    stranger = refusal(cert=root / "stranger.pem", key=root / "stranger.key", timeout=2)
    assert "does not accept this side's --cert" in stranger.cause
    federated("ctr", "desc", root / "client-2" / "federation", k_steps=2, force=True)
    assert "hold different conversions" in refusal().cause


def test_each_side_resumes_from_its_own_checkpoint(tmp_path):
    root = federation(tmp_path, private=HEAD, k_steps=2)
    train_sides(root, steps=8, **JOB)
    expected = [saved(root, side) for side in SIDES]
    job = {"steps": 8, "checkpoint": "run", "checkpoint_every": 4, "clients": JOB["clients"]}
    failures = train_sides(root, server=leaving(messages.Survivors, 7), init=INIT, **job)
    assert [failure.exit_code for failure in failures] == [3] * 4
    results = train_sides(root, resume=True, **job)
    assert [(result.first_step, result.warnings) for result in results] == [(4, [])] * 4
    assert all(equal(saved(root, side), own) for side, own in zip(SIDES, expected, strict=True))

    assert set(latest_checkpoint(root / "server" / "run").names()) == shared(expected[1]).keys()
    with pytest.raises(core.InputError, match="lacks fc3"):
        core.export(root / "server" / "federation", root / "server" / "run", root / "served")
    own = root / "client-2"
    assert core.export(own / "federation", own / "run", root / "served").report["client"] == 2

    mixed_up = {"client-2": {"checkpoint": "../client-1/run"}, "client-1": {"checkpoint": "new"}}
    mixed_up["client-1"]["resume"] = None
    *_, new, wrong = train_sides(root, resume=True, **job | mixed_up | {"steps": 10})
    assert "joined after step 8" in new.warnings[0]
    assert "--checkpoint is not of client-2" in wrong.cause


@pytest.mark.slow
def test_a_private_hash_table_stays_with_its_client(tmp_path):
    root = move_apart(
        federated("adam_lazy", "desc", tmp_path / "out", hash_tables="*", private=TABLE)
    )
    data, init = keyed_ctr(tmp_path)
    _, client, *_ = train_sides(root, steps=4, init=init, clients={"data": str(data)})
    assert client.details["tables"][TABLE]["rows"] == len(saved(root, "client-0")[TABLE])
    assert not [name for name in saved(root, "server") if TABLE in name]


@pytest.mark.parametrize(
    ("converted", "side", "options", "cause"),
    [
        ({"remote_tables": TABLE}, "client-0", {}, "ids and gradients of embedding.weight"),
        ({"hash_tables": "*"}, "server", {}, "its keys of embedding.weight"),
        ({"private": HEAD}, "server", {"eval_data": str(DATA)}, "without the private fc3"),
        ({}, "server", {"data": str(DATA)}, "--data is for a client"),
        ({}, "server", {"address": "127.0.0.1:1"}, "--address does not apply"),
        ({}, "server", {"clients_per_round": 1}, "a round draws 1"),
        ({}, "server", {"min_clients": 4}, "this split has 3"),
        ({}, "server", {"peer_cert": "client-0=x"}, "talks to client-0, client-1, client-2"),
        ({}, "client-0", {"client": None}, "needs its number"),
        ({}, "client-0", {"cert": None}, "only with mutual TLS"),
        ({}, "client-0", {"clients_per_round": 2}, "is for the server"),
        ({}, "client-0", {"eval_data": str(DATA), "eval_every": 3}, "between rounds"),
    ],
)
def test_what_is_unsafe_or_unfit_is_refused_before_any_connection(
    converted, side, options, cause, tmp_path
):
    folder = federated("adam_lazy", "desc", tmp_path / "out", **converted)
    own = side_options(tmp_path, **JOB, **{side: options})[side]
    refusal = run_here("train", folder, own)
    assert isinstance(refusal, core.InputError) and cause in refusal.cause


@pytest.mark.parametrize("option", [{"address": "127.0.0.1:1"}, {"min_clients": 3}])
def test_the_trial_refuses_a_cluster_and_what_only_sides_take(option, plain):
    with pytest.raises(core.InputError, match="--listen"):
        train_here(plain / "out", **option)
