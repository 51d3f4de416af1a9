"""`convert`: read, rewrite, type-check, report, write."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from ..config import CONFIG_NAME, FILE_KEYS, config_text, options_table, read_config
from ..errors import CheckError, InputError
from ..formats import output as folders
from ..formats.folders import load_program, model_name, side_files
from ..formats.programs import read_bounded, read_program, serialise_program
from ..ir.check import type_faults
from ..ir.model import Program
from ..options import SPLIT_OPTIONS, TRAINING_OPTIONS, ConvertOptions, known_keys
from ..progress import Progress
from ..report.diff import Listing, keyed_listing, unified_diff
from ..report.document import REPORT_NAME, SCHEMA_VERSION, json_text, written_files
from ..report.gates import gate_failures
from ..report.page import PAGE_NAME, render_page
from ..report.survey import Json, count_casts, describe
from ..training.anatomy import is_training
from .convert_inference import convert_inference
from .rewrite import Job, Rewrite

StrPath = str | PathLike[str]

_DIFF_NAME = "report.diff"
_SIDE_FILE_BYTES = 2**26


@dataclass(frozen=True)
class ConvertResult:
    """`report` is what report.json holds. `output` is None after a dry run or a failed gate."""

    report: Json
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
    job = _job([Path(path) for path in models], configured, given, progress or Progress())
    settings = configured | given
    target = Path(settings.get("output") or f"{model_name(job.path)}_amp")
    originals = {**job.mains, **dict([job.startup] if job.startup else [])}
    is_dry = bool(settings.get("dry_run"))
    if not is_dry:
        folders.check_target(target, bool(settings.get("force")), [*originals])

    before = {path: keyed_listing(program) for path, program in originals.items()}
    casts_before = count_casts(job.main)
    rewrite = _rewritten(job)
    _check_types(rewrite)
    diff = _diff(rewrite, before)
    report = _report(job, rewrite, casts_before)
    failures = tuple(gate_failures(report, job.options))
    if failures or is_dry:
        return ConvertResult(report, None, failures)
    _write(target, job, rewrite, report, diff, [*originals])
    return ConvertResult(report, target, ())


def _job(
    models: list[Path], configured: dict[str, Any], given: dict[str, Any], progress: Progress
) -> Job:
    settings = configured | given
    options = ConvertOptions(**{k: v for k, v in settings.items() if k not in FILE_KEYS})
    mains = dict(map(load_program, models))
    _check_usage(options, settings, len(models), len(mains))

    def path(key: str) -> Path | None:
        # A config file is kept with its model, and names that model's other files.
        is_configured = key in ("params", "startup") and key not in given
        folder = next(iter(mains)).parent if is_configured else Path()
        return folder / settings[key] if key in settings else None

    startup = path("startup")
    return Job(
        mains,
        (startup, read_program(startup)) if startup else None,
        path("params"),
        path("inputs"),
        settings.get("tolerance"),
        options.resolved(),
        progress,
    )


def _changed(options: ConvertOptions, names: Sequence[str]) -> list[str]:
    """The flags among `names` that are not at their defaults."""
    defaults = ConvertOptions()
    changed = (name for name in names if getattr(options, name) != getattr(defaults, name))
    return [f"--{name.replace('_', '-')}" for name in changed]


def _check_usage(options: ConvertOptions, settings: dict[str, Any], named: int, found: int) -> None:
    if not found or found < named:
        raise InputError("each MODEL must be another program.", "Name each program once.")
    if not options.servers and (flags := _changed(options, SPLIT_OPTIONS)):
        raise InputError(f"{flags[0]} needs --servers.", "Say how many servers to split between.")
    if not options.servers and found > 1:
        remedy = "Convert them one at a time, or add --servers to give them one set of servers."
        raise InputError("several programs are converted together only in a split.", remedy)
    if "tolerance" in settings:
        if "inputs" not in settings:
            raise InputError(
                "--tolerance needs --inputs.", "Give the data to measure the error on."
            )
        if not 0 < settings["tolerance"] < float("inf"):
            cause = f"{settings['tolerance']!r} is not a valid tolerance."
            raise InputError(cause, "Give a number above 0, such as 1e-2.")


def _rewritten(job: Job) -> Rewrite:
    if job.options.runtime == "fleet" and is_training(job.main):
        from .convert_fleet import convert_fleet

        return convert_fleet(job)
    if job.options.servers and is_training(job.main):
        from .convert_split import convert_split

        return convert_split(job)
    if is_training(job.main):
        from .convert_training import convert_training

        return convert_training(job)
    if job.options.servers or job.startup:
        flag = "--servers" if job.options.servers else "--startup"
        raise InputError(
            f"{job.path} has no gradient or optimizer ops, so {flag} does not apply to it.",
            "Give the main program that was saved after the optimizer's minimize().",
        )
    rewrite = convert_inference(job)
    unused = [name for name in TRAINING_OPTIONS if name != "loss_scaling"]
    if flags := _changed(job.options, unused):
        rewrite.warnings.append(f"{', '.join(flags)}: ignored, since this program does not train")
    return rewrite


def _check_types(rewrite: Rewrite) -> None:
    for name, program in rewrite.programs.items():
        if faults := type_faults(program):
            more = f" (and {len(faults) - 1} more faults)" if faults[1:] else ""
            raise CheckError(
                f"{name} would be ill-typed: {faults[0].describe(program.numbered())}{more}.",
                "Nothing was written. Run `ampify inspect` on the input to see if the fault is its "
                "own; if not, keep that op in float32 with --black-list.",
            )


def _diff(rewrite: Rewrite, before: dict[Path, Listing]) -> str:
    by_name = {path.name: listing for path, listing in before.items()}
    parts = []
    for name, program in rewrite.programs.items():
        old = before[rewrite.origins[name]] if name in rewrite.origins else by_name.get(name, [])
        parts.append(unified_diff(name, old, keyed_listing(program)))
    return "".join(parts)


def _report(job: Job, rewrite: Rewrite, casts_before: int) -> Json:
    name, program = next(iter(rewrite.programs.items()))
    survey = describe(program, rewrite.reasons)
    bytes_before, bytes_after = rewrite.weight_bytes or (None, None)
    precisions = Counter(op["precision"] for op in survey["ops"] if op["precision"])
    return {
        "schema_version": SCHEMA_VERSION,
        "model": model_name(job.path),
        "program": name,
        "options": options_table(rewrite.options, rewrite.trains),
        "totals": {
            "ops": len(survey["ops"]),
            "ops_by_precision": dict(sorted(precisions.items())),
            "casts_before": casts_before,
            "casts_after": len(survey["casts"]),
            "weight_bytes_before": bytes_before,
            "weight_bytes_after": bytes_after,
        },
        "notes": rewrite.notes,
        "warnings": rewrite.warnings,
        "files": [],
        **rewrite.sections,
        **survey,
    }


def _config(job: Job, report: Json) -> bytes:
    """Other paths belong to this machine, and stay out of the file."""
    paths = {"params": job.params, "startup": job.startup[0] if job.startup else None}
    folder = job.path.parent.resolve()
    beside = {k: path.name for k, path in paths.items() if path and path.parent.resolve() == folder}
    return _encoded(config_text(beside | report["options"]))


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _write(
    target: Path, job: Job, rewrite: Rewrite, report: Json, diff: str, programs: list[Path]
) -> None:
    ours = [*rewrite.programs, *rewrite.streamed, *rewrite.files]
    ours += [REPORT_NAME, PAGE_NAME, _DIFF_NAME, CONFIG_NAME]
    if clashes := [name for name, count in Counter(ours).items() if count > 1]:
        cause = f"the output would hold two files named {clashes[0]}."
        raise InputError(cause, "Rename that one of the input's files.")
    sides = [path for path in side_files(job.path) if path.name not in ours]
    report["files"] = sorted([*ours, *(path.name for path in sides)])
    read, earlier = [*programs, *rewrite.read, *sides], written_files(target)
    folders.check_replaceable(target, report["files"], earlier, read)

    files = {path.name: read_bounded(path, _SIDE_FILE_BYTES) for path in sides} | rewrite.files
    files |= {name: serialise_program(program) for name, program in rewrite.programs.items()}
    files[_DIFF_NAME] = _encoded(diff)
    files[CONFIG_NAME] = _config(job, report)
    files[REPORT_NAME] = _encoded(json_text(report))
    files[PAGE_NAME] = _encoded(render_page(report, diff))
    with folders.staged(target, earlier) as stage:
        if rewrite.stream:
            rewrite.stream(stage)
        for name, data in files.items():
            stage.path(name).write_bytes(data)
