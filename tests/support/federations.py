"""Clients with files of their own, and federated averaging written out plainly."""

import shutil
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from ampify.core.errors import RunError
from ampify.core.passes.lazy_adam import avoid_sparse_adam
from ampify.core.training.model_files import load_model
from ampify.core.training.roles.standalone import StandaloneTrainer

from .certificates import free_address, write_certificate
from .parties import processes, run_here
from .splitting import DATA, INIT, distance, load, programs, split, train_here

BATCH = 32
# Uneven, so that the clients' weights differ, and their data ends within a round.
ROWS = (300, 150, 70)


def federated(name, format, folder, **options):
    split(name, format, folder, **{"mode": "federated", "trainers": 3, "k_steps": 4} | options)
    return folder


def client_rows():
    arrays, edges = load(DATA), np.cumsum((0, *ROWS))
    return [{n: a[edges[rank] : edges[rank + 1]] for n, a in arrays.items()} for rank in range(3)]


def own_files(folder):
    """The options with which each client reads its rows once."""
    for rank, rows in enumerate(client_rows()):
        np.savez(folder / f"client-{rank}.npz", **rows)
    return {"data": str(folder / "client-{client}.npz"), "steps": None, "init": INIT}


def train_clients(folder, **options):
    return train_here(folder, **own_files(folder.parent) | options)


def plain_averaging(name, format, rounds, private=(), remote=(), k=4):
    """Each client runs the original program. `rounds` lists each round's clients.

    Returns every client's parameters. `remote` tensors pass from step to step, whoever makes it.
    """
    clients, batches, model = [], [], load(INIT)
    for rows in client_rows():
        original = load_model(programs(name, format)[0].parent)
        avoid_sparse_adam(original.main)
        clients.append(StandaloneTrainer(original))
        clients[-1].start(model)
        starts = range(0, len(rows["label"]), BATCH)
        batches.append([{n: a[at : at + BATCH] for n, a in rows.items()} for at in starts])
    shared = {n: array for n, array in model.items() if n not in (*private, *remote)}
    tables = {n: clients[0].get(n) for n in remote}
    for members in rounds:
        samples = dict.fromkeys(members, 0)
        for rank in members:
            clients[rank].load(shared)
        for rank in (rank for _ in range(k) for rank in members if batches[rank]):
            clients[rank].load(tables)
            clients[rank].step(batch := batches[rank].pop(0))
            samples[rank] += len(batch["label"])
            tables = {n: clients[rank].get(n) for n in remote}
        for n in shared:
            copies = [clients[rank].get(n) for rank in members]
            shared[n] = np.average(copies, 0, list(samples.values())).astype(np.float32)
    tables = {n: array for n, array in tables.items() if n in model}
    return [shared | tables | {n: client.get(n) for n in private} for client in clients]


def apart(found, expected):
    """As a share of the weights' movement."""
    return distance(found, expected) / distance(expected, load(INIT))


SIDES = ("server", "client-0", "client-1", "client-2")


def move_apart(folder):
    """Beside `folder`, gives each side a home with a copy of it, and with a certificate."""
    for name in SIDES:
        home = folder.parent / name
        shutil.copytree(folder, home / "federation")
        write_certificate(home, name)
    return folder.parent


def federation(root, name="adam_lazy", format="desc", **options):
    move_apart(federated(name, format, root / "out", **options))
    for side, rows in zip(SIDES[1:], client_rows(), strict=True):
        np.savez(root / side / "own.npz", **rows)
    return root


def side_options(root, address=None, **options):
    """Each side's. Those under "clients" or a side's name are theirs alone."""
    address, found = address or free_address(), {}
    common = {key: value for key, value in options.items() if key not in (*SIDES, "clients")}
    for rank, name in enumerate(SIDES, -1):
        home, peers = root / name, SIDES[1:] if name == "server" else SIDES[:1]
        own = {"cert": f"{home / name}.pem", "key": f"{home / name}.key"} | common
        own["peer_cert"] = [f"{peer}={root / peer / peer}.pem" for peer in peers]
        if name == "server":
            own["listen"] = address
        else:
            own |= {"client": rank, "peer": f"server={address}"} | options.get("clients", {})
        own = {"batch_size": BATCH, "save": "saved.npz"} | own | options.get(name, {})
        for key in {"data", "eval_data", "save", "checkpoint", "log"} & own.keys():
            own[key] = own[key] and str(home / own[key])
        found[name] = {key: value for key, value in own.items() if value is not None}
    return found


def train_sides(root, **options):
    """Each side's result, or its error."""
    running = [
        processes().submit(run_here, "train", root / name / "federation", own)
        for name, own in side_options(root, **options).items()
    ]
    return [run.result(300) for run in running]


@dataclass
class Altering:
    """Gives a side's `number`-th message of a kind those fields. With none, it leaves instead."""

    kind: type
    number: int
    fields: dict

    def __call__(self, message):
        if isinstance(message, self.kind):
            self.number -= 1
            if self.number == 0 and not self.fields:
                raise RunError("it has left")
            if self.number == 0:
                return structs.replace(message, **self.fields)
        return message


def leaving(kind, number=2):
    return {"altering": Altering(kind, number, {})}


def replacing(kind, number=2, **fields):
    return {"altering": Altering(kind, number, fields)}
