"""The CTR sample's network with a table of any size, for Paddle 2.6.2. servers.py runs it.

`save FOLDER ROWS` writes its programs. `fleet DATA ROWS BATCH STEPS` trains it with Paddle's
own fleet in async mode, as the role that the environment names.
"""

import os
import sys

import numpy as np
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


def train_with_fleet(data: str, rows: str, batch: str, steps: str) -> None:
    from paddle.distributed import fleet

    loss = click_loss(int(rows))
    fleet.init()
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    fleet.distributed_optimizer(paddle.optimizer.SGD(0.1), strategy).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    arrays, size = dict(np.load(data)), int(batch)
    print("ready", flush=True)
    sys.stdin.readline()
    for step in range(int(steps)):
        first = (step * fleet.worker_num() + fleet.worker_index()) * size % len(arrays["ids"])
        feed = {name: array[first : first + size] for name, array in arrays.items()}
        executor.run(feed=feed, fetch_list=[loss])
    print("done", flush=True)
    # Leaving at once would take this trainer's connections from under the others.
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    paddle.enable_static()
    {"save": save, "fleet": train_with_fleet}[sys.argv[1]](*sys.argv[2:])
