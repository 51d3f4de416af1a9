"""Runs a split's planner on a fixture, in memory."""

from typing import NamedTuple

from ampify.core.formats.programs import read_program
from ampify.core.options.convert import ConvertOptions
from ampify.core.partition.modes import split_programs
from ampify.core.partition.split import Split
from ampify.core.passes.pipeline import TrainingProgram

from .paths import ROOT, SAMPLES, SUFFIX

_HOMES = [SAMPLES, *(ROOT / "tests" / "fixtures" / n for n in ("training", "split", "tables"))]


class Planned(NamedTuple):
    split: Split
    warnings: str
    notes: str

    @property
    def plan(self):
        return self.split.plan

    def placement(self, name):
        return next(parameter for parameter in self.plan.parameters if parameter.name == name)


def fixture_path(name, format, stem):
    home = next(home for home in _HOMES if (home / name).exists())
    return home / name / format / (stem + SUFFIX[format])


def planned(name, format="desc", edit=None, **flags):
    """`edit` may change the main program first."""
    path = fixture_path(name, format, "main")
    main, startup = read_program(path), read_program(fixture_path(name, format, "startup"))
    if edit:
        edit(main)
    options = ConvertOptions.of(**{"level": "O0"} | flags).resolved()
    training = TrainingProgram.of(path, main, startup, options)
    split = split_programs([training], options.split).split
    return Planned(split, "\n".join(training.warnings), "\n".join(training.notes))


def kinds(program):
    return [op.kind for op in program.walk()]


def feed_names(program):
    return {feed.name for feed in program.feeds()}
