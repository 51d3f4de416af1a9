"""Saves one model with an output for each op that the ONNX exporter knows, in several settings.

python op_variants.py FOLDER    # ProgramDesc under Paddle 2, PIR under Paddle 3

Its feed `x` is [-1, 4, 8, 8]. FOLDER/names.txt names the outputs in order.
"""

import sys
from pathlib import Path

import paddle
import paddle.nn.functional as F
from every_op import OPS, weight
from paddle import nn

BY_NAME = """abs acosh asinh atan ceil cos cosh elu erf exp floor gelu hardshrink hardsigmoid
hardswish hardtanh leaky_relu log_softmax mish relu relu6 round selu sigmoid sign silu sin sinh
softmax softplus softshrink softsign square swish tan tanh tril triu""".split()  # noqa: SIM905
# These assume a batch of 1, and have variants below.
LEFT_OUT = {"bmm", "embedding", "expand", "reshape", "squeeze"}


def ints(x):
    return (x * 5).astype("int64")


def last(x):
    return x.transpose([0, 2, 3, 1])


def steps(x):
    return x.reshape([0, 4, 64])


def batch(x):
    return paddle.shape(x)[0]


def assigned(x, place, value):
    return paddle.static.setitem(x * 1, place, value)


def rnn(layer):
    def outputs(x):
        out, states = layer()(steps(x))
        state = states[-1] if isinstance(states, tuple | list) else states
        return paddle.concat([out.flatten(), state.flatten()])

    return outputs


def resized(**settings):
    return lambda x: F.interpolate(x, **settings)


