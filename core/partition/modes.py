"""Every way to split a program. A new one is a planner, its plan and split, and a row here."""

from collections.abc import Callable, Mapping, Sequence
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


class SplitMode(NamedTuple):
    is_asked_for: Callable[[SplitOptions], object]
    planner: Callable[[Sequence[TrainingProgram], SplitOptions], PlannedSplit]
    # How its cluster.json is known: by the runtime, and by a key that only such a plan has.
    runtime: str
    key: str | None
    plan: type[SplitPlan]
    split: type[Split]


# The first row that fits is taken.
_MODES = (
    SplitMode(lambda o: o.cut.party, split_between_parties, "ray", "cut", CutPlan, CutSplit),
    # One party's own folder, which the planner above writes within its own.
    SplitMode(lambda o: False, split_between_parties, "tls", "party", PartyPlan, PartySplit),
    SplitMode(lambda o: o.cut.heter, split_into_stages, "ray", "cut", CutPlan, CutSplit),
    SplitMode(
        lambda o: o.mode == "federated",
        split_federated,
        "ray",
        "federation",
        FederatedPlan,
        FederatedSplit,
    ),
    SplitMode(
        lambda o: o.runtime == "fleet", split_for_fleet, "fleet", None, FleetPlan, FleetSplit
    ),
    SplitMode(lambda o: True, split_for_servers, "ray", None, SplitPlan, ServerSplit),
)


def split_programs(trainings: Sequence[TrainingProgram], options: SplitOptions) -> PlannedSplit:
    """The programs share their startup program. Each main program is rewritten in place."""
    mode = next(mode for mode in _MODES if mode.is_asked_for(options))
    return mode.planner(trainings, options)


def mode_of(document: Mapping[str, object]) -> SplitMode | None:
    """The mode whose planner writes such a cluster.json."""
    of_runtime = (mode for mode in _MODES if mode.runtime == document.get("runtime"))
    return next((mode for mode in of_runtime if mode.key is None or mode.key in document), None)
