"""Writes the folder of a conversion: programs, weights, side files and reports."""

from collections import Counter
from pathlib import Path

from ...config import CONFIG_NAME, config_text
from ...errors import InputError
from ...formats.files import read_bounded
from ...formats.folders import side_files
from ...formats.output import check_replaceable, staged
from ...formats.programs import serialise_program
from ...report.document import REPORT_NAME, json_text, written_files
from ...report.page import PAGE_NAME, render_page
from ...report.schema import Report
from .job import Job
from .rewrite import Rewrite

_DIFF_NAME = "report.diff"
_SIDE_FILE_BYTES = 2**26


def write_folder(target: Path, job: Job, rewrite: Rewrite, report: Report, diff: str) -> None:
    ours = [*rewrite.programs, *rewrite.streamed, *rewrite.files]
    ours += [REPORT_NAME, PAGE_NAME, _DIFF_NAME, CONFIG_NAME]
    if clashes := [name for name, count in Counter(ours).items() if count > 1]:
        cause = f"the output would hold two files named {clashes[0]}."
        raise InputError(cause, "Rename that one of the input's files.")
    sides = [path for path in side_files(job.path) if path.name not in ours]
    report["files"] = sorted([*ours, *(path.name for path in sides)])
    read, earlier = [*job.originals, *rewrite.read, *sides], written_files(target)
    check_replaceable(target, report["files"], earlier, read)

    files = {path.name: read_bounded(path, _SIDE_FILE_BYTES) for path in sides} | rewrite.files
    files |= {name: serialise_program(program) for name, program in rewrite.programs.items()}
    files[_DIFF_NAME] = _encoded(diff)
    files[CONFIG_NAME] = _config(job, report)
    files[REPORT_NAME] = _encoded(json_text(report))
    files[PAGE_NAME] = _encoded(render_page(report, diff))
    with staged(target, earlier) as stage:
        if rewrite.stream:
            rewrite.stream(stage)
        for name, data in files.items():
            stage.path(name).write_bytes(data)


def _config(job: Job, report: Report) -> bytes:
    """Other paths belong to this machine, and stay out of the file."""
    paths = {"params": job.params, "startup": job.startup[0] if job.startup else None}
    folder = job.path.parent.resolve()
    beside = {k: path.name for k, path in paths.items() if path and path.parent.resolve() == folder}
    return _encoded(config_text(beside | report["options"]))


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
