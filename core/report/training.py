"""The report's section on training, read from the program alone."""

from collections import Counter

from ..analysis.anatomy import LossScaling, analyse
from ..ir.model import Program, Value
from ..passes.masters import master_names
from ..passes.scaling import VARIABLES
from ..passes.schedule import COUNTER
from .survey import Json

_PORTS = {"good_steps": "in_good_steps", "bad_steps": "in_bad_steps", "stop_update": "stop_update"}


def training_section(program: Program) -> Json | None:
    anatomy = analyse(program)
    if anatomy is None:
        return None
    stored = program.persistables()
    stages = ("forward", "backward", "update", "clipping", "decay")
    return {
        "loss": anatomy.loss and anatomy.loss.name,
        "ops": {stage: sum(not op.added for op in getattr(anatomy, stage)) for stage in stages},
        "parameters": len({p.value.cell for p in anatomy.parameters}),
        "sparse_parameters": sorted({p.name for p in anatomy.parameters if p.is_sparse}),
        "optimizers": dict(sorted(Counter(op.kind for op in anatomy.optimizers).items())),
        "learning_rates": sorted(rate.name for rate in anatomy.rates),
        "master_weights": dict(sorted(master_names(program).items())),
        "loss_scaling": anatomy.scaling and _scaling(anatomy.scaling, stored),
        "step_counter": COUNTER if COUNTER in stored else None,
    }


def _scaling(scaling: LossScaling, stored: dict[str, Value]) -> Json:
    def name(value: Value | None) -> str | None:
        return value.name if value and value.cell.persistable else None

    update = scaling.update
    return {
        "mode": "dynamic" if update else "static",
        "scale": name(scaling.scale),
        "found_inf": name(stored.get(VARIABLES["found_inf"])),
        **{key: update and name(update.input(port)) for key, port in _PORTS.items()},
    }
