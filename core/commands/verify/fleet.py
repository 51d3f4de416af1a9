"""`verify` for a fleet folder. It starts no server, so it runs on any Paddle."""

from pathlib import Path

from ...analysis.graph import TrainingGraph, analyse
from ...errors import InputError
from ...execution.child import run_in_child
from ...ir.model import Program
from ...partition.fleet.fleet_plan import FleetPlan
from ...partition.split_folder import read_fleet_split
from ...report.verdict import Verdict
from ...verification.training.fleet_stand_in import compare_with_fleet
from .training import judged, training_trial
from .trial import Trial, folder_type_failures

_TOLERANCE = 1e-4

_NOT_THE_SERVERS = (
    "Paddle's servers were not started: one trainer's program ran against arrays that SGD updates. "
    "To try the servers, compare `ampify train --init --save` of this folder and of the original"
)
_NOT_RUN = (
    "nothing was run, since the Adam of Paddle's servers is not the program's: "
    "only the files' types, and that they fit each other and the original, were checked"
)


def verify_fleet(trial: Trial, path: Path) -> Verdict:
    """`trial.converted` is the trainer's main program, and `path` the folder."""
    folder, (original_path, original) = read_fleet_split(path), trial.original
    run = training_trial(trial, path, folder.programs.values())
    tolerance = _TOLERANCE if trial.tolerance is None else trial.tolerance
    graph = analyse(original)
    if graph is None:
        raise InputError(f"{original_path} does not train.", "Give the program that was split.")
    failures = folder_type_failures(path, folder.programs)
    if failures := failures or _strangers(folder.plan, original, graph):
        return {"tolerance": tolerance, "failures": failures}
    if any(table.rule.optimizer != "sgd" for table in folder.plan.tables):
        return {"tolerance": tolerance, "warnings": [_NOT_RUN]}

    found = run_in_child(compare_with_fleet, run, progress=trial.progress)
    report = judged(found, run, tolerance)
    return report | {"device": "cpu", "warnings": [*report["warnings"], _NOT_THE_SERVERS]}


def _strangers(layout: FleetPlan, original: Program, graph: TrainingGraph) -> list[str]:
    """Where the folder is not a split of this program."""
    held = {name: (shape, t.rule) for t in layout.tables for name, shape in t.tensors.items()}
    failures = []
    for parameter in graph.parameters:
        shape, rule = held.get(parameter.name, (None, None))
        if parameter.optimizer is None:
            continue
        if rule is None or shape != parameter.value.shape:
            failures.append(f"no server holds the original's {parameter.name}")
        elif rule.optimizer != parameter.optimizer.kind.removeprefix("merged_"):
            failures.append(f"the servers update {parameter.name} with {rule.optimizer}")
    stored = original.persistables()
    lacking = [f"the original has no {name}" for name in layout.shapes if name not in stored]
    return failures + lacking + ([] if graph.loss else ["the original has no loss"])
