"""Converts the training fixtures, and trains them in the test's own process."""

import numpy as np

from ampify import core
from ampify.core.checkpoint.parameter_files import matching
from ampify.core.data.batches import needed_feeds, open_data
from ampify.core.formats.arrays import read_arrays
from ampify.core.formats.programs import read_program
from ampify.core.training.model_files import load_model
from ampify.core.training.roles.standalone import StandaloneTrainer

from .paths import training_file, training_programs


def original(name, format):
    return read_program(training_programs(name, format)[0])


def convert_fixture(name, format, output, **options):
    main, startup = training_programs(name, format)
    return core.convert(main, output, **{"startup": startup, **options})


class Run:
    """A trainer that starts from the fixture's parameters, and takes its batches in turn."""

    def __init__(self, model, name, batch_size=64):
        self.trainer = StandaloneTrainer(load_model(model), hashed=())
        self.trainer.start(
            matching(
                read_arrays(init := training_file(name, "init.npz")), self.trainer.stored, init
            )
        )
        self.start = dict(self.trainer.parameters())
        feeds = needed_feeds(self.trainer.given_model.main)
        data = open_data(str(training_file(name, "data.npz")), feeds, batch_size)
        self.batches = data.batches(steps=10**6)

    def steps(self, count):
        return [self.trainer.step(next(self.batches)) for _ in range(count)]

    def number(self, name):
        return self.trainer.get(name).item()

    def set(self, name, number):
        self.trainer.load({name: np.full_like(self.trainer.get(name), number)})

    def moved(self):
        return {name: array - self.start[name] for name, array in self.trainer.parameters()}


def converted_run(name, format, output, **options):
    convert_fixture(name, format, output, **options)
    return Run(output, name)


def size(arrays):
    return float(np.sqrt(sum(np.square(a, dtype=np.float64).sum() for a in arrays.values())))


def share_apart(got, expected):
    return size({name: got[name] - expected[name] for name in expected}) / size(expected)
