"""Every way to split a program. A new one names its planner and its stored form here."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..options.convert import SplitOptions
from ..passes.pipeline import TrainingProgram
from .cut.cut_plan import CutPlan
from .cut.cut_split import CutSplit
from .federated.federated_plan import FederatedPlan
from .federated.federated_split import FederatedSplit
from .federated.planner import split_federated
from .fleet.fleet_plan import FleetPlan
from .fleet.fleet_split import FleetSplit
from .fleet.planner import split_for_fleet
from .parties.party_split import PartyPlan, PartySplit
from .parties.planner import split_between_parties
from .pipeline.planner import split_into_stages
from .plan import SplitPlan
from .servers.planner import split_for_servers
from .servers.server_split import ServerSplit
from .split import PlannedSplit, Split


def split_programs(trainings: Sequence[TrainingProgram], options: SplitOptions) -> PlannedSplit:
    """The programs share their startup program. Each main program is rewritten in place."""
    if options.cut.party:
        return split_between_parties(trainings, options)
    if options.cut.heter:
        return split_into_stages(trainings, options)
    if options.mode == "federated":
        return split_federated(trainings, options)
    if options.runtime == "fleet":
        return split_for_fleet(trainings, options)
    return split_for_servers(trainings, options)


class StoredForm(NamedTuple):
    """A cluster.json is known by its runtime, and by a key that only such a plan has."""

    runtime: str
    key: str | None
    plan: type[SplitPlan]
    split: type[Split]


# The first row that fits is taken.
_FORMS = (
    StoredForm("ray", "cut", CutPlan, CutSplit),
    StoredForm("ray", "federation", FederatedPlan, FederatedSplit),
    StoredForm("ray", None, SplitPlan, ServerSplit),
    StoredForm("tls", "party", PartyPlan, PartySplit),
    StoredForm("fleet", None, FleetPlan, FleetSplit),
)


def form_of(document: Mapping[str, object]) -> StoredForm | None:
    of_runtime = (form for form in _FORMS if form.runtime == document.get("runtime"))
    return next((form for form in of_runtime if form.key is None or form.key in document), None)
