import os
import pty
import subprocess
from importlib.metadata import version

import pytest

from ampify.cli import inspect

from support.command import INSTALLED, ampify, installed_ampify
from support.paths import SAMPLES


def test_the_version_is_the_packages():
    assert ampify("--version").out == f"ampify {version('ampify')}\n"


@pytest.mark.parametrize("command", [[], ["convert"], ["inspect"], ["verify"], ["train"]])
def test_help_has_examples(command):
    done = ampify(*command, "--help")
    assert done.code == 0 and "Examples:" in done.out


@pytest.mark.parametrize(
    ("command", "common", "rare"),
    [
        ("convert", "--target", "--incr-ratio"),
        ("verify", "--min-agreement", "--device"),
        ("train", "--resume", "--timeout"),
    ],
)
def test_help_starts_with_the_few_flags_that_most_jobs_need(command, common, rare):
    first, rest = ampify(command, "--help").out.split("need only these:\n")[1].split("\n\n", 1)
    assert common in first and rare in rest
    assert sum(line.startswith("  -") for line in first.splitlines()) <= 7


def test_a_misspelt_command_gets_a_suggestion():
    done = ampify("covert")
    assert done.code == 2 and "Did you mean convert" in done.err


def test_the_shell_completes_option_values():
    words = {"COMP_WORDS": "ampify convert m --dtype bf", "COMP_CWORD": "4"}
    done = installed_ampify(env={**os.environ, "_AMPIFY_COMPLETE": "bash_complete", **words})
    assert done.out == "plain,bfloat16\n"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_no_color_is_set(no_color):
    reader, terminal = pty.openpty()
    command = [INSTALLED, "inspect", SAMPLES / "cnn" / "desc"]
    subprocess.run(command, stdout=terminal, env={**os.environ, "NO_COLOR": no_color}, check=True)
    shown = os.read(reader, 2**16)
    os.close(reader)
    os.close(terminal)
    assert (b"\x1b[" in shown) == (not no_color)


def test_an_interrupted_command_still_prints_its_json(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(inspect.command, "callback", interrupt)
    done = ampify("inspect", SAMPLES / "cnn" / "desc", "--json")
    assert (done.code, done.json["passed"]) == (130, False)
