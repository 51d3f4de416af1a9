"""Arithmetic, comparisons, activations, reductions and matrix products."""

import math
from functools import reduce

import numpy as np

from ...ir.dtypes import FLOATS, FP16, FP32, LARGEST, SMALLEST_NORMAL
from .graph import INT64, Call, Graph, Tensor, Translations

MATH_OPS = Translations()

_UNARY = {
    kind: kind.capitalize()
    for kind in """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor log reciprocal
    relu round sigmoid sign sin sinh softsign sqrt tan tanh""".split()  # noqa: SIM905
}
_ARITHMETIC = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "elementwise_pow": "Pow",
}
_COMPARISONS = {
    "equal": "Equal",
    "not_equal": "Equal",
    "less_than": "Less",
    "less_equal": "LessOrEqual",
    "greater_than": "Greater",
    "greater_equal": "GreaterOrEqual",
}
_LOGICAL = {
    f"{family}_{word}": word.capitalize()
    for family in ("logical", "bitwise")
    for word in ("and", "or", "xor", "not")
}
_REDUCTIONS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "mean_all": "ReduceMean",
    "max": "ReduceMax",
    "min": "ReduceMin",
    "amax": "ReduceMax",
    "amin": "ReduceMin",
    "prod": "ReduceProd",
    "logsumexp": "ReduceLogSumExp",
    "any": "ReduceMax",
    "all": "ReduceMin",
}


@MATH_OPS.of(*_UNARY)
def _unary(graph: Graph, call: Call) -> Tensor:
    return graph.node(_UNARY[call.op.kind], call["x"])


def _operands(graph: Graph, call: Call) -> tuple[Tensor, Tensor]:
    """`x` and `y` in one dtype, with the shorter one lined up with the op's `axis`."""
    x, y = call["x"], call["y"]
    if x.dtype != y.dtype:
        floats = [tensor.dtype for tensor in (x, y) if tensor.dtype in FLOATS]
        dtype = "float64" if "float64" in floats else FP32 if floats else INT64
        x, y = graph.cast(x, dtype), graph.cast(y, dtype)
    axis = call.attr("axis", -1)
    if axis < 0:
        return x, y
    shorter, longer = sorted((call.rank("x"), call.rank("y")))
    trailing = range(shorter, longer - axis)
    if call.rank("x") > call.rank("y"):
        return x, graph.unsqueeze(y, trailing)
    return graph.unsqueeze(x, trailing), y


@MATH_OPS.of(*_ARITHMETIC)
def _arithmetic(graph: Graph, call: Call) -> Tensor:
    x, y = _operands(graph, call)
    op_type = _ARITHMETIC[call.op.kind]
    if x.dtype == "bool":
        return graph.node("And" if op_type in ("Mul", "Min") else "Or", x, y)
    if op_type == "Div" and x.dtype not in FLOATS:
        x, y = graph.cast(x, call.result_dtype), graph.cast(y, call.result_dtype)
    return graph.node(op_type, x, y)


@MATH_OPS.of("floor_divide", "remainder")
def _floored(graph: Graph, call: Call) -> Tensor:
    x, y = _operands(graph, call)
    if x.dtype in FLOATS:
        quotient = graph.node("Floor", graph.node("Div", x, y))
        remainder = graph.node("Sub", x, graph.node("Mul", quotient, y))
    else:
        remainder = graph.node("Mod", x, y)
        quotient = graph.node("Div", graph.node("Sub", x, remainder), y)
    return remainder if call.op.kind == "remainder" else quotient


@MATH_OPS.of(*_COMPARISONS)
def _comparison(graph: Graph, call: Call) -> Tensor:
    result = graph.node(_COMPARISONS[call.op.kind], *_operands(graph, call), dtype="bool")
    return graph.node("Not", result) if call.op.kind == "not_equal" else result


@MATH_OPS.of(*_LOGICAL)
def _logical(graph: Graph, call: Call) -> Tensor:
    if call.op.kind.startswith("bitwise") and call["x"].dtype != "bool":
        raise call.refusal("integers")
    operands = [graph.cast(call[port], "bool") for port in ("x", "y") if call.get(port)]
    return graph.node(_LOGICAL[call.op.kind], *operands)


@MATH_OPS.of("add_n")
def _add_n(graph: Graph, call: Call) -> Tensor:
    return reduce(lambda total, term: graph.node("Add", total, term), call.tensors["inputs"])


@MATH_OPS.of("increment")
def _increment(graph: Graph, call: Call) -> Tensor:
    return graph.with_number("Add", call["x"], call.attr("value", 1))


