"""A click model with 26 slots in one table, for Paddle 2.6.2. against_fleet.py runs it.

`save FOLDER HIDDEN` writes its programs. `fleet FOLDER HIDDEN EPOCHS` plays the role that the
environment names in an async fleet job, and trains with `train_from_dataset`.
"""

import os
import sys

import numpy as np
import paddle
from click_data import BATCH, DENSE, SLOTS, TABLE_ROWS
from paddle import nn, static

WIDTH, TABLE = 10, "table"


class Model:
    def __init__(self, hidden: str) -> None:
        label = static.data("label", [-1, 1], "int64")
        ids = [static.data(f"s{n + 1}", [-1, 1], "int64") for n in range(SLOTS)]
        dense = static.data("dense", [-1, DENSE], "float32")
        start = paddle.ParamAttr(TABLE, nn.initializer.Uniform(-0.01, 0.01))
        table = nn.Embedding(TABLE_ROWS, WIDTH, sparse=True, weight_attr=start)
        features = paddle.concat([*(table(own).reshape([-1, WIDTH]) for own in ids), dense], 1)
        layers, width = nn.Sequential(), SLOTS * WIDTH + DENSE
        for number, size in enumerate(map(int, hidden.split(","))):
            layers.add_sublayer(str(number), nn.Sequential(nn.Linear(width, size), nn.ReLU()))
            width = size
        self.feeds, self.logits = [label, *ids, dense], nn.Linear(width, 2)(layers(features))
        self.loss = nn.functional.cross_entropy(self.logits, label)
        self.optimizer = paddle.optimizer.Adam(1e-3, lazy_mode=True)


def save(folder: str, hidden: str) -> None:
    model = Model(hidden)
    model.optimizer.minimize(model.loss)
    paddle.save(static.default_main_program(), f"{folder}/main.pdmodel")
    paddle.save(static.default_startup_program(), f"{folder}/startup.pdmodel")


def wait_for_the_others() -> None:
    print("waiting", flush=True)
    sys.stdin.readline()


def play_role(folder: str, hidden: str, epochs: str) -> None:
    from paddle.distributed import fleet

    model, strategy = Model(hidden), fleet.DistributedStrategy()
    fleet.init()
    strategy.a_sync = True
    # Fleet is faster with these than with its default of 1,000.
    strategy.sparse_table_configs = {TABLE: {f"table_parameters.{TABLE}.shard_num": 10}}
    fleet.distributed_optimizer(model.optimizer, strategy).minimize(model.loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return
    executor, main = static.Executor(paddle.CPUPlace()), static.default_main_program()
    executor.run(static.default_startup_program())
    fleet.init_worker()
    dataset = paddle.distributed.QueueDataset()
    dataset.init(batch_size=BATCH, thread_num=1, use_var=model.feeds, pipe_command="cat")
    dataset.set_filelist([f"{folder}/train/part-{fleet.worker_index()}"])
    for count in (1, int(epochs) - 1):
        for _ in range(count):
            executor.train_from_dataset(main, dataset)
        wait_for_the_others()
    if fleet.is_first_worker():
        forward = main._prune([model.logits])
        (logits,) = executor.run(forward, dict(np.load(f"{folder}/held-out.npz")), [model.logits])
        np.save(f"{folder}/logits.npy", logits)
    wait_for_the_others()
    os._exit(0)


if __name__ == "__main__":
    paddle.enable_static()
    {"save": save, "fleet": play_role}[sys.argv[1]](*sys.argv[2:])
