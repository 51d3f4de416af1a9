"""A function of the user's own, named on the command line as `file.py:function`."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import AmpifyError, InputError, did_you_mean
from ..files.inputs import require_file


@dataclass(frozen=True)
class UserFunction:
    """Only the function's name, so it can be sent to the child process that calls it."""

    file: Path
    name: str

    @staticmethod
    def parse(text: str) -> "UserFunction | None":
        """None where `text` is not of that form."""
        file, _, name = text.rpartition(":")
        return UserFunction(Path(file), name) if file.endswith(".py") else None

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"

    def load(self) -> Callable[..., Any]:
        """Runs the file. It can import its neighbours, as a script can."""
        require_file(self.file)
        sys.path.insert(0, str(self.file.resolve().parent))
        with self.blamed():
            found = runpy.run_path(str(self.file), run_name=self.file.stem)
        if not callable(function := found.get(self.name)):
            hint = did_you_mean(self.name, (name for name in found if callable(found[name])))
            cause = f"{self.file} has no function {self.name!r}."
            raise InputError(cause, f"{hint}Write it as {self.file}:FUNCTION.")
        loaded: Callable[..., Any] = function
        return loaded

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Reports what the user's code raises as bad input, with its line."""
        try:
            yield
        except AmpifyError:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self.file)]
            where = f" at line {lines[-1]}" if lines else ""
            cause = f"{self} raised {type(error).__name__}{where}: {error}"
            raise InputError(cause, "Mend that file, and run the command again.") from error
