"""Runs programs of either format in Paddle. Use it only in a child process or an actor."""

import ctypes
import math
import os
import warnings
import weakref
import zlib  # noqa: F401 - loaded after Paddle 2.6, it binds to Paddle's copy and crashes
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ..errors import RunError
from ..files.temporary import native_folder
from ..formats.arrays import Lod, values_of
from ..formats.desc.messages import DTYPES
from ..formats.pir.upgrade import with_current_gradients
from ..formats.programs import serialise_program
from ..formats.tensors import Array, numpy_dtype
from ..ir.build import Builder
from ..ir.conventions import conventions
from ..ir.dtypes import BF16
from ..ir.edit import Copier, feeds_as_inputs, remove_ops
from ..ir.model import Format, Op, Program, Value
from .segments import Segment, segments

_FLAGS = {
    "GLOG_minloglevel": "2",
    # One op at a time, in the calling thread's order: a pool costs more than small ops take.
    "FLAGS_new_executor_serial_run": "1",
    "FLAGS_enable_pir_in_executor_trace_run": "1",
}
_FORMAT_FLAGS = ("FLAGS_enable_pir_api", "FLAGS_enable_pir_in_executor")
_COLLECTOR_FLAG = "FLAGS_eager_delete_tensor_gb"
# What a program's results may take, if each open dimension is that long, for them to be kept.
_MOST_KEPT_BYTES, _OPEN_DIMENSION = 2**27, 1024


class Rows(NamedTuple):
    """Paddle's SelectedRows: `values[n]` belongs to row `rows[n]` of `height`. Rows may repeat."""

    rows: Array
    values: Array
    height: int


Tensor = Array | Lod | Rows


@cache
def load_paddle() -> Any:
    for name, setting in _FLAGS.items():
        os.environ.setdefault(name, setting)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import paddle

    paddle.disable_signal_handler()
    return paddle


@contextmanager
def _executing(format: Format, keeps_results: bool = False) -> Iterator[None]:
    """Paddle's executors read the format, and when to free a result, from global flags."""
    flags = load_paddle().base.core.globals()
    wanted: dict[str, float] = dict.fromkeys(_FORMAT_FLAGS, _DIALECTS[format].flags_on)
    wanted |= {_COLLECTOR_FLAG: -1.0} if keeps_results else {}
    before = {name: flags[name] for name in wanted}
    for name, setting in wanted.items():
        flags[name] = setting
    try:
        yield
    finally:
        for name, setting in before.items():
            flags[name] = setting


@dataclass
class _Compiled:
    executor: Any
    # For each fetch, the variable that holds it, or its place among the executor's results.
    sources: dict[Value, str | int]
    fills: dict[str, Array]
    empties: list[str]
    # Paddle refers to the program without owning it.
    native: Any


