"""The CTR sample's network with a table of any size, for Paddle 2.6.2. servers.py runs it.

Given `FOLDER ROWS`, it writes its programs.
"""

import sys

import paddle
from paddle import nn

FIELDS, WIDTH, DENSE = 6, 8, 8


def click_loss(rows: int) -> paddle.Tensor:
    ids = paddle.static.data("ids", [-1, FIELDS], "int64")
    dense = paddle.static.data("dense", [-1, DENSE], "float32")
    label = paddle.static.data("label", [-1, 1], "float32")
    found = nn.Embedding(rows, WIDTH, sparse=True)(ids).reshape([-1, FIELDS * WIDTH])
    layers = nn.Sequential(
        nn.Linear(FIELDS * WIDTH + DENSE, 32),
        nn.ReLU(),
        nn.Linear(32, 16),
        nn.ReLU(),
        nn.Linear(16, 1),
    )
    logit = layers(paddle.concat([found, dense], 1))
    return nn.functional.binary_cross_entropy_with_logits(logit, label)


def save(folder: str, rows: str) -> None:
    paddle.optimizer.SGD(0.1).minimize(click_loss(int(rows)))
    paddle.save(paddle.static.default_main_program(), f"{folder}/main.pdmodel")
    paddle.save(paddle.static.default_startup_program(), f"{folder}/startup.pdmodel")


if __name__ == "__main__":
    paddle.enable_static()
    save(*sys.argv[1:])
