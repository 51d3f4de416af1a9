"""`serving.toml`: what an exported model's program cannot say about its feeds and results."""

from collections.abc import Mapping, Sequence
from os.path import lexists
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ..analysis.scoring import binary_tasks, find_scorings, predictions, task_names
from ..data.program_needs import padding_ids
from ..errors import InputError
from ..ir.dataflow import upstream
from ..ir.model import FEATURE_SCOPE, Program, Value
from ..options.config_file import read_struct, struct_text
from ..options.transforms import Hash, Transform, Transforms
from ..paddlerec.config import JobRecord
from ..partition.cut.cut_plan import Crossing
from ..partition.parties.party_split import Membership

MANIFEST_NAME = "serving.toml"

_HEADER = "# Written by `ampify export` for `ampify predict`. Keep it beside the model.\n"


class Result(Struct, frozen=True, omit_defaults=True):
    """One of the model's outputs."""

    name: str
    # The tasks that it predicts: one, or one for each of its columns. An embedding has none.
    tasks: tuple[str, ...] = ()
    is_logit: bool = False


class PartyPart(Struct, frozen=True, omit_defaults=True):
    """Says that the model is one party's part of a larger one."""

    party: Membership
    # What it is fed by the others or, if it lacks the label, its results.
    crossings: tuple[Crossing, ...]
    # After how many steps of training it was saved.
    step: int | None = None


class Manifest(Struct, frozen=True, omit_defaults=True):
    schema_version: Literal[1]
    # In the order of the program's fetches.
    results: tuple[Result, ...]
    # The feeds of the training program that the model does not take, such as labels.
    unread: tuple[str, ...] = ()
    # The training program's feeds in the order of their declaration, where it kept that.
    order: tuple[str, ...] = ()
    # For each feed that has one, the id that a missing value reads as.
    paddings: dict[str, int] = {}
    # The height of the plain table that each feed looks up. Other ids read zeros.
    heights: dict[str, int] = {}
    # Those of --feature. Only a hash is left to do: the others are ops of the model.
    features: dict[str, Transform] = {}
    part: PartyPart | None = None
    # The job whose reader made the samples, if the model was converted from one.
    paddlerec: JobRecord | None = None

    def text(self) -> str:
        return _HEADER + struct_text(self)


def manifest_of(
    main: Program,
    model: Program,
    results: Sequence[Result],
    paddings: Mapping[str, int],
    transforms: Transforms,
) -> Manifest:
    """For the `model` that is exported from the training program `main`."""
    declared, taken = [feed.name for feed in main.feeds()], {feed.name for feed in model.feeds()}
    return Manifest(
        schema_version=1,
        results=tuple(results),
        unread=tuple(name for name in declared if name not in taken),
        order=tuple(declared) if main.format == "pir" else (),
        paddings={name: paddings[name] for name in declared if name in taken & paddings.keys()},
        features={name: own for name, own in transforms.items() if name in taken},
    )


def mark_hashed(model: Program, manifest: Manifest) -> None:
    """So that the model is not mistaken for one that takes plain ids, if its manifest is lost."""
    if any(isinstance(transform, Hash) for transform in manifest.features.values()):
        next(op for op in model.body.ops if op.kind == "fetch").scope = FEATURE_SCOPE


def task_results(main: Program) -> dict[Value, Result]:
    """Each prediction of a training program, named after its label."""
    scorings = find_scorings(main)
    columns = {scoring: binary_tasks(main, [scoring]) or [scoring] for scoring in scorings}
    tasks = [task for own in columns.values() for task in own]
    names = dict(zip(tasks, task_names(main, tasks), strict=True))
    predicted, found = predictions(main), {}
    for scoring, name in zip(scorings, task_names(main, scorings), strict=True):
        own = tuple(names[task] for task in columns[scoring])
        found[scoring.score] = Result(name, own, scoring.is_logit)
        for value in predicted:
            if scoring.is_logit and value.producer and scoring.score in value.producer.operands():
                found[value] = Result(name, own)
    return found


def read_manifest(folder: Path, program: Program) -> Manifest:
    """A model without one, such as an export of ampify 0.1, is described from its program."""
    path, fetches = folder / MANIFEST_NAME, program.fetches()
    if not lexists(path):
        if any(op.scope == FEATURE_SCOPE for op in program.body.ops if op.kind == "fetch"):
            cause = f"the model takes hashed text, and {path}, which says how, is missing."
            raise InputError(cause, "Copy it from the export's folder, or export the model again.")
        results = (
            Result(name, (name,) if _is_prediction(value) else ()) for name, value in fetches
        )
        return Manifest(1, tuple(results), paddings=padding_ids(program))
    manifest = read_struct(path, Manifest, "Copy it again, or export the model again.")
    feeds = {feed.name for feed in program.feeds()}
    if len(manifest.results) != len(fetches) or not manifest.features.keys() <= feeds:
        raise InputError(
            f"{path} describes another model than the one beside it.", "Export the model again."
        )
    return manifest


def _is_prediction(output: Value) -> bool:
    """Whether it is one number for each sample, or the probabilities of two classes."""
    shape = (output.shape or ())[1:]
    if shape in ((), (1,)):
        return True
    near = upstream([output], lambda op: op.kind in ("scale", "cast", "concat", "clip", "subtract"))
    makers = {output.producer, *(value.producer for op in near for value in op.operands())}
    return shape == (2,) and any(op and op.kind in ("softmax", "sigmoid") for op in makers)