@MATH_OPS.of("scale")
def _scale(graph: Graph, call: Call) -> Tensor:
    x = call["x"]
    steps = [("Mul", call.number("scale", FP32, 1), 1), ("Add", call.number("bias", FP32), 0)]
    if not call.attr("bias_after_scale", True):
        steps.reverse()
    dtype = FP32 if x.dtype == FP16 and not all(_fits_fp16(n) for _, n, _ in steps) else x.dtype
    result = graph.cast(x, "int32" if dtype == "bool" else dtype)
    for op_type, number, neutral in steps:
        if number.known is None or number.known != neutral:
            result = graph.node(op_type, result, graph.cast(number, result.dtype))
    return graph.cast(result, x.dtype)


def _fits_fp16(number: Tensor) -> bool:
    if number.known is None:
        return False
    size = abs(float(number.known))
    return size == 0 or SMALLEST_NORMAL[FP16] <= size <= LARGEST[FP16]


@MATH_OPS.of("pow")
def _pow(graph: Graph, call: Call) -> Tensor:
    return graph.node("Pow", call["x"], call.number("y", call["x"].dtype, 1))


@MATH_OPS.of("clip")
def _clip(graph: Graph, call: Call) -> Tensor:
    x = call["x"]
    bounds = [call.number(name, "float64") for name in ("min", "max")]
    if x.dtype not in FLOATS:
        # A side that is left open is saved as the largest float, which no integer holds.
        most = float(np.iinfo(x.dtype).max if x.dtype != INT64 else 2**62)
        bounds = [
            bound if bound.known is None else graph.constant(bound.known.clip(-most, most), x.dtype)
            for bound in bounds
        ]
    return graph.node("Clip", x, *(graph.cast(bound, x.dtype) for bound in bounds))


def _clipped(graph: Graph, x: Tensor, least: float, most: float) -> Tensor:
    return graph.node("Clip", x, graph.constant(least, x.dtype), graph.constant(most, x.dtype))


def _zero_unless_above(graph: Graph, measure: Tensor, threshold: float, x: Tensor) -> Tensor:
    is_above = graph.node("Greater", measure, graph.constant(threshold, x.dtype), dtype="bool")
    return graph.node("Where", is_above, x, graph.constant(0, x.dtype), dtype=x.dtype)


MATH_OPS.update(
    square=lambda graph, call: graph.node("Mul", call["x"], call["x"]),
    rsqrt=lambda graph, call: graph.node("Reciprocal", graph.node("Sqrt", call["x"])),
    log1p=lambda graph, call: graph.node("Log", graph.with_number("Add", call["x"], 1)),
    log2=lambda graph, call: graph.with_number("Div", graph.node("Log", call["x"]), math.log(2)),
    log10=lambda graph, call: graph.with_number("Div", graph.node("Log", call["x"]), math.log(10)),
    isnan=lambda graph, call: graph.node("IsNaN", call["x"], dtype="bool"),
    isinf=lambda graph, call: graph.node("IsInf", graph.cast(call["x"], FP32), dtype="bool"),
    elu=lambda graph, call: graph.node("Elu", call["x"], alpha=call.attr("alpha", 1.0)),
    relu6=lambda graph, call: _clipped(graph, call["x"], 0, call.attr("threshold", 6)),
    tanh_shrink=lambda graph, call: graph.node("Sub", call["x"], graph.node("Tanh", call["x"])),
    softmax=lambda graph, call: graph.node("Softmax", call["x"], axis=call.axis(-1)),
    log_softmax=lambda graph, call: graph.node("LogSoftmax", call["x"], axis=call.axis(-1)),
)


@MATH_OPS.of("leaky_relu")
def _leaky_relu(graph: Graph, call: Call) -> Tensor:
    return graph.node("LeakyRelu", call["x"], alpha=call.attr("negative_slope", 0.02))


@MATH_OPS.of("selu")
def _selu(graph: Graph, call: Call) -> Tensor:
    return graph.node("Selu", call["x"], alpha=call.attr("alpha"), gamma=call.attr("scale"))


@MATH_OPS.of("hardtanh")
def _hardtanh(graph: Graph, call: Call) -> Tensor:
    return _clipped(graph, call["x"], call.attr("t_min", 0), call.attr("t_max", 24))


