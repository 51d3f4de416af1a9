"""Seeded random programs, cut at random places, against one process."""

import os
import subprocess
import sys
from random import Random

import numpy as np
import pytest

from ampify.core.errors import InputError
from ampify.core.formats.programs import read_program
from ampify.core.ir.ports import is_gradient

from support.cutting import error_of_cut, plan_of
from support.paths import ROOT, SUFFIX

COUNT = int(os.environ.get("AMPIFY_RANDOM_CUTS", "6"))
FEEDS = ["ids0", "ids1", "dense0", "dense1", "label"]


@pytest.fixture(scope="module")
def saved(format, tmp_path_factory):
    folder, random = tmp_path_factory.mktemp(format), np.random.default_rng(0)
    environment = os.environ | {"FLAGS_enable_pir_api": str(int(format == "pir"))}
    command = [sys.executable, "-m", "support.random_programs", folder, str(COUNT)]
    subprocess.run(command, cwd=ROOT / "tests", env=environment, check=True)
    arrays = {name: random.integers(30, size=(110, 2)) for name in FEEDS[:2]}
    arrays |= {name: random.normal(size=(110, 3)) for name in FEEDS[2:4]}
    np.savez(folder / "data.npz", label=random.normal(size=(110, 1)), **arrays)
    return lambda seed: [folder / str(seed) / (n + SUFFIX[format]) for n in ("main", "startup")]


def error(files, folder, random, **options):
    data, parts = files[0].parents[1] / "data.npz", random.randint(1, 4)
    return error_of_cut(*files, folder, data, 5, 11, micro_batches=parts, **options)


def regions(main, random):
    """Any op in any stage, so that tensors also skip stages and flow back."""
    ops = list(read_program(main).numbered())
    forward = ops[: next(n for n, op in enumerate(ops) if is_gradient(op))]
    last = max(n for n, op in enumerate(forward) if op.kind == "embedding")
    free = [n for n, op in enumerate(forward) if n > last and not op.kind.startswith("full")]
    stages = random.randint(2, 4)
    chosen = random.sample(free, 2 * stages)
    return stages, [{"ops": str(op), "stage": n % stages} for n, op in enumerate(chosen)]


@pytest.mark.parametrize("seed", range(COUNT))
def test_stages_equal_one_process(seed, saved, format, tmp_path):
    random, options = Random(seed), {}
    if format == "pir" or seed % 3 == 2:
        stages, options["region"] = regions(saved(seed)[0], random)
        if format == "pir":
            # Trainers' gradients are averaged, which for a summed loss is not the joined batch's.
            first = 1 if seed % 3 == 1 else random.randint(1, 2)
            options["stage_workers"] = [first, *(random.randint(1, 2) for _ in range(1, stages))]
    assert error(saved(seed), tmp_path, random, servers=2, heter=True, **options) < 1e-4
    assert plan_of(tmp_path / "cut")["crossings"]


@pytest.mark.parametrize("seed", range(COUNT))
def test_parties_equal_one_process(seed, saved, tmp_path):
    random = Random(seed)
    feeds, count = random.sample(FEEDS, len(FEEDS)), random.randint(2, 4)
    parties = {f"p{n}": ",".join(feeds[n::count]) for n in range(count)}
    try:
        assert error(saved(seed), tmp_path, random, party=parties) < 1e-4
    except InputError as refusal:
        name = refusal.cause.partition("two parties would read one parameter: ")[2].split()[0]
        ops = [op for op in read_program(saved(seed)[0]).walk() if op.kind in ("matmul", "add")]
        assert sum(name in [value.name for value in op.operands()] for op in ops) > 1
