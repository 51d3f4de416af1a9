import numpy as np
import pytest

from ampify import core
from ampify.core.training.hosts.host import LostError, OneProcess
from ampify.core.training.strategies.federated.averaging import drawn

from support.federations import ROWS, apart, federated, plain_averaging, train_clients
from support.hash_tables import KEY_OF, keyed_ctr, rows_by_key
from support.serving import served
from support.splitting import DATA, INIT, equal, laid_out, latest_checkpoint, load, train_here

EVERYONE = [(0, 1, 2), (0, 1), (0,)]
HEAD, TABLE = ("fc3.bias", "fc3.weight"), "embedding.weight"


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("ctr", "pir"),
        ("adam", "pir"),
        ("adam_lazy", "desc"),
        ("adam_sparse", "desc"),
        ("momentum_clip_decay", "desc"),
    ],
)
def test_averaging_equals_a_plain_reference(name, format, tmp_path):
    result, saved = train_clients(federated(name, format, tmp_path / "out"))
    assert apart(saved, plain_averaging(name, format, EVERYONE)[0]) < 1e-4
    assert (result.samples, result.details["rounds"], result.warnings) == (sum(ROWS), 3, [])
    assert result.details["trainer_steps"] == [10, 5, 3]


@pytest.mark.parametrize(("format", "private"), [("pir", HEAD), ("desc", (TABLE,))])
def test_save_has_the_private_parameters_of_the_client_that_is_asked_for(format, private, tmp_path):
    folder = federated("adam_lazy", format, tmp_path / "out", private=private)
    expected = plain_averaging("adam_lazy", format, EVERYONE, private)
    for asked, rank in ((None, 0), (2, 2)):
        result, saved = train_clients(folder, client=asked)
        assert apart(saved, expected[rank]) < 1e-4
        assert result.details["client"] == rank
        assert f"{', '.join(private)} of client {rank}" in result.notes[-1]


@pytest.mark.parametrize(("name", "format"), [("sgd_sparse_clip", "desc"), ("ctr", "pir")])
def test_a_remote_table_takes_each_clients_step_at_once(name, format, tmp_path):
    folder = federated(name, format, tmp_path / "out", remote_tables="embed*", private=HEAD)
    expected = plain_averaging(name, format, EVERYONE, HEAD, [TABLE])[0]
    assert apart(train_clients(folder)[1], expected) < 1e-4


def test_the_seed_draws_each_rounds_clients(tmp_path):
    folder = federated("adam", "desc", tmp_path / "out", k_steps=1, clients_per_round=2)
    draws = {seed: [sorted(drawn(seed, step, 3)[:2]) for step in range(3)] for seed in (0, 1)}
    assert draws[0] != draws[1]
    for seed, rounds in draws.items():
        result, saved = train_clients(folder, steps=3, epochs=1, seed=seed)
        assert apart(saved, plain_averaging("adam", "desc", rounds, k=1)[0]) < 1e-4
        assert sum(result.details["trainer_steps"]) == 6


def test_clients_that_sit_rounds_out_still_use_each_sample_once(tmp_path):
    folder = federated("ctr", "pir", tmp_path / "out")
    assert train_clients(folder, clients_per_round=1)[0].samples == sum(ROWS)
    result, _ = train_here(folder, steps=None, epochs=1, batch_size=300, clients_per_round=2)
    assert result.samples == len(load(DATA)["label"])


@pytest.mark.parametrize(
    "options", [{}, {"level": "O2"}, {"target": "cpu", "level": "O1", "remote_tables": TABLE}]
)
def test_it_learns_and_evaluating_changes_nothing(options, tmp_path):
    folder = federated("adam_lazy", "desc", tmp_path / "out", private="fc3.bias", **options)
    settings = {"steps": 40, "batch_size": 128, "init": INIT}
    result, saved = train_here(folder, eval_data=str(DATA), eval_every=10, **settings)
    first, *_, last = result.evals
    assert last["loss"] < first["loss"]
    assert last["auc"] > max(first["auc"], 0.75)
    assert equal(saved, train_here(folder, **settings)[1])


@pytest.mark.parametrize("own", [{"remote_tables": TABLE}, {"clients_per_round": 2}])
def test_a_resumed_job_ends_where_an_unbroken_one_does(own, format, tmp_path):
    """Not with both: a client that stands in for another reaches a remote table in a later turn."""
    options = own | {"private": HEAD, "k_steps": 2}
    options |= {"level": "O1", "lr_schedule": "exponential:gamma=0.9"}
    folder, run = federated("adam_lazy", format, tmp_path / "out", **options), tmp_path / "run"
    unbroken, expected = train_clients(folder, client=1)
    first, _ = train_clients(folder, steps=4, epochs=1, checkpoint=run)
    rest, saved = train_clients(folder, checkpoint=run, resume=True, client=1)
    assert equal(saved, expected)
    assert (first.losses + rest.losses, rest.warnings) == (unbroken.losses, [])


