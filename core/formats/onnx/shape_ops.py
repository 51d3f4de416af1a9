"""Ops that make tensors, and those that select or rearrange their elements."""

import math

import numpy as np

from .graph import INT64, LAST, Call, Graph, Tensor, Translations
from .math_ops import as_declared

SHAPE_OPS = Translations()

# A larger filled tensor is made as the model loads, and takes no room in its file.
_MOST_STORED_ELEMENTS = 64
_VALUE_LISTS = (
    "values",
    "fp32_values",
    "fp64_values",
    "int32_values",
    "int64_values",
    "bool_values",
)

SHAPE_OPS.update(
    cast=lambda graph, call: graph.cast(call["x"], call.attr("dtype")),
    shape=lambda graph, call: graph.cast(graph.shape(call["input"]), "int32"),
    shape64=lambda graph, call: graph.shape(call["input"]),
    numel=lambda graph, call: as_declared(graph, call, graph.node("Size", call["x"], dtype=INT64)),
    full_int_array=lambda graph, call: graph.constant(call.attr("value"), call.result_dtype),
    concat=lambda graph, call: graph.node("Concat", *call.tensors["x"], axis=call.axis()),
    expand_as=lambda graph, call: graph.node("Expand", call["x"], _target_shape(graph, call)),
)


@SHAPE_OPS.of("assign", "assign_out", "share_data", "memcpy")
def _copy(graph: Graph, call: Call) -> Tensor:
    return call["x"]


def _filled(graph: Graph, number: Tensor, shape: Tensor) -> Tensor:
    if number.known is not None and shape.known is not None:
        sizes = [int(size) for size in np.abs(shape.known)]
        if math.prod(sizes) <= _MOST_STORED_ELEMENTS:
            return graph.constant(np.full(sizes, number.known), number.dtype)
    return graph.node("Expand", number, shape)


@SHAPE_OPS.of("full", "full_with_tensor")
def _full(graph: Graph, call: Call) -> Tensor:
    number = call.number("value", call.attr("dtype", call.result_dtype))
    return _filled(graph, number, call.integers("shape", "shape_tensor_list"))


@SHAPE_OPS.of("full_like")
def _full_like(graph: Graph, call: Call) -> Tensor:
    number = call.number("value", call.attr("dtype", call["x"].dtype))
    return _filled(graph, number, graph.shape(call["x"]))


@SHAPE_OPS.of("full_batch_size_like")
def _full_batch_size_like(graph: Graph, call: Call) -> Tensor:
    sizes, axis = list(call.attr("shape")), call.attr("input_dim_idx", 0)
    sizes[call.attr("output_dim_idx", 0)] = graph.shape(call["input"], axis, axis + 1)
    return _filled(graph, call.number("value", call.attr("dtype")), graph.integers(sizes))


def _listed_values(graph: Graph, call: Call, dtype: str) -> Tensor:
    values = next(filter(None, map(call.attr, _VALUE_LISTS)), ())
    shape = call.attr("shape", ())
    return graph.constant(
        np.reshape(values, shape if len(values) == math.prod(shape) else -1), dtype
    )


@SHAPE_OPS.of("assign_value")
def _assign_value(graph: Graph, call: Call) -> Tensor:
    return _listed_values(graph, call, call.attr("dtype"))


@SHAPE_OPS.of("arange")
def _arange(graph: Graph, call: Call) -> Tensor:
    dtype = call.attr("dtype", call["start"].dtype)
    wide = INT64 if "int" in dtype else "float32"
    bounds = [call.number(port, wide) for port in ("start", "end", "step")]
    return graph.cast(graph.node("Range", *bounds), dtype)


def _positions(graph: Graph, count: Tensor) -> Tensor:
    return graph.node("Range", graph.constant(0), graph.reshape(count, []), graph.constant(1))


@SHAPE_OPS.of("one_hot")
def _one_hot(graph: Graph, call: Call) -> Tensor:
    classes = _positions(graph, call.number("num_classes", INT64))
    ids = graph.unsqueeze(graph.cast(call["x"], INT64), [-1])
    return graph.cast(graph.node("Equal", ids, classes, dtype="bool"), call.result_dtype)


