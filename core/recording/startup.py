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
        others = (finder for finder in sys.meta_path if not isinstance(finder, _PaddleFinder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def exec_module(paddle: ModuleType) -> None:
                execute(paddle)
                import_module(f"{PACKAGE}.taps").install(paddle, Path(__file__).parent)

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
