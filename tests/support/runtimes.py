"""Running a saved model in a target's runtime."""

from ampify.core.execution.deployed import runtime_for
from ampify.core.formats.folders import load_program
from ampify.core.formats.weights import require_weights


def outputs_in(target, model, feeds):
    path, program = load_program(model)
    return runtime_for(target).load(program, require_weights(program, path)).run(dict(feeds))
