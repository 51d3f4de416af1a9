"""A function of the user's own, named on the command line as `file.py:function`."""

import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import AmpifyError, InputError, did_you_mean
from ..files.inputs import read_bounded

_MOST_SOURCE_BYTES = 2**28


@dataclass(frozen=True)
class UserFunction:
    """Only the function's name, so it can be sent to the child process that calls it."""

    # A path that ends in .py, or the name of a module.
    module: str
    name: str

    @staticmethod
    def parse(text: str, may_be_module: bool = False) -> "UserFunction | None":
        """None where `text` is not of that form."""
        module, _, name = text.rpartition(":")
        is_module = may_be_module and module and name.isidentifier()
        return UserFunction(module, name) if module.endswith(".py") or is_module else None

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"

    def load(self) -> Callable[..., Any]:
        """Runs its module, once in a process. A file can import its neighbours, as a script can."""
        file = Path(self.module) if self.module.endswith(".py") else None
        source = read_bounded(file, _MOST_SOURCE_BYTES) if file else b""
        folder = str(file.resolve().parent if file else Path.cwd())
        if folder not in sys.path:
            sys.path.insert(0, folder)
        with self.blamed():
            module = _run(file.resolve(), source) if file else importlib.import_module(self.module)
        if not callable(function := getattr(module, self.name, None)):
            hint = did_you_mean(self.name, (n for n, v in vars(module).items() if callable(v)))
            cause = f"{self.module} has no function {self.name!r}."
            raise InputError(cause, f"{hint}Write it as {self.module}:FUNCTION.")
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
            imported = getattr(sys.modules.get(self.module), "__file__", None)
            file = imported or str(Path(self.module).resolve())
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == file]
            where = f" at line {lines[-1]}" if lines else ""
            cause = f"{self} raised {type(error).__name__}{where}: {error}"
            raise InputError(cause, "Mend that, and run the command again.") from error


@cache
def _run(file: Path, source: bytes) -> ModuleType:
    module = ModuleType(file.stem)
    module.__file__ = str(file)
    # Pickle and dataclasses look a module up by name. One of the same name is left in its place.
    sys.modules.setdefault(file.stem, module)
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module
