"""ampify's Python API. These names are all that is public; the modules below are not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import AmpifyError, CheckError, InputError, RunError

if TYPE_CHECKING:
    from .commands.convert import ConvertResult, convert
    from .commands.export import ExportResult, export
    from .commands.inspect import InspectResult, InspectRunResult, inspect
    from .commands.model_folders import FolderResult
    from .commands.predict import PredictResult, predict
    from .commands.record import RecordResult, record
    from .commands.train import TrainResult, train
    from .commands.verify import VerifyResult, verify
    from .serving.requests import Features

__all__ = [
    "AmpifyError",
    "CheckError",
    "ConvertResult",
    "ExportResult",
    "Features",
    "FolderResult",
    "InputError",
    "InspectResult",
    "InspectRunResult",
    "PredictResult",
    "RecordResult",
    "RunError",
    "TrainResult",
    "VerifyResult",
    "convert",
    "export",
    "inspect",
    "predict",
    "record",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Loads each command on first use, so that none pays for the others' imports."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "Features":
        return import_module(".serving.requests", __name__).Features
    others = {"FolderResult": "model_folders", "InspectRunResult": "inspect"}
    command = others.get(name, name.removesuffix("Result").lower())
    return getattr(import_module(f".commands.{command}", __name__), name)
