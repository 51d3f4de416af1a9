"""`export`: what `convert` wrote and `train` learned, as a model for Paddle's Predictor."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from msgspec import structs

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
from ..data.program_needs import id_limits, padding_ids, split_padding_ids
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
from ..options.transforms import Hash
from ..paddlerec.config import read_record
from ..partition.federated.federated_plan import FederatedPlan
from ..partition.parties.party_split import PartyPlan, PartySplit
from ..partition.placement import Placement, hash_tables_of
from ..partition.split import Split
from ..partition.split_folder import read_split
from ..partition.unsplitting import joined_main
from ..passes.pruning import forward_pass
from ..passes.served_tables import guard_lookups, look_up_keys
from ..passes.serving import make_servable, name_fetches, restore_fp32, state_defaults
from ..report.units import counted
from ..serving.manifest import (
    MANIFEST_NAME,
    Manifest,
    PartyPart,
    Result,
    manifest_of,
    mark_hashed,
    task_results,
)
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
        "The weights: train's --checkpoint folder or --save file. Repeat it for each delta.",
        "PATH",
        repeats=True,
        required=True,
    )
    fetch: tuple[str, ...] = option(
        (),
        parsers.names_in_order,
        "What the model returns.",
        "[NAME=]RESULT,..",
        shown="each task's prediction",
        repeats=True,
    )
    output: Path = option(
        Path(), parsers.path_as_given, "The folder to write.", "OUT", short="-o", required=True
    )
    client: int | None = option(
        None,
        parsers.count(0),
        "The federated client whose private parameters to use.",
        "N",
        shown="the first",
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
        sent = split.activations(main) if isinstance(split, PartySplit) else {}
        results = {value: Result(name) for name, value in sent.items()}
        with split.as_learned(main) if isinstance(split, PartySplit) else nullcontext():
            results = _named(main, names) if names else results or _predicted(main, source)
        model = forward_pass(main, list(results))
        make_servable(model)
        described = _name_outputs(model, list(results.values()))
        paddings = padding_ids(main) | (split_padding_ids(split) if split else {})
        stored, plan = model.persistables(), split.plan if split else None
        tensors = _served_tensors(source, split, stored)
        heights = id_limits(model, [table.name for table in tensors.hash_tables])
        heights = {feed.name: heights[feed.name] for feed in model.feeds() if feed.name in heights}
        manifest = manifest_of(main, model, described, paddings, tensors.signature.transforms)
        manifest = structs.replace(manifest, paddlerec=read_record(source), heights=heights)
        mark_hashed(model, manifest)
        trained = read_trained(paths, tensors, client)
        if isinstance(plan, PartyPlan) and not (sent and names):
            forward = tuple(c for c in plan.cut.crossings if not c.is_gradient)
            manifest = structs.replace(manifest, part=PartyPart(plan.party, forward, trained.step))
        weights = {name: Streamed.of(array) for name, array in trained.arrays.items()}
        for name, store in trained.tables.items():
            keys, weights[name] = served_rows(store)
            label, sorted_keys = look_up_keys(model, name, keys)
            weights[label] = Streamed.of(sorted_keys)
        guard_lookups(model, trained.tables)
        state_defaults(model)
        if faults := type_faults(model):
            cause = (
                f"the exported model would be ill-typed: {faults[0].describe(model.numbered())}."
            )
            raise CheckError(cause, "Nothing was written. Name another result with --fetch.")
        files = _write(target, model, manifest, weights, [source, *paths])
    notes = trained.notes + [
        f"{result.name} holds logits: a sigmoid or a softmax makes probabilities of them"
        for result in described
        if result.is_logit
    ]
    notes += [
        f"{name} has rows for {counted(weights[name].shape[0] - 1, 'key')}; others read zeros"
        for name in trained.tables
    ]
    if hashed := [name for name, own in manifest.features.items() if isinstance(own, Hash)]:
        notes.append(f"a server must hash {listed(hashed, 4)}, as ampify.core.Features does")
    if isinstance(plan, FederatedPlan) and (
        own := [n for n in plan.federation.private if n in stored]
    ):
        whose = (
            f"as {paths[-1]} has them" if trained.client is None else f"of client {trained.client}"
        )
        notes.append(f"the model has the private {listed(own)} {whose}")
    if isinstance(plan, PartyPlan):
        crossing = listed([c.name for c in plan.cut.crossings if not c.is_gradient])
        how = "gives" if sent else "is also fed the other parties'"
        notes.append(f"this is the part of {plan.party.name} alone, which {how} {crossing}")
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
        warnings=[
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
        signature, hashed = signature_of_split(split), hash_tables_of(weights)
    else:
        model = load_model(source)
        signature, hashed = model.signature(), model.hash_tables()
    tables = {table.name: table for table in hashed if table.name in stored}
    return StoredTensors(
        signature=signature,
        stored={name: value for name, value in stored.items() if name not in tables},
        weights=weights,
        hash_tables=list(tables.values()),
        is_one_partys=isinstance(split, PartySplit),
    )


def _predicted(main: Program, source: Path) -> dict[Value, Result]:
    """Each task's prediction. Two for one label, as with an auxiliary loss, are not evident."""
    found, tasks = predictions(main), task_results(main)
    has_auc = any(op.kind == "auc" for op in main.body.ops)
    labels = [scoring.label for scoring in find_scorings(main)]
    is_evident = len(found) == 1 or (found and has_auc)
    if not is_evident and (job := read_record(source)) and job.results:
        chosen = _named(main, job.results)
        return {value: tasks.get(value, result) for value, result in chosen.items()}
    if is_evident or (found and len(set(labels)) == len(labels)):
        return {value: tasks[value] for value in found}
    raise InputError("the program's prediction is not evident.", choices(main, "--fetch"))


