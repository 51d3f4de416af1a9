"""A training program and its stored tensors in one Paddle session."""

from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from ...analysis.graph import Parameter, TrainingGraph, unapplied_gradients
from ...analysis.op_roles import constant
from ...analysis.scoring import ScoreNames
from ...data.batches import Batch
from ...errors import InputError
from ...execution.emulation import emulate, for_device, is_emulated, rounded
from ...execution.failures import blaming_data
from ...execution.session import Session, Tensor
from ...formats.tensors import Array, numpy_dtype
from ...ir.dataflow import touched
from ...ir.dtypes import FP32, LOW
from ...ir.model import Op, Program, Value
from ...partition.placement import Placement
from ...passes.masters import master_names
from ...passes.scaling import VARIABLES
from ...passes.state import stored_inputs
from ...tables.hash_shard import ShardSettings
from ..gradients import scaled, under_keys
from ..job import Step
from ..model_files import TrainingModel
from ..tuning import tuned
from .evaluator import Evaluator, ScoreFetcher
from .standalone_tables import StandaloneTables, compactable

_STARTS_AT_ZERO = frozenset(
    """adadelta adagrad adam adamax adamw lamb lars_momentum merged_adam merged_momentum momentum
    rmsprop""".split()  # noqa: SIM905
)


class StandaloneTrainer:
    """Tensors go in and come out in fp32, whatever the program stores."""

    def __init__(
        self,
        model: TrainingModel,
        device: str = "cpu",
        keeps_gradients: bool = False,
        hashed: Sequence[Placement] | None = None,
    ) -> None:
        """Given `hashed`, those are its hash tables, whatever the model says.

        If it `keeps_gradients`, it runs the program as that was written, and not a faster form.
        """
        self.given_model, self.session = model, Session(device)
        hashed = model.hash_tables() if hashed is None else hashed
        self.emulated = is_emulated(device, model.main)
        is_tuned = device == "cpu" and model.graph.trains and not keeps_gradients
        compact = compactable(model, hashed) if is_tuned and not self.emulated else []
        self.model = model = model.copy() if hashed or compact else model
        self.tables = tables = StandaloneTables(model.main, model.startup, hashed, compact)
        self.stored = {
            n: v for n, v in model.main.persistables().items() if n not in tables.tensors
        }
        self.masters = master_names(model.main)
        self.assumed: list[str] = []
        # Frozen parameters have no master weights, but must not come back rounded.
        self._frozen: dict[str, Array] = {}
        graph = model.graph
        if graph.loss is None:
            raise InputError(
                f"the loss of {model.path} was not found.", "Save it after minimize()."
            )
        flags = [op.outputs["found_infinite"][0] for op in _checks(graph, self.stored)]
        kept = _step_gradients(graph) if keeps_gradients or not graph.trains else {}
        # An optimizer that has no kernel for master weights updates the master as its parameter.
        owners = {master: name for name, master in self.masters.items()}
        self._gradients = {owners.get(name, name): gradient for name, gradient in kept.items()}
        self._runnable = (tuned if is_tuned else for_device)(model.main, device)
        if is_tuned:
            self.session.keep_results(self._runnable.program)
        wanted = (graph.loss, *self._gradients.values(), *flags)
        self._fetch = [self._runnable.values[value] for value in wanted]
        self._device, self._loss = device, graph.loss
        self._fetcher = ScoreFetcher(model.main, None)

    def watch(self, names: ScoreNames | None) -> None:
        """From now on, each step has its batch's scores."""
        self._fetcher = ScoreFetcher(self.model.main, names)

    def evaluate(self, batches: Iterator[Batch]) -> Iterator[Step]:
        evaluator = Evaluator(self.model.main, self._loss, self._fetcher, self._device)
        session, tables = evaluator.session, self.tables
        for name in (name for name in evaluator.stored if name not in tables):
            give = session.set if name in evaluator.written else session.borrow
            give(name, self.peek(name))
        return (evaluator.step(0, batch, tables.evaluating(session, batch)) for batch in batches)

    def start(
        self, given: Mapping[str, Array], seed: int = 0, shards: ShardSettings | None = None
    ) -> None:
        """Runs the startup program. The checkpoint wins over it, and `given` over both."""
        model = self.model
        known = model.saved | {self.masters[n]: a for n, a in given.items() if n in self.masters}
        known = {n: array for n, array in (known | dict(given)).items() if n in self.stored}
        self.tables.start(self.session, shards or ShardSettings())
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
            if value.name in self.stored and not self.session.has(value.name):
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

    def step(self, batch: Batch) -> Step:
        with self.tables.training(self.session, batch) as (feeds, keys):
            step = self._step(self._runnable.program, self._fetch, feeds)
        keyed = {n: under_keys(g, keys[n]) for n, g in step.gradients.items() if n in keys}
        return step._replace(gradients={**step.gradients, **keyed}) if keyed else step

    def _step(self, program: Program, fetch: list[Value], feeds: Mapping[str, Tensor]) -> Step:
        factor = 1 / self._gradient_scale() if self._gradients else 1
        watched = [self._runnable.values[value] for value in self._fetcher.values]
        with blaming_data(self.model.path):
            found = self.session.run(
                program, dict(self._runnable.tensors(feeds.items())), [*fetch, *watched]
            )
        loss, *rest = found[: len(fetch)]
        scores = self._fetcher.scores(found[len(fetch) :])
        gradients = {n: scaled(g, factor) for n, g in zip(self._gradients, rest, strict=False)}
        flags = rest[len(gradients) :]
        if VARIABLES["found_inf"] in self.stored:
            flags = [self.session.get(VARIABLES["found_inf"])]
        mean = float(np.mean(loss, dtype=np.float64))
        return Step(0, mean, self.loss_scale(), any(map(np.any, flags)), gradients, scores=scores)

    def _gradient_scale(self) -> float:
        return (self.loss_scale() or 1.0) if self.model.graph.trains else 1.0

    def loss_scale(self) -> float | None:
        scaling = self.model.graph.scaling
        scale = self.stored.get(VARIABLES["scale"]) or (scaling.scale if scaling else None)
        return float(self.get(scale.name).item()) if scale and scale.cell.persistable else None

    def get(self, name: str) -> Array:
        return self.peek(name).copy()

    def peek(self, name: str) -> Array:
        """Valid until the next step or load."""
        if name in self._frozen:
            return self._frozen[name]
        array = self.session.peek(self.masters.get(name, name))
        return array.astype(FP32) if array.dtype.name in LOW else array

    def state(self, without: Container[str] = ()) -> Iterator[tuple[str, Array]]:
        """A copy of every stored tensor."""
        return ((name, self.get(name)) for name in self.state_names() if name not in without)

    def state_names(self) -> list[str]:
        return [n for n, v in self.stored.items() if v.form == "dense" and self.session.has(n)]

    def stale(self) -> list[str]:
        """The low parameters that are not their master weights, rounded."""
        return [
            name
            for name in self.masters
            if not np.array_equal(
                self.session.get(name), rounded(self.get(name), str(self.stored[name].dtype))
            )
        ]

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
        # A stored result that nothing starts or reads has no value before the first step.
        names &= {value.name for value in stored_inputs(self.model.main)} | self.model.started()
        return [name for name in self.stored if name in names]

    def _assume_state(self, parameter: Parameter) -> None:
        """Without a startup program, an optimizer starts as Paddle starts it by default."""
        for port, value in parameter.state.items():
            if (
                parameter.optimizer
                and value.name in self.stored
                and not self.session.has(value.name)
            ):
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


def _step_gradients(graph: TrainingGraph) -> dict[str, Value]:
    """A parameter that two backward passes reach has no one gradient, and is left out."""
    if not graph.trains:
        return unapplied_gradients(graph)
    last = {p.name: p.gradient for p in graph.parameters if p.gradient}
    twice = {p.name for p in graph.parameters if p.gradient is not last.get(p.name)}
    return {name: gradient for name, gradient in last.items() if name not in twice}


def _checks(graph: TrainingGraph, stored: Mapping[str, Value]) -> list[Op]:
    """The checks of a program that does not store their outcome, as Paddle's own AMP does not."""
    if graph.scaling is None or VARIABLES["found_inf"] in stored:
        return []
    return graph.scaling.checks
