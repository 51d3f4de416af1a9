"""`convert config.yaml`: builds a PaddleRec job's programs, which are then converted as any are."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from ...errors import InputError
from ...execution.child import run_in_child
from ...files.temporary import native_folder
from ...options import StrPath
from ...options.convert import ConvertOptions
from ...paddlerec.building import build_job
from ...paddlerec.config import RECORD_NAME, read_job_config
from ...progress import Progress
from .job import ConvertJob, read_job

# The folder of the output that keeps the programs as they were built, for `verify`.
_ORIGINAL = "original"
_UNUSED = {
    "runner.use_out_vec": "give that table's starting rows to `ampify train --init`",
    "runner.use_fleet": "--servers and --trainers split the job",
}


@contextmanager
def built_job(
    models: Sequence[StrPath],
    options: ConvertOptions,
    configured: Collection[str],
    progress: Progress | None,
) -> Iterator[ConvertJob]:
    """As `read_job`, of programs that last as long as the context does."""
    path, progress = Path(models[0]), progress or Progress()
    if len(models) > 1:
        raise InputError("a PaddleRec config is converted alone.", "Name just that file.")
    config = read_job_config(path)
    if not (config.folder / "static_model.py").is_file():
        remedy = "Give the config of a job that has a StaticModel, or a saved program."
        raise InputError(f"there is no static_model.py beside {path}.", remedy)
    if options.files.startup and "startup" not in configured:
        cause = f"--startup is for a saved program, and {path} builds its own."
        raise InputError(cause, "Leave the option out.")
    rate, schedule = options.update.learning_rate, options.update.lr_schedule
    with native_folder() as scratch:
        with progress.task("Building the model"):
            built = run_in_child(build_job, config, scratch, rate, schedule)
        files = replace(options.files, startup=built.startup)
        schedule = built.lr_schedule
        # A piecewise schedule names every rate itself.
        rate = None if "piecewise" in (schedule or "") else built.learning_rate
        update = replace(options.update, learning_rate=rate, lr_schedule=schedule)
        job = read_job(
            [built.main], replace(options, files=files, update=update), configured, progress
        )
        kept = {f"{_ORIGINAL}/{p.name}": p.read_bytes() for p in (built.main, built.startup)}
        kept[RECORD_NAME] = msgspec.json.format(msgspec.json.encode(built.record)) + b"\n"
        unused = [
            f"{key} of {path} has no effect here: {instead}"
            for key, instead in _UNUSED.items()
            if config.settings.get(key)
        ]
        yield replace(job, config=config.path, extra_files=kept, warnings=job.warnings + unused)
