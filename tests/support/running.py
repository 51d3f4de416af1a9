"""Runs programs in Paddle, in the test's own process. Low precision is emulated."""

from pathlib import Path

from ampify.core.execution.emulation import emulate
from ampify.core.execution.session import Session
from ampify.core.formats.folders import load_program
from ampify.core.formats.weights import require_weights


def run_program(program, feeds=(), weights=(), fetch=None, session=None):
    """The program's outputs, or the values in `fetch`. A `session` keeps what it stores."""
    session, emulation = session or Session(), emulate(program)
    session.update(emulation.tensors(dict(weights).items()))
    fetch = fetch and [emulation.values[value] for value in fetch]
    return session.run(emulation.program, dict(emulation.tensors(dict(feeds).items())), fetch)


def run_model(model, feeds):
    """The outputs of a saved inference model, given its folder or its program's file."""
    path, program = load_program(Path(model))
    return run_program(program, feeds, require_weights(program, path).arrays())
