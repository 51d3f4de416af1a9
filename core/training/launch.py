"""Gives the driver the back end that a folder was converted for. Runs in a child."""

from pathlib import Path

from ..analysis.graph import AFTER_MINIMIZE
from ..errors import InputError
from ..formats.folders import is_split
from ..partition.federated.federated_split import FederatedSplit
from ..partition.fleet.fleet_split import FleetSplit
from ..partition.split import Split
from ..partition.split_folder import read_split
from ..progress import Progress
from .driver import Driver
from .model_files import load_model
from .options import TrainOptions
from .result import TrainResult
from .roles.standalone import StandaloneTrainer
from .strategies.one_process import LocalBackend
from .tuning import choose_matmul_kernels

_OF_RAY, _OF_FLEET = ("address", "max_restarts", "resources"), ("launch_barrier", "timeout")
_OF_FEDERATION = ("client", "clients_per_round")


def launch(folder: Path, options: TrainOptions, progress: Progress) -> TrainResult:
    choose_matmul_kernels()
    split = read_split(folder) if is_split(folder) else None
    if options.id_column and not (split and split.plan.roles[0].kind == "party"):
        cause = f"--id-column lines up the rows of parties, and {folder} has none."
        raise InputError(cause, "Leave the option out.")
    if not isinstance(split, FederatedSplit) and (flag := options.among(*_OF_FEDERATION)):
        cause = f"{flag} is for a federated split, and {folder} holds none."
        raise InputError(cause, "Leave the option out, or convert with --mode federated.")
    if not split:
        return _in_one_process(folder, options, progress)
    # A split's back end is imported on demand: it is large, and some of it loads only on Unix.
    if isinstance(split, FleetSplit):
        from .fleet.fleet_strategy import train_on_fleet

        return train_on_fleet(split, options, progress)
    if options.among(*_OF_FLEET):
        cause = f"--no-launch-barrier and --timeout are for fleet, and {folder} is split for Ray."
        raise InputError(cause, "Leave them out.")
    return _on_ray(split, options, progress)


def _in_one_process(folder: Path, options: TrainOptions, progress: Progress) -> TrainResult:
    if flag := options.among(*_OF_RAY, *_OF_FLEET):
        remedy = "Leave the option out, or convert with --servers."
        raise InputError(f"{flag} is for a split, and {folder} holds none.", remedy)
    model = load_model(folder)
    if not model.graph.trains:
        cause = f"{model.path} computes gradients, but has no optimizer to apply them."
        raise InputError(cause, AFTER_MINIMIZE)
    return Driver(LocalBackend(StandaloneTrainer(model, options.device)), options, progress).run()


def _on_ray(split: Split, options: TrainOptions, progress: Progress) -> TrainResult:
    from .hosts.ray_actors import RayHost, connected
    from .hosts.ray_resources import demands_of
    from .strategies.choice import split_backend

    demands = demands_of(split.plan, options.device, options.resources or ())
    backend = split_backend(split, RayHost(options.address, demands), options)
    driver = Driver(backend, options, progress)
    with connected(options.address, demands):
        return driver.run()
