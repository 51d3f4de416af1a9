"""Saves one model that has an op of each named kind, each between a convolution and an output.

python every_op.py FOLDER KIND...    # ProgramDesc under Paddle 2, PIR under Paddle 3
"""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn


def weight(*shape):
    start = nn.initializer.Uniform(0.5, 1.0)
    return paddle.static.create_parameter(shape, "float32", default_initializer=start)


def ids():
    return paddle.assign(np.array([1, 0, 3], "int64"))


def resized(mode):
    return lambda x: F.interpolate(x, size=[16, 16], mode=mode)


def of_positive(function):
    return lambda x: function(x.abs() + 1)


def with_weight(function):
    return lambda x: function(x, weight(8)).astype("float32")


# Any other kind is the function of that name, applied to x.
OPS = {
    "add_n": lambda x: paddle.add_n([x, x, x]),
    "argmax": lambda x: paddle.argmax(x, 3).astype("float32"),
    "batch_norm": lambda x: F.batch_norm(F.relu(x), *(weight(4) for _ in range(4))),
    "bicubic_interp": resized("bicubic"),
    "bilinear_interp": resized("bilinear"),
    "bmm": lambda x: paddle.bmm(x.reshape([4, 8, 8]), weight(4, 8, 8)),
    "clip": lambda x: paddle.clip(x, -0.5, 0.5),
    "concat": lambda x: paddle.concat([x, x], 1),
    "conv2d": lambda x: nn.Conv2D(4, 4, 3, groups=2)(x),
    "conv2d_transpose": lambda x: nn.Conv2DTranspose(4, 4, 2, 2)(x),
    "conv3d": lambda x: nn.Conv3D(1, 2, 1)(x.unsqueeze(1)),
    "depthwise_conv2d": lambda x: nn.Conv2D(4, 4, 3, groups=4)(x),
    "depthwise_conv2d_transpose": lambda x: nn.Conv2DTranspose(4, 4, 2, 2, groups=4)(x),
    "dropout": lambda x: F.dropout(x, 0.2, training=False),
    "einsum": lambda x: paddle.einsum("abcd,abed->abce", x, x),
    "embedding": lambda x: x + F.embedding(ids(), weight(5, 8)).reshape([3, 1, 1, 8]),
    "expand": lambda x: paddle.expand(x, [2, 4, 8, 8]),
    "expand_as": lambda x: paddle.expand_as(x[:, :1], x),
    "flatten": lambda x: paddle.flatten(x, 1),
    "flip": lambda x: paddle.flip(x, [1]),
    "full": lambda x: x + paddle.full([8], 0.5),
    "full_like": lambda x: x + paddle.full_like(x, 0.5),
    "gather": lambda x: paddle.gather(x, ids(), 1),
    "gather_nd": lambda x: paddle.gather_nd(x, paddle.assign(np.array([[0, 1]], "int64"))),
    "group_norm": lambda x: nn.GroupNorm(2, 4)(x),
    "index_select": lambda x: paddle.index_select(x, ids(), 1),
    "instance_norm": lambda x: nn.InstanceNorm2D(4)(x),
    "layer_norm": lambda x: F.layer_norm(x, 8, weight(8), weight(8)),
    "logsigmoid": F.log_sigmoid,
    "matmul": lambda x: paddle.matmul(x, x, transpose_y=True),
    "matmul_with_flatten": lambda x: paddle.static.nn.fc(x, 8),
    "nearest_interp": resized("nearest"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pool2d": lambda x: F.max_pool2d(x, 2),
    "prelu": lambda x: nn.PReLU(4)(x),
    "reshape": lambda x: x.reshape([4, 64]),
    "roll": lambda x: paddle.roll(x, 1, 2),
    "scale": lambda x: x * 2 + 1,
    "slice": lambda x: paddle.slice(x, [1], [0], [2]),
    "split": lambda x: paddle.split(x, [1, 3], 1)[1],
    "split_with_num": lambda x: paddle.split(x, 2, 1)[1],
    "squeeze": lambda x: x.squeeze(0),
    "stack": lambda x: paddle.stack([x, x]),
    "strided_slice": lambda x: paddle.strided_slice(x, [2], [0], [8], [2]),
    "tanh_shrink": F.tanhshrink,
    "tile": lambda x: paddle.tile(x, [1, 2, 1, 1]),
    "topk": lambda x: paddle.topk(x, 2)[0],
    "transpose": lambda x: x.transpose([0, 2, 1, 3]),
    "tril_triu": paddle.tril,
    "unbind": lambda x: paddle.unbind(x, 1)[0],
    "unsqueeze": lambda x: x.unsqueeze(0),
    "unstack": lambda x: paddle.unstack(x, 1)[0],
    "where": lambda x: paddle.where(x > weight(8), x, x.abs()),
}
OPS |= {kind: of_positive(getattr(paddle, kind)) for kind in ("log", "rsqrt", "sqrt")}
OPS |= {
    kind: lambda x, kind=kind: getattr(x, kind)(-1, keepdim=True)
    for kind in ("max", "mean", "min", "sum")
}
OPS |= {
    kind: with_weight(getattr(paddle, kind))
    for kind in ("add", "divide", "maximum", "minimum", "multiply", "subtract")
}
OPS |= {kind: with_weight(getattr(paddle, kind)) for kind in ("equal", "greater_than", "less_than")}


def main(folder, *kinds):
    paddle.enable_static()
    paddle.seed(0)
    x = paddle.static.data("x", [1, 4, 8, 8])
    hidden = nn.Conv2D(4, 4, 1, bias_attr=False)(x)
    functions = [OPS.get(kind) or getattr(F, kind, None) or getattr(paddle, kind) for kind in kinds]
    results = [function(hidden) for function in functions]
    outputs = [paddle.matmul(result, weight(result.shape[-1], 3)) for result in results]
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    paddle.static.save_inference_model(f"{folder}/inference", [x], outputs, executor)


if __name__ == "__main__":
    main(*sys.argv[1:])
