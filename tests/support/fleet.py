"""Converting for Paddle's own servers, and plain Paddle in one process to compare with."""

import os
import zlib  # noqa: F401 - loaded after Paddle 2.6, it binds to Paddle's copy and crashes
from functools import cache
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from .command import ampify
from .paths import training_programs

_RELEASES = [d.version for d in metadata.distributions() if d.name.startswith("paddlepaddle")]
HAS_SERVERS = any(release.startswith(("2.6.", "3.0.")) for release in _RELEASES)

needs_servers = pytest.mark.skipif(
    not HAS_SERVERS, reason="needs Paddle 2.6.2 or 3.0.0: run `make test-fleet`"
)


def programs_of(model):
    """The main and startup files of a fixture, or of a folder from `save_built`."""
    if isinstance(model, Path):
        return model / "main.pdmodel", model / "startup.pdmodel"
    return training_programs(model, "desc")


def try_convert(model, output, *flags, servers=2, trainers=2):
    main, startup = programs_of(model)
    roles = ("--servers", servers, "--trainers", trainers, "--runtime", "fleet")
    return ampify("convert", main, "--startup", startup, "-o", output, *roles, *flags)


def convert(model, output, *flags, **roles):
    outcome = try_convert(model, output, *flags, **roles)
    assert outcome.code == 0, outcome.err
    return output


@cache
def static_paddle():
    with mock.patch.dict(os.environ, FLAGS_enable_pir_api="0"):
        import paddle

    paddle.disable_signal_handler()
    paddle.enable_static()
    return paddle


def save_built(folder, build):
    """`build(paddle)` defines a network and minimises its loss."""
    paddle = static_paddle()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        build(paddle)
    folder.mkdir(parents=True)
    for path, program in zip(programs_of(folder), (main, startup), strict=True):
        path.write_bytes(program.desc.serialize_to_string())
    return folder


class OneProcess:
    """The original programs in Paddle's own executor."""

    def __init__(self, model, init=None):
        self.paddle = paddle = static_paddle()
        self.main, startup = (
            paddle.static.Program.parse_from_string(path.read_bytes())
            for path in programs_of(model)
        )
        self.scope, self.place = paddle.static.Scope(), paddle.CPUPlace()
        self.executor = paddle.static.Executor(self.place)
        self.executor.run(startup, scope=self.scope)
        for name, array in (init or {}).items():
            self.set(name, array)

    def set(self, name, array):
        self.scope.find_var(name).get_tensor().set(array, self.place)

    def get(self, name):
        return np.array(self.scope.find_var(name).get_tensor())

    def parameters(self):
        variables = self.main.global_block().desc.all_vars()
        return {v.name(): self.get(v.name()) for v in variables if v.is_parameter()}

    def step(self, feeds):
        loss = self.executor.run(self.main, feeds, ["mean_0.tmp_0"], scope=self.scope)[0]
        return float(np.mean(loss))

    def train(self, data, rows, steps, factor=None):
        """`factor(step)` multiplies the saved learning rate."""
        rate, losses = self.get("learning_rate_0"), []
        for step in range(steps):
            if factor:
                self.set("learning_rate_0", np.array(rate * factor(step), np.float32))
            taken = np.arange(step * rows, (step + 1) * rows)
            losses.append(self.step({k: v[taken % len(v)] for k, v in data.items()}))
        return losses


def arrays(path):
    with np.load(path) as archive:
        return {name: archive[name] for name in archive if name != "ampify.origin"}


def distance(got, expected, start):
    """As a share of how far the weights moved. No tensor may hide behind one that moved further."""
    assert got.keys() == expected.keys()
    apart = [np.linalg.norm(got[name] - array) for name, array in expected.items()]
    moved = [np.linalg.norm(array - start[name]) for name, array in expected.items()]
    # A table moves so little that float32's rounding of its values shows.
    rounding = [np.linalg.norm(np.spacing(array)) for array in expected.values()]
    np.testing.assert_array_less(apart, 1e-4 * np.array(moved) + 2 * np.array(rounding))
    return np.linalg.norm(apart) / np.linalg.norm(moved)
