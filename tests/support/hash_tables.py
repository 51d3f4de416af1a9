"""Hash tables in the fixtures, and data with 64-bit keys for them."""

import numpy as np
from msgspec import structs

from ampify import core
from ampify.core.partition.hashed.spec import Hashing, Initialiser
from ampify.core.partition.placement import Placement, Shard

from .paths import ROOT
from .splitting import DATA, INIT, load, programs, train_here

FIXTURES = ROOT / "tests" / "fixtures" / "tables"
TABLE = "embedding.weight"
ONE_PROCESS, SPLIT = {}, {"servers": 3, "trainers": 1}
LAYOUTS = {"one-process": ONE_PROCESS, "split": SPLIT}

# The key of each id of the CTR sample. Half of them are negative as int64.
KEY_OF = np.random.default_rng(0).integers(0, 2**64, 1000, np.uint64)
KEY_OF[:4] = 2**64 - 1, 2**63, 2**63 - 1, 0


def converted(name, output, format="desc", **options):
    if (FIXTURES / name).exists():
        main, startup = (FIXTURES / name / "desc" / f"{n}.pdmodel" for n in ("main", "startup"))
    else:
        main, startup = programs(name, format)
    core.convert(main, output, startup=startup, **{"level": "O0"} | options)
    return output


def saved(path, **arrays):
    np.savez(path, **arrays)
    return path


def keyed_ctr(folder):
    """The CTR sample's data and starting weights, with keys in place of its ids."""
    data, init = load(DATA), load(INIT)
    return (
        saved(folder / "keyed_data.npz", **data | {"ids": KEY_OF[data["ids"]]}),
        saved(folder / "keyed_init.npz", **init | {f"{TABLE}.keys": KEY_OF}),
    )


def clicks(path, ids, click=None, **more):
    """Data for the fixtures that are built with sparse_embedding."""
    ids = np.asarray(ids, np.uint64).reshape(-1, 1)
    click = np.arange(len(ids)) % 2 if click is None else click
    return saved(path, ids=ids, click=np.float32(click).reshape(-1, 1), **more)


def one_pass(folder, data, batch_size=4, **options):
    return train_here(folder, data=data, batch_size=batch_size, **{"steps": None} | options)


def rows_by_key(arrays, table="table"):
    return dict(zip(arrays[f"{table}.keys"].tolist(), arrays[table], strict=True))


def assert_same(got, expected, atol=0):
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        if name.endswith(".keys") or not atol:
            np.testing.assert_array_equal(got[name], array, err_msg=name)
        else:
            np.testing.assert_allclose(got[name], array, rtol=0, atol=atol, err_msg=name)


def placement(width=3, **changes):
    """A table in one process, without optimizer state."""
    hashing = Hashing(initialiser=Initialiser("uniform", (-1.0, 1.0)), fills=())
    table = Placement("table", (64, width), "float32", True, (), (Shard(0, 0, 64),), hashing)
    return structs.replace(table, **changes)