def _named(main: Program, entries: Sequence[str]) -> dict[Value, Result]:
    """Each entry is a tensor or a task, and may begin with NAME=."""
    tasks = task_results(main)
    by_task = {tasks[value].name: value for value in predictions(main)}
    results: dict[Value, Result] = {}
    for entry in entries:
        name, _, source = (part.strip() for part in entry.rpartition("="))
        value = by_task.get(source) or named_result(main, source, "--fetch")
        if labels := set(label_feeds(main)).intersection(needed_by(main, [value])):
            cause = f"{source} is computed from {labels.pop().name}, which a served model lacks."
            raise InputError(cause, choices(main, "--fetch"))
        if value in results:
            raise InputError(f"--fetch names {source} twice.", "Leave one of them out.")
        assert value.producer
        # PIR has only numbers, such as %25.
        result = tasks.get(value, Result(f"{value.producer.kind}_{source.lstrip('%')}"))
        if name and len(result.tasks) == 1:
            result = structs.replace(result, tasks=(name,))
        own = result.name if source.startswith("%") else source
        results[value] = structs.replace(result, name=name or own)
    return results


def _name_outputs(model: Program, results: Sequence[Result]) -> list[Result]:
    """The results, with the names that the model now has for them."""
    name_fetches(model, [result.name for result in results])
    pairs = zip(results, model.fetches(), strict=True)
    return [structs.replace(result, name=name) for result, (name, _) in pairs]


def _described(name: str, value: Value) -> TensorReport:
    return TensorReport(name=name, dtype=value.dtype, shape=list(value.shape or ()))


def _write(
    target: Path, model: Program, manifest: Manifest, weights: dict[str, Streamed], read: list[Path]
) -> list[str]:
    files = [_STEM + conventions(model).suffix, _WEIGHTS, MANIFEST_NAME]
    earlier = [*_earlier_export(target, model), _RECEIPT]
    # A program in the other format would be left with weights that are not its own.
    programs = [_STEM + known.suffix for known in CONVENTIONS.values()]
    check_replaceable(target, [*programs, *files[1:]], earlier, read)
    with staged(target, earlier) as stage:
        stage.path(files[0]).write_bytes(serialise_program(model))
        with stage.path(_WEIGHTS).open("wb") as file:
            for _, array in sorted(weights.items()):
                file.write(header(array.dtype.name, array.shape))
                array.write(file)
        stage.path(MANIFEST_NAME).write_text(manifest.text(), "utf-8")
        stage.path(_RECEIPT).write_text(json.dumps(_receipt(stage.folder, files)) + "\n")
    return files


def _receipt(folder: Path, files: Sequence[str]) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in files}


def _earlier_export(target: Path, model: Program) -> list[str]:
    """The files in `target` that `export` wrote, and that nobody has replaced since."""
    stems = [_STEM + known.suffix for known in CONVENTIONS.values()]
    present = [name for name in (*stems, _WEIGHTS, MANIFEST_NAME) if (target / name).is_file()]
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
        programs = [read_program(target / name) for name in present if name in stems]
        if programs and all(_interface(program) == _interface(model) for program in programs):
            return present
    return []


def _interface(model: Program) -> tuple[object, ...]:
    """Without the names of its results, which were others in ampify 0.1."""
    parameters = {name for name in model.persistables() if not name.endswith(KEYS)}
    return parameters, {feed.name for feed in model.feeds()}, [v.shape for _, v in model.fetches()]