@MATH_OPS.of("hardsigmoid")
def _hardsigmoid(graph: Graph, call: Call) -> Tensor:
    slope, offset = call.attr("slope", 0.2), call.attr("offset", 0.5)
    return graph.node("HardSigmoid", call["x"], alpha=slope, beta=offset)


@MATH_OPS.of("hardswish")
def _hardswish(graph: Graph, call: Call) -> Tensor:
    if (call.attr("threshold", 6), call.attr("scale", 6), call.attr("offset", 3)) != (6, 6, 3):
        raise call.refusal("constants other than 6, 6 and 3")
    return graph.node("HardSwish", call["x"])


@MATH_OPS.of("swish", "silu")
def _swish(graph: Graph, call: Call) -> Tensor:
    x, beta = call["x"], call.attr("beta", 1)
    gate = graph.node("Sigmoid", x if beta == 1 else graph.with_number("Mul", x, beta))
    return graph.node("Mul", x, gate)


@MATH_OPS.of("gelu")
def _gelu(graph: Graph, call: Call) -> Tensor:
    """Spelt in the order in which the runtimes recognise it, and fuse it again."""
    x = call["x"]
    if call.attr("approximate"):
        cubic = graph.with_number("Mul", graph.with_number("Pow", x, 3), 0.044715)
        inner = graph.with_number("Mul", graph.node("Add", x, cubic), math.sqrt(2 / math.pi))
        curve = graph.node("Tanh", inner)
    else:
        curve = graph.node("Erf", graph.with_number("Div", x, math.sqrt(2)))
    return graph.with_number("Mul", graph.node("Mul", x, graph.with_number("Add", curve, 1)), 0.5)


@MATH_OPS.of("softplus")
def _softplus(graph: Graph, call: Call) -> Tensor:
    x, beta = call["x"], call.attr("beta", 1)
    scaled = graph.with_number("Mul", x, beta)
    threshold = graph.constant(call.attr("threshold", 20), x.dtype)
    is_linear = graph.node("Greater", scaled, threshold, dtype="bool")
    curve = graph.with_number("Div", graph.node("Softplus", scaled), beta)
    return graph.node("Where", is_linear, x, curve, dtype=x.dtype)


@MATH_OPS.of("mish")
def _mish(graph: Graph, call: Call) -> Tensor:
    return graph.node("Mul", call["x"], graph.node("Tanh", graph.node("Softplus", call["x"])))


@MATH_OPS.of("logsigmoid")
def _logsigmoid(graph: Graph, call: Call) -> Tensor:
    return graph.node("Neg", graph.node("Softplus", graph.node("Neg", call["x"])))


@MATH_OPS.of("softshrink")
def _softshrink(graph: Graph, call: Call) -> Tensor:
    x, threshold = call["x"], call.attr("threshold", 0.5)
    return graph.node("Sub", x, _clipped(graph, x, -threshold, threshold))


@MATH_OPS.of("hardshrink")
def _hardshrink(graph: Graph, call: Call) -> Tensor:
    x = call["x"]
    return _zero_unless_above(graph, graph.node("Abs", x), call.attr("threshold", 0.5), x)


def reduced(graph: Graph, op_type: str, x: Tensor, axes: list[int], keep: bool = True) -> Tensor:
    if not axes:
        return x
    if op_type == "ReduceSum":
        return graph.node(op_type, x, graph.constant(axes), keepdims=keep)
    return graph.node(op_type, x, axes=axes, keepdims=keep)


def as_declared(graph: Graph, call: Call, result: Tensor) -> Tensor:
    """Before Paddle 2.5, a result with no axis left had one of size 1."""
    return graph.reshape(result, [1]) if call.result_shape == (1,) else result


@MATH_OPS.of(*_REDUCTIONS)
def _reduction(graph: Graph, call: Call) -> Tensor:
    kind, x = call.op.kind, call["x"]
    axes = call.fixed_integers("axis", "axis_tensor_list", "axis_tensor")
    if call.attr("reduce_all") or not axes:
        axes = list(range(call.rank("x")))
    dtype = x.dtype
    if kind in ("any", "all"):
        x, dtype = graph.cast(graph.cast(x, "bool"), "int32"), "bool"
    elif kind == "sum":
        dtype = call.attr("dtype", dtype if dtype in FLOATS else INT64)
        x = graph.cast(x, dtype)
    result = reduced(graph, _REDUCTIONS[kind], x, axes, call.attr("keepdim", False))
    return as_declared(graph, call, graph.cast(result, dtype))


