"""`convert --servers`: programs for trainers and for parameter servers on Ray."""

from dataclasses import asdict

from ...ir.build import Builder
from ...partition.cluster import CLUSTER_NAME, TRAINER
from ...partition.servers.section import split_section
from ...partition.servers.splitter import prepare, split_programs
from ...passes.rates import filled_numbers
from ...passes.state import State
from ...report.document import json_text
from .job import Job
from .preparation import (
    checked_startup,
    refuse_inputs,
    required_startup,
    unsplit_checkpoint_notes,
    with_rates,
)
from .rewrite import Rewrite


def convert_split(job: Job) -> Rewrite:
    refuse_inputs(job)
    rewrite = Rewrite({}, {}, job.options, trains=True)
    for path, program in job.mains.items():
        prepare(path, program)
    startup_path, startup = required_startup(job)
    for path, program in job.mains.items():
        checked_startup(job, path)
        state = State(Builder(program), startup)
        with_rates(state, filled_numbers(startup), rewrite)
    outcome = split_programs(list(job.mains.values()), startup, job.options)

    split, cluster = outcome.split, outcome.split.cluster
    rewrite.programs, rewrite.options = split.programs, outcome.options
    rewrite.origins = {cluster.file(TRAINER, "main", n): path for n, path in enumerate(job.mains)}
    rewrite.origins[cluster.file(TRAINER, "startup")] = startup_path
    rewrite.files[CLUSTER_NAME] = json_text(cluster.document()).encode()
    rewrite.sections["split"] = split_section(split, asdict(outcome.estimate), outcome.whole)
    rewrite.reasons = outcome.plans[0].reasons
    rewrite.notes += dict.fromkeys(note for plan in outcome.plans for note in plan.notes)
    warnings = [*rewrite.warnings, *(w for plan in outcome.plans for w in plan.warnings)]
    rewrite.warnings = list(dict.fromkeys(warnings + outcome.warnings))
    rewrite.notes += unsplit_checkpoint_notes(job)
    if job.options.endpoints:
        rewrite.warnings.append("--endpoints: ignored, since Ray places the servers")
    return rewrite
