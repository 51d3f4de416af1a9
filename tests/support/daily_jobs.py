"""The `ads` sample as a daily job, in each kind of layout."""

from ampify import core
from ampify.core.checkpoint.run_folder import RunFolder

from .paths import SAMPLES, SUFFIX
from .splitting import train_here

ADS = SAMPLES / "ads"
DAY1, DAY2, HELD_OUT = (str(ADS / name) for name in ("day1", "day2", "held_out"))
# Each with the format that it is tried in.
JOBS = {
    "one process": ("desc", {}),
    "hashed": ("pir", {"hash_tables": "user*,ad*", "table_optimizer": "adagrad"}),
    "sync": ("pir", {"servers": 2, "trainers": 2, "level": "O2"}),
    "async": ("desc", {"servers": 1, "trainers": 1, "mode": "async"}),
    "cache": ("desc", {"servers": 2, "trainers": 1, "cache_rows": 50, "hash_tables": "user*"}),
    "stages": ("pir", {"servers": 1, "trainers": 1, "heter": True}),
    "parties": ("desc", {"party": ["shop=user,ad", "publisher=site,dense,click"]}),
    "federated": (
        "desc",
        {"servers": 1, "trainers": 2, "mode": "federated", "k_steps": 2, "private": "fc2*"},
    ),
}


def ads_job(name, folder, **options):
    format, layout = JOBS[name]
    main, startup = (ADS / format / (stem + SUFFIX[format]) for stem in ("main", "startup"))
    core.convert(main, folder, startup=startup, **{"level": "O0"} | layout | options)
    return folder


def run_day(folder, data, run, **options):
    """Goes on from `run` if that has a checkpoint. Returns the result and the saved parameters."""
    resumes = RunFolder(run).exists() and "resume_from" not in options
    settings = {"steps": None, "batch_size": 128, "resume": resumes} | options
    return train_here(folder, data=data, checkpoint=run, **settings)


def flipped(folder, day=DAY2):
    """A day whose labels came the wrong way round."""
    lines = [
        line for part in sorted((ADS / day).glob("part*")) for line in part.read_text().splitlines()
    ]
    (path := folder / "flipped.txt").write_text(
        "".join(f"click:{1 - int(line[6])}{line[7:]}\n" for line in lines)
    )
    return str(path)


def history(run):
    return [(entry["step"], entry["status"]) for entry in core.inspect(run).report["checkpoints"]]


def served_bytes(folder, params, output):
    core.export(folder, params, output, force=True)
    return (output / "inference.pdiparams").read_bytes()
