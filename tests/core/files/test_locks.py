import subprocess
import sys

import pytest

from ampify import core
from ampify.core.files.locks import sole_writer

from support.paths import SAMPLES

MODEL = SAMPLES / "cnn" / "desc"
HOLDER = """
import pathlib, sys
from ampify.core.files.locks import sole_writer
with sole_writer(pathlib.Path(sys.argv[1]), "-o"):
    print(flush=True)
    input()
"""


def test_the_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(core.InputError, match="another run of ampify is writing"):
            core.convert(MODEL, tmp_path / "out", force=True)
        assert core.convert(MODEL, tmp_path / "other").passed
        first.kill()
    assert core.convert(MODEL, tmp_path / "out").passed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "out"]


def test_a_link_to_the_folder_shares_its_lock(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with sole_writer(tmp_path / "out", "-o"), pytest.raises(core.InputError):
        core.convert(MODEL, tmp_path / "link")


def test_a_lock_leaves_no_folders_behind(tmp_path):
    with sole_writer(tmp_path / "a" / "b" / "out", "-o"):
        assert (tmp_path / "a" / "b").is_dir()
    assert not list(tmp_path.iterdir())
