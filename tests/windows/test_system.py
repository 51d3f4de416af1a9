"""The console, and what Windows forbids of open files."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from ampify.core.files.locks import hold_lock

from support.command import ampify

_PRESS_CTRL_C = """
import os, pathlib, signal, threading, time
from ampify.cli.main import main

def press():
    log = pathlib.Path("log")
    while not (log.exists() and log.stat().st_size):
        time.sleep(0.05)
    os.kill(0, signal.CTRL_C_EVENT)  # to every process on this console

threading.Thread(target=press, daemon=True).start()
main()
"""
_READ_AN_OLD_CONSOLE = """
import ctypes, msvcrt, pathlib
import colorama.ansitowin32
from ampify.cli.console import error

colorama.ansitowin32.enable_vt_processing = lambda descriptor: False
error("red")
screen = ctypes.c_void_p(msvcrt.get_osfhandle(2))
text, count = ctypes.create_unicode_buffer(41), ctypes.c_ulong()
ctypes.windll.kernel32.ReadConsoleOutputCharacterW(screen, text, 40, 0, ctypes.byref(count))
pathlib.Path("screen").write_text(text.value)
"""


def on_own_console(script, *arguments, **streams):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, creationflags=subprocess.CREATE_NO_WINDOW, **streams)


def test_ctrl_c_leaves_a_checkpoint_of_the_last_step():
    main, startup = (f"sample_models/ctr/desc/{name}.pdmodel" for name in ("main", "startup"))
    assert ampify("convert", main, "--startup", startup, "-o", "model").code == 0
    flags = "--steps 1000000 --checkpoint-every 1000000 --checkpoint run --log log --json"
    data = "sample_models/ctr/data.npz"
    command = ["train", "model", "--data", data, *flags.split()]
    done = on_own_console(_PRESS_CTRL_C, *command, input="", capture_output=True, text=True)
    assert done.returncode == 130, done.stderr
    assert f"run holds the checkpoint of step {json.loads(done.stdout)['steps']:,}" in done.stderr


def test_an_old_console_shows_no_escape_codes(checkout):
    on_own_console(_READ_AN_OLD_CONSOLE)
    assert (checkout / "screen").read_text().strip() == "error: red"


def test_a_lock_is_held_once_and_a_file_left_by_a_power_cut_is_no_lock(tmp_path):
    (path := tmp_path / "lock").touch()
    with ExitStack() as first:
        hold_lock(path, first)
        for _ in range(2):
            with pytest.raises(BlockingIOError), ExitStack() as second:
                hold_lock(path, second)
    assert not path.exists()