@MATH_OPS.of("p_norm")
def _p_norm(graph: Graph, call: Call) -> Tensor:
    order = call.attr("porder", 2)
    if order not in (1, 2):
        raise call.refusal(f"an order of {order}")
    axes = list(range(call.rank("x"))) if call.attr("asvector") else [call.axis(-1)]
    norm = reduced(graph, f"ReduceL{order:.0f}", call["x"], axes, call.attr("keepdim", False))
    return as_declared(graph, call, norm)


@MATH_OPS.of("argmax", "argmin")
def _arg_extreme(graph: Graph, call: Call) -> Tensor:
    x, axis, keep = call["x"], call.axis(), call.attr("keepdims", False)
    if call.attr("flatten"):
        x, axis = graph.reshape(x, [-1]), 0
    op_type = "ArgMax" if call.op.kind == "argmax" else "ArgMin"
    found = graph.node(op_type, x, dtype=INT64, axis=axis, keepdims=keep)
    if call.attr("flatten"):
        found = graph.reshape(found, [1] * len(call.result_shape))
    return graph.cast(as_declared(graph, call, found), call.attr("dtype", INT64))


@MATH_OPS.of("topk", "argsort")
def _topk(graph: Graph, call: Call) -> dict[str, list[Tensor]]:
    x, axis = call["x"], call.axis(-1) % call.rank("x")
    if call.op.kind == "topk":
        count, largest = call.integers("k"), call.attr("largest", True)
    else:
        count, largest = graph.shape(x, axis, axis + 1), call.attr("descending", False)
    values, indices = graph.new_tensor("TopK", x.dtype), graph.new_tensor("TopK", INT64)
    graph.add("TopK", [x, count], [values, indices], axis=axis, largest=largest)
    return {"out": [values], "indices": [indices]}


@MATH_OPS.of("cumsum")
def _cumsum(graph: Graph, call: Call) -> Tensor:
    x = graph.reshape(call["x"], [-1]) if call.attr("flatten") else call["x"]
    if x.dtype not in FLOATS:
        x = graph.cast(x, call.result_dtype)
    flags = {name: call.attr(name, False) for name in ("exclusive", "reverse")}
    return graph.node("CumSum", x, graph.constant(call.axis(-1)), **flags)


@MATH_OPS.of("matmul", "legacy_matmul", "bmm")
def _matmul(graph: Graph, call: Call) -> Tensor:
    def operand(port: str) -> Tensor:
        if not call.attr(f"transpose_{port}") or (rank := call.rank(port)) < 2:
            return call[port]
        return graph.node("Transpose", call[port], perm=[*range(rank - 2), rank - 1, rank - 2])

    product, alpha = graph.node("MatMul", operand("x"), operand("y")), call.attr("alpha", 1)
    return product if alpha == 1 else graph.with_number("Mul", product, alpha)


@MATH_OPS.of("matmul_with_flatten")
def _flattened_matmul(graph: Graph, call: Call) -> Tensor:
    x, y = call["x"], call["y"]
    x_axis, y_axis = call.attr("x_num_col_dims", 1), call.attr("y_num_col_dims", 1)
    product = graph.node(
        "MatMul", graph.node("Flatten", x, axis=x_axis), graph.node("Flatten", y, axis=y_axis)
    )
    if (x_axis, call.rank("y")) == (1, 2):
        return product
    shape = graph.integers([graph.shape(x, 0, x_axis), graph.shape(y, y_axis)])
    return graph.node("Reshape", product, shape)


@MATH_OPS.of("einsum")
def _einsum(graph: Graph, call: Call) -> Tensor:
    return graph.node("Einsum", *call.tensors["x"], equation=call.attr("equation"))


@MATH_OPS.of(
    "fake_quantize_dequantize_moving_average_abs_max",
    "fake_quantize_dequantize_abs_max",
    "fake_channel_wise_quantize_dequantize_abs_max",
)
def _simulated_quantisation(graph: Graph, call: Call) -> Tensor:
    x, steps = call["x"], 2 ** (call.attr("bit_length", 8) - 1) - 1
    peak = call.get("in_scale")
    if peak is None:
        kept = call.attr("quant_axis", 0) if "channel_wise" in call.op.kind else None
        axes = [axis for axis in range(call.rank("x")) if axis != kept]
        peak = reduced(graph, "ReduceMax", graph.node("Abs", x), axes)
    step = graph.with_number("Div", graph.with_number("Max", peak, 1e-30), steps)
    levels = _clipped(graph, graph.node("Round", graph.node("Div", x, step)), -steps, steps)
    return graph.node("Mul", levels, step)
