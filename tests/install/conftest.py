"""The last commit, installed as a user would, from a wheel and from a git URL."""

import os
import sys

import pytest

from support.environments import Environment, succeed
from support.paths import ROOT


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    succeed("git", "clone", "--quiet", ROOT, folder / "clone")
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, folder / "clone")
    return next(folder.glob("ampify-*.whl"))


@pytest.fixture(scope="session")
def sources(wheel):
    return {"wheel": wheel.as_uri(), "git": f"git+file://localhost{ROOT}"}


@pytest.fixture(scope="session", params=os.environ.get("PYTHONS", sys.executable).split())
def python(request):
    return request.param


@pytest.fixture(scope="module")
def environment(python, tmp_path_factory):
    return Environment(python, tmp_path_factory.mktemp("environment"))
