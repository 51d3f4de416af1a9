"""`convert --servers`: programs for trainers and for parameter servers."""

from dataclasses import replace

import msgspec

from ...formats.folders import CLUSTER_NAME
from ...formats.weights.pdparams import checkpoint_files
from ...options.transforms import TRANSFORMS_NAME, Transforms, transforms_text
from ...partition.cut.cut_split import CutSplit
from ...partition.modes import split_programs
from ...partition.parties.party_split import PartyPlan, party_plans
from ...partition.split import Split
from ...report.document import json_text
from ...report.split_section import split_section
from ...report.training_section import objectives_section
from .job import ConvertJob
from .preparation import rewrite_of, saved_checkpoint, training_programs
from .rewrite import Rewrite


def convert_split(job: ConvertJob) -> Rewrite:
    assert job.startup is not None
    trainings = training_programs(job, saved_checkpoint(job))
    objectives = objectives_section(job.mains.values())
    split, estimate, whole = split_programs(trainings, job.options.split)
    plan, rewrite = split.plan, rewrite_of(job, split.programs, trainings)
    rewrite.options = replace(job.options, split=replace(job.options.split, mode=plan.mode))
    for role in (role.name for role in plan.roles if role.kind != "server"):
        rewrite.origins |= {plan.file(role, "main", n): path for n, path in enumerate(job.mains)}
        rewrite.origins[plan.file(role, "startup")] = job.startup[0]
    texts = {CLUSTER_NAME: json_text(msgspec.to_builtins(plan))} | split.configs()
    for own in party_plans(split):
        texts[f"{own.party.name}/{CLUSTER_NAME}"] = json_text(msgspec.to_builtins(own))
        if transforms := _transforms_of(own, split, trainings[0].transforms):
            texts[f"{own.party.name}/{TRANSFORMS_NAME}"] = transforms_text(transforms)
    rewrite.files |= {name: text.encode() for name, text in texts.items()}
    rewrite.sections["objectives"] = objectives
    rewrite.sections["split"] = split_section(split, estimate, whole)
    for file in checkpoint_files(job.path, job.params)[:1]:
        rewrite.notes.append(f"{file.name} was not split; give it to `ampify train --init`")
    return rewrite


def _transforms_of(party: PartyPlan, split: Split, transforms: Transforms) -> Transforms:
    """A party's folder says nothing of the others' feeds."""
    assert isinstance(split, CutSplit)
    feeds = split.feeds_of(split.plan.cut.parts[party.number])
    return {name: transform for name, transform in transforms.items() if name in feeds}