VARIANTS = {
    "acosh": lambda x: paddle.acosh(x.abs() + 1),
    "asin": lambda x: x.tanh().asin() + x.tanh().acos() * 2 + (x.tanh() / 2).atanh(),
    "logs": lambda x: (x.abs() + 1).log2() + (x.abs() + 1).log10() + x.abs().log1p(),
    "reciprocal": lambda x: (x.abs() + 1).reciprocal(),
    "gelu by tanh": lambda x: F.gelu(x, approximate=True),
    "steep softplus": lambda x: F.softplus(x * 30, beta=2),
    "bias before scale": lambda x: paddle.scale(x, 2, 3, bias_after_scale=False),
    "scaled integers": lambda x: ints(x) * 3 - 2,
    "pow": lambda x: x**2 + (x.abs() + 1) ** x,
    "remainder": lambda x: (ints(x) % 3).astype("float32") + x % 0.75,
    "floor_divide": lambda x: (ints(x).abs() + 1) // 2,
    "logic": lambda x: ((x > 0) & (x <= 1)) | paddle.logical_xor(~(x >= 2), x != 0),
    "clip from below": lambda x: (
        paddle.clip(x, min=0.1) + paddle.clip(ints(x), min=1).astype(x.dtype)
    ),
    "any and all": lambda x: (x > 1).any(1) & (x > -2).all(1),
    "sum of all": lambda x: x.sum() + x.mean() + x.max(),
    "sum of booleans": lambda x: (x > 0).sum([1, 3]),
    "prod": lambda x: x.prod(1) + x.logsumexp(1) + x.amax(1) + x.amin(1),
    "normalize": lambda x: F.normalize(x, axis=1) + F.normalize(x, p=1, axis=-1),
    "argmin": lambda x: x.argmin(1, keepdim=True, dtype="int32"),
    "argmax of all": lambda x: x.argmax(),
    "argsort": lambda x: x.argsort(2, descending=True),
    "smallest": lambda x: paddle.topk(x, 3, 1, largest=False)[1],
    "cumsum": lambda x: x.cumsum(2),
    "conv2d SAME": lambda x: nn.Conv2D(4, 2, 3, 2, "SAME")(x),
    "conv2d uneven": lambda x: nn.Conv2D(4, 2, 3, padding=[0, 1, 2, 3], dilation=2)(x),
    "conv2d NHWC": lambda x: nn.Conv2D(4, 2, 3, padding=1, data_format="NHWC")(last(x)),
    "conv1d": lambda x: nn.Conv1D(4, 2, 3, padding=1)(steps(x)),
    "transposed, padded": lambda x: nn.Conv2DTranspose(4, 2, 3, 2, 1, 1)(x),
    "transposed to a size": lambda x: nn.Conv2DTranspose(4, 2, 3, 2)(x, output_size=[18, 17]),
    "average, padded": lambda x: (
        F.avg_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1, exclusive=False)
    ),
    "ceiling": lambda x: (
        F.max_pool2d(x, 3, 2, ceil_mode=True) + F.avg_pool2d(x, 3, 2, ceil_mode=True)
    ),
    "pool SAME": lambda x: F.max_pool2d(x, 3, 2, "SAME"),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, [3, 5]),
    "adaptive, even": lambda x: F.adaptive_avg_pool2d(x, [1, 4]) + F.adaptive_max_pool2d(x, [1, 4]),
    "global NHWC": lambda x: F.adaptive_avg_pool2d(last(x), 1, "NHWC"),
    "nearest, odd": resized(size=[5, 11]),
    "nearest, by a factor": resized(scale_factor=1.5),
    "bilinear corners": resized(size=[5, 11], mode="bilinear", align_corners=True),
    "bilinear corners, by a factor": resized(scale_factor=2, mode="bilinear", align_corners=True),
    "bilinear mode 1": resized(scale_factor=2, mode="bilinear", align_mode=1),
    "bilinear to a shape": lambda x: F.interpolate(
        x[:, :, :3], paddle.shape(x)[2:], mode="bilinear"
    ),
    "grid_sample": lambda x: F.grid_sample(x, last(x[:, :2]).tanh(), align_corners=False),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "dropout that scales": lambda x: F.dropout(x, 0.2, training=False, mode="downscale_in_infer"),
    "batch_norm NHWC": lambda x: F.batch_norm(
        last(x), *(weight(4) for _ in "mvsb"), data_format="NHWC"
    ),
    "layer_norm of two axes": lambda x: F.layer_norm(x, [8, 8], weight(64), weight(64)),
    "bare layer_norm": lambda x: F.layer_norm(x, 8),
    "LSTM": rnn(lambda: nn.LSTM(64, 5, 2, "bidirect")),
    "GRU": rnn(lambda: nn.GRU(64, 5, 2)),
    "plain RNN": rnn(lambda: nn.SimpleRNN(64, 5, activation="relu")),
    "bmm": lambda x: paddle.bmm(x[:, 0], x[:, 1]),
    "embedding": lambda x: F.embedding(x.argmax(1), weight(4, 3), padding_idx=2),
    "one_hot": lambda x: F.one_hot(x.argmax(1), 4),
    "expand": lambda x: paddle.expand(x[:, :1], [batch(x), 3, -1, -1]),
    "tile to a higher rank": lambda x: (
        paddle.tile(x[:, 0], [2, 1, 1, 2]) + paddle.tile(x[:, 0], [2])
    ),
    "reshape": lambda x: x.reshape([batch(x), -1, 8]),
    "flatten the middle": lambda x: x.flatten(1, 2),
    "squeeze": lambda x: x[:, :1].squeeze([1, 2]),
    "unsqueeze": lambda x: x[:, 0].unsqueeze([0, -1, 1]),
    "split with a rest": lambda x: paddle.split(x, [1, -1, 2], -1)[1],
    "indexing": lambda x: x[:, -1, 1:-2, None],
    "backwards": lambda x: x[:, 3:0:-1, 6:1:-2],
    "assign a number": lambda x: assigned(x, (slice(None), 1), 2.0),
    "assign a tensor": lambda x: assigned(x, (slice(None), slice(1, 3), 0), x[:, :2, 1]),
    "roll": lambda x: paddle.roll(x, [3, -1], [2, 3]) + paddle.roll(x, 5),
    "take_along_axis": lambda x: paddle.take_along_axis(x, x.argsort(1), 1),
    "arange": lambda x: paddle.arange(batch(x) * 3, dtype="float32"),
    "meshgrid": lambda x: paddle.stack(paddle.meshgrid(x[0, 0, 0], x[0, 0, 1, :3])),
    "full of a shape": lambda x: paddle.full([batch(x), 2], 1.5),
    "nonzero": lambda x: paddle.nonzero(x > 1),
    "masked_select": lambda x: paddle.masked_select(x, x > 1),
    "numel": lambda x: x.numel(),
    "pad": lambda x: F.pad(x, [0, 0, 1, 0, 2, 3, 4, 5], value=1.5),
    "reflect": lambda x: F.pad(x, [1, 2, 3, 0], "reflect") + F.pad(x, [1, 2, 3, 0], "replicate"),
    "pad NHWC": lambda x: F.pad(last(x), [1, 2, 3, 0], data_format="NHWC"),
}


def main(folder):
    paddle.enable_static()
    paddle.seed(0)
    x = paddle.static.data("x", [-1, 4, 8, 8])
    cases = {name: getattr(F, name, None) or getattr(paddle, name) for name in BY_NAME}
    cases |= {name: case for name, case in OPS.items() if name not in LEFT_OUT} | VARIANTS
    outputs = [case(x) for case in cases.values()]
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    paddle.static.save_inference_model(f"{folder}/inference", [x], outputs, executor)
    Path(folder, "names.txt").write_text("\n".join(cases))


if __name__ == "__main__":
    main(sys.argv[1])
