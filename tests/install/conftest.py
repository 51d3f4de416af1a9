"""The last commit, installed as a user would."""

import pytest

from support.environments import Environment, succeed, uv
from support.paths import ROOT

_SETTINGS = {"oldest": ("3.10", "lowest-direct"), "newest": ("3.13", "highest")}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    succeed("git", "clone", "--quiet", ROOT, folder)
    return folder


@pytest.fixture(scope="session")
def wheel(clone):
    uv("build", clone)
    return next(clone.glob("dist/ampify-*.whl"))


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in _SETTINGS],
)
def environment(request, clone, wheel, tmp_path_factory):
    """The oldest Python with the oldest packages that are declared, or the newest of both."""
    folder = tmp_path_factory.mktemp(request.param)
    return Environment(*_SETTINGS[request.param], clone, wheel, folder)
