import pytest

from ampify import core
from ampify.core.training.strategies.federated.federated_client import AveragingServer

from support.federations import federated
from support.hash_tables import TABLE, keyed_ctr
from support.in_process import in_process  # noqa: F401
from support.splitting import DATA, programs


def failures(name, format, folder, data=DATA, **options):
    federated(name, format, folder / "out", **options)
    original = programs(name, format)[0]
    return core.verify(original, folder / "out", inputs=data, steps=4).report["failures"]


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("ctr", "pir", {}),
        ("adam", "desc", {"level": "O2", "private": "fc3.*"}),
        ("adam_lazy", "desc", {"remote_tables": TABLE, "lr_schedule": "exponential:gamma=0.5"}),
        ("momentum_clip_decay", "pir", {"level": "O1"}),
    ],
)
def test_verify_passes_a_federated_split(name, format, options, tmp_path):
    assert failures(name, format, tmp_path, **options) == []


@pytest.mark.parametrize("options", [{}, {"private": TABLE}, {"remote_tables": TABLE}])
def test_verify_follows_a_hash_table_wherever_it_is_kept(options, tmp_path):
    data, _ = keyed_ctr(tmp_path)
    assert failures("adam_lazy", "desc", tmp_path, data, hash_tables="*", **options) == []


def test_verify_fails_an_average_with_the_wrong_weights(tmp_path, monkeypatch):
    average = AveragingServer.average

    def lopsided(server, samples):
        average(server, samples | {0: 3 * samples[0]})

    monkeypatch.setattr(AveragingServer, "average", lopsided)
    assert "updated from the same gradients" in failures("adam", "desc", tmp_path)[0]
