"""Converting programs that are written as text."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from ampify import core
from ampify.core.amp.plan import Context
from ampify.core.amp.planner import make_plan
from ampify.core.formats.programs import read_program
from ampify.core.ir.listing import listing
from ampify.core.ir.ports import precision
from ampify.core.options.convert import PrecisionOptions
from ampify.core.passes.casts import apply_plan
from ampify.core.targets.check import type_faults

from .text_programs import program_of, save_model


def converted(text, **options):
    """The converted ProgramDesc's dataflow, without its feeds and fetches."""
    program = program_of(text)
    resolved = PrecisionOptions(**options).resolved()
    apply_plan(program, make_plan(program, resolved, Context(stores_low=True)))
    assert not type_faults(program)
    return re.sub(r"(?m)^(.* = feed|fetch)\(.*\n", "", listing(program, types=False))


def lines(text):
    return textwrap.dedent(text).lstrip("\n")


@dataclass
class Conversion:
    original: Path
    path: Path
    report: dict

    @property
    def program(self):
        return read_program(self.path)

    def ops(self, kind):
        return [op for op in self.program.walk() if op.kind == kind]

    def precisions(self, kind):
        return [precision(op) for op in self.ops(kind)]

    def reasons(self, kind):
        entries = zip(self.program.numbered(), self.report["ops"], strict=True)
        return [entry["reason"]["code"] for op, entry in entries if op.kind == kind]

    def stored(self, name):
        return self.program.persistables()[name].dtype


def convert_text(text, format, folder, **options):
    original = save_model(text, format, folder / "original")
    result = core.convert(original, folder / "converted", force=True, **options)
    return Conversion(original, result.output / original.name, result.report)
