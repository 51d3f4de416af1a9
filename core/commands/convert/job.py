"""What a conversion is given: its programs and its options, read and checked."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...analysis.graph import is_training
from ...analysis.program_files import find_startup, load_main
from ...errors import InputError
from ...formats.folders import model_name
from ...formats.programs import read_program
from ...ir.model import Program, Value
from ...options.combinations import InputKind, check_combinations
from ...options.combinations.convert import CONVERT
from ...options.convert import ConvertOptions
from ...progress import Progress
from ...targets import Target, target_named
from ...targets.auto import Candidate


@dataclass(frozen=True)
class ConvertJob:
    """The programs are the conversion's own, to rewrite in place. `options` are resolved."""

    mains: dict[Path, Program]
    startup: tuple[Path, Program] | None
    params: Path | None
    inputs: Path | None
    options: ConvertOptions
    progress: Progress
    # About options in the config file that have no effect on these programs.
    warnings: list[str]
    trains: bool
    # The folder of several models that this one is in.
    collection: Path | None = None
    # What --target auto has settled on. The options are then those of that conversion.
    candidate: Candidate | None = None
    # Of programs that were built from a PaddleRec config: its path, and what the output keeps.
    config: Path | None = None
    extra_files: dict[str, bytes] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.config.parent.name if self.config else model_name(self.path)

    @property
    def path(self) -> Path:
        return next(iter(self.mains))

    @property
    def target(self) -> Target:
        return target_named(self.options.precision.target)

    @property
    def exported_file(self) -> str | None:
        """The runtime's own file, if the output has one beside Paddle's."""
        if self.candidate:
            return self.candidate.exported_file
        return None if self.options.precision.no_params else self.target.exported_file(self.main)

    @property
    def originals(self) -> dict[Path, Program]:
        return self.mains | dict([self.startup] if self.startup else [])

    @property
    def main(self) -> Program:
        return self.mains[self.path]


def read_job(
    models: list[Path], options: ConvertOptions, configured: Collection[str], progress: Progress
) -> ConvertJob:
    """`configured` names the options that came from a config file, and not from a flag."""
    mains = dict(map(load_main, models))
    _check_count(len(models), len(mains), options.split.splits)
    path, main = next(iter(mains.items()))
    kinds: list[InputKind] = ["training" if is_training(main) else "inference"]
    if len(mains) > 1:
        kinds.append("several programs")
    looks = "training" in kinds and path.parent == models[0] and not options.files.startup
    if found := find_startup(path, main) if looks else None:
        options = replace(options, files=replace(options.files, startup=found[0]))
    warnings = check_combinations(CONVERT, options, path, kinds, configured)
    options = _with_fingerprint(options, mains, configured)

    def located(name: str, file: Path | None) -> Path | None:
        # A config file is kept with its model, and names that model's other files.
        return path.parent / file if file and name in configured else file

    named = None if found else located("startup", options.files.startup)
    return ConvertJob(
        mains,
        (named, read_program(named)) if named else found,
        located("params", options.files.params),
        options.calibration.inputs,
        options.resolved(),
        progress,
        warnings,
        trains="training" in kinds,
    )


def _with_fingerprint(
    options: ConvertOptions, mains: dict[Path, Program], configured: Collection[str]
) -> ConvertOptions:
    """Refuses regions that number the ops of another program."""
    has_numbers = any(region.ops for region in options.precision.region)
    if not (has_numbers or options.calibration.inputs):  # a search adds such regions
        return options
    recorded, own = options.files.fingerprint, _fingerprint(mains.values())
    is_about_other_regions = "fingerprint" in configured and "region" not in configured
    if has_numbers and recorded not in (None, own) and not is_about_other_regions:
        raise InputError(
            f"the regions of {options.files.config or 'these options'} give ops by number, and "
            f"were written for another program than {next(iter(mains))}.",
            "Take those regions out, and give --inputs to find them again. If `ampify inspect "
            "--ops` shows that the numbers still hold, delete the file's `fingerprint` line.",
        )
    return replace(options, files=replace(options.files, fingerprint=own))


def _fingerprint(programs: Iterable[Program]) -> str:
    """Of the ops, what each reads, and the weights' shapes. Names and values play no part."""
    import hashlib

    digest = hashlib.sha256()
    for program in programs:
        numbers = program.numbered()
        for op in numbers:
            operands = [_before_casts(v) for port in sorted(op.inputs) for v in op.inputs[port]]
            sources = [numbers.get(v.producer) if v.producer else v.shape for v in operands]
            digest.update(f"{op.type} {sources}\n".encode(errors="backslashreplace"))
    return digest.hexdigest()[:16]


def _before_casts(value: Value) -> Value:
    while (op := value.producer) and op.added and (operands := op.operands()):
        value = operands[0]
    return value


def _check_count(named: int, found: int, is_split: bool) -> None:
    if not found or found < named:
        raise InputError("each MODEL must be another program.", "Name each program once.")
    if found > 1 and not is_split:
        remedy = "Give the folder that holds their folders, or add --servers to share one split."
        raise InputError("several programs are converted together only in a split.", remedy)
