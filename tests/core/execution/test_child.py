import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from ampify.core.errors import InputError, RunError
from ampify.core.execution.child import run_in_child
from ampify.core.execution.failures import paddle_cause
from ampify.core.progress import Progress

from support.children import crash, noisy_sum, refuse, without_paddle


class Recorder(Progress):
    def __init__(self):
        self.events = []

    @contextmanager
    def task(self, title, total=None):
        yield lambda amount=1, /, status="": self.events.append((title, total, amount, status))


def test_the_result_and_progress_arrive_and_the_noise_does_not(capfd):
    recorder = Recorder()
    assert run_in_child(noisy_sum, 1, b=2, progress=recorder) == 3
    assert recorder.events == [("Adding", 2, 2, "done")]
    assert capfd.readouterr() == ("", "")


def test_our_own_errors_are_raised_again():
    with pytest.raises(InputError, match="Mend it"):
        run_in_child(refuse)


@pytest.mark.parametrize(
    ("function", "cause"),
    [(crash, "Segmentation fault"), (without_paddle, "pip install paddlepaddle")],
)
def test_a_crash_or_a_missing_paddle_is_a_run_error(function, cause):
    with pytest.raises(RunError, match=cause):
        run_in_child(function)


def test_paddles_stack_frames_are_cut_down_to_the_cause():
    text = """ValueError: In user code:
    File "train.py", line 3, in <module>
    InvalidArgumentError: Sizes differ. (at /paddle/phi/infermeta/binary.cc:12)
      [operator < matmul_v2 > error]"""
    assert paddle_cause(text) == "InvalidArgumentError: Sizes differ. (in a matmul_v2 op)"


def _eventually(holds):
    for _ in range(300):
        if holds():
            return True
        time.sleep(0.1)
    return False


def _has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_child_ends_with_a_parent_that_has_no_main_guard(tmp_path, ending):
    pid_file, script = tmp_path / "pid", tmp_path / "script.py"
    script.write_text(
        f"import signal, sys; sys.path[:] = {sys.path!r}\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from ampify.core.execution.child import run_in_child\n"
        "from support.children import linger\n"
        f"run_in_child(linger, {str(pid_file)!r})"
    )
    with subprocess.Popen([sys.executable, script], stderr=subprocess.DEVNULL) as parent:
        assert _eventually(lambda: pid_file.exists() and pid_file.read_text())
        parent.send_signal(ending)
    assert _eventually(lambda: _has_ended(int(pid_file.read_text())))
