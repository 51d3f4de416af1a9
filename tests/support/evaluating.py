"""Held-out data, and jobs to evaluate on it."""

import numpy as np

from .splitting import DATA, load

LAYOUTS = {"one process": (0, 1), "sync": (2, 2), "geo": (1, 1, "geo")}


def held_out(path, flips=False, **more):
    arrays = {name: array[-200:] for name, array in load(DATA).items()}
    if flips:
        arrays["label"] = 1 - arrays["label"]
    np.savez(path, **arrays, **more)
    return str(path)


def two_tasks(paddle):
    x = paddle.static.data("x", [-1, 1])
    click, rating = (paddle.static.data(name, [-1, 1]) for name in ("click", "rating"))
    chance = paddle.nn.functional.sigmoid(x * paddle.static.create_parameter([1], "float32", "a"))
    stars = x * paddle.static.create_parameter([1], "float32", "b")
    losses = paddle.nn.functional.log_loss(chance, click) + paddle.square(stars - rating)
    paddle.optimizer.SGD(0.1).minimize(losses.mean())
