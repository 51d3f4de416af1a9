import pytest

from ampify import core

from support.federations import federated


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