class Session:
    """A scope of stored tensors, and the programs that have run in it.

    A program is compiled when first run with given feeds and fetches: do not edit it afterwards.
    A compiled op takes some 40 kB, so only `most_kept` segments of a program stay compiled.
    """

    def __init__(self, device: str = "cpu", most_kept: float = math.inf) -> None:
        self._most_kept = most_kept
        self._paddle = load_paddle()
        self._core = core = self._paddle.base.core
        if device == "gpu" and not (core.is_compiled_with_cuda() and core.get_cuda_device_count()):
            raise RunError(
                "--device gpu needs a GPU and paddlepaddle-gpu, and Paddle finds no GPU.",
                "Leave the option out to emulate low precision on the CPU.",
            )
        self._place = core.CUDAPlace(0) if device == "gpu" else core.CPUPlace()
        self._scope = core.Scope()
        self._compiled: dict[tuple[Any, ...], list[Segment | _Compiled]] = {}
        self._rows: set[str] = set()
        self._keeping: set[Program] = set()
        weakref.finalize(self, _release, self._compiled, self._scope).atexit = False

    @property
    def scope(self) -> Any:
        """Paddle's own, for its parameter-server client."""
        return self._scope

    def seed(self, seed: int) -> None:
        """Seeds the random ops of every session in this process."""
        self._paddle.seed(seed)

    def has(self, name: str) -> bool:
        variable = self._scope.find_var(name)
        return variable is not None and (
            name in self._rows or bool(variable.get_tensor()._is_initialized())
        )

    def set(self, name: str, given: Tensor) -> None:
        """Stores a copy."""
        variable = self._scope.var(name)
        if isinstance(given, Rows):
            self._rows.add(name)
            sparse = variable.get_selected_rows()
            sparse.set_height(given.height)
            sparse.set_rows(np.asarray(given.rows).tolist())
            sparse.get_tensor().set(_for_paddle(given.values), self._place)
            return
        tensor = variable.get_tensor()
        tensor.set(_for_paddle(values_of(given)), self._place)
        tensor.set_lod([list(level) for level in given.offsets] if isinstance(given, Lod) else [])

    def borrow(self, name: str, array: Array) -> None:
        """Like `set`, but a CPU reads the array's own memory. No program may write to it."""
        self._scope.var(name).get_tensor().set(_for_paddle(array), self._place, True)

    def update(self, tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        for name, given in tensors.items() if isinstance(tensors, Mapping) else tensors:
            self.set(name, given)

    def get(self, name: str) -> Any:
        """A copy of a stored tensor: an array, or Rows."""
        if not self.has(name):
            raise RunError(f"{name} has no value.", "Check that the startup program creates it.")
        return self._read(name)

    def view(self, name: str) -> Array:
        """A dense CPU tensor's own memory, valid until the next `set` or `run`.

        Paddle's conversion to NumPy would copy all of a table to read a few rows.
        """
        tensor = self._scope.find_var(name).get_tensor()
        kind = numpy_dtype(DTYPES[int(tensor._dtype())])
        nbytes = tensor._numel() * kind.itemsize
        memory = (ctypes.c_char * nbytes).from_address(tensor._ptr()) if nbytes else b""
        return np.frombuffer(memory, kind).reshape(tensor.shape())

    @contextmanager
    def only_rows(self, name: str, rows: Array, keeps: bool = True) -> Iterator[None]:
        """Meanwhile a CPU table is just those distinct rows. What is done to them, it `keeps`."""
        whole, tensor = self.view(name), self._scope.find_var(name).get_tensor()
        aside = type(tensor)()
        aside._share_data_with(tensor)
        tensor._clear()
        try:
            self.set(name, whole.take(rows, axis=0))
            yield
            if keeps:
                # As records, which NumPy copies in a fraction of the time.
                record = np.dtype((np.void, whole[:1].nbytes))
                whole.view(record).put(rows, self.view(name).view(record))
        finally:
            self._scope.find_var(name).get_tensor()._share_data_with(aside)

    def peek(self, name: str) -> Array:
        """A dense tensor to read before the next `set` or `run`: on a CPU, without a copy."""
        is_here = self.has(name) and isinstance(self._place, self._core.CPUPlace)
        return self.view(name) if is_here else self.get(name)

    def run(
        self,
        program: Program,
        feeds: Mapping[str, Tensor] | None = None,
        fetch: Sequence[Value] | None = None,
        with_offsets: bool = False,
    ) -> list[Any]:
        """Returns an array, or Rows, for each of `fetch`: by default, the program's outputs.

        Any value of the program's top block can be fetched, even if its cell is overwritten later.
        """
        wanted = [value for _, value in program.fetches()] if fetch is None else fetch
        found = dict(self.stream(program, feeds or {}, wanted, None, with_offsets))
        return [found[value] for value in wanted]

    def stream(
        self,
        program: Program,
        feeds: Mapping[str, Tensor],
        fetch: Sequence[Value],
        sizes: Mapping[Value, int] | None = None,
        with_offsets: bool = False,
    ) -> Iterator[tuple[Value, Any]]:
        """Gives each of `fetch` soon after it is made: with their `sizes`, in bounded memory."""
        self.update(feeds)
        key = (program, tuple(feeds), tuple(fetch))
        steps = self._compiled.get(key) or [*segments(program, fetch, sizes or {})]
        for place, step in enumerate(steps):
            with _executing(program.format, program in self._keeping):
                if isinstance(segment := step, Segment):
                    step = self._compile(segment, feeds, len(steps) > 1)
                    if self._stays_compiled(segment.program, place):
                        steps[place] = step
                    self._compiled[key] = steps
                assert isinstance(step, _Compiled)
                self.update(step.fills)
                fetched = step.executor.run([], False)._move_to_list()
            for name in step.empties:
                self._scope.find_var(name).get_tensor()._clear()
            read = self.read if with_offsets else self._read
            for value, at in step.sources.items():
                yield value, read(at) if isinstance(at, str) else _from_paddle(fetched[at])

    def read(self, name: str) -> Tensor:
        """As `get`, but a sequence keeps its offsets, and a tensor without memory is empty."""
        found: Tensor = self._read(name)
        if isinstance(found, np.ndarray) and found.size:
            levels = self._scope.find_var(name).get_tensor().lod()
            return Lod(found, tuple(map(tuple, levels))) if levels else found
        return found

    def keep_results(self, program: Program) -> None:
        """Has a program that will run often keep its memory from run to run, if that is little.

        On a CPU, Paddle frees each result on another thread, which spins between them.
        """
        results = (v for v in program.values() if v.form == "dense" and not v.cell.persistable)
        sizes = (math.prod(_OPEN_DIMENSION if n < 0 else n for n in v.shape or ()) for v in results)
        if isinstance(self._place, self._core.CPUPlace) and 4 * sum(sizes) <= _MOST_KEPT_BYTES:
            self._keeping.add(program)

    def forget(self, program: Program) -> None:
        """Frees what was compiled for a program that will not run again."""
        for key in [key for key in list(self._compiled) if key[0] is program]:
            self._compiled.pop(key, None)

    def _stays_compiled(self, program: Program, place: int) -> bool:
        if place >= self._most_kept:
            return False
        # No op empties a ProgramDesc tensor array, so a second run would append to the first's.
        has_arrays = any(value.form == "array" for value in program.values())
        return not (has_arrays and conventions(program).declares_variables)

    def _read(self, name: str) -> Any:
        variable = self._scope.find_var(name)
        if name not in self._rows:
            return _from_paddle(variable.get_tensor())
        sparse = variable.get_selected_rows()
        rows = np.array(sparse.rows(), np.int64)
        return Rows(rows, _from_paddle(sparse.get_tensor()), sparse.height())

    def _compile(self, segment: Segment, feeds: Iterable[str], is_one_of_many: bool) -> _Compiled:
        program = segment.program
        runnable, sources = _with_fetches(program, list(segment.fetch.values()))
        has_variables = conventions(program).declares_variables
        if has_variables or is_one_of_many:
            # ProgramDesc looks only for persistable variables in the session's scope, and PIR
            # frees the others once they are read.
            fed = set(feeds)
            for value in runnable.inputs:
                value.cell.persistable |= value.name in fed
        for value in runnable.inputs:
            if value.cell.is_parameter and not value.cell.persistable and not self.has(value.name):
                self.set(value.name, np.zeros(value.shape or (), numpy_dtype(str(value.dtype))))
        # An executor makes a variable of its own for one that it does not find.
        fills = {value.name: np.zeros(1, numpy_dtype(str(value.dtype))) for value in segment.fills}
        self.update(fills)
        stored = runnable.persistables()
        self._rows.update(name for name, value in stored.items() if value.form == "rows")
        if not has_variables and stored.keys() - {value.name for value in runnable.inputs}:
            # Storing a result replaces its variable, to which earlier executors still point.
            self._compiled.clear()
        native = _DIALECTS[program.format].load(serialise_program(runnable))
        core, place = self._core, self._core.Place()
        place.set_place(self._place)
        plan = core.Plan([core.Job("default")], {"default": native})
        executor = core.StandaloneExecutor(place, plan, self._scope)
        places = dict(zip(segment.fetch, sources, strict=True))
        return _Compiled(executor, places, fills, segment.empties, native)


def _native_pir(data: bytes) -> Any:
    paddle = load_paddle()
    if not hasattr(paddle.base.core, "deserialize_pir_program"):
        raise RunError(
            f"Paddle {paddle.__version__} cannot run a PIR program.", "Install Paddle 3.3 or later."
        )
    native = paddle.pir.Program()
    with native_folder() as folder:
        path = folder / "program.json"
        path.write_bytes(with_current_gradients(data))
        paddle.base.core.deserialize_pir_program(str(path), native)
    return native


def native_desc(data: bytes) -> Any:
    """Without call stacks: Paddle keeps several copies of each, which outweigh a small op."""
    native = load_paddle().base.core.ProgramDesc(data)
    for op in _native_ops(native):
        op.remove_attr("op_callstack")
    return native


def _native_ops(native: Any) -> Iterator[Any]:
    for block in map(native.block, range(native.num_blocks())):
        yield from map(block.op, range(block.op_size()))


def _with_gradient_defaults(native: Any) -> Any:
    """Paddle fills in the flags that an op gained in later releases, but not its gradient's."""
    defaults = cache(load_paddle().base.core.get_op_attrs_default_value)
    for op in _native_ops(native):
        if op.type().endswith("_grad"):
            for name, default in defaults(op.type().removesuffix("_grad").encode()).items():
                if isinstance(default, bool) and not op.has_attr(name):
                    op._set_bool_attr(name, default)
    return native


class _Dialect(NamedTuple):
    load: Callable[[bytes], Any]
    # The setting of `_FORMAT_FLAGS` under which it runs.
    flags_on: bool


_DIALECTS: dict[Format, _Dialect] = {
    "desc": _Dialect(lambda data: _with_gradient_defaults(native_desc(data)), flags_on=False),
    "pir": _Dialect(_native_pir, flags_on=True),
}


def _release(compiled: dict[Any, Any], scope: Any) -> None:
    compiled.clear()
    scope._remove_from_pool()


def _with_fetches(program: Program, fetch: Sequence[Value]) -> tuple[Program, list[str | int]]:
    """A copy that takes its feeds from the scope, and keeps each fetch as soon as it is made."""
    copier = Copier()
    copy = copier.program(program)
    builder, has_variables = Builder(copy), conventions(program).declares_variables
    old_fetches = [op for op in copy.body.ops if op.kind == "fetch"]
    after: dict[Op | None, list[Op]] = defaultdict(list)
    top = {None, *copy.body.ops}
    sources: dict[Value, str | int] = {}
    columns = count()
    for original in dict.fromkeys(fetch):
        value = copier.values[original]
        name = f"ampify.fetch.{value.form}.{len(sources)}"
        with builder.into(after[value.producer if value.producer in top else copy.body.ops[-1]]):
            if has_variables or value.form == "rows":
                kept = value.like(builder.cell(name, persistable=True))
                sources[original] = builder.call("assign", kept, x=value).name
            else:
                sources[original] = column = next(columns)
                builder.op("fetch", {}, x=value, col=column, name=name)
    copy.body.insert_after(after)
    remove_ops(copy, old_fetches)
    if has_variables:
        feeds_as_inputs(copy)
    return copy, [sources[value] for value in fetch]


def _for_paddle(array: Array) -> Array:
    array = np.asarray(array, order="C")
    return array.view(np.uint16) if array.dtype.type.__name__ == BF16 else array


def _from_paddle(tensor: Any) -> Array:
    if not tensor._is_initialized():
        return np.zeros(tensor.shape() if 0 in tensor.shape() else 0, np.float32)
    array = np.array(tensor)
    return array.view(numpy_dtype(BF16)) if array.dtype == np.uint16 else array
