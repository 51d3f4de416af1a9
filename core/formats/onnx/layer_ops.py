"""Convolutions, pooling, resizing, norms and recurrent layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

from ...ir.dtypes import FP32
from .graph import Call, Graph, Tensor, Translation, Translations
from .math_ops import reduced

LAYER_OPS = Translations()

_CHANNELS_LAST = ("NLC", "NWC", "NHWC", "NDHWC")
_RESIZE_MODES = {
    "nearest_interp": "nearest",
    "linear_interp": "linear",
    "bilinear_interp": "linear",
    "trilinear_interp": "linear",
    "bicubic_interp": "cubic",
}
# For each of Paddle's cells: the ONNX op, and where Paddle has each gate that ONNX lists.
_CELLS = {
    "LSTM": ("LSTM", [0, 3, 1, 2]),
    "GRU": ("GRU", [1, 0, 2]),
    "RNN_TANH": ("RNN", [0]),
    "RNN_RELU": ("RNN", [0]),
}


def _channels_first(translation: Callable[[Graph, Call], Tensor]) -> Translation:
    """ONNX knows only that layout, so an image of the other is transposed before and after."""

    @wraps(translation)
    def translate(graph: Graph, call: Call) -> Tensor:
        port = "input" if call.get("input") else "x"
        if call.attr("data_format") not in _CHANNELS_LAST or (rank := call.rank(port)) < 3:
            return translation(graph, call)
        image = graph.node("Transpose", call[port], perm=[0, rank - 1, *range(1, rank - 1)])
        result = translation(graph, replace(call, tensors=call.tensors | {port: [image]}))
        return graph.node("Transpose", result, perm=[0, *range(2, rank), 1])

    return translate


def _image_size(call: Call, shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[1:-1] if call.attr("data_format") in _CHANNELS_LAST else shape[2:]


def _per_channel(graph: Graph, vector: Tensor, image: Tensor, rank: int) -> Tensor:
    return graph.reshape(graph.cast(vector, image.dtype), [-1] + [1] * (rank - 2))


def _window(call: Call) -> dict[str, Any]:
    """The strides and the padding, as ONNX's attributes."""
    strides, algorithm = call.attr("strides"), call.attr("padding_algorithm")
    if algorithm in ("SAME", "VALID"):
        return {"strides": strides, "auto_pad": "SAME_UPPER" if algorithm == "SAME" else "VALID"}
    paddings = call.attr("paddings")
    pads = paddings * 2 if len(paddings) == len(strides) else paddings[::2] + paddings[1::2]
    return {"strides": strides, "pads": pads}


def _convolution_attrs(call: Call) -> dict[str, Any]:
    if call.attr("fuse_activation") or call.attr("fuse_relu") or call.get("residual_data"):
        raise call.refusal("another op fused into it")
    attrs = _window(call) | {
        "group": call.attr("groups", 1),
        "kernel_shape": call.shape("filter")[2:],
    }
    # Paddle ignores dilations under SAME.
    if call.attr("padding_algorithm") != "SAME":
        attrs["dilations"] = call.attr("dilations")
    return attrs


@LAYER_OPS.of("conv2d", "depthwise_conv2d", "conv3d")
@_channels_first
def _convolution(graph: Graph, call: Call) -> Tensor:
    bias = call.tensors.get("bias", [])
    return graph.node("Conv", call["input"], call["filter"], *bias, **_convolution_attrs(call))


