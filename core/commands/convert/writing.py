"""Writes the folder of a conversion: programs, weights, companions and reports."""

import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ...errors import InputError
from ...files.output import staged
from ...files.overwriting import check_replaceable
from ...formats.companions import Companions, find_companions
from ...formats.folders import CLUSTER_NAME, is_split
from ...formats.programs import looks_like_program, program_pieces, read_program
from ...ir.model import FEATURE_SCOPE
from ...options.config_file import CONFIG_NAME, config_text
from ...report.document import REPORT_NAME, json_text, written_files
from ...report.page import PAGE_NAME, render_page
from ...report.schema import Report
from .job import ConvertJob
from .rewrite import Rewrite

_BUFFER_BYTES = 2**23
_DIFF_NAME = "report.diff"
_REPORTS = (REPORT_NAME, PAGE_NAME, _DIFF_NAME, CONFIG_NAME)


def model_companions(job: ConvertJob, rewrite: Rewrite, target: Path) -> Companions:
    folder = job.path.parent
    ours = (folder / name for name in _own_files(rewrite))
    return find_companions(folder, [*ours, *job.originals, *rewrite.read, target], rewrite.trains)


def to_copy(companions: Companions, target: Path, earlier: Collection[str]) -> dict[str, Path]:
    """One that the user has put into the output already stays theirs."""
    return {
        name: path
        for name, path in companions.carried.items()
        if name in earlier or not (target / name).is_file()
    }


def _own_files(rewrite: Rewrite) -> list[str]:
    return [*rewrite.programs, *rewrite.streamed, *rewrite.files, *_REPORTS]


def earlier_files(target: Path, ours: Collection[str]) -> set[str]:
    """What an earlier conversion wrote into `target`, where this one will write `ours`.

    Its report lists them. If that is gone, a plan or a program shows whose the folder is.
    """
    if (listed := written_files(target)) or not target.is_dir():
        return listed
    from ...partition.split_folder import read_split

    present = {name for name in (*ours, *_REPORTS) if (target / name).is_file()}
    with suppress(InputError):
        if is_split(target):
            split = read_split(target)
            return {CLUSTER_NAME, *split.programs, *split.configs(), *present}
        programs = (target / name for name in present if looks_like_program(target / name))
        ops = (op for path in programs for op in read_program(path).walk())
        if any(op.added and op.scope != FEATURE_SCOPE for op in ops):
            return present
    return set()


def write_folder(
    target: Path,
    job: ConvertJob,
    rewrite: Rewrite,
    report: Report,
    diff_of: Callable[[], str],
    companions: Companions,
) -> None:
    ours = _own_files(rewrite)
    if clashes := [name for name, count in Counter(ours).items() if count > 1]:
        cause = f"the output would hold two files named {clashes[0]}."
        raise InputError(cause, "Rename that one of the input's files.")
    earlier = earlier_files(target, [*ours, *companions.carried])
    copied = to_copy(companions, target, earlier)
    report["files"] = sorted([*ours, *copied])
    read = [*job.originals, *rewrite.read, *copied.values()]
    check_replaceable(target, report["files"], earlier, read)

    # A long program reaches the disk while its reports are made.
    with staged(target, earlier) as stage, ThreadPoolExecutor(1) as disk:
        writes = [
            disk.submit(_write_pieces, stage.path(name), program_pieces(program))
            for name, program in rewrite.programs.items()
        ]
        for name, data in rewrite.files.items():
            stage.path(name).write_bytes(data)
        stage.path(_DIFF_NAME).write_bytes(_encoded(diff := diff_of()))
        stage.path(CONFIG_NAME).write_bytes(_config(job, report))
        stage.path(REPORT_NAME).write_bytes(_encoded(json_text(report)))
        stage.path(PAGE_NAME).write_bytes(_encoded(render_page(report, diff)))
        if rewrite.stream:
            rewrite.stream(stage)
        for name, path in copied.items():
            shutil.copyfile(path, stage.path(name))
        for write in writes:
            write.result()


def _write_pieces(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    with path.open("wb", _BUFFER_BYTES) as file:
        file.writelines(pieces)


def _config(job: ConvertJob, report: Report) -> bytes:
    """Other paths belong to this machine, and stay out of the file."""
    paths = {"params": job.params, "startup": job.startup[0] if job.startup else None}
    folder = job.path.parent.resolve()
    beside = {k: path.name for k, path in paths.items() if path and path.parent.resolve() == folder}
    return _encoded(config_text(beside | report["options"]))


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
