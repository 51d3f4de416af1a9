"""Runs the commands that a page of the manual shows."""

import os
import re
import shutil
import subprocess

from .command import INSTALLED
from .paths import ROOT

# These set up environments or take minutes, and are run by .ci/run or by hand.
_ELSEWHERE = re.compile(
    r"(make|pip|git|python benchmarks/|python tools/|\. |source |python3? -m venv)"
)


def commands(page):
    """The page's shell blocks, each as one script, and its Python blocks that stand alone."""
    for language, block in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text("utf-8")):
        if language == "python":
            if "import" in block:
                yield f"python - <<'END'\n{block}END"
        elif lines := [line for line in block.splitlines() if not _ELSEWHERE.match(line)]:
            yield "\n".join(lines)


def run_page(page, folder, bin=INSTALLED.parent):
    """Runs them in order, in a folder that looks like the checkout. Returns how many there were."""
    for name in ("sample_models", "docs"):
        shutil.copytree(ROOT / name, folder / name)
    environment = {**os.environ, "PATH": f"{bin}{os.pathsep}{os.environ['PATH']}"}
    scripts = list(commands(page))
    for script in scripts:
        settings = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run(["bash", "-ec", script], timeout=600, **settings)
        assert done.returncode == 0, f"{script}\n{done.stdout}\n{done.stderr}"
    return len(scripts)
