"""--table-optimizer: another optimizer for the sparse tables than the program has."""

import math
from pathlib import Path
from typing import NamedTuple

from ..analysis.graph import Parameter, is_training
from ..errors import InputError, did_you_mean
from ..ir.build import OPTIMIZE
from ..ir.dataflow import touched
from ..ir.edit import empty_like, remove_ops
from ..ir.model import Program, Value
from ..ir.slicing import remove_makers
from ..options.convert import ConvertOptions
from .lazy_adam import make_adam_lazy
from .pipeline import TrainingProgram
from .rates import last_values

_RATE, _START = "learning_rate", "initial_accumulator_value"
# The settings of each, with Paddle's defaults.
_KINDS: dict[str, dict[str, float]] = {
    "sgd": {},
    "adagrad": {"epsilon": 1e-6, _START: 0.0},
    "adam": {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8},
}
_SPELLINGS = {"lr": _RATE, "initial_g2sum": _START}
_FORMS = (
    "Write sgd, adagrad or adam, and after a colon any of Paddle's settings, as in "
    f"adagrad:{_RATE}=0.05,{_START}=0.1."
)


class TableOptimizer(NamedTuple):
    kind: str
    settings: dict[str, float]


def parse_table_optimizer(text: str) -> TableOptimizer:
    def invalid(why: str, hint: str = "") -> InputError:
        return InputError(f"{text!r} is not a valid table-optimizer: {why}.", hint + _FORMS)

    kind, _, rest = (part.strip() for part in text.lower().partition(":"))
    if kind not in _KINDS:
        raise invalid(f"there is no optimizer {kind!r} for tables", did_you_mean(kind, _KINDS))
    takes, given = [_RATE, *_KINDS[kind]], dict[str, float]()
    for setting in filter(str.strip, rest.split(",")):
        key, _, written = (part.strip() for part in setting.partition("="))
        key = _SPELLINGS.get(key, key.replace("-", "_"))
        if key not in takes or key in given:
            raise invalid(f"{kind} takes {', '.join(takes)}, once each")
        try:
            given[key] = float(written)
        except ValueError:
            given[key] = math.nan
        most, may_be_zero = 1 if "beta" in key else 1e30, key not in (_RATE, "epsilon")
        if not (0 if may_be_zero else 1e-30) <= given[key] < most:
            raise invalid(f"{key} cannot be {written!r}")
    return TableOptimizer(kind, _KINDS[kind] | given)


def set_table_optimizer(training: TrainingProgram) -> None:
    """Clipping and a regulariser still apply. Without a rate of its own, it has the program's."""
    if (text := training.update_options.table_optimizer) is None:
        return
    chosen, program = parse_table_optimizer(text), training.main
    lookups = (op for op in program.walk() if op.kind == "embedding" and op.attrs.get("sparse"))
    tables = {value.cell for op in lookups for value in op.inputs.get("weight", ())}
    trained = [p for p in training.graph.parameters if p.optimizer and p.value.cell in tables]
    if not trained:
        raise InputError(
            f"--table-optimizer does not apply: {training.path} trains no sparse table.",
            "Leave the option out, or build the embedding with sparse=True.",
        )
    for parameter in trained:
        _replace(training, parameter, chosen)
    _drop_unread(training, [v for p in trained if p.optimizer for v in p.optimizer.operands()])
    training.invalidate()


def adopt_table_optimizer(
    path: Path, main: Program, startup: Program | None, options: ConvertOptions | None
) -> None:
    """Gives an original the update that its conversion was asked to have."""
    if options and is_training(main):
        original = TrainingProgram.of(path, main, startup or empty_like(main), options)
        original.is_split = False
        set_table_optimizer(original)
        make_adam_lazy(original)


def _replace(training: TrainingProgram, parameter: Parameter, chosen: TableOptimizer) -> None:
    old, table, builder = parameter.optimizer, parameter.value, training.state.main
    assert old and parameter.learning_rate
    if len(old.inputs["param"]) > 1 or old.inputs.get("master_param"):
        raise InputError(
            f"--table-optimizer does not apply: {old.type} updates more than {table.name}.",
            "Build the optimizer without use_multi_tensor and multi_precision.",
        )
    settings, state = dict(chosen.settings), dict[str, Value]()

    def keep(port: str, number: float, shape: tuple[int, ...] | None = table.shape) -> None:
        stem = f"{table.name}.{chosen.kind}.{port}"
        state[port] = training.state.create(stem, str(table.dtype), number, shape or ())

    if chosen.kind == "adagrad":
        keep("moment", settings.pop(_START))
    elif chosen.kind == "adam":
        for order in "12":
            keep(f"moment{order}", 0)
            keep(f"beta{order}_pow", settings[f"beta{order}"], (1,))
        settings["lazy_mode"] = True
    with builder.into([]) as ops, builder.in_role(OPTIMIZE):
        rate = parameter.learning_rate
        if _RATE in settings:
            rate = builder.full(settings.pop(_RATE), str(rate.dtype))
        results = {f"{port}_out": value.again() for port, value in state.items()}
        results["param_out"] = old.outputs["param_out"][0]
        operands = {"param": table, "grad": old.inputs["grad"][0], _RATE: rate, **state}
        new = builder.op(chosen.kind, results, **operands, **settings)
    if "op_role_var" in old.attrs:
        new.attrs["op_role_var"] = old.attrs["op_role_var"]
    block = next(block for block in training.main.blocks() if old in block.ops)
    block.ops[block.ops.index(old) : block.ops.index(old) + 1] = ops


def _drop_unread(training: TrainingProgram, operands: list[Value]) -> None:
    """What only the old optimizers read, such as moments that are as large as their table."""
    program, startup = training.main, training.startup
    read = {value.cell for op in program.walk() for value in touched(op)}
    unread = [value for value in operands if value.cell not in read]
    remove_ops(program, [v.producer for v in unread if v.producer and v.producer.kind == "full"])
    program.inputs[:] = [value for value in program.inputs if value not in unread]
    if training.is_split:
        return  # each role's startup program makes only what that role needs
    made = last_values(startup)
    gone = {value.name for value in unread}
    kept = (value for name, value in made.items() if name not in gone)
    remove_makers(startup, (made[name] for name in gone if name in made), kept)
