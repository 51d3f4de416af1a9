"""`export`: what `convert` wrote and `train` learned, as a model for Paddle's Predictor."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from ..analysis.graph import is_training
from ..analysis.scoring import (
    choices,
    find_scorings,
    label_feeds,
    named_result,
    needed_by,
    predictions,
)
from ..checkpoint.saved_rows import KEYS
from ..checkpoint.signature import StoredTensors, signature_of_split
from ..checkpoint.trained import read_trained, served_rows
from ..errors import CheckError, InputError, listed
from ..files.inputs import file_digest, read_bounded
from ..files.locks import sole_writer
from ..files.output import staged
from ..files.overwriting import check_replaceable, check_target
from ..formats.folders import is_split, load_program, program_inputs
from ..formats.programs import read_program, serialise_program
from ..formats.streamed import Streamed
from ..formats.tensors import header
from ..ir.conventions import CONVENTIONS, conventions
from ..ir.model import Program, Value
from ..ir.ports import has_trait
from ..options import StrPath, parsers
from ..options.declaration import Options, option
from ..paddlerec.config import read_record
from ..partition.federated.federated_plan import FederatedPlan
from ..partition.plan import Placement
from ..partition.split import Split
from ..partition.split_folder import read_split
from ..partition.unsplitting import joined_main
from ..passes.pruning import forward_pass
from ..passes.served_tables import guard_lookups, look_up_keys
from ..passes.serving import make_servable, restore_fp32
from ..report.units import counted
from ..targets.check import type_faults
from ..training.model_files import load_model

_STEM, _WEIGHTS = "inference", "inference.pdiparams"
# A digest of each file that was written, by which --force knows them from a user's own.
_RECEIPT = ".ampify-export"


class TensorReport(TypedDict):
    name: str
    dtype: str | None
    shape: list[int]


class ExportReport(TypedDict):
    passed: bool
    format: str
    files: list[str]
    feeds: list[TensorReport]
    fetches: list[TensorReport]
    weight_bytes: int
    client: int | None
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class ExportResult:
    """`report` is what `--json` prints."""

    report: ExportReport
    output: Path


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    params: tuple[str, ...] = option(
        (),
        parsers.paths,
        "A file of --save, a run or one of its checkpoints. Then each delta.",
        "PATH",
        repeats=True,
        required=True,
    )
    fetch: tuple[str, ...] = option(
        (), parsers.names_in_order, "The results.", "NAMES", shown="the prediction", repeats=True
    )
    output: Path = option(
        Path(), parsers.path_as_given, "The model's folder.", "OUT", short="-o", required=True
    )
    client: int | None = option(
        None, parsers.count(0), "Whose private parameters.", "N", shown="the first"
    )
    force: bool = option(False, parsers.flag, "Replace an earlier export.")


def export(
    folder: StrPath, params: StrPath | Sequence[StrPath], output: StrPath, **options: Any
) -> ExportResult:
    """Writes the fp32 forward pass of the training program in `folder`, with the weights in
    `params`: a checkpoint, or a file and then its deltas. `options` are the other flags of
    `ampify export`.
    """
    settings = ExportOptions.of(params=params, output=output, **options)
    source, target, paths = Path(folder), settings.output, list(map(Path, settings.params))
    names, client, force = settings.fetch, settings.client, settings.force
    with sole_writer(target, "-o"):
        check_target(target, force, [], [*program_inputs(source), *paths])
        split = read_split(source) if is_split(source) else None
        main = joined_main(split) if split else _training_program(source)
        restore_fp32(main)
        results = _named(main, names) if names else _predicted(main, source)
        model = forward_pass(main, results)
        make_servable(model)
        stored, plan = model.persistables(), split.plan if split else None
        trained = read_trained(paths, _served_tensors(source, split, stored), client)
        weights = {name: Streamed.of(array) for name, array in trained.arrays.items()}
        for name, store in trained.tables.items():
            keys, weights[name] = served_rows(store)
            label, sorted_keys = look_up_keys(model, name, keys)
            weights[label] = Streamed.of(sorted_keys)
        guard_lookups(model, trained.tables)
        if faults := type_faults(model):
            cause = (
                f"the exported model would be ill-typed: {faults[0].describe(model.numbered())}."
            )
            raise CheckError(cause, "Nothing was written. Name another result with --fetch.")
        files = _write(target, model, weights, [source, *paths])
    notes = trained.notes + [
        f"{scoring.score.name} holds logits: a sigmoid or a softmax makes probabilities of them"
        for scoring in find_scorings(main)
        if scoring.is_logit and scoring.score in results
    ]
    notes += [
        f"{name} has rows for {counted(weights[name].shape[0] - 1, 'key')}; others read zeros"
        for name in trained.tables
    ]
    if isinstance(plan, FederatedPlan) and (
        own := [n for n in plan.federation.private if n in stored]
    ):
        whose = (
            f"as {paths[-1]} has them" if trained.client is None else f"of client {trained.client}"
        )
        notes.append(f"the model has the private {listed(own)} {whose}")
    if split and split.plan.tasks[1:]:
        notes.append(f"this is the first of the split's {len(split.plan.tasks)} main programs")
    random = (op for op in model.walk() if has_trait(op, "random") and "is_test" not in op.attrs)
    report = ExportReport(
        passed=True,
        format=model.format,
        files=files,
        feeds=[_described(feed.name, feed) for feed in model.feeds()],
        fetches=[_described(name, value) for name, value in model.fetches()],
        weight_bytes=sum(array.nbytes for array in weights.values()),
        client=trained.client,
        notes=notes,
        warnings=trained.warnings
        + [
            f"{kind} has no test mode, so the model's answers are random"
            for kind in sorted({op.type for op in random})
        ],
    )
    return ExportResult(report, target)


def _training_program(source: Path) -> Program:
    path, main = load_program(source)
    if not is_training(main):
        cause = f"{path} is an inference model already."
        raise InputError(cause, "Give the folder that `convert` wrote for a training program.")
    return main


def _served_tensors(
    source: Path, split: Split | None, stored: Mapping[str, Value]
) -> StoredTensors:
    weights: Sequence[Placement] = split.plan.parameters if split else ()
    if split:
        signature, hashed = signature_of_split(split), [p for p in weights if p.hashing]
    else:
        model = load_model(source)
        signature, hashed = model.signature(), model.hash_tables()
    tables = {table.name: table for table in hashed if table.name in stored}
    return StoredTensors(
        signature=signature,
        stored={name: value for name, value in stored.items() if name not in tables},
        weights=weights,
        hash_tables=list(tables.values()),
    )


def _predicted(main: Program, source: Path) -> list[Value]:
    """A model with an AUC for each of its tasks returns every one of their predictions."""
    found = predictions(main)
    if len(found) == 1 or (found and any(op.kind == "auc" for op in main.body.ops)):
        return found
    if (job := read_record(source)) and job.results:
        return _named(main, job.results)
    raise InputError(
        "the program has no auc op, and no single prediction.", choices(main, "--fetch")
    )


def _named(main: Program, names: Sequence[str]) -> list[Value]:
    results = [named_result(main, name, "--fetch") for name in names]
    for result in results:
        if labels := set(label_feeds(main)).intersection(needed_by(main, [result])):
            cause = (
                f"{result.name} is computed from {labels.pop().name}, which a served model lacks."
            )
            raise InputError(cause, choices(main, "--fetch"))
    return results


def _described(name: str, value: Value) -> TensorReport:
    return TensorReport(name=name, dtype=value.dtype, shape=list(value.shape or ()))


def _write(
    target: Path, model: Program, weights: dict[str, Streamed], read: list[Path]
) -> list[str]:
    files = [_STEM + conventions(model).suffix, _WEIGHTS]
    earlier = [*_earlier_export(target, model), _RECEIPT]
    # A program in the other format would be left with weights that are not its own.
    programs = [_STEM + known.suffix for known in CONVENTIONS.values()]
    check_replaceable(target, [*programs, _WEIGHTS], earlier, read)
    with staged(target, earlier) as stage:
        stage.path(files[0]).write_bytes(serialise_program(model))
        with stage.path(_WEIGHTS).open("wb") as file:
            for _, array in sorted(weights.items()):
                file.write(header(array.dtype.name, array.shape))
                array.write(file)
        stage.path(_RECEIPT).write_text(json.dumps(_receipt(stage.folder, files)) + "\n")
    return files


def _receipt(folder: Path, files: Sequence[str]) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in files}


def _earlier_export(target: Path, model: Program) -> list[str]:
    """The files in `target` that `export` wrote, and that nobody has replaced since."""
    names = [*(_STEM + known.suffix for known in CONVENTIONS.values()), _WEIGHTS]
    present = [name for name in names if (target / name).is_file()]
    with suppress(InputError, ValueError, RecursionError):
        if (target / _RECEIPT).exists():
            written = json.loads(read_bounded(target / _RECEIPT, 2**20))
            found = _receipt(target, present).items()
            return [
                name
                for name, digest in found
                if isinstance(written, dict) and written.get(name) == digest
            ]
        # Without the receipt, which a copy may have left behind, it must be this very model.
        programs = [read_program(target / name) for name in present if name != _WEIGHTS]
        if programs and all(_interface(program) == _interface(model) for program in programs):
            return present
    return []


def _interface(model: Program) -> tuple[set[str], ...]:
    parameters = {name for name in model.persistables() if not name.endswith(KEYS)}
    return parameters, {feed.name for feed in model.feeds()}, {name for name, _ in model.fetches()}
