"""Verifies a conversion of a training fixture, on that fixture's data and parameters."""

from ampify import core

from .paths import training_file, training_programs


def verify_fixture(name, format, converted, **options):
    files = {"inputs": training_file(name, "data.npz"), "init": training_file(name, "init.npz")}
    return core.verify(training_programs(name, format)[0], converted, **files | options)
