import os
import re
import subprocess

import pytest

from ampify.cli.convert import command as convert
from ampify.cli.export import command as export
from ampify.cli.inspect import command as inspect
from ampify.cli.predict import command as predict
from ampify.cli.record import command as record
from ampify.cli.train import command as train
from ampify.cli.verify import command as verify
from ampify.core.report.grouping import TITLES

from support.command import INSTALLED
from support.manual import commands, run_page
from support.paths import ROOT, SAMPLES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
# fleet.md needs an older Paddle, so tests/fleet runs it.
WITH_COMMANDS = [page for page in PAGES if page.stem != "fleet" and list(commands(page))]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_the_commands_on_a_page_run(page, tmp_path):
    assert run_page(page, tmp_path) > 0


@pytest.mark.parametrize("bound", [{"MAX_CASTS": "1"}, {"LEVEL": "O0"}, {"TOLERANCE": "1e-9"}])
def test_the_gate_fails_on_casts_coverage_and_error(bound, tmp_path):
    model = [SAMPLES / "cnn" / "desc", SAMPLES / "cnn" / "inputs.npz"]
    environment = {**os.environ, **bound, "PATH": f"{INSTALLED.parent}:{os.environ['PATH']}"}
    script = ["sh", ROOT / "docs" / "gate.sh", *model, "out"]
    done = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 1
    assert ("failed" in (tmp_path / "comment.md").read_text()) == ("TOLERANCE" not in bound)


def test_every_flag_and_reason_is_in_the_manual():
    params = [
        param
        for command in (convert, inspect, verify, record, train, export, predict)
        for param in command.params
    ]
    flags = [param for param in params if param.param_type_name == "option"]
    spellings = [[*flag.opts, *flag.secondary_opts] for flag in flags]
    assert [names for names in spellings if not any(name in MANUAL for name in names)] == []
    assert [code for code in TITLES if f"`{code}`" not in MANUAL] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert broken == []
