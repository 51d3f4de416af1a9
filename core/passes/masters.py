"""Master weights: the fp32 copies in which the updates of low-precision parameters add up."""

from collections.abc import Mapping

from ..analysis.graph import TrainingGraph
from ..analysis.op_roles import is_optimizer
from ..ir.build import OPTIMIZE, Builder
from ..ir.conventions import conventions
from ..ir.dataflow import touched, with_blocks, written
from ..ir.dtypes import FP16, FP32, LOW, SMALLEST_NORMAL
from ..ir.model import Cell, Op, Program, Value
from ..ops import has_kernel
from ..targets.check import MASTER_GRAD
from .state import State

_SUFFIX = ".master"
# Their GPU kernels update the master weight, and round it into the parameter.
_MULTI_PRECISION = MASTER_GRAD | {"sgd", "adagrad", "rmsprop", "lamb", "merged_adam"}


def master_names(program: Program) -> dict[str, str]:
    """The master weight of each parameter that has one, whether ampify or Paddle added it."""
    stored = program.persistables()
    found = {
        name: name + _SUFFIX
        for name, value in stored.items()
        if value.dtype in LOW and name + _SUFFIX in stored
    }
    for op in filter(is_optimizer, program.walk()):
        pairs = zip(op.inputs["param"], op.inputs.get("master_param", ()), strict=False)
        found.update((param.name, master.name) for param, master in pairs)
    return found


def add_masters(graph: TrainingGraph, lowered: list[Value], state: State) -> dict[Cell, Value]:
    """Has the startup program make the `lowered` parameters low, and returns their masters."""
    startup = state.startup
    trained = {p.value.cell for p in graph.parameters if p.optimizer}
    started: dict[str, list[Value]] = {}
    for value in (v for op in startup.program.walk() for v in op.results() if v.cell.persistable):
        started.setdefault(value.name, []).append(value)
    masters = {}
    for parameter in lowered:
        name, shape = parameter.name, parameter.shape or ()
        if parameter.cell in trained:
            masters[parameter.cell], full = state.declare(name + _SUFFIX, FP32, shape)
        else:
            full = startup.value(f"{name}.f32", FP32, shape)
        if name in started:
            # The initialiser is untouched, and fills the fp32 tensor instead.
            cell = started[name][0].cell
            for value in started[name]:
                value.cell = full.cell
            full = started[name][-1]
        else:
            cell = _copy_from_scope(startup, parameter, full)
        startup.cast(full, str(parameter.dtype), out=parameter.like(cell))
    return masters


def _copy_from_scope(startup: Builder, parameter: Value, full: Value) -> Cell:
    """Fills `full` from what the model's own startup program, or a checkpoint, left behind."""
    cell = Cell(parameter.name, persistable=True, is_parameter=True)
    if conventions(startup.program).declares_variables:
        # A variable has one declaration, and a cast takes the dtype that it finds at run time.
        found = parameter.like(cell)
        startup.cast(found, FP32, out=full)
    else:
        found = parameter.like(Cell(parameter.name, persistable=True, is_parameter=True), FP32)
        startup.call("assign", full, x=found)
    startup.program.inputs.append(found)
    return cell


