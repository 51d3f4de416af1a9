"""Copied to sitecustomize.py on PYTHONPATH, so that every Python of the command starts with it."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE = "_ampify_recording"


class _PaddleFinder:
    """Waits for the command to import Paddle itself, since it may set flags before that."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "paddle":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = (finder for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if loader:
            execute, control = loader.exec_module, Path(__file__).parent

            def exec_module(module: ModuleType) -> None:
                execute(module)
                # A loader may serve other modules too, and a daemon may outlive the recording.
                if module.__name__ == name and control.is_dir():
                    import_module(f"{PACKAGE}.taps").install(module, control)

            loader.exec_module = exec_module
        return spec


def _start() -> None:
    import_module(PACKAGE)
    sys.meta_path.insert(0, _PaddleFinder())
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    # This file hides the sitecustomize that the command would have run.
    if PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        import_module(__name__)


if __name__ == "sitecustomize":
    _start()