@SHAPE_OPS.of("reshape")
def _reshape(graph: Graph, call: Call) -> Tensor:
    return graph.node("Reshape", call["x"], call.integers("shape", "shape_tensor"))


@SHAPE_OPS.of("flatten")
def _flatten(graph: Graph, call: Call) -> Tensor:
    x, rank = call["x"], max(call.rank("x"), 1)
    if "start_axis" not in call.op.attrs:
        return graph.node("Flatten", x, axis=call.axis(1))
    start, stop = call.attr("start_axis") % rank, call.attr("stop_axis") % rank
    tail = [graph.shape(x, stop + 1)] if stop + 1 < rank else []
    return graph.node("Reshape", x, graph.integers([*[0] * start, -1, *tail]))


@SHAPE_OPS.of("transpose")
def _transpose(graph: Graph, call: Call) -> Tensor:
    order = call.attr("perm")
    return graph.node("Transpose", call["x"], perm=[axis % len(order) for axis in order])


@SHAPE_OPS.of("squeeze")
def _squeeze(graph: Graph, call: Call) -> Tensor:
    """Paddle leaves a named axis in place unless its size is 1."""
    shape = call.shape("x")
    named = sorted({axis % len(shape) for axis in call.fixed_integers("axis")})
    axes = [axis for axis in named or range(len(shape)) if shape[axis] == 1]
    if len(shape) - len(axes) > len(call.result_shape):
        axes = [axis for axis in named if shape[axis] in (1, -1)]
    return graph.squeeze(call["x"], axes)


@SHAPE_OPS.of("unsqueeze")
def _unsqueeze(graph: Graph, call: Call) -> Tensor:
    """Paddle inserts the axes one after another, and ONNX all at once."""
    is_new = [False] * call.rank("x")
    for axis in call.fixed_integers("axis", "axes_tensor_list"):
        is_new.insert(axis % (len(is_new) + 1), True)
    return graph.unsqueeze(call["x"], [axis for axis, new in enumerate(is_new) if new])


@SHAPE_OPS.of("stack")
def _stack(graph: Graph, call: Call) -> Tensor:
    parts, axis = call.tensors["x"], call.axis()
    if parts[0].dtype == INT64 and not call.shape("x"):
        return graph.integers(parts)
    return graph.node("Concat", *(graph.unsqueeze(part, [axis]) for part in parts), axis=axis)


@SHAPE_OPS.of("split", "split_with_num", "unstack", "unbind")
def _split(graph: Graph, call: Call) -> list[Tensor]:
    x, axis = call.get("x") or call["input"], call.axis()
    parts = [graph.new_tensor("Split", x.dtype) for _ in call.op.results()]
    sizes = call.integers("sections")
    if sizes.known is None or not sizes.known.size or -1 in sizes.known:
        total = graph.node("Gather", graph.shape(x), graph.constant(axis))
        if sizes.known is not None and not sizes.known.size:
            # Without sizes, ONNX Runtime takes any two splits of one tensor for the same.
            each = graph.with_number("Div", total, len(parts))
            sizes = graph.node("Mul", each, graph.constant([1] * len(parts)))
        else:
            sizes = _with_remainder(graph, sizes, total)
    graph.add("Split", [x, sizes], parts, axis=axis)
    if call.op.kind.startswith("split"):
        return parts
    return [graph.squeeze(part, [axis]) for part in parts]


def _with_remainder(graph: Graph, sizes: Tensor, total: Tensor) -> Tensor:
    """Puts what the other sizes leave of `total` in the place of a -1."""
    rest = graph.node("Sub", total, graph.with_number("Add", graph.node("ReduceSum", sizes), 1))
    is_open = graph.node("Less", sizes, graph.constant(0), dtype="bool")
    return graph.node("Where", is_open, rest, sizes, dtype=INT64)


def _target_shape(graph: Graph, call: Call) -> Tensor:
    return graph.shape(call["y"]) if call.get("y") else call.integers("target_shape")


