"""A training program and its stored tensors in one Paddle session."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..analysis.graph import Parameter, TrainingGraph, analyse, unapplied_gradients
from ..analysis.op_roles import constant
from ..errors import InputError
from ..execution.emulation import emulate, for_device, is_emulated, rounded
from ..execution.failures import blaming_data
from ..execution.session import Rows, Session, Tensor
from ..formats.checkpoints import checkpoint_files, read_checkpoint
from ..formats.files import inside_folder
from ..formats.folders import load_program
from ..formats.programs import looks_like_program, read_program
from ..formats.tensors import Array, numpy_dtype
from ..ir.dataflow import touched
from ..ir.dtypes import FP32, LOW
from ..ir.model import Op, Program, Value
from ..passes.masters import master_names
from ..passes.scaling import VARIABLES
from ..passes.state import stored_inputs
from ..report.document import read_report
from .parameter_files import matching

_STARTS_AT_ZERO = frozenset(
    """adadelta adagrad adam adamax adamw lamb lars_momentum merged_adam merged_momentum momentum
    rmsprop""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Model:
    """A main program, with the startup program and the checkpoint that lie beside it."""

    path: Path
    main: Program
    graph: TrainingGraph
    startup: Program | None
    saved: dict[str, Array]


def load_model(model: Path) -> Model:
    path, startup = _named_by_report(model)
    path, main = load_program(path)
    graph = analyse(main)
    if graph is None:
        raise InputError(
            f"{path} has no gradient or optimizer ops, so it cannot be trained.",
            "Convert the main program that was saved after the optimizer's minimize().",
        )
    beside = (p for p in sorted(path.parent.glob("*startup*")) if p != path and p.is_file())
    startup = startup or next(filter(looks_like_program, beside), None)
    saved: dict[str, Array] = {}
    for file in checkpoint_files(path):
        saved |= matching(read_checkpoint(file), main.persistables(), file)
    return Model(path, main, graph, read_program(startup) if startup else None, saved)


def _named_by_report(model: Path) -> tuple[Path, Path | None]:
    """The main and the startup program, whatever their names, where convert wrote them."""
    folder = model if model.is_dir() else model.parent
    match read_report(folder):
        case {"program": str(main), "training": {"startup": {"file": str(startup)}}}:
            if model in (folder, folder / main):
                return folder / inside_folder(main, folder), folder / inside_folder(startup, folder)
    return model, None


class Step(NamedTuple):
    loss: float
    skipped: bool
    # Only from a program that applies none of them.
    gradients: dict[str, Array | Rows]