@LAYER_OPS.of("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
@_channels_first
def _transposed_convolution(graph: Graph, call: Call) -> Tensor:
    attrs = _convolution_attrs(call)
    if attrs.get("auto_pad") == "SAME_UPPER":
        raise call.refusal("SAME padding")
    extra = list(call.attr("output_padding", ()))
    if wanted := call.fixed_integers("output_size"):
        sizes, axes = _image_size(call, call.shape("x")), len(wanted)
        if -1 in sizes:
            raise call.refusal("an output_size, on an image of any size")
        pads = attrs.get("pads", [0] * 2 * axes)
        extra = []
        for axis, size in enumerate(sizes):
            reach = attrs["dilations"][axis] * (attrs["kernel_shape"][axis] - 1) + 1
            plain = (size - 1) * attrs["strides"][axis] + reach - pads[axis] - pads[axis + axes]
            extra.append(wanted[axis] - plain)
    if extra:
        attrs["output_padding"] = extra
    bias = call.tensors.get("bias", [])
    return graph.node("ConvTranspose", call["x"], call["filter"], *bias, **attrs)


@LAYER_OPS.of("pool2d", "pool3d", "max_pool2d_with_index")
@_channels_first
def _pool(graph: Graph, call: Call) -> Tensor:
    x, kernel = call["x"], call.fixed_integers("kernel_size")
    is_max = call.attr("pooling_type", "max") == "max"
    op_type = "MaxPool" if is_max else "AveragePool"
    if call.attr("global_pooling") or (call.attr("adaptive") and set(kernel) == {1}):
        return graph.node(f"Global{op_type}", x)
    if not call.attr("adaptive"):
        attrs = _window(call) | {"ceil_mode": call.attr("ceil_mode", False)}
        if not is_max:
            attrs["count_include_pad"] = not call.attr("exclusive", True)
        return graph.node(op_type, x, kernel_shape=kernel, **attrs)
    pairs = list(zip(_image_size(call, call.shape("x")), kernel, strict=True))
    if all(size > 0 and size % bins == 0 for size, bins in pairs):
        window = [size // bins for size, bins in pairs]
        return graph.node(op_type, x, kernel_shape=window, strides=window)
    for axis, bins in enumerate(kernel, 2):
        x = _binned(graph, "ReduceMax" if is_max else "ReduceMean", x, axis, bins)
    return x


def _binned(graph: Graph, op_type: str, x: Tensor, axis: int, bins: int) -> Tensor:
    """Reduces each of `bins` runs along the axis. They overlap where the size is no multiple."""
    size, parts = graph.shape(x, axis, axis + 1), []
    for number in range(bins):
        start = graph.with_number("Mul", size, number)
        end = graph.with_number("Add", graph.with_number("Mul", size, number + 1), bins - 1)
        bounds = [graph.with_number("Div", bound, bins) for bound in (start, end)]
        run = graph.node("Slice", x, *bounds, graph.constant([axis]))
        parts.append(reduced(graph, op_type, run, [axis]))
    return graph.node("Concat", *parts, axis=axis)


@LAYER_OPS.of(*_RESIZE_MODES)
@_channels_first
def _resize(graph: Graph, call: Call) -> Tensor:
    x, axes, mode = call["x"], call.rank("x") - 2, _RESIZE_MODES[call.op.kind]
    attrs = {"mode": mode, "coordinate_transformation_mode": _coordinates(call, mode)}
    if mode == "nearest":
        attrs["nearest_mode"] = "round_prefer_ceil" if call.attr("align_corners") else "floor"
    given = call.attr("scale", ())
    factors = [given] if isinstance(given, float) else list(given)
    size: list[Tensor | int] = [
        *(call.tensors.get("size_tensor") or call.tensors.get("out_size", []))
    ]
    if not size and call.get("scale_tensor"):
        each = graph.node("Expand", call["scale_tensor"], graph.constant([axes]))
        scales = graph.node("Concat", graph.constant([1, 1], FP32), graph.cast(each, FP32), axis=0)
    elif not size and factors and min(factors) > 0:
        scales = graph.constant([1, 1, *factors * (axes // len(factors))], FP32)
    else:
        size = size or [call.attr(name) for name in ("out_d", "out_h", "out_w")[-axes:]]
        shape = graph.integers([graph.shape(x, 0, 2), *size])
        return graph.node("Resize", x, None, None, shape, **attrs)
    if call.attr("align_corners"):
        # Paddle aligns the corners of the rounded size, and ONNX those of the exact product.
        exact = graph.node("Mul", graph.cast(graph.shape(x), FP32), scales)
        return graph.node("Resize", x, None, None, graph.cast(exact, "int64"), **attrs)
    return graph.node("Resize", x, None, scales, **attrs)


def _coordinates(call: Call, mode: str) -> str:
    if call.attr("align_corners"):
        return "align_corners"
    if mode == "nearest" or (mode == "linear" and call.attr("align_mode", 1) == 1):
        return "asymmetric"
    return "half_pixel"


@LAYER_OPS.of("grid_sample")
def _grid_sample(graph: Graph, call: Call) -> Tensor:
    if call.rank("x") != 4:
        raise call.refusal("a volume")
    attrs = {name: call.attr(name) for name in ("mode", "padding_mode", "align_corners")}
    return graph.node("GridSample", call["x"], call["grid"], **attrs)


@LAYER_OPS.of("pixel_shuffle")
@_channels_first
def _pixel_shuffle(graph: Graph, call: Call) -> Tensor:
    return graph.node("DepthToSpace", call["x"], blocksize=call.attr("upscale_factor"), mode="CRD")


@LAYER_OPS.of("channel_shuffle", "shuffle_channel")
@_channels_first
def _channel_shuffle(graph: Graph, call: Call) -> Tensor:
    x, groups = call["x"], call.attr("groups", call.attr("group"))
    grouped = graph.node("Reshape", x, graph.integers([0, groups, -1, graph.shape(x, 2)]))
    swapped = graph.node("Transpose", grouped, perm=[0, 2, 1, 3, 4])
    return graph.node("Reshape", swapped, graph.shape(x))


@LAYER_OPS.of("prelu")
@_channels_first
def _prelu(graph: Graph, call: Call) -> Tensor:
    x, slope = call["x"], call["alpha"]
    if call.attr("mode") != "element":
        slope = _per_channel(graph, slope, x, call.rank("x"))
    elif call.attr("data_format") in _CHANNELS_LAST:
        raise call.refusal("a slope for each element, and channels last")
    return graph.node("PRelu", x, slope)


@LAYER_OPS.of("dropout")
def _dropout(graph: Graph, call: Call) -> Tensor:
    x = call["x"]
    if call.attr("mode") == "upscale_in_train":
        return x
    kept = graph.node("Sub", graph.constant(1, FP32), call.number("p", FP32, 0.5))
    return graph.node("Mul", x, graph.cast(kept, x.dtype))


@LAYER_OPS.of("batch_norm", "sync_batch_norm")
@_channels_first
def _batch_norm(graph: Graph, call: Call) -> Tensor:
    is_frozen = call.attr("is_test") and not call.attr("trainable_statistics")
    if not (is_frozen or call.attr("use_global_stats")):
        raise call.refusal("the statistics of each batch")
    mean, shape = call["mean"], call.shape("mean")
    scale, bias = _scale_and_bias(graph, call, shape, mean.dtype)
    epsilon = call.attr("epsilon", 1e-5)
    operands = (call["x"], scale, bias, mean, call["variance"])
    return graph.node("BatchNormalization", *operands, epsilon=epsilon)


def _scale_and_bias(graph: Graph, call: Call, shape: tuple[int, ...], dtype: str) -> list[Tensor]:
    """Both in `shape`. One that the op lacks changes nothing."""
    found = []
    for port, neutral in (("scale", 1), ("bias", 0)):
        if (given := call.get(port)) is None:
            found.append(
                graph.node("Expand", graph.constant(neutral, dtype), graph.constant(shape))
            )
        elif len(shape) > 1:
            found.append(graph.reshape(graph.cast(given, dtype), shape))
        else:
            found.append(graph.cast(given, dtype))
    return found


@LAYER_OPS.of("layer_norm")
def _layer_norm(graph: Graph, call: Call) -> Tensor:
    x, shape = call["x"], call.shape("x")[call.attr("begin_norm_axis", 1) :]
    if -1 in shape and not (len(shape) == 1 and call.get("scale") and call.get("bias")):
        raise call.refusal("a width that is not fixed")
    scale, bias = _scale_and_bias(graph, call, shape, x.dtype)
    epsilon = call.attr("epsilon", 1e-5)
    return graph.node("LayerNormalization", x, scale, bias, axis=-len(shape), epsilon=epsilon)


@LAYER_OPS.of("group_norm", "instance_norm")
@_channels_first
def _group_norm(graph: Graph, call: Call) -> Tensor:
    x, rank = call["x"], call.rank("x")
    groups = call.attr("groups", call.shape("x")[1])
    if groups < 0:
        raise call.refusal("a number of channels that is not fixed")
    ones, zeros = (graph.constant([number] * groups, x.dtype) for number in (1, 0))
    grouped, epsilon = graph.reshape(x, [0, groups, -1]), call.attr("epsilon", 1e-5)
    normed = graph.node("InstanceNormalization", grouped, ones, zeros, epsilon=epsilon)
    result = graph.node("Reshape", normed, graph.shape(x))
    for port, op_type in (("scale", "Mul"), ("bias", "Add")):
        if vector := call.get(port):
            result = graph.node(op_type, result, _per_channel(graph, vector, x, rank))
    return result


@LAYER_OPS.of("rnn")
def _rnn(graph: Graph, call: Call) -> dict[str, list[Tensor]]:
    """One ONNX node for each layer. Paddle lists every layer's matrices, then every bias."""
    op_type, gate_order = _CELLS[call.attr("mode")]
    hidden, directions = call.attr("hidden_size"), 2 if call.attr("is_bidirec") else 1
    attrs = {"hidden_size": hidden, "direction": "bidirectional" if directions == 2 else "forward"}
    if op_type == "GRU":
        attrs["linear_before_reset"] = 1
    if call.attr("mode") == "RNN_RELU":
        attrs["activations"] = ["Relu"] * directions
    rows = graph.constant([gate * hidden + row for gate in gate_order for row in range(hidden)])
    weights = [graph.node("Gather", weight, rows) for weight in call.tensors["weight_list"]]
    matrices, biases = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    lengths = graph.cast(call["sequence_length"], "int32") if call.get("sequence_length") else None

    def stacked(parts: list[Tensor]) -> Tensor:
        return graph.node("Concat", *(graph.unsqueeze(part, [0]) for part in parts), axis=0)

    x, last_states = call["x"], []
    for layer in range(call.attr("num_layers")):
        first, end = layer * directions, (layer + 1) * directions
        own = matrices[2 * first : 2 * end]
        bias = graph.reshape(stacked(biases[2 * first : 2 * end]), [directions, -1])
        bounds = graph.constant([first]), graph.constant([end])
        states = [graph.node("Slice", state, *bounds) for state in call.tensors["pre_state"]]
        results = [graph.new_tensor(op_type, x.dtype) for _ in range(1 + len(states))]
        operands = [x, stacked(own[::2]), stacked(own[1::2]), bias, lengths, *states]
        graph.add(op_type, operands, results, **attrs)
        by_batch = graph.node("Transpose", results[0], perm=[0, 2, 1, 3])
        x = graph.reshape(by_batch, [0, 0, directions * hidden])
        last_states.append(results[1:])
    joined = [graph.node("Concat", *each, axis=0) for each in zip(*last_states, strict=True)]
    return {"out": [x], "state": joined}
