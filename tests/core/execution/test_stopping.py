import json
import os
import signal
import subprocess
import time
from contextlib import nullcontext

import pytest

from ampify.core.execution.stopping import StopRequest
from ampify.core.progress import Progress
from ampify.core.training import driver

from support.command import INSTALLED
from support.splitting import DATA, equal, laid_out, train_here


@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)]
)
def test_a_signal_leaves_a_checkpoint_of_the_last_step(number, send, tmp_path):
    folder, log = laid_out("momentum", "desc", tmp_path / "out", 0, 1), tmp_path / "log"
    flags = ["--data", DATA, "--batch-size", 32, "--steps", 10**6, "--log", log]
    flags += ["--save", "end.npz", "--checkpoint", "run", "--checkpoint-every", 10**6, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = list(map(str, [INSTALLED, "train", folder, *flags]))
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as job:
        while job.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.02)
        send(job.pid, number)
        send(job.pid, number)  # as `timeout` does
        output, error = job.communicate(timeout=60)
    report = json.loads(output)
    step = report["steps"]
    assert (job.returncode, report["stopped"], report["passed"]) == (128 + number, True, False)
    assert f"stopped by {number.name} after step {step:,}" in error
    assert f"run holds the checkpoint of step {step:,}" in error
    assert not (tmp_path / "end.npz").exists()
    _, resumed = train_here(folder, steps=step + 2, checkpoint=tmp_path / "run", resume=True)
    assert equal(resumed, train_here(folder, steps=step + 2)[1])


@pytest.mark.parametrize("mode", ["sync", "async", "geo"])
def test_a_split_that_is_stopped_loses_no_step(mode, tmp_path, monkeypatch):
    folder, run = laid_out("ctr", "pir", tmp_path / "out", 2, 2, mode=mode), tmp_path / "run"
    request, advances = StopRequest(), []

    def advance(amount=1, /, status=""):
        advances.append(amount)
        request.is_made |= len(advances) == 3

    with monkeypatch.context() as patch:
        patch.setattr(driver, "stop_request", request)
        patch.setattr(Progress, "task", lambda *_: nullcontext(advance))
        (tmp_path / "out.npz").write_bytes(DATA.read_bytes())
        first, _ = train_here(folder, steps=None, epochs=1, batch_size=256, checkpoint=run)
    # A trainer at its own pace may have begun its next step.
    assert first.stopped
    assert len(first.losses) in ((3,) if mode == "sync" else (3, 4))
    _, kept = train_here(folder, steps=0, checkpoint=run, resume=True)
    if mode == "sync":
        assert equal(kept, train_here(folder, steps=3, epochs=1, batch_size=256)[1])
    rest, _ = train_here(folder, steps=None, epochs=1, batch_size=256, checkpoint=run, resume=True)
    assert first.samples + rest.samples == 4096