class Trainer:
    """Tensors go in and come out in fp32, whatever the program stores."""

    def __init__(self, model: Model, device: str = "cpu") -> None:
        self.model, self.session = model, Session(device)
        self.stored = model.main.persistables()
        self.masters = master_names(model.main)
        self.emulated = is_emulated(device, model.main)
        self.assumed: list[str] = []
        # Frozen parameters have no master weights, but must not come back rounded.
        self._frozen: dict[str, Array] = {}
        graph = model.graph
        if graph.loss is None:
            raise InputError(
                f"the loss of {model.path} was not found.", "Save it after minimize()."
            )
        flags = [op.outputs["found_infinite"][0] for op in _checks(graph, self.stored)]
        self._unapplied = {} if graph.trains else unapplied_gradients(graph)
        self._runnable = for_device(model.main, device)
        wanted = (graph.loss, *self._unapplied.values(), *flags)
        self._fetch = [self._runnable.values[value] for value in wanted]

    def start(self, given: Mapping[str, Array], seed: int = 0) -> None:
        """Runs the startup program. The checkpoint wins over it, and `given` over both."""
        model = self.model
        known = model.saved | {self.masters[n]: a for n, a in given.items() if n in self.masters}
        known |= given
        if startup := model.startup:
            for value in stored_inputs(startup):
                if value.name not in known:
                    raise self._lacks(value.name)
                self.session.set(value.name, known[value.name])
            self.session.seed(seed)
            self.session.run(emulate(startup).program if self.emulated else startup, fetch=[])
        self.load(known)
        for parameter in model.graph.parameters:
            self._assume_state(parameter)
        for value in stored_inputs(model.main):
            if not self.session.has(value.name):
                raise self._lacks(value.name)

    def load(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            dtype = str(self.stored[name].dtype)
            if dtype in LOW:
                if name not in self.masters:
                    self._frozen[name] = array
                elif self.masters[name] not in arrays:
                    self.session.set(self.masters[name], array)
                array = rounded(array, dtype) if self.emulated else array.astype(numpy_dtype(dtype))
            self.session.set(name, array)

    def step(self, batch: Mapping[str, Tensor]) -> Step:
        feeds = dict(self._runnable.tensors(batch.items()))
        with blaming_data(self.model.path):
            loss, *rest = self.session.run(self._runnable.program, feeds, self._fetch)
        gradients = dict(zip(self._unapplied, rest, strict=False))
        flags = rest[len(gradients) :]
        if VARIABLES["found_inf"] in self.stored:
            flags = [self.session.get(VARIABLES["found_inf"])]
        return Step(float(np.mean(loss, dtype=np.float64)), any(map(np.any, flags)), gradients)

    def loss_scale(self) -> float | None:
        scaling = self.model.graph.scaling
        if not (scaling and scaling.scale and scaling.scale.cell.persistable):
            return None
        return float(self.session.get(scaling.scale.name).item())

    def get(self, name: str) -> Array:
        if name in self._frozen:
            return self._frozen[name]
        array: Array = self.session.get(self.masters.get(name, name))
        return array.astype(FP32) if array.dtype.name in LOW else array

    def state(self) -> Iterator[tuple[str, Array]]:
        """Every stored tensor."""
        names = (n for n, v in self.stored.items() if v.form == "dense" and self.session.has(n))
        return ((name, self.get(name)) for name in names)

    def parameters(self) -> Iterator[tuple[str, Array]]:
        return ((name, self.get(name)) for name in self.parameter_names())

    def parameter_names(self) -> list[str]:
        """What the forward pass needs, and no state of the optimizers or of loss scaling."""
        graph = self.model.graph
        names = {value.name for op in graph.forward for value in touched(op)}
        names.update(name for name, value in self.stored.items() if value.cell.is_parameter)
        names -= {*self.masters.values(), *(rate.name for rate in graph.rates)}
        if graph.scaling and graph.scaling.scale:
            names.discard(graph.scaling.scale.name)
        return [name for name in self.stored if name in names and self.session.has(name)]

    def _assume_state(self, parameter: Parameter) -> None:
        """Without a startup program, an optimizer starts as Paddle starts it by default."""
        for port, value in parameter.state.items():
            if parameter.optimizer and not self.session.has(value.name):
                is_power = port.endswith("_pow")
                number = constant(parameter.optimizer, port.removesuffix("_pow")) if is_power else 0
                if number is not None and parameter.optimizer.kind in _STARTS_AT_ZERO:
                    self.session.set(value.name, np.full(value.shape or (), number, value.dtype))
                    self.assumed.append(value.name)

    def _lacks(self, name: str) -> InputError:
        is_rate = any(rate.name == name for rate in self.model.graph.rates)
        other = "--learning-rate" if is_rate else "give its value with --init"
        return InputError(
            f"nothing beside {self.model.path} gives {name} a value.",
            f"Convert again with --startup, or {other}.",
        )


def _checks(graph: TrainingGraph, stored: Mapping[str, Value]) -> list[Op]:
    """The checks of a program that does not store their outcome, as Paddle's own AMP does not."""
    if graph.scaling is None or VARIABLES["found_inf"] in stored:
        return []
    return graph.scaling.checks
