"""Cutting the fixtures into stages or parties, and comparing those with one process."""

import json

from ampify import core

from .splitting import DATA, distance, programs, train_here

STAGES = {"servers": 2, "heter": True}
PARTIES = {"party": {"a": "ids", "b": "dense,label"}}


def cut(name, format, output, **options):
    main, startup = programs(name, format)
    return core.convert(main, output, startup=startup, **{"level": "O0"} | options).report


def plan_of(folder):
    return json.loads((folder / "cluster.json").read_text())["cut"]


def error_of_cut(main, startup, folder, data=DATA, steps=20, batch_size=32, **options):
    """How far the cut ends from one process on the joined batch, as a share of its movement."""
    core.convert(main, folder / "whole", startup=startup, level="O0")
    core.convert(main, folder / "cut", startup=startup, **{"level": "O0"} | options)
    _, start = train_here(folder / "cut", data=str(data), steps=0)
    job = {"data": str(data), "steps": steps, "init": (folder / "cut.npz").rename(folder / "0.npz")}
    joined = batch_size * plan_of(folder / "cut")["parts"][0]["workers"]
    _, expected = train_here(folder / "whole", batch_size=joined, **job)
    _, got = train_here(folder / "cut", batch_size=batch_size, **job)
    assert got.keys() == expected.keys()
    return distance(got, expected) / distance(start, expected)
