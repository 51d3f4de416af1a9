import subprocess
import sys

import pytest

from support.hash_tables import LAYOUTS, assert_same, clicks, converted, one_pass
from support.paths import ROOT

# It may take 160 MB more than it has at the start, for a table of 512 MB.
UNDER_A_CAP = """
import resource, sys
from pathlib import Path
import numpy as np
from ampify.core.tables.hash_shard import HashShard
from support.hash_tables import placement

shard = HashShard(placement(width=256), 0, Path(sys.argv[1]) if sys.argv[1:] else None)
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 160 * 2**20,) * 2)
batches = np.random.default_rng(0).permutation(2**19).reshape(128, -1)
for ids in batches:
    rows = np.repeat(np.float32(ids)[:, None], 256, axis=1)
    shard.write_rows(ids << 40, {"table": rows}, np.ones((len(ids), 1), np.float32))
ids = batches[:, :32].ravel()
print(len(shard), (shard.pull(ids << 40) == ids[:, None]).all())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_table_on_disk_may_be_larger_than_memory(tmp_path):
    def run(*file):
        command = [sys.executable, "-c", UNDER_A_CAP, *file]
        return subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)

    assert run(tmp_path / "rows").stdout.split() == [str(2**19), "True"]
    assert "MemoryError" in run().stderr


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_job_on_disk_ends_as_one_in_memory(layout, tmp_path):
    folder = converted("count", tmp_path / "out", **layout)
    data = clicks(tmp_path / "data.npz", [2**63 + n * n % 11 for n in range(64)])
    assert_same(one_pass(folder, data, table_dir=tmp_path / "rows")[1], one_pass(folder, data)[1])