@SHAPE_OPS.of("expand")
def _expand(graph: Graph, call: Call) -> Tensor:
    if call.op.type == "expand" and "expand_times" in call.op.attrs:
        raise call.refusal("expand_times")
    # -1 keeps a size in Paddle, as 1 does in ONNX.
    shape = graph.node("Abs", call.integers("shape", "expand_shapes_tensor"))
    return graph.node("Expand", call["x"], shape)


@SHAPE_OPS.of("tile")
def _tile(graph: Graph, call: Call) -> Tensor:
    repeats, rank = call.integers("repeat_times", "repeat_times_tensor"), len(call.result_shape)
    padded = graph.integers([*[1] * rank, repeats])
    repeats = graph.node("Slice", padded, graph.constant([-rank]), graph.constant([LAST]))
    return graph.node("Tile", graph.unsqueeze(call["x"], range(rank - call.rank("x"))), repeats)


@SHAPE_OPS.of("meshgrid")
def _meshgrid(graph: Graph, call: Call) -> list[Tensor]:
    vectors = call.tensors["inputs"]
    shape = graph.integers([graph.node("Size", vector, dtype=INT64) for vector in vectors])
    columns = [
        graph.reshape(vector, [-1] + [1] * (len(vectors) - 1 - axis))
        for axis, vector in enumerate(vectors)
    ]
    return [graph.node("Expand", column, shape) for column in columns]


def _sliced(graph: Graph, call: Call, x: Tensor, steps_name: str) -> Tensor:
    starts, ends, steps = (
        call.integers(name, f"{name}_tensor_list") for name in ("starts", "ends", steps_name)
    )
    axes = call.integers("axes")
    if not call.attr("axes"):
        return x
    if steps.known is not None and not steps.known.size:
        return graph.node("Slice", x, starts, ends, axes)
    if steps.known is not None and ends.known is not None:
        # Paddle 2 ends a backward slice with -1 to take in the first element.
        ends = graph.constant(np.where((steps.known < 0) & (ends.known == -1), -LAST, ends.known))
    return graph.node("Slice", x, starts, ends, axes, steps)


@SHAPE_OPS.of("slice", "strided_slice")
def _slice(graph: Graph, call: Call) -> Tensor:
    part = _sliced(graph, call, call.get("input") or call["x"], "strides")
    dropped = call.attr("decrease_axis", ())
    if dropped and call.result_shape == (1,):
        return graph.reshape(part, [1])
    return graph.squeeze(part, dropped)


@SHAPE_OPS.of("set_value", "set_value_with_tensor")
def _set_value(graph: Graph, call: Call) -> Tensor:
    """Slices a tensor of element numbers as the op would slice `x`, and scatters to those."""
    x = call["x"]
    shape = graph.shape(x)
    numbers = graph.node("Reshape", _positions(graph, graph.node("Size", x, dtype=INT64)), shape)
    places = graph.squeeze(_sliced(graph, call, numbers, "steps"), call.attr("decrease_axes", ()))
    if call.attr("none_axes"):
        raise call.refusal("None among its indices")
    values = graph.cast(call.get("values") or _listed_values(graph, call, x.dtype), x.dtype)
    values = graph.node("Expand", values, graph.shape(places))
    flat = [graph.reshape(tensor, [-1]) for tensor in (x, places, values)]
    return graph.node("Reshape", graph.node("ScatterElements", *flat), shape)


@SHAPE_OPS.of("flip")
def _flip(graph: Graph, call: Call) -> Tensor:
    axes = call.fixed_integers("axis")
    starts, ends, steps = (graph.constant([bound] * len(axes)) for bound in (-1, -LAST, -1))
    return graph.node("Slice", call["x"], starts, ends, graph.constant(axes), steps)


@SHAPE_OPS.of("roll")
def _roll(graph: Graph, call: Call) -> Tensor:
    axes = call.fixed_integers("axis")
    x = call["x"] if axes else graph.reshape(call["x"], [-1])
    for position, axis in enumerate(axes or [0]):
        size = graph.node("Gather", graph.shape(x), graph.constant([axis]))
        shift = graph.node("Gather", call.integers("shifts"), graph.constant([position]))
        cut, along = graph.node("Mod", graph.node("Neg", shift), size), graph.constant([axis])
        tail = graph.node("Slice", x, cut, size, along)
        head = graph.node("Slice", x, graph.constant([0]), cut, along)
        x = graph.node("Concat", tail, head, axis=axis)
    return x if axes else graph.node("Reshape", x, graph.shape(call["x"]))


