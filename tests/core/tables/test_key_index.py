import numpy as np
import pytest

from ampify.core.partition.placement import Shard
from ampify.core.tables.key_index import KeyIndex
from ampify.core.tables.table import table_of

from support.hash_tables import placement

PATTERNS = {
    "random": np.random.default_rng(0).integers(-(2**63), 2**63, 6000),
    "consecutive": np.arange(-3000, 3000),
    "high bits": np.arange(-3000, 3000) << 48,
    "multiples": np.arange(6000) * 3000,
}


@pytest.mark.parametrize("keys", PATTERNS.values(), ids=PATTERNS)
def test_it_holds_what_a_set_would(keys):
    random, index, held = np.random.default_rng(0), KeyIndex(), set()
    for turn in range(30):
        some = random.choice(keys, random.integers(0, 900), replace=False)
        slots = index.find(some)
        assert (slots >= 0).tolist() == [key in held for key in some.tolist()]
        assert index.keys(slots[slots >= 0]).tolist() == some[slots >= 0].tolist()
        if turn % 3 == 2:
            index.remove(slots[slots >= 0])
            held -= set(some.tolist())
        else:
            index.add(some[slots < 0])
            held |= set(some.tolist())
        assert sorted(index.keys().tolist()) == sorted(held)


@pytest.mark.parametrize("servers", [2, 3])
@pytest.mark.parametrize("keys", PATTERNS.values(), ids=PATTERNS)
def test_keys_spread_evenly_over_the_servers(keys, servers):
    table = placement(shards=tuple(Shard(n, n, 64, servers) for n in range(servers)))
    counts = [len(route.places) for route in table_of(table).routes(keys)]
    assert counts == pytest.approx([len(keys) / servers] * servers, rel=0.07)
