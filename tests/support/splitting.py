"""Splitting the fixtures, and training a split with all its roles in this process."""

import numpy as np

from ampify import core
from ampify.core.checkpoint.lineage import ORIGIN
from ampify.core.checkpoint.run_folder import open_checkpoint
from ampify.core.options.train import TrainOptions
from ampify.core.progress import Progress
from ampify.core.training.hosts.host import OneProcess
from ampify.core.training.launch import launch

from .paths import ROOT, SAMPLES, SUFFIX, training_programs

AWKWARD = ROOT / "tests" / "fixtures" / "split"
DATA, INIT = SAMPLES / "ctr" / "data.npz", SAMPLES / "ctr" / "init.npz"


def programs(name, format):
    if (AWKWARD / name).exists():
        return [AWKWARD / name / format / (stem + SUFFIX[format]) for stem in ("main", "startup")]
    return training_programs(name, format)


def split(name, format, output, **options):
    """Blocks are small, so that the dense parameters are sliced. Returns the report."""
    main, startup = programs(name, format)
    settings = {"servers": 2, "trainers": 2, "min_block_size": 64, "level": "O0"} | options
    return core.convert(main, output, startup=startup, **settings).report


def laid_out(name, format, folder, servers, trainers, mode="sync", **options):
    """With no servers, for one process."""
    if servers:
        split(name, format, folder, servers=servers, trainers=trainers, mode=mode, **options)
    else:
        main, startup = programs(name, format)
        core.convert(main, folder, startup=startup, **{"level": "O0", **options})
    return folder


def train_here(folder, host=None, **options):
    """The result, and the saved parameters."""
    saved = folder.with_suffix(".npz")
    settings = {"data": str(DATA), "batch_size": 32, "steps": 20, "save": saved} | options
    if settings.get("resume"):
        settings.pop("init", None)  # a job's runs share their options, and this one is the first's
    return launch(folder, TrainOptions.of(**settings), Progress(), host or OneProcess()), load(
        saved
    )


def load(path):
    """Without the file's record of where it came from."""
    with np.load(path) as arrays:
        return {name: arrays[name] for name in arrays if name != ORIGIN}


def latest_checkpoint(run):
    return open_checkpoint(run, ())[1]


def distance(first, second):
    return float(np.sqrt(sum(np.square(first[name] - second[name]).sum() for name in second)))


def equal(first, second):
    return first.keys() == second.keys() and distance(first, second) == 0
