"""Parties that each run their own folder, and data of which each has some columns."""

import csv
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from unittest.mock import patch

import numpy as np
from msgspec import structs

from ampify import core
from ampify.core.commands.predict import score
from ampify.core.errors import AmpifyError
from ampify.core.options.predict import PredictOptions
from ampify.core.options.train import TrainOptions
from ampify.core.progress import Progress
from ampify.core.training.hosts.array_messages import encoded
from ampify.core.training.hosts.tls_connections import Connection
from ampify.core.training.launch import launch
from ampify.core.training.parties.messages import Crossed, Points, Tensors

from .certificates import free_address, write_certificate
from .paths import training_programs

ADS = {"bank": "site,dense,click", "shop": "user,ad"}


def convert_apart(folder, programs=None, party=ADS, format="pir", **options):
    """The whole output is `joint`, and each party's folder is moved into a home of its own."""
    main, startup = programs or training_programs("ads", format)
    core.convert(main, folder / "joint", startup=startup, party=party, **{"level": "O0"} | options)
    for name in party:
        shutil.copytree(folder / "joint" / f"party-{name}", folder / name / f"party-{name}")
        write_certificate(folder / name, name)
    return folder


def ads_columns(rows, seed=0, bias=0.0):
    """For the sample model `ads`. The shop's columns tell more of a click than the bank's."""
    effects, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    heights = {"user": 200, "ad": 100, "site": 20}
    columns = {name: rng.integers(0, height, rows) for name, height in heights.items()}
    columns["dense"] = rng.normal(size=(rows, 3)).round(3)
    logit = bias + 0.5 * columns["dense"][:, 0]
    for name, weight in (("user", 0.9), ("ad", 0.9), ("site", 0.4)):
        logit += weight * effects.normal(size=heights[name])[columns[name]]
    columns["click"] = (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(int)
    return columns | {"id": np.arange(rows) + 10**9 * (seed + 1)}


def write_csv(path, columns, names=None, rows=slice(None)):
    names = names.split(",") if names else list(columns)
    cells = (
        [" ".join(map(str, c)) if isinstance(c, list) else c for c in columns[n][rows].tolist()]
        for n in names
    )
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([names, *zip(*cells, strict=True)])
    return path


def share_out(folder, columns, stem="train", party=ADS):
    for name, feeds in party.items():
        write_csv(folder / name / f"{stem}.csv", columns, f"id,{feeds}")
    return write_csv(folder / f"{stem}.csv", columns)


def connections(folder, names, addresses=None):
    """Each party's options for reaching all the others."""
    addresses = addresses or {name: free_address() for name in names}
    return {
        name: {
            "listen": addresses[name],
            "cert": folder / name / f"{name}.pem",
            "key": folder / name / f"{name}.key",
            "peer": [f"{other}={addresses[other]}" for other in names if other != name],
            "peer_cert": [f"{o}={folder / o / o}.pem" for o in names if o != name],
        }
        for name in names
    }


def as_flags(options):
    flags = []
    for name, given in options.items():
        for value in given if isinstance(given, list) else [given]:
            flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return flags


@cache
def processes():
    """Kept for all tests, since each takes seconds to import Paddle."""
    return ProcessPoolExecutor(4, multiprocessing.get_context("spawn"))


def run_here(command, folder, options):
    """The option `altering` is a function that changes each message which this party sends."""
    alter, send = options.pop("altering", lambda message: message), Connection.send
    with patch.object(Connection, "send", lambda self, message: send(self, alter(message))):
        try:
            if command == "predict":
                return score(folder, PredictOptions.of(**options), Progress())
            return launch(folder, TrainOptions.of(**options), Progress())
        except AmpifyError as error:
            return error


def own_options(folder, names=tuple(ADS), **options):
    """Those under a party's name are its alone. Files lie in each party's own home."""
    found = connections(folder, names)
    for name in names:
        common = {key: value for key, value in options.items() if key not in names}
        own = {"data": "train.csv", "id_column": "id"} | common | options.get(name, {})
        for key in {
            "data",
            "eval_data",
            "save",
            "checkpoint",
            "log",
            "init",
            "output",
        } & own.keys():
            own[key] = own[key] and str(folder / name / own[key])
        found[name] |= {key: value for key, value in own.items() if value is not None}
    return found


def train_apart(folder, names=tuple(ADS), **options):
    """Each party's result, or its error."""
    own = own_options(folder, names, **options)
    running = [
        processes().submit(run_here, "train", folder / n / f"party-{n}", own[n]) for n in names
    ]
    return [run.result(300) for run in running]


def predict_apart(folder, names=tuple(ADS), **options):
    """With the model that each has exported to `served`."""
    own = own_options(folder, names, **options)
    running = [
        processes().submit(run_here, "predict", folder / n / "served", own[n]) for n in names
    ]
    return [run.result(300) for run in running]


def recorded(path, message):
    """Appends the message to a file, as it is before TLS."""
    with path.open("ab") as file:
        file.write(encoded(message))
    return message


# What a faulty peer might send in place of a message. They are here so that they can be pickled.


def with_tensor(change, message):
    if not isinstance(message, Tensors):
        return message
    (name, first), *others = message.tensors.items()
    values = first.values
    changed = {
        "name": {"fc1.weight": first},
        "shape": {name: Crossed(values.T.copy(), [])},
        "dtype": {name: Crossed(values.view(np.int32), [])},
        "offsets": {name: Crossed(values, [np.array([0, 10**9])])},
        "size": {name: Crossed(np.zeros((10**6, 4), np.float32), [])},
    }
    return Tensors(message.micro_batch, changed[change] | dict(others))


def with_fields(kind, fields, message):
    return structs.replace(message, **fields) if type(message).__name__ == kind else message


def with_bad_points(message):
    return Points(b"x" * len(message.data)) if isinstance(message, Points) else message
