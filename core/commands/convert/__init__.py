"""`convert`: read, rewrite, type-check, report, write."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from ...errors import CheckError
from ...files.locks import sole_writer
from ...files.overwriting import check_target
from ...options import StrPath
from ...options.combinations import check_combinations
from ...options.combinations.convert import CONVERT
from ...options.config_file import read_config
from ...options.convert import ConvertOptions
from ...options.declaration import known_keys
from ...progress import Progress
from ...report.diff import keyed_listing
from ...report.gates import gate_failures
from ...report.survey import count_casts
from ...targets import Target
from ...targets.check import type_faults
from ..model_folders import FolderResult, find_models, opened
from .inference import convert_inference
from .job import ConvertJob, read_job
from .rewrite import ConvertResult, Rewrite, diff_of, report_of
from .several_models import convert_folder
from .writing import model_companions, write_folder

__all__ = ["ConvertResult", "convert"]


def convert(
    model: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    config: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ConvertResult | FolderResult[ConvertResult]:
    """Rewrites a saved program, and writes it with its weights and reports into `output`.

    `options` are the flags of `ampify convert`, such as `level="O2"` or `dry_run=True`. They win
    over those in the TOML file `config`. A folder of several models gives a FolderResult.
    """
    settings, configured = _with_config({"output": output, "config": config, **options})
    check_combinations(CONVERT, settings, configured=configured)
    files = settings.files
    is_dry, force = files.dry_run, files.force

    def convert_one(models: list[Path], folder: Path | None, name: str | None) -> ConvertResult:
        job = read_job(models, settings, configured, progress or Progress())
        job = replace(job, collection=several.path if several else None)
        return convert_job(job, folder or Path(f"{job.name}_amp"), name)

    def convert_job(job: ConvertJob, folder: Path, name: str | None) -> ConvertResult:
        if not is_dry:
            if name is None:
                stack.enter_context(sole_writer(folder, "-o"))
            check_target(folder, force, job.originals, [job.inputs] if job.inputs else [])
        if job.inputs is None:
            return _converted(job, folder, is_dry)
        from ..inputs import opened_inputs

        with opened_inputs(job.inputs, (job.path, job.main), job.params, name, job.progress) as own:
            return _converted(replace(job, inputs=own), folder, is_dry)

    target = files.output
    with ExitStack() as stack:
        named = [model] if isinstance(model, str | PathLike) else model
        if any(Path(path).suffix.lower() in (".yaml", ".yml") for path in named):
            from .paddlerec import built_job

            job = stack.enter_context(built_job(named, settings, configured, progress))
            return convert_job(job, target or Path(f"{job.name}_amp"), None)
        models = [stack.enter_context(opened(Path(path))) for path in named]
        several = find_models(models[0], originals=True) if len(models) == 1 else None
        if several is None:
            return convert_one(models, target, None)
        several.refuse({"params": files.params, "startup": files.startup})
        target = target or Path(f"{several.path.resolve().name}_amp")
        if not is_dry:
            stack.enter_context(sole_writer(target, "-o"))
        return convert_folder(
            several, target, lambda name, one, to: convert_one([one], to, name), force, is_dry
        )


def _with_config(flags: dict[str, Any]) -> tuple[ConvertOptions, set[str]]:
    """The flags over the config file, and the names of the options that only the file gives."""
    given = known_keys(flags, ConvertOptions.declarations())
    given = {name: value for name, value in given.items() if value is not None}
    configured = read_config(Path(given["config"])) if "config" in given else {}
    return ConvertOptions.of(**configured | given), configured.keys() - given.keys()


def _converted(job: ConvertJob, folder: Path, is_dry: bool) -> ConvertResult:
    before = {} if is_dry else {path: keyed_listing(p) for path, p in job.originals.items()}
    casts_before = sum(map(count_casts, job.mains.values()))
    if job.options.precision.target == "auto":
        from .auto import add_choice, settle

        job, choice = settle(job)
    if exported := job.exported_file:
        from .exports import add_export, check_export

        check_export(job.main, exported)
    rewrite = _rewritten(job)
    rewrite.files |= job.extra_files
    _check_types(rewrite, job.target)
    first = next(iter(rewrite.programs.values()))
    rewrite.notes += job.target.notes(first)
    rewrite.warnings += [*job.warnings, *job.target.warnings(first)]
    if job.candidate:
        add_choice(job, rewrite, choice)
    companions = model_companions(job, rewrite, folder)
    rewrite.warnings += companions.warnings
    if exported:
        add_export(job, rewrite, exported, companions)
    report = report_of(job, rewrite, casts_before)
    report["companions"] = list(companions.carried)
    failures = tuple(gate_failures(report, job.options.gates))
    if failures or is_dry:
        return ConvertResult(report, None, failures, tuple(companions.left_out))
    write_folder(folder, job, rewrite, report, lambda: diff_of(rewrite, before), companions)
    return ConvertResult(report, folder, (), tuple(companions.left_out))


def _rewritten(job: ConvertJob) -> Rewrite:
    if not job.trains:
        return convert_inference(job)
    # Imported on demand, since a small inference model converts in less time than these load.
    if job.options.split.splits:
        from .splitting import convert_split

        return convert_split(job)
    from .training import convert_training

    return convert_training(job)


def _check_types(rewrite: Rewrite, target: Target) -> None:
    for name, program in rewrite.programs.items():
        if faults := type_faults(program, target):
            more = f" (and {len(faults) - 1} more faults)" if len(faults) > 1 else ""
            raise CheckError(
                f"{name} would be ill-typed: {faults[0].describe(program.numbered())}{more}.",
                "Nothing was written. Run `ampify inspect` on the input to see if the fault is its "
                "own; if not, keep that op in float32 with --black-list.",
            )
