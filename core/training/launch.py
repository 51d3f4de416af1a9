"""From a converted folder to a running job: chooses its strategy and its host. Runs in a child."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from ..analysis.graph import AFTER_MINIMIZE
from ..errors import InputError
from ..formats.folders import is_split
from ..options.combinations import InputKind, check_combinations
from ..options.combinations.train import TRAIN
from ..options.connection import ConnectionOptions
from ..options.train import TrainOptions
from ..partition.cut.cut_split import CutSplit
from ..partition.federated.federated_split import FederatedSplit
from ..partition.fleet.fleet_split import FleetSplit
from ..partition.parties.party_split import PartySplit
from ..partition.split import Split
from ..partition.split_folder import read_split
from ..passes.lazy_adam import avoid_sparse_adam
from ..progress import Progress
from .driver import Driver
from .hosts.host import Host, needing_parties_extra
from .hosts.ray_actors import RayHost
from .hosts.ray_connection import connected
from .hosts.ray_resources import demands_of
from .job import Job, StartingState, Workload, describe_split
from .model_files import load_model
from .result import TrainResult
from .roles.standalone import StandaloneTrainer
from .strategies.federated.averaging import FederatedAveraging, Participation, describe_federation
from .strategies.geo import GeoStrategy
from .strategies.on_servers import AsyncStrategy, SyncStrategy
from .strategies.one_process import OneProcessStrategy, describe_unsplit
from .strategies.pipeline.pipeline_strategy import PipelineStrategy, describe_pipeline
from .strategies.row_cache import CacheStrategy
from .strategies.strategy import Deployment, Strategy
from .tuning import choose_matmul_kernels, share_out_matmuls

_Start = Callable[[Workload, StartingState], Strategy]

_BY_MODE = {"sync": SyncStrategy, "async": AsyncStrategy, "geo": GeoStrategy}


def launch(
    folder: Path, options: TrainOptions, progress: Progress, host: Host | None = None
) -> TrainResult:
    """A split's roles run on `host`: by default, on Ray."""
    choose_matmul_kernels()
    split = read_split(folder) if is_split(folder) else None
    check_combinations(TRAIN, options, folder, _kinds_of(split, options.connection))
    if split is None:
        return _in_one_process(folder, options, progress).run()
    if isinstance(split, FleetSplit):
        # Imported on demand, since it loads only on Unix.
        from .fleet.fleet_strategy import train_on_fleet

        return train_on_fleet(split, options, progress)
    if isinstance(split, PartySplit):
        with needing_parties_extra():
            from .parties.party_job import train_party

        return train_party(split, options, progress)
    if isinstance(split, FederatedSplit) and options.connection.changed():
        with needing_parties_extra():
            from .federated_sides.side_job import train_side

        return train_side(split, options, progress)
    if host:
        return _on_host(split, host, options, progress).run()
    demands = demands_of(split.plan, options.device, options.ray.resources)
    driver = _on_host(split, RayHost(options.ray.address, demands), options, progress)
    with connected(options.ray.address, demands):
        return driver.run()


def _in_one_process(folder: Path, options: TrainOptions, progress: Progress) -> Driver:
    model = load_model(folder)
    if not model.graph.trains:
        cause = f"{model.path} computes gradients, but has no optimizer to apply them."
        raise InputError(cause, AFTER_MINIMIZE)
    if options.device == "cpu":
        avoid_sparse_adam(model.main)
        share_out_matmuls(model.main, options.batch_size)
    unused = [StandaloneTrainer(model, options.device)]
    job = describe_unsplit(unused[0])

    def start_roles(workload: Workload, state: StartingState) -> nullcontext[Strategy]:
        # A session runs its startup program once, so a later start needs another trainer.
        trainer = unused.pop() if unused else StandaloneTrainer(model, options.device)
        return nullcontext(OneProcessStrategy(trainer, workload, state))

    return Driver(job, start_roles, options, progress)


def _on_host(split: Split, host: Host, options: TrainOptions, progress: Progress) -> Driver:
    job, start = _strategy_for(split, host, options)

    @contextmanager
    def start_roles(workload: Workload, state: StartingState) -> Iterator[Strategy]:
        try:
            yield start(workload, state)
        finally:
            host.stop()

    return Driver(job, start_roles, options, progress)


def _strategy_for(split: Split, host: Host, options: TrainOptions) -> tuple[Job, _Start]:
    """For a split whose roles one host starts: its job, and what makes its strategy."""
    if isinstance(split, CutSplit):
        job = describe_pipeline(split, options.device, options.id_column)
        noise = options.label_privacy or 0.0
        return job, partial(PipelineStrategy, Deployment(job, split, host), label_privacy=noise)
    if isinstance(split, FederatedSplit):
        job = describe_federation(split, options.device)
        size = options.clients.clients_per_round or split.plan.federation.clients_per_round
        asked = Participation(options.seed, size, options.clients.client)
        drawn = asked.checked(split.plan.trainers)
        return job, partial(FederatedAveraging, Deployment(job, split, host), participation=drawn)
    job = describe_split(split, options.device)
    kind = CacheStrategy if split.plan.cache else _BY_MODE[split.plan.mode]
    return job, partial(kind, Deployment(job, split, host))


def _kinds_of(split: Split | None, connection: ConnectionOptions) -> list[InputKind]:
    """What the table of option conflicts needs to know of a folder."""
    if isinstance(split, FederatedSplit) and connection.changed():
        return [
            "tls",
            "no parties",
            "federated server" if connection.listen else "federated client",
        ]
    kinds: list[InputKind] = [split.plan.runtime if split else "no split"]
    if not (isinstance(split, CutSplit) and split.plan.has_parties):
        kinds.append("no parties")
    elif not isinstance(split, PartySplit):
        kinds.append("all parties")
    elif not split.plan.part.has_loss:
        kinds.append("no label")
    if "tls" not in kinds:
        kinds.append("no tls")
    kinds.append("all clients" if isinstance(split, FederatedSplit) else "no federation")
    return kinds
