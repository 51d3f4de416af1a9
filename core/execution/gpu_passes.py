"""Applies the graph passes of Paddle's GPU Predictor, which need no GPU. For a child process."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from ..errors import RunError
from ..files.temporary import native_folder
from ..formats.programs import parse_program, read_program, serialise_program
from ..formats.tensors import encode_tensor
from ..formats.weights import Weights
from ..ir.dtypes import FLOATS, FP32, LOW
from ..ir.model import Program
from ..targets.pass_lists import default_passes
from .child import activity
from .session import Session, load_paddle, native_desc

APPLYING_PASSES = "applying the GPU passes"
# As the Predictor sets them on a GPU. Python can hand a pass flags, but no whole numbers.
_FLAGS = {"use_gpu": True} | dict.fromkeys(
    """enable_custom_device_mixed enable_gpu_mixed enable_int8 use_custom_device use_cutlass
    use_mkldnn use_onednn use_varseqlen use_xpu with_dynamic_shape with_interleaved""".split(),  # noqa: SIM905
    False,
)
# These want numbers, so only a Predictor can run them.
_PREDICTOR_PASSES = ("conv_elementwise_add", "fused_conv2d_add_act_layout")


@dataclass
class Optimised:
    """`program` is None if a pass threw."""

    program: bytes | None = None
    applied: list[str] = field(default_factory=list)
    # The passes that this build of Paddle does not have.
    missing: list[str] = field(default_factory=list)
    failure: str | None = None


def apply_gpu_passes(path: Path, weights: Weights, names: Sequence[str] = ()) -> Optimised:
    """Without `names`, those that the Predictor would choose for this program."""
    program, result = read_program(path), Optimised()
    graph = _GRAPHS[program.format](path, weights)
    names = names or default_passes(program)
    result.missing = [name for name in names if not graph.has(name)]
    present = (name for name in names if name not in result.missing)
    for in_predictor, run in groupby(present, lambda name: name.startswith(_PREDICTOR_PASSES)):
        for batch in [list(run)] if in_predictor else [[name] for name in run]:
            try:
                with activity(f"{APPLYING_PASSES} ({' or '.join(batch)})"):
                    graph.apply(batch)
            except Exception as error:  # pybind11 maps Paddle's errors onto many classes
                result.failure = f"{' or '.join(batch)} throws: {_gist(error)}"
                return result
            result.applied += batch
    result.program = graph.saved()
    return result


def _redeclare(program: Program, dtypes: Mapping[str, str]) -> None:
    for value in program.values():
        if value.cell.persistable:
            value.dtype = dtypes.get(value.name, value.dtype)


def _gist(error: Exception) -> str:
    summary = str(error).rpartition("Error Message Summary:")[2].partition("[Hint")[0]
    return " ".join(summary.partition("(at ")[0].strip("-\n ").split())


class _DescGraph:
    def __init__(self, path: Path, weights: Weights) -> None:
        self.core, self.session = load_paddle().base.core, Session()
        self.session.update(weights.arrays())
        self._load(data := path.read_bytes())
        self._has_layer_norm = b"layer_norm" in data

    def _load(self, data: bytes) -> None:
        self.native = native_desc(data)  # the graph refers to it without owning it
        self.graph = self.core.Graph(self.native)
        self.graph.set_not_owned("__param_scope__", self.session.scope)

    def has(self, name: str) -> bool:
        try:
            self.core.get_pass(name)
        except ValueError:
            return False
        # A GPU build's convolution passes ask the device what it can do.
        lacks_device = self.core.is_compiled_with_cuda() and not self.core.get_cuda_device_count()
        has_predictor = self.core.is_compiled_with_mkldnn() and not lacks_device
        return has_predictor or not name.startswith(_PREDICTOR_PASSES)

    def apply(self, names: Sequence[str]) -> None:
        if names[0].startswith(_PREDICTOR_PASSES):
            self._apply_in_predictor(names)
            return
        # These take most of the time, and each of their patterns has a layer norm.
        if "fused_multi_transformer" in names[0] and not self._has_layer_norm:
            return
        step = self.core.get_pass(names[0])
        for flag, setting in _FLAGS.items():
            step.set(flag, setting)
        step.apply(self.graph)

    def _apply_in_predictor(self, names: Sequence[str]) -> None:
        program = parse_program(self.saved())
        if not any(op.kind == "conv2d" for op in program.walk()):
            return
        # On a CPU, a weight that is declared low switches every pass off.
        declared = {name: str(value.dtype) for name, value in program.persistables().items()}
        _redeclare(program, {name: FP32 for name, dtype in declared.items() if dtype in LOW})
        with native_folder() as folder:
            path, params = folder / "model.pdmodel", folder / "model.pdiparams"
            path.write_bytes(serialise_program(program))
            with params.open("wb") as file:
                file.writelines(encode_tensor(self.session.get(name)) for name in sorted(declared))
            program = parse_program(self._predictor_program(path, params, names))
        _redeclare(program, declared)
        self._load(serialise_program(program))
        self.apply(["delete_weight_dequant_linear_op_pass"])  # later passes read a mark it leaves

    def _predictor_program(self, path: Path, params: Path, names: Sequence[str]) -> bytes:
        config = self.core.AnalysisConfig(str(path), str(params))
        config.disable_glog_info()
        config.enable_mkldnn()  # without it, the Predictor goes back to its own list
        if hasattr(config, "enable_new_ir"):
            config.enable_new_ir(False)
            config.enable_new_executor(False)
        config.pass_builder().set_passes(list(names))
        predictor = self.core.create_paddle_predictor(config)
        try:
            return bytes(predictor.get_serialized_program().encode())
        except UnicodeDecodeError as error:  # the binding takes the bytes for text
            return error.object

    def saved(self) -> bytes:
        native, step = self.core.ProgramDesc(), self.core.get_pass("graph_to_program_pass")
        step.set_not_owned("program", native)
        step.apply(self.graph)
        program = parse_program(native.serialize_to_string())
        # Kernels go by a tensor's own dtype, which a pass may change without declaring it.
        names = filter(self.session.has, program.persistables())
        held = {name: self.session.view(name).dtype.name for name in names}
        _redeclare(program, {name: dtype for name, dtype in held.items() if dtype in FLOATS})
        return serialise_program(program)


class _PirGraph:
    def __init__(self, path: Path, weights: Weights) -> None:
        self.paddle = load_paddle()
        if not hasattr(self.paddle.base.core, "deserialize_pir_program"):
            cause = f"Paddle {self.paddle.__version__} cannot read a PIR program."
            raise RunError(cause, "Install Paddle 3.3 or later.")
        self.session, self.native = Session(), self.paddle.pir.Program()
        self.session.update(weights.arrays())
        with native_folder() as folder:
            copy = shutil.copyfile(path, folder / "program.json")
            self.paddle.base.core.deserialize_pir_program(str(copy), self.native)

    def has(self, name: str) -> bool:
        try:
            self.paddle.pir.PassManager(2).add_pass(name, {})
        except (RuntimeError, ValueError):
            return False
        return True

    def apply(self, names: Sequence[str]) -> None:
        manager = self.paddle.pir.PassManager(2)
        manager.add_pass(names[0], {"__param_scope__": self.session.scope})
        manager.run(self.native)

    def saved(self) -> bytes:
        with native_folder() as folder:
            path = folder / "program.json"
            self.paddle.base.core.serialize_pir_program(self.native, str(path))
            return path.read_bytes()


_GRAPHS: dict[str, type[_DescGraph] | type[_PirGraph]] = {"desc": _DescGraph, "pir": _PirGraph}
