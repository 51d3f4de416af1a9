"""These run on Windows. `make test-windows` runs them under Wine."""

import shutil
import sys

import pytest

from support.paths import SAMPLES

collect_ignore_glob = [] if sys.platform == "win32" else ["test_*.py"]


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """The working folder has the samples, and a name that Paddle cannot open."""
    folder = tmp_path / "我的 模型"
    shutil.copytree(SAMPLES, folder / SAMPLES.name)
    monkeypatch.chdir(folder)
    return folder
