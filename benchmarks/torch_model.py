"""slots_model.py's model in PyTorch, on all cores. against_pytorch.py runs it.

`FOLDER HIDDEN EPOCHS` prints its samples a second, and writes the held-out logits there.
"""

import os
import sys
import time

import numpy as np
import torch
from click_data import BATCH, DENSE, SLOTS, TABLE_ROWS

WIDTH, WARM_UP_STEPS = 10, 20


class Model(torch.nn.Module):
    """One lookup for all the slots, which is PyTorch's fastest form. It starts as Paddle's does."""

    def __init__(self, hidden: str) -> None:
        super().__init__()
        self.table = torch.nn.Embedding(TABLE_ROWS, WIDTH, sparse=True)
        torch.nn.init.uniform_(self.table.weight, -0.01, 0.01)
        self.layers, width = torch.nn.ModuleList(), SLOTS * WIDTH + DENSE
        for size in (*map(int, hidden.split(",")), 2):
            self.layers.append(layer := torch.nn.Linear(width, size))
            torch.nn.init.xavier_uniform_(layer.weight)
            torch.nn.init.zeros_(layer.bias)
            width = size

    def forward(self, ids: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        features = torch.cat([self.table(ids).flatten(1), dense], 1)
        for layer in self.layers[:-1]:
            features = layer(features).relu_()
        return self.layers[-1](features)


def tensors(path: str) -> list[torch.Tensor]:
    feeds = np.load(path)
    ids = np.hstack([feeds[f"s{n + 1}"] for n in range(SLOTS)])
    return list(map(torch.from_numpy, (ids, feeds["dense"], feeds["label"].ravel())))


def main(folder: str, hidden: str, epochs: str) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.manual_seed(0)
    model = Model(hidden)
    optimizers = [
        torch.optim.SparseAdam(model.table.parameters(), 1e-3),
        torch.optim.Adam(model.layers.parameters(), 1e-3, fused=True),
    ]
    columns = (column.split(BATCH) for column in tensors(f"{folder}/train.npz"))
    batches = list(zip(*columns, strict=True)) * int(epochs)
    for step, (ids, dense, label) in enumerate(batches):
        if step == WARM_UP_STEPS:
            began = time.perf_counter()
        torch.nn.functional.cross_entropy(model(ids, dense), label).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    print((len(batches) - WARM_UP_STEPS) * BATCH / (time.perf_counter() - began))
    with torch.no_grad():
        np.save(f"{folder}/logits.npy", model(*tensors(f"{folder}/held-out.npz")[:2]).numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
