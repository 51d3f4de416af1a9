"""Whether a program is complete."""

from .conventions import conventions
from .model import Program, Value
from .ports import category, compute_inputs


def undefined_values(program: Program) -> list[Value]:
    """What an inference program computes with, though nothing feeds, stores or produces it."""
    unstored = {v for v in program.inputs if not v.cell.persistable and v.form == "dense"}
    has_feeds = any(op.kind == "feed" for op in program.body.ops)
    if not (unstored and has_feeds and conventions(program).declares_variables):
        return []
    # Exported branches hand on placeholders for the variables that they leave unset.
    ops = [op for op in program.body.ops if category(op) not in (None, "structure")]
    read = {v: None for op in ops if op.kind != "assign" for v in compute_inputs(op)}
    read.update({value: None for _, value in program.fetches()})
    return [value for value in read if value in unstored]
