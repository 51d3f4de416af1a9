import pytest

from ampify.core.errors import InputError
from ampify.core.partition.fleet.fleet_plan import FleetPlan
from ampify.core.training.fleet.environment import NamedRole, named_role

ROLES = {"mode": "sync", "servers": 2, "trainers": 2, "k_steps": 1, "endpoints": ("a:1", "b:1")}
LAYOUT = FleetPlan(**ROLES, loss="loss", tables=(), statistics={}, shapes={})
LISTED = {"PADDLE_PSERVERS_IP_PORT_LIST": "c:5,c:6", "PADDLE_TRAINERS_NUM": "2"}
SERVER = LISTED | {"TRAINING_ROLE": "PSERVER", "POD_IP": "c", "PADDLE_PORT": "6"}
TRAINER = LISTED | {"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": "1"}


def test_without_a_role_all_of_them_run():
    assert named_role({}, LAYOUT) is None


def test_the_variables_name_one_role():
    assert named_role(SERVER, LAYOUT) == NamedRole(True, 1, ("c:5", "c:6"))
    assert named_role(TRAINER, LAYOUT) == NamedRole(False, 1, ("c:5", "c:6"))


def test_without_a_list_the_folders_endpoints_hold():
    found = named_role({"TRAINING_ROLE": "PSERVER", "POD_IP": "b"}, LAYOUT)
    assert found == NamedRole(True, 1, LAYOUT.endpoints)


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        (LISTED, "TRAINING_ROLE"),
        (TRAINER | {"TRAINING_ROLE": "HETER_TRAINER"}, "TRAINING_ROLE"),
        (TRAINER | {"PADDLE_TRAINER_ID": "2"}, "PADDLE_TRAINER_ID"),
        (TRAINER | {"PADDLE_TRAINERS_NUM": "3"}, "PADDLE_TRAINERS_NUM"),
        (TRAINER | {"PADDLE_PSERVERS_IP_PORT_LIST": "c:5"}, "PADDLE_PSERVERS_IP_PORT_LIST"),
        (SERVER | {"PADDLE_PORT": "7"}, "PADDLE_PORT"),
    ],
)
def test_a_variable_that_does_not_fit_the_split_is_named(variables, named):
    with pytest.raises(InputError, match=named):
        named_role(variables, LAYOUT)
