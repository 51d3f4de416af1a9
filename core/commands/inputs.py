"""Turns whatever `--inputs` names into one model's files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..data.generators import spool
from ..data.recordings import own_inputs
from ..errors import renaming
from ..execution.child import run_in_child
from ..formats.folders import model_name
from ..formats.user_functions import UserFunction
from ..ir.model import Program
from ..progress import Progress


@contextmanager
def opened_inputs(
    inputs: Path | None,
    model: tuple[Path, Program],
    params: Path | None,
    name: str | None,
    progress: Progress,
) -> Iterator[Path | None]:
    """`name` is the model's path in a folder of several."""
    path, program = model
    function = UserFunction.parse(str(inputs))
    if function is None:
        yield inputs and own_inputs(inputs, path, program, params, name)
        return
    feeds = [feed.name for feed in program.feeds()]
    with tempfile.TemporaryDirectory(prefix="ampify-") as temporary:
        folder = Path(temporary)
        # In a child, since the user's code may print, or import Paddle.
        run_in_child(spool, function, name or model_name(path), feeds, folder, progress=progress)
        with renaming(temporary, str(function)):
            yield folder


def as_given(texts: list[str], own: Path | None, inputs: Path | None) -> list[str]:
    """`texts` with a generator's name in place of the temporary folder `own`."""
    if UserFunction.parse(str(inputs)) is None:
        return texts
    return [text.replace(str(own), str(inputs)) for text in texts]
