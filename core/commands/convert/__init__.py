"""`convert`: read, rewrite, type-check, report, write."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from ...analysis.graph import is_training
from ...config import FILE_KEYS, read_config
from ...errors import CheckError, InputError
from ...formats.folders import model_name
from ...formats.output import check_target
from ...options import ConvertOptions, StrPath
from ...progress import Progress
from ...report.diff import keyed_listing
from ...report.gates import gate_failures
from ...report.schema import Report
from ...report.survey import count_casts
from ...targets import GPU, Target
from ...targets.check import type_faults
from ...validation import known_keys
from .inference import convert_inference
from .job import Job, read_job
from .reporting import diff_of, report_of
from .rewrite import Rewrite
from .writing import write_folder


@dataclass(frozen=True)
class ConvertResult:
    """`report` is what report.json holds. `output` is None after a dry run or a failed gate."""

    report: Report
    output: Path | None
    failures: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.failures


def convert(
    model: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    config: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ConvertResult:
    """Rewrites a saved program, and writes it with its weights and reports into `output`.

    `options` are the flags of `ampify convert`, such as `level="O2"` or `dry_run=True`. They win
    over those in the TOML file `config`.
    """
    given = known_keys(ConvertOptions, {"output": output, **options}, also=FILE_KEYS)
    given = {key: value for key, value in given.items() if value is not None}
    configured = read_config(Path(config)) if config else {}
    models = [model] if isinstance(model, str | PathLike) else model
    job = read_job([Path(path) for path in models], configured, given, progress or Progress())
    settings = configured | given
    folder = Path(settings.get("output") or f"{model_name(job.path)}_amp")
    is_dry = bool(settings.get("dry_run"))
    if not is_dry:
        check_target(folder, bool(settings.get("force")), job.originals)

    before = {} if is_dry else {path: keyed_listing(p) for path, p in job.originals.items()}
    casts_before = sum(map(count_casts, job.mains.values()))
    rewrite = _rewritten(job)
    _check_types(rewrite, job.target)
    first = next(iter(rewrite.programs.values()))
    rewrite.notes += job.target.notes(first)
    rewrite.warnings += job.target.warnings(first)
    report = report_of(job, rewrite, casts_before)
    failures = tuple(gate_failures(report, job.options))
    if failures or is_dry:
        return ConvertResult(report, None, failures)
    write_folder(folder, job, rewrite, report, diff_of(rewrite, before))
    return ConvertResult(report, folder, ())


def _rewritten(job: Job) -> Rewrite:
    if not is_training(job.main):
        job.target.refuse(job.main, job.options)
        return convert_inference(job)
    if job.target is not GPU:
        raise InputError(
            f"--target {job.target.name} is for inference models, and {job.path} trains.",
            "Leave --target out, or give the model that was saved for inference.",
        )
    # Imported on demand, since a small inference model converts in less time than these load.
    if job.options.servers:
        from .split import convert_split

        return convert_split(job)
    from .training import convert_training

    return convert_training(job)


def _check_types(rewrite: Rewrite, target: Target) -> None:
    for name, program in rewrite.programs.items():
        if faults := type_faults(program, target):
            more = f" (and {len(faults) - 1} more faults)" if faults[1:] else ""
            raise CheckError(
                f"{name} would be ill-typed: {faults[0].describe(program.numbered())}{more}.",
                "Nothing was written. Run `ampify inspect` on the input to see if the fault is its "
                "own; if not, keep that op in float32 with --black-list.",
            )
