"""The one role that the variables of Paddle's launcher ask this process to play."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import InputError
from ...partition.fleet.fleet_plan import FleetPlan, host_and_port, parse_endpoints

_ROLE = "TRAINING_ROLE"
_ENDPOINTS = "PADDLE_PSERVERS_IP_PORT_LIST"
_TRAINERS = "PADDLE_TRAINERS_NUM"
_RANK = "PADDLE_TRAINER_ID"
_HOST, _PORT = "POD_IP", "PADDLE_PORT"


@dataclass(frozen=True)
class NamedRole:
    is_server: bool
    index: int
    endpoints: tuple[str, ...]


def named_role(variables: Mapping[str, str], plan: FleetPlan) -> NamedRole | None:
    """None where no role is named, so that all of them run here."""
    role = variables.get(_ROLE)
    if not role:
        if variables.get(_ENDPOINTS):
            remedy = f"Set it to PSERVER or TRAINER, or unset {_ENDPOINTS} to run all roles here."
            raise InputError(f"{_ENDPOINTS} is set, but {_ROLE} is not.", remedy)
        return None
    if role not in ("PSERVER", "TRAINER"):
        raise InputError(f"{_ROLE} is {role!r}.", "Set it to PSERVER or TRAINER.")
    endpoints = _endpoints(variables, plan)
    if variables.get(_TRAINERS, str(plan.trainers)).strip() != str(plan.trainers):
        raise InputError(
            f"{_TRAINERS} is {variables[_TRAINERS]!r}, but the split is for {plan.trainers}.",
            "Start that many trainers, or convert again with another --trainers.",
        )
    if role == "PSERVER":
        return NamedRole(True, _server_index(variables, endpoints), endpoints)
    rank = variables.get(_RANK, "0" if plan.trainers == 1 else "").strip()
    if rank not in map(str, range(plan.trainers)):
        remedy = f"Set it to this trainer's number, from 0 to {plan.trainers - 1}."
        raise InputError(f"{_RANK} is {repr(rank) if rank else 'not set'}.", remedy)
    return NamedRole(False, int(rank), endpoints)


def _endpoints(variables: Mapping[str, str], plan: FleetPlan) -> tuple[str, ...]:
    try:
        given = variables.get(_ENDPOINTS)
        return parse_endpoints(given, plan.servers) if given else plan.endpoints
    except ValueError as error:
        remedy = "List each server once, as HOST:PORT,HOST:PORT."
        raise InputError(f"{_ENDPOINTS} cannot be used: {error}.", remedy) from None


def _server_index(variables: Mapping[str, str], endpoints: tuple[str, ...]) -> int:
    own = variables.get(_HOST), variables.get(_PORT)
    matches = [
        index
        for index, (host, port) in enumerate(map(host_and_port, endpoints))
        if own[0] in (None, host) and own[1] in (None, str(port))
    ]
    if len(matches) != 1:
        raise InputError(
            f"{_HOST} and {_PORT} do not name one of the servers {', '.join(endpoints)}.",
            "Set them to this server's entry in that list.",
        )
    return matches[0]