class UpdateRewriter:
    """Adapts the update to low parameters and gradients.

    Clipping and decay work in fp32, on the master weights. An optimizer without a fitting kernel
    updates the master weight itself, and a cast refreshes the parameter.
    """

    def __init__(
        self,
        builder: Builder,
        masters: dict[Cell, Value],
        master_grad: bool,
        rates: Mapping[str, float],
    ) -> None:
        """`rates` holds the stored learning rates, where they are known."""
        self.builder, self.masters, self.master_grad = builder, dict(masters), master_grad
        self.rates = rates
        self.update: list[Op] = []
        self.widened: dict[Value, Value] = {}
        self._moved: dict[Cell, Cell] = {}

    def rewrite(self, graph: TrainingGraph) -> None:
        """Afterwards `update` holds the update's ops, and `widened` the gradients made fp32."""
        builder, body = self.builder, self.builder.program.body
        builder.role = OPTIMIZE
        wide = self._gradients_to_widen(graph)
        updating = set(graph.update)
        with builder.rewriting(body) as ops:
            for op in body.ops:
                ops.append(op)
                if op in updating:
                    start = len(ops) - 1
                    self._adapt(op)
                    self.update += ops[start:]
                    continue
                for gradient in filter(wide.__contains__, op.results()):
                    self._widen(gradient, op)

    def _gradients_to_widen(self, graph: TrainingGraph) -> set[Value]:
        low = {gradient for gradient in graph.gradients if gradient.dtype in LOW}
        if self.master_grad:
            return low
        wide: set[Value] = set()
        for op in graph.update:
            if not (self._is_fused(op) and low.issuperset(op.inputs["grad"])):
                wide.update(low.intersection(touched(op)))
        return wide

    def _is_fused(self, op: Op) -> bool:
        """Whether the optimizer's own kernel can keep the master weights."""
        params = op.inputs["param"] if op.kind in _MULTI_PRECISION and is_optimizer(op) else []
        if op.kind == "sgd" and params and not self._rate_survives(op, params[0]):
            return False
        return bool(params) and all(
            param.cell in self.masters
            and has_kernel(op.type, self.builder.program.format, str(param.dtype))
            for param in params
        )

    def _rate_survives(self, sgd: Op, param: Value) -> bool:
        """SGD's kernel alone rounds the learning rate to the parameter's dtype."""
        rate = sgd.input("learning_rate")
        number = self.rates.get(rate.name, 0) if rate and rate.producer is None else 0
        return param.dtype == FP16 and number >= SMALLEST_NORMAL[FP16]

    def _widen(self, gradient: Value, maker: Op) -> None:
        with self.builder.in_role(maker.attrs.get("op_role", self.builder.role)):
            self.widened[gradient] = self.builder.cast(gradient, FP32)
        self._moved[gradient.cell] = self.widened[gradient].cell

    def _adapt(self, op: Op) -> None:
        for inner in with_blocks([op]):
            inner.replace_operands(lambda value: self.widened.get(value, value))
        for value in written(op):
            value.cell = self._moved.get(value.cell, value.cell)
        gradients = op.inputs.get("grad", [])
        dtypes = {gradient.dtype for gradient in gradients}
        if self._is_fused(op) and len(dtypes) == 1 and (dtypes <= LOW or op.kind in MASTER_GRAD):
            self._fuse(op)
        else:
            self._in_fp32(op)
        if op.attrs.get("op_role_var"):
            self._rename_role_vars(op)

    def _fuse(self, op: Op) -> None:
        params = op.inputs["param"]
        op.inputs["master_param"] = [self.masters[param.cell] for param in params]
        op.set_output("master_param_out", *(self._next_master(param) for param in params))
        for param, result in zip(params, op.outputs["param_out"], strict=True):
            result.dtype = param.dtype
        op.attrs["multi_precision"] = True

    def _in_fp32(self, op: Op) -> None:
        dtypes = {value.cell: value.dtype for value in op.operands()}
        for inner in with_blocks([op]):
            inner.replace_operands(lambda value: self.masters.get(value.cell, value))
        results = list(op.outputs.get("param_out", ()))
        refreshed = [result for result in results if result.cell in self.masters]
        if refreshed:
            news = (self._next_master(r) if r.cell in self.masters else r for r in results)
            op.set_output("param_out", *news)
        for result in refreshed:
            result.dtype = dtypes[result.cell]
            self.builder.cast(self.masters[result.cell], str(result.dtype), out=result)

    def _next_master(self, param: Value) -> Value:
        self.masters[param.cell] = self.masters[param.cell].again()
        return self.masters[param.cell]

    def _rename_role_vars(self, op: Op) -> None:
        names = {value.name for value in (*op.operands(), *op.results())}
        op.attrs["op_role_var"] = tuple(
            next((new for new in (name, name + _SUFFIX, f"{name}.f32") if new in names), name)
            for name in op.attrs["op_role_var"]
        )
