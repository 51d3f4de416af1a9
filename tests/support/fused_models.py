"""Small networks with the patterns that Paddle Inference fuses, saved by Paddle itself.

`python fused_models.py FOLDER` saves each in the running Paddle's own format.
"""

import sys
from pathlib import Path

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.static import data

WIDTH, HEADS, LENGTH = 32, 2, 8


def ernie(masked=-1e4):
    words, kinds = (data(name, [-1, LENGTH], "int64") for name in ("words", "kinds"))
    mask = ((words == 0).astype("float32") * masked).unsqueeze([1, 2])
    embedded = nn.Embedding(50, WIDTH)(words) + nn.Embedding(2, WIDTH)(kinds)
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, activation="gelu")
    encoder = nn.TransformerEncoder(layer, 2)
    for part in encoder.sublayers():
        part.training = False
    return [words, kinds], encoder(nn.LayerNorm(WIDTH)(embedded), mask)


def scaled_scores():
    """Attention as Hugging Face spells it, on a sum of lookups that no feed of floats enters."""
    words, kinds, seen = (data(name, [-1, LENGTH], "int64") for name in ("words", "kinds", "seen"))
    mask = (1.0 - seen.astype("float32").unsqueeze([1, 2])) * -1e4
    x = nn.LayerNorm(WIDTH)(nn.Embedding(50, WIDTH)(words) + nn.Embedding(2, WIDTH)(kinds))
    q, k, v = (
        nn.Linear(WIDTH, WIDTH)(x).reshape([0, 0, HEADS, WIDTH // HEADS]).transpose([0, 2, 1, 3])
        for _ in range(3)
    )
    weights = F.softmax(paddle.matmul(q, k, transpose_y=True) * 0.25 + mask)
    mixed = paddle.matmul(weights, v).transpose([0, 2, 1, 3]).reshape([0, 0, WIDTH])
    return [words, kinds, seen], nn.Linear(WIDTH, WIDTH)(mixed)


def experts():
    x = data("x", [-1, WIDTH])
    parts = [F.relu(nn.Linear(WIDTH, 8)(x)) for _ in range(3)]
    return [x], nn.Linear(24, 4)(paddle.concat(parts, 1))


def vit():
    x = data("x", [-1, LENGTH, WIDTH])
    packed = nn.Linear(WIDTH, 3 * WIDTH)(x).reshape([-1, LENGTH, 3, HEADS, WIDTH // HEADS])
    packed = packed.transpose([2, 0, 3, 1, 4])
    q, k, v = packed[0], packed[1], packed[2]
    weights = F.softmax(q.matmul(k.transpose([0, 1, 3, 2])) * 0.25, axis=-1)
    mixed = weights.matmul(v).transpose([0, 2, 1, 3]).reshape([-1, LENGTH, WIDTH])
    return [x], nn.Linear(WIDTH, WIDTH, bias_attr=False)(mixed)


def cnn():
    def layer(x, **settings):
        norm = nn.BatchNorm2D(8)
        norm.training = False
        return norm(nn.Conv2D(8, 8, 3, padding=1, **settings)(x))

    x = data("x", [-1, 8, 6, 6])
    first = F.relu(layer(x, bias_attr=False))
    second = F.relu(layer(F.relu(layer(first, groups=8)), bias_attr=False) + first)
    heads = [nn.Conv2D(8, 4, 1)(h).transpose([0, 2, 3, 1]).flatten(1) for h in (first, second)]
    return [x], F.relu(nn.Linear(288, 8)(paddle.concat(heads, 1)))


NETWORKS = {
    "ernie": ernie,
    "huge_mask": lambda: ernie(-1e9),
    "vit": vit,
    "cnn": cnn,
    "scaled_scores": scaled_scores,
    "experts": experts,
}

if __name__ == "__main__":
    paddle.enable_static()
    executor = paddle.static.Executor(paddle.CPUPlace())
    for name, network in NETWORKS.items():
        paddle.seed(0)
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            feeds, out = network()
            executor.run(startup)
            stem = str(Path(sys.argv[1], name, "inference"))
            paddle.static.save_inference_model(stem, feeds, [out], executor, program=main)
