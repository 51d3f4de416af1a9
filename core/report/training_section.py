"""The report's section on training, read from the program alone."""

from collections import Counter
from collections.abc import Iterable

from ..analysis.graph import LossScaling, TrainingGraph, analyse
from ..ir.model import Program, Value
from ..passes.masters import master_names
from ..passes.scaling import VARIABLES
from ..passes.schedule import COUNTER
from .sections import Objective, ScalingEntry, TrainingSection


def objectives_section(programs: Iterable[Program]) -> list[Objective]:
    """To be read before a split takes the update out of the programs."""
    return [_objective(graph) for graph in map(analyse, programs) if graph]


def _objective(graph: TrainingGraph) -> Objective:
    return {
        "loss": graph.loss.name if graph.loss else None,
        "optimizers": dict(sorted(Counter(op.kind for op in graph.optimizers).items())),
    }


def training_section(program: Program) -> TrainingSection:
    graph = analyse(program)
    assert graph is not None
    stored = program.persistables()
    parts = {"forward": graph.forward, "backward": graph.backward, "update": graph.update}
    parts |= {"clipping": graph.clipping, "decay": graph.decay}
    objective = _objective(graph)
    return {
        "loss": objective["loss"],
        "ops": {part: sum(not op.added for op in ops) for part, ops in parts.items()},
        "parameters": len({p.value.cell for p in graph.parameters}),
        "sparse_parameters": sorted({p.name for p in graph.parameters if p.is_sparse}),
        "optimizers": objective["optimizers"],
        "learning_rates": sorted(rate.name for rate in graph.rates),
        "master_weights": dict(sorted(master_names(program).items())),
        "loss_scaling": _scaling(graph.scaling, stored) if graph.scaling else None,
        "step_counter": COUNTER if COUNTER in stored else None,
    }


def _scaling(scaling: LossScaling, stored: dict[str, Value]) -> ScalingEntry:
    def name(value: Value | None) -> str | None:
        return value.name if value and value.cell.persistable else None

    update = scaling.update
    ports = {port: update.input(port) for port in update.inputs} if update else {}
    return {
        "mode": "dynamic" if update else "static",
        "scale": name(scaling.scale),
        "found_inf": name(stored.get(VARIABLES["found_inf"])),
        "good_steps": name(ports.get("in_good_steps")),
        "bad_steps": name(ports.get("in_bad_steps")),
        "stop_update": name(ports.get("stop_update") or stored.get(VARIABLES["stop_update"])),
    }
