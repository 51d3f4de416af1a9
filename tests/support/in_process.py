"""Spares a test the second or two that a child process takes to import Paddle."""

import pytest

from ampify.core.commands.convert import exports
from ampify.core.commands.verify import fleet, inference, training
from ampify.core.execution import child


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    for module in (child, exports, inference, training, fleet):
        monkeypatch.setattr(module, "run_in_child", called_here)


def called_here(call, *args, signals=None, environment=None, **kwargs):
    """Stands in for `run_in_child`."""
    return call(*args, **kwargs)
