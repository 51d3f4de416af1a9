"""Makes a plain fp32 inference model of a converted program's forward pass."""

from collections import Counter
from collections.abc import Sequence

from ..ir.build import Builder
from ..ir.conventions import conventions
from ..ir.dataflow import readers
from ..ir.dtypes import FP32, LOW
from ..ir.edit import feeds_as_inputs, remove_ops
from ..ir.model import FEATURE_SCOPE, Cell, Op, Program, Value

_OF_SERVERS = ("is_distributed", "remote_prefetch")
# Paddle 3.3 has these in place, and not in oneDNN.
_OVERWRITING = frozenset(
    """acos acosh asin asinh atan atanh ceil cos cosh cumprod cumsum digamma divide erf erfinv expm1
    floor floor_divide hardtanh index_add lerp lgamma log log10 log1p log2 logit pow reciprocal
    remainder rsqrt scatter silu sin sinh square tan thresholded_relu trunc where""".split()  # noqa: SIM905
)

# Of the ops that ampify adds to a model.
_BINARY = (
    "add",
    "subtract",
    "multiply",
    "maximum",
    "minimum",
    "equal",
    "greater_equal",
    "less_than",
)
_DEFAULTS: dict[str, dict[str, object]] = {
    **{kind: {"axis": -1} for kind in _BINARY},
    "sum": {"reduce_all": False},
}


def restore_fp32(program: Program) -> None:
    """Makes every low tensor fp32, and removes the casts that then do nothing."""
    casts = [op for op in program.walk() if _changes_precision(op)]
    for value in program.values():
        if value.dtype in LOW:
            value.dtype = FP32
    for op in program.walk():
        for name, given in op.attrs.items():
            if name.endswith("dtype") and isinstance(given, str) and given in LOW:
                op.attrs[name] = FP32
    writes = Counter(value.cell for op in program.walk() for value in op.results())
    outer = {value for op in program.body.ops if not op.blocks for value in op.results()}
    sources: dict[Value, Value] = {}
    for op in casts:
        x, out = op.inputs["x"][0], op.outputs["out"][0]
        # An optimizer writes a parameter only after the forward pass has read it.
        is_steady = x.cell.persistable or writes[x.cell] <= 1
        if is_steady and writes[out.cell] == 1 and not out.cell.persistable:
            sources[out] = x = sources.get(x, x)
            # A result that had to stay fp32 was made low under another name.
            if x in outer and x.name.startswith(f"{out.name}.") and not x.cell.persistable:
                x.cell = out.cell
    remove_ops(program, [op for op in casts if op.outputs["out"][0] in sources])
    for op in program.walk():
        op.replace_operands(lambda value: sources.get(value, value))


def _changes_precision(op: Op) -> bool:
    dtypes = {value.dtype for value in (*op.operands(), *op.results())}
    return op.kind == "cast" and len(dtypes) == 2 and dtypes <= {FP32, *LOW}


def make_servable(program: Program) -> None:
    """Gives a forward pass the form in which Paddle's Predictor, and `convert`, take a model."""
    cells: dict[Cell, Cell] = {}
    for value in program.values():
        if value.cell.persistable:
            # The Predictor loads only what is declared as a dense parameter.
            own = cells.setdefault(value.cell, Cell(value.name, True, is_parameter=True))
            value.cell, value.form = own, "dense"
            value.source = value.source if value.producer else None
    for op in program.walk():
        if op.added and op.scope != FEATURE_SCOPE:
            op.scope, op.source = "", None
        if op.kind == "embedding":
            op.attrs |= {name: False for name in _OF_SERVERS if op.attrs.get(name)}
    if conventions(program).declares_variables:
        _add_feed_ops(program)
    else:
        _copy_for_overwriters(program)
        _spell_out_conv1d(program)


def state_defaults(program: Program) -> None:
    """Paddle fills in the attributes that a ProgramDesc leaves out, and OpenVINO does not."""
    if conventions(program).declares_variables:
        for op in program.walk():
            for name, default in _DEFAULTS.get(op.kind, {}).items():
                op.attrs.setdefault(name, default)


def name_fetches(program: Program, names: Sequence[str]) -> None:
    """A name that another tensor has already gets a number. A feed is never renamed."""
    builder = Builder(program, scope="")
    fetches = [op for op in program.body.ops if op.kind == "fetch"]
    for op, name in zip(fetches, names, strict=True):
        cell = op.inputs["x"][0].cell
        if not conventions(program).declares_variables:
            op.attrs["name"] = builder.cell(name).name
        elif cell.name != name and cell not in {feed.cell for feed in program.feeds()}:
            renamed = builder.cell(name)
            for value in program.values():
                if value.cell is cell:
                    value.cell, value.source = renamed, None


def _copy_for_overwriters(program: Program) -> None:
    """The Predictor takes the plain view of a oneDNN result for a copy, and lets an op work on it
    in place. That spoils it for other readers, as `square` does in a factorisation machine.
    """
    builder, read_by = Builder(program, scope=""), readers(program)
    with builder.rewriting(program.body) as ops:
        for op in program.body.ops:
            x = op.input("x") if op.kind in _OVERWRITING else None
            if x and x.dtype == FP32 and x.producer and len(read_by[x]) > 1:
                # The Predictor would remove a plainer copy.
                op.inputs["x"] = [builder.call("maximum", x=x, y=x)]
            ops.append(op)


def _spell_out_conv1d(program: Program) -> None:
    """Paddle 3.3's Predictor on a CPU fails on two forms of a 1-D convolution, which is saved as a
    2-D one between an unsqueeze and a squeeze: with its channels last, and before a transpose.
    """
    builder = Builder(program, scope="")
    with builder.rewriting(program.body) as ops:
        for op in program.body.ops:
            x = op.input("x") or op.input("input")
            before = x.producer.kind if x and x.producer else None
            if x and x.dtype == FP32 and (before, op.kind) == ("squeeze", "transpose"):
                op.inputs["x"] = [builder.call("maximum", x=x, y=x)]
            is_conv1d = (before, op.kind) == ("unsqueeze", "conv2d")
            if is_conv1d and op.attrs.get("data_format") == "NHWC":
                _with_channels_first(builder, op)
            else:
                ops.append(op)


def _with_channels_first(builder: Builder, conv: Op) -> None:
    def channels_first(value: Value) -> Value:
        batch, height, width, channels = value.shape or ()
        return builder.value(value.name, str(value.dtype), (batch, channels, height, width))

    x, out = conv.inputs["input"][0], conv.outputs["out"][0]
    conv.inputs["input"] = [builder.call("transpose", channels_first(x), x=x, perm=[0, 3, 1, 2])]
    conv.attrs["data_format"] = "NCHW"
    conv.set_output("out", result := channels_first(out))
    builder.ops.append(conv)
    builder.call("transpose", out, x=result, perm=[0, 2, 3, 1])


def _add_feed_ops(program: Program) -> None:
    feeds = program.feeds()
    feeds_as_inputs(program)
    builder = Builder(program, scope="")
    with builder.into([]) as ops:
        for column, feed in enumerate(feeds):
            builder.op("feed", {"out": feed}, col=column)
            program.inputs.remove(feed)
    program.body.ops[:0] = ops
