"""Seeded random training programs, which Paddle itself differentiates. It needs its own process.

python -m support.random_programs FOLDER COUNT
"""

import sys
from pathlib import Path
from random import Random

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.base.layer_helper import LayerHelper

WIDTH, ROWS = 4, 30
DEVICES = [None, "cpu", "gpu", "gpu:0", "gpu:1"]


def appended(kind, inputs, **attrs):
    out = (helper := LayerHelper(kind)).create_variable_for_type_inference("float32")
    helper.append_op(type=kind, inputs=inputs, outputs={"Out": out}, attrs=attrs)
    return out


def restore_legacy_functions():
    """In Paddle 3.3 these no longer build ProgramDesc ops, though its clipping calls them."""
    paddle.sqrt = lambda x: appended("sqrt", {"X": x})
    paddle.maximum = lambda x, y: appended("elementwise_max", {"X": x, "Y": y})
    paddle.divide = lambda x, y: appended("elementwise_div", {"X": x, "Y": y})
    paddle.sum = lambda x, axis: appended("reduce_sum", {"X": x}, dim=axis)


def entry(random, name):
    if name.startswith("dense"):
        return nn.Linear(3, WIDTH)(paddle.static.data(name, [-1, 3], "float32"))
    ids = paddle.static.data(name, [-1, 2], "int64")
    table = nn.Embedding(ROWS, WIDTH, random.choice([None, 0]), sparse=random.random() < 0.8)
    rows = table(ids if random.random() < 0.7 else ids % 7)
    if random.random() < 0.5:
        return paddle.sum(rows, [1])
    return nn.Linear(2 * WIDTH, WIDTH)(rows.flatten(1))


def layer(random, x, y, shared):
    return random.choice(
        [
            lambda: F.softsign(nn.Linear(WIDTH, WIDTH)(x)),
            lambda: nn.Linear(2 * WIDTH, WIDTH)(paddle.concat([x, y], 1)),
            lambda: shared(x),
            lambda: x + y,
            lambda: x * F.hardsigmoid(y),
            lambda: F.softmax(x) - F.silu(y),
            lambda: nn.LayerNorm(WIDTH)(x + 1),
            lambda: x.reshape([-1, 2, 2]).transpose([0, 2, 1]).reshape([-1, WIDTH]),
            lambda: paddle.concat(paddle.split(x, 2, 1)[::-1], 1),
            lambda: paddle.stack([x, y], 1).mean(1),
            lambda: paddle.where(x > 0, x, 0.5 * y),
        ]
    )()


def optimizer(random):
    clip = random.choice([None, nn.ClipGradByGlobalNorm(0.05), nn.ClipGradByNorm(0.05)])
    return random.choice(
        [
            lambda: paddle.optimizer.SGD(0.02, grad_clip=clip),
            lambda: paddle.optimizer.Momentum(0.01, weight_decay=0.01, grad_clip=clip),
            # With the usual epsilon, Adam makes a full step of a gradient that is only rounding.
            lambda: paddle.optimizer.Adam(0.01, epsilon=1e-4, lazy_mode=True, grad_clip=clip),
        ]
    )()


def build(random, is_summed):
    tensors = [entry(random, name) for name in ("ids0", "ids1", "dense0", "dense1")]
    unused = list(tensors)
    shared = nn.Linear(WIDTH, WIDTH) if random.random() < 0.3 else F.softsign
    for _ in range(random.randint(3, 8)):
        x, y = random.choice(unused), random.choice(tensors)
        with paddle.static.device_guard(random.choice(DEVICES)):
            tensors.append(layer(random, x, y, shared))
        unused = [*(own for own in unused if own is not x), tensors[-1]]
    with paddle.static.device_guard(random.choice(DEVICES[2:])):
        score = nn.Linear(WIDTH * len(unused), 1)(paddle.concat(unused, 1))
    with paddle.static.device_guard(random.choice(DEVICES)):
        errors = (score - paddle.static.data("label", [-1, 1], "float32")).square()
        loss = paddle.sum(errors, [0, 1]) * 0.05 if is_summed else errors.mean()
    optimizer(random).minimize(loss)


if __name__ == "__main__":
    paddle.enable_static()
    suffix = ".json" if paddle.framework.use_pir_api() else ".pdmodel"
    if suffix == ".pdmodel":
        restore_legacy_functions()
    for seed in range(int(sys.argv[2])):
        programs = {"main": paddle.static.Program(), "startup": paddle.static.Program()}
        with paddle.static.program_guard(*programs.values()), paddle.utils.unique_name.guard():
            build(Random(seed), is_summed=seed % 3 == 1)
        (folder := Path(sys.argv[1], str(seed))).mkdir()
        for name, program in programs.items():
            paddle.save(program, str(folder / (name + suffix)))
