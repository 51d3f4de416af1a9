"""A runtime that goes wrong as it is told to. A child process can import it."""

import os

from ampify.core import CheckError
from ampify.core.execution.emulation import uses_low_precision
from ampify.core.execution.executor import Executor


class Faulty:
    """It has a `fault` on the original, on the conversion, or on both."""

    def __init__(self, fault, on):
        self.fault, self.on = fault, on

    def describe(self):
        return "Faulty 1.0"

    def load(self, program, weights):
        which = "conversion" if uses_low_precision(program) else "original"
        if self.fault == "refuses" and which in self.on:
            raise CheckError("Faulty cannot load it")
        return FaultyRunner(Executor().load(program, weights), which in self.on and self.fault)


class FaultyRunner:
    def __init__(self, runner, fault):
        self.runner, self.fault = runner, fault

    def run(self, feeds):
        if self.fault == "aborts":
            os.abort()
        if isinstance(self.fault, type):
            raise self.fault("no such kernel")
        return [array + (self.fault == "miscomputes") for array in self.runner.run(feeds)]