def test_private_parameters_outlast_a_job_with_fewer_clients(tmp_path):
    three = federated("adam", "desc", tmp_path / "three", private=HEAD)
    two = federated("adam", "pir", tmp_path / "two", private=HEAD, trainers=2, servers=1)
    resumed = {"checkpoint": tmp_path / "run", "resume": True}
    _, before = train_clients(three, checkpoint=tmp_path / "run", client=2)
    train_clients(two, epochs=2, **resumed)
    _, after = train_clients(three, steps=0, client=2, **resumed)
    assert [equal({n: after[n]}, {n: before[n]}) for n in (*HEAD, TABLE)] == [True, True, False]
    alone = laid_out("adam", "desc", tmp_path / "alone", 0, 1)
    with pytest.raises(core.InputError, match="each client has its own"):
        train_here(alone, steps=0, **resumed)
    first = train_clients(three, steps=0, client=0, **resumed)[1]
    assert equal(train_here(alone, steps=0, init=tmp_path / "run")[1], first)


class Losing(OneProcess):
    """Its role `name` is lost at the first call that `when` holds for."""

    def __init__(self, name, when):
        self.name, self.when, self.is_lost = name, when, False

    def start(self, makers):
        roles = dict(zip(makers, super().start(makers), strict=True))
        self.role = roles.get(self.name) or getattr(self, "role", None)
        return [self if name == self.name else role for name, role in roles.items()]

    def call(self, method, *args):
        self.is_lost = self.is_lost or self.when(method.__name__, args)
        return Lost(self.name) if self.is_lost else self.role.call(method, *args)


class Lost(LostError):
    def result(self):
        self.role = self.cause
        raise self


@pytest.mark.parametrize(
    ("when", "rounds"),
    [
        (lambda method, args: True, [(0, 2), (0,), (0,)]),
        (lambda method, args: method == "train" and args[0] == 2, [(0, 2), (0,), (0,)]),
        (lambda method, args: method == "end_round", [(0, 2), (0,), (0,)]),
        (lambda method, args: method == "train" and args[0] == 4, [(0, 1, 2), (0,), (0,)]),
    ],
)
def test_the_round_goes_on_without_a_client_that_drops_out(when, rounds, tmp_path):
    folder = federated("adam", "desc", tmp_path / "out")
    result, saved = train_clients(folder, host=Losing("trainer-1", when), eval_data=str(DATA))
    assert apart(saved, plain_averaging("adam", "desc", rounds)[0]) < 1e-4
    assert (result.details["dropped"], len(result.losses)) == ([1], 10)
    assert "trainer-1" in result.warnings[-1]


def test_a_client_that_dropped_out_comes_back_with_what_it_had(tmp_path):
    folder, run = federated("adam", "desc", tmp_path / "out", private=HEAD), tmp_path / "run"
    _, kept = train_clients(folder, steps=4, client=1)
    host = Losing("trainer-1", lambda method, args: method == "train" and args[0] == 4)
    with pytest.raises(core.RunError, match="client 1 has dropped out"):
        train_clients(folder, host=host, checkpoint=run, checkpoint_every=3, client=1)
    assert np.array_equal(latest_checkpoint(run).whole(HEAD[1], trainer=1), kept[HEAD[1]])
    result, _ = train_clients(folder, checkpoint=run, resume=True)
    assert result.samples == ROWS[1] - 4 * 32


def test_a_lost_server_still_stops_the_job(tmp_path):
    host = Losing("server-1", lambda method, args: method == "average")
    with pytest.raises(LostError, match="server-1"):
        train_clients(federated("ctr", "desc", tmp_path / "out"), host=host)


@pytest.mark.parametrize("options", [{}, {"private": TABLE}, {"remote_tables": TABLE}])
def test_a_hash_table_trains_and_resumes_as_a_plain_one(options, tmp_path):
    plain = federated("adam_lazy", "desc", tmp_path / "plain", **options)
    hashed = federated("adam_lazy", "desc", tmp_path / "hashed", hash_tables="*", **options)
    _, expected = train_here(plain, steps=8, init=INIT, client=1)
    data, init = keyed_ctr(tmp_path)
    job = {"data": str(data), "checkpoint": tmp_path / "run", "client": 1}
    train_here(hashed, steps=4, init=init, **job)
    _, saved = train_here(hashed, steps=8, resume=True, **job)
    rows = rows_by_key(saved, TABLE)
    saved[TABLE] = np.stack([rows[key] for key in KEY_OF.tolist()])
    assert apart(saved, expected) < 1e-4


def test_export_says_whose_private_parameters_it_writes(format, tmp_path):
    folder, run = federated("adam", format, tmp_path / "out", private=HEAD), tmp_path / "run"
    train_clients(folder, checkpoint=run, client=2)
    batch, answers = load(DATA), {}
    for name, params, asked, rank in (
        ("file", folder.with_suffix(".npz"), None, 2),
        ("asked", run, 2, 2),
        ("first", run, None, 0),
    ):
        report = core.export(folder, params, tmp_path / name, client=asked).report
        assert report["client"] == rank
        assert report["notes"][-1].endswith(f"of client {rank}")
        (answers[name],) = served(tmp_path / name, batch)
    assert np.array_equal(answers["file"], answers["asked"])
    assert not np.array_equal(answers["file"], answers["first"])
    with pytest.raises(core.InputError, match="client 1's"):
        core.export(folder, folder.with_suffix(".npz"), tmp_path / "other", client=1)
