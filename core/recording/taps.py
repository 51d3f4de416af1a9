"""Wraps the places where Paddle loads and runs a saved model. No fault here stops the command."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .feed_arrays import npz_of
from .identity import Identity, digest_of
from .writer import RecordingWriter


class _Model(NamedTuple):
    identity: Identity
    # Where its runner does not know them itself.
    feed_names: list[str] | None = None


def install(paddle: Any, control: Path) -> None:
    taps = _Taps(paddle, RecordingWriter(control))
    for tap in (taps.tap_predictor, taps.tap_executor, taps.tap_layers):
        with taps.guarded():
            tap()


class _Taps:
    """A tap takes a call's arguments, and returns what to do with its result if it succeeds."""

    def __init__(self, paddle: Any, writer: RecordingWriter) -> None:
        self.paddle, self.writer = paddle, writer
        # By the config, predictor, program or layer that stands for each.
        self.models: WeakKeyDictionary[Any, _Model] = WeakKeyDictionary()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.writer.tell(f"{type(error).__name__}: {error}")

    def wrap(
        self, owner: Any, name: str, tap: Callable[..., Callable[[Any], object] | None]
    ) -> None:
        original = getattr(owner, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            afterwards, fault = None, None
            try:
                afterwards = tap(*args, **kwargs)
            except Exception as error:
                fault = error.with_traceback(None)
            # Where Paddle too finds fault with the call, the command hears of it from Paddle.
            result = original(*args, **kwargs)
            with self.guarded():
                if fault:
                    raise fault
                if afterwards:
                    afterwards(result)
            return result

        setattr(owner, name, tapped)
        # Paddle's own modules have imported its functions by name already.
        for key, module in list(sys.modules.items()) if inspect.ismodule(owner) else ():
            if key.startswith("paddle.") and getattr(module, "__dict__", {}).get(name) is original:
                setattr(module, name, tapped)

    def remember(self, model: _Model) -> Callable[[Any], None]:
        return lambda made: self.models.__setitem__(made, model)

    def inherit(self, parent: Any, *_: Any, **__: Any) -> Callable[[Any], None] | None:
        return self.remember(self.models[parent]) if parent in self.models else None

    def save(self, model: Identity, feeds: Mapping[str, Any]) -> Callable[[Any], None]:
        """Copies the feeds now, since a run may reuse their memory."""
        npz = npz_of(feeds) if self.writer.has_room(model) else None
        return lambda _: self.writer.add(model, npz)

    def tap_predictor(self) -> None:
        inference = self.paddle.inference
        native = sys.modules[inference.Predictor.__module__]
        self.wrap(inference.Config, "set_model_buffer", self.buffering)
        for name in ("create_predictor", "create_paddle_predictor"):
            self.wrap(native, name, lambda config: self.remember(self.configured(config)))
        for kind in (inference.Predictor, inference.PredictorPool):
            self.wrap(kind, "__init__", self.constructing)
        for name in ("retrieve", "retrive"):  # the second until Paddle 3
            self.wrap(inference.PredictorPool, name, self.inherit)
        for kind in filter(None, (inference.Predictor, getattr(native, "AnalysisPredictor", None))):
            self.wrap(kind, "clone", self.inherit)
            self.wrap(kind, "run", self.predicting)
            self.wrap(kind, "zero_copy_run", self.predicting)

    def buffering(self, config: Any, program: Any, _: int, params: Any, __: int) -> None:
        parts = (part.encode() if isinstance(part, str) else part for part in (program, params))
        self.models[config] = _Model(Identity(None, digest_of(parts)))

    def configured(self, config: Any) -> _Model:
        if config.model_from_memory():
            return self.models[config]
        params = Path(config.params_file()) if config.params_file() else None
        if config.prog_file():
            return _Model(Identity.of_files(Path(config.prog_file()), params))
        folder = Path(config.model_dir())
        program = _program_file(folder / "__model__", folder / "model", folder / "inference")
        return _Model(Identity.of_files(program, params))

    def constructing(self, made: Any, config: Any, *_: Any) -> Callable[[Any], None]:
        model = self.configured(config)
        return lambda _: self.remember(model)(made)

    def predicting(self, predictor: Any, inputs: Any = None) -> Callable[[Any], None]:
        names = predictor.get_input_names()
        if inputs is None:
            handle = getattr(predictor, "get_input_handle", None) or predictor.get_input_tensor
            inputs = map(handle, names)
        elif not hasattr(predictor, "get_input_handle") and all(t.name for t in inputs):
            names = [tensor.name for tensor in inputs]
        return self.save(self.models[predictor].identity, _by_position(names, inputs))

    def tap_executor(self) -> None:
        static = self.paddle.static
        self.wrap(static, "load_inference_model", self.loading_program)
        self.wrap(static.Executor, "run", self.executing)
        base = sys.modules.get("paddle.base") or sys.modules["paddle.fluid"]
        pir = sys.modules.get("paddle.pir")
        for kind in {base.framework.Program, getattr(pir, "Program", None)} - {None}:
            self.wrap(kind, "clone", self.inherit)

    def loading_program(self, path_prefix: Any, *_: Any, **options: Any) -> Callable[[Any], None]:
        def loaded(result: Any) -> None:
            identity = _loaded_identity(path_prefix, options, not hasattr(result[0], "desc"))
            self.models[result[0]] = _Model(identity, list(result[1]))

        return loaded

    def executing(
        self, executor: Any, program: Any = None, feed: Any = None, *_: Any, **__: Any
    ) -> Callable[[Any], None] | None:
        if not feed:
            return None
        if program is None:
            program = self.paddle.static.default_main_program()
        elif isinstance(program, self.paddle.static.CompiledProgram):
            program = program._program
        if program not in self.models:
            self.models[program] = _Model(Identity(None, digest_of([str(program).encode()]), False))
        identity, names = self.models[program]
        (feeds,) = feed if isinstance(feed, (list, tuple)) else [feed]
        # The Executor ignores what the program does not take.
        return self.save(identity, {n: t for n, t in feeds.items() if not names or n in names})

    def tap_layers(self) -> None:
        self.wrap(self.paddle.jit, "load", self.loading_layer)

    def loading_layer(self, path: Any, **options: Any) -> Callable[[Any], None]:
        def loaded(layer: Any) -> None:
            identity = _loaded_identity(path, options, type(layer).__name__.startswith("Pir"))
            names = [spec.name for spec in layer._input_spec()]
            self.wrap(layer, "forward", lambda *fed: self.save(identity, _by_position(names, fed)))

        return loaded


def _by_position(names: list[str], tensors: Any) -> dict[str, Any]:
    return dict(zip(names, tensors))  # noqa: B905 - `strict` needs Python 3.10


def _loaded_identity(prefix: Any, options: Mapping[str, Any], is_pir: bool) -> Identity:
    """`prefix` is a file's name without its suffix, or the folder of the files in `options`."""
    program, params = options.get("model_filename"), options.get("params_filename")
    if isinstance(program, bytes):
        return Identity(None, digest_of([program, params or b""]))
    place = Path(prefix or "")
    stems = [place / program] if program else [place, place / "__model__"]
    weights = [place / f"{params}.pdiparams", place / params] if params else []
    found = next(filter(Path.is_file, weights), None)
    return Identity.of_files(_program_file(*stems, is_pir=is_pir), found)


def _program_file(*stems: Path, is_pir: bool = False) -> Path:
    """Both formats may lie side by side."""
    suffixes = (".json", ".pdmodel", "") if is_pir else (".pdmodel", "", ".json")
    files = (Path(f"{stem}{suffix}") for stem in stems for suffix in suffixes)
    return next(filter(Path.is_file, files), stems[0])
