"""`convert --servers`: programs for trainers and for parameter servers on Ray."""

from dataclasses import asdict

from ..errors import InputError
from ..formats.checkpoints import checkpoint_files
from ..ir.build import Builder
from ..report.document import json_text
from ..split.cluster import CLUSTER_NAME, TRAINER
from ..split.section import split_section
from ..split.splitter import prepare, split_programs
from ..training.rates import filled_numbers
from ..training.state import State
from .convert_training import checked_startup, refuse_inputs, with_rates
from .rewrite import Job, Rewrite


def convert_split(job: Job) -> Rewrite:
    refuse_inputs(job)
    rewrite = Rewrite({}, {}, job.options, trains=True)
    for path, program in job.mains.items():
        prepare(path, program)
    if job.startup is None:
        remedy = "Give it with --startup: each role's starting values are made by it."
        raise InputError("a split needs the startup program.", remedy)
    for path, program in job.mains.items():
        _, startup = checked_startup(job, path)
        state = State(Builder(program), startup)
        with_rates(state, filled_numbers(startup), rewrite)
    outcome = split_programs(list(job.mains.values()), job.startup[1], job.options)

    split, cluster = outcome.split, outcome.split.cluster
    rewrite.programs, rewrite.options = split.programs, outcome.options
    rewrite.origins = {cluster.file(TRAINER, "main", n): path for n, path in enumerate(job.mains)}
    rewrite.origins[cluster.file(TRAINER, "startup")] = job.startup[0]
    rewrite.files[CLUSTER_NAME] = json_text(cluster.document()).encode()
    rewrite.sections["split"] = split_section(split, asdict(outcome.estimate), outcome.whole)
    rewrite.reasons = outcome.plans[0].reasons
    rewrite.notes += dict.fromkeys(note for plan in outcome.plans for note in plan.notes)
    warnings = [*rewrite.warnings, *(w for plan in outcome.plans for w in plan.warnings)]
    rewrite.warnings = list(dict.fromkeys(warnings + outcome.warnings))
    if found := checkpoint_files(job.path, job.params):
        rewrite.notes.append(f"{found[0].name} was not split; give it to `ampify train --init`")
    if job.options.endpoints:
        rewrite.warnings.append("--endpoints: ignored, since Ray places the servers")
    return rewrite
