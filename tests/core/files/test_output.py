import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ampify import core
from ampify.core import InputError, RunError
from ampify.core.files import output

from support.paths import SAMPLES
from support.snapshots import snapshot

MODEL = SAMPLES / "cnn" / "desc"


@pytest.fixture(params=["swapped", "file by file"])
def earlier(request, tmp_path, monkeypatch):
    """An earlier conversion, with files of the user's own in its folder."""
    folder = core.convert(SAMPLES / "cnn" / "pir", tmp_path / "out").output
    (folder / "notes").mkdir()
    (folder / "notes" / "mine.txt").write_text("mine")
    if request.param == "file by file":
        monkeypatch.chdir(folder)
    return folder


def test_force_replaces_what_convert_wrote_and_nothing_else(earlier):
    core.convert(MODEL, earlier, force=True)
    assert (earlier / "notes" / "mine.txt").read_text() == "mine"
    assert (earlier / "inference.pdmodel").exists()
    assert not (earlier / "inference.json").exists()
    assert not list(earlier.parent.rglob(".ampify-*"))


def test_force_does_not_replace_a_file_of_the_users(earlier):
    (earlier / "inference.pdmodel").write_text("mine")
    before = snapshot(earlier)
    with pytest.raises(InputError, match="in the way"):
        core.convert(MODEL, earlier, force=True)
    assert snapshot(earlier) == before


def test_force_knows_a_conversion_without_its_report_but_spares_an_original(tmp_path):
    folder = core.convert(MODEL, tmp_path / "out").output
    (folder / "report.json").unlink()
    assert core.convert(MODEL, folder, force=True, level="O2").passed

    (folder / "report.json").unlink()
    (folder / "inference.pdmodel").write_bytes((MODEL / "inference.pdmodel").read_bytes())
    before = snapshot(folder)
    with pytest.raises(InputError, match="in the way"):
        core.convert(MODEL, folder, force=True)
    assert snapshot(folder) == before


def test_force_leaves_nothing_of_a_split_whose_report_is_gone(tmp_path):
    main, startup = (SAMPLES / "ctr" / "desc" / f"{stem}.pdmodel" for stem in ("main", "startup"))
    folder = core.convert(main, tmp_path / "out", startup=startup, servers=2).output
    (folder / "report.json").unlink()
    files = core.convert(main, folder, startup=startup, force=True).report["files"]
    assert sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*")) == files


def test_a_doctored_report_cannot_make_force_delete_outside(earlier):
    (earlier.parent / "precious").write_text("mine")
    (earlier / "report.json").write_text('{"schema_version": 1, "files": ["../precious"]}')
    with pytest.raises(InputError, match="outside its folder"):
        core.convert(MODEL, earlier, force=True)
    assert (earlier.parent / "precious").exists()


def test_a_full_disk_leaves_the_earlier_output(earlier, monkeypatch):
    def full(path, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = snapshot(earlier.parent)
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(RunError, match="No space left"):
        core.convert(MODEL, earlier, force=True)
    assert snapshot(earlier.parent) == before


_KILLED_AT_NTH_WRITE = """
import os, signal, sys
from ampify import core
left = int(sys.argv[3])
def count(event, arguments):
    global left
    if event in ("open", "os.link", "os.remove") and ".ampify-partial" in str(arguments):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
core.convert(sys.argv[1], sys.argv[2], force=True, level="O2")
"""


def test_a_kill_at_any_point_leaves_one_whole_output(tmp_path):
    new = snapshot(core.convert(MODEL, tmp_path / "new", level="O2").output)
    target = core.convert(MODEL, tmp_path / "out").output
    old, codes = snapshot(target), []
    while 0 not in codes:
        script = [sys.executable, "-c", _KILLED_AT_NTH_WRITE, MODEL, target, str(3 * len(codes))]
        codes.append(subprocess.run(script).returncode)
        assert codes[-1] in (0, -signal.SIGKILL)
        assert snapshot(target) in (old, new)
    assert len(codes) > 2
    assert snapshot(target) == new


def test_a_failure_leaves_no_parent_folders(tmp_path):
    with pytest.raises(KeyboardInterrupt), output.staged(tmp_path / "a" / "b" / "out"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