@SHAPE_OPS.of("gather", "index_select")
def _gather(graph: Graph, call: Call) -> Tensor:
    index = graph.reshape(call["index"], [-1]) if call.rank("index") > 1 else call["index"]
    return graph.node("Gather", call["x"], index, axis=call.axis())


@SHAPE_OPS.of("gather_nd")
def _gather_nd(graph: Graph, call: Call) -> Tensor:
    return graph.node("GatherND", call["x"], graph.cast(call["index"], INT64))


@SHAPE_OPS.of("take_along_axis")
def _take_along_axis(graph: Graph, call: Call) -> Tensor:
    return graph.node("GatherElements", call["arr"], call["indices"], axis=call.axis())


@SHAPE_OPS.of("embedding")
def _embedding(graph: Graph, call: Call) -> Tensor:
    ids = graph.squeeze(call["x"], [-1]) if call.op.type == "lookup_table" else call["x"]
    rows, padding = graph.node("Gather", call["weight"], ids), call.attr("padding_idx", -1)
    if padding < 0:
        return rows
    is_padding = graph.node("Equal", ids, graph.constant(padding, ids.dtype), dtype="bool")
    zero = graph.constant(0, rows.dtype)
    return graph.node("Where", graph.unsqueeze(is_padding, [-1]), zero, rows, dtype=rows.dtype)


@SHAPE_OPS.of("where")
def _where(graph: Graph, call: Call) -> Tensor:
    dtype = call["x"].dtype
    wide = "int32" if dtype == "bool" else dtype  # ONNX Runtime has no Where for booleans
    x, y = graph.cast(call["x"], wide), graph.cast(call["y"], wide)
    return graph.cast(graph.node("Where", call["condition"], x, y, dtype=wide), dtype)


@SHAPE_OPS.of("nonzero")
def _nonzero(graph: Graph, call: Call) -> Tensor:
    return graph.node("Transpose", graph.node("NonZero", call["condition"], dtype=INT64))


@SHAPE_OPS.of("masked_select")
def _masked_select(graph: Graph, call: Call) -> Tensor:
    x = graph.node("Expand", call["x"], graph.shape(call["mask"]))
    mask = graph.node("Expand", call["mask"], graph.shape(x))
    return graph.node("Compress", x, graph.reshape(mask, [-1]))


@SHAPE_OPS.of("tril", "triu", "tril_triu")
def _triangle(graph: Graph, call: Call) -> Tensor:
    x, is_lower = call["x"], call.attr("lower", call.op.kind != "triu")
    wide = x if "float" in x.dtype else graph.cast(x, INT64)
    diagonal = graph.constant(call.attr("diagonal", 0))
    return graph.cast(graph.node("Trilu", wide, diagonal, upper=not is_lower), x.dtype)


@SHAPE_OPS.of("pad", "pad3d")
def _pad(graph: Graph, call: Call) -> Tensor:
    """ONNX lists every axis's start, then every end. `order` is where Paddle has each."""
    x, paddings = call["x"], call.integers("paddings")
    if call.op.kind == "pad":
        order = [*range(0, 2 * call.rank("x"), 2), *range(1, 2 * call.rank("x"), 2)]
    else:
        paddings, zero = graph.integers([paddings, 0]), 6
        if call.attr("data_format", "NCDHW") == "NCDHW":
            order = [zero, zero, 4, 2, 0, zero, zero, 5, 3, 1]
        else:
            order = [zero, 4, 2, 0, zero, zero, 5, 3, 1, zero]
    modes = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}
    if (mode := call.attr("mode", "constant")) not in modes:
        raise call.refusal(f"{mode} padding")
    pads = graph.node("Gather", paddings, graph.constant(order))
    return graph.node("Pad", x, pads, call.number("pad_value", x.dtype), mode=modes[mode])
